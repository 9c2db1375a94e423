"""Layouts in registers and in shared memory, and how each block is assigned one."""
