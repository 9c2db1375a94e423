"""Shared memory: its allocation, and the barriers and fences that order its accesses."""
