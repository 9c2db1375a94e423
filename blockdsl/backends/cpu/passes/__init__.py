"""The rewrites that prepare block UOps for the CPU."""
