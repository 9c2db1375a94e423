"""Optimisations of thread UOps, which see what a block's layout has made of its arithmetic."""
