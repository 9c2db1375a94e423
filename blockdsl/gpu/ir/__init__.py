"""The ops that the GPU passes add to block UOps, and those of one thread."""
