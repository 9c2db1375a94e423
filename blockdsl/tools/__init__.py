"""The command line, and the demonstration that it and `make demo` run."""
