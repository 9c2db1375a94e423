"""The command line, its demonstration, and the kernel report."""
