"""Shared memory: its allocation by live ranges, barrier insertion (membar), and proxy fences."""
