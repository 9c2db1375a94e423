"""Measures blockdsl beside its peers: `python -m benchmarks --help`."""
