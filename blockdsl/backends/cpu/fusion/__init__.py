"""Loop fusion: which loop nests compute a program's blocks, and which blocks need a buffer."""
