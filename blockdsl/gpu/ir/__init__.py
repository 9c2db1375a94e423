"""The ops that the GPU passes add to block UOps, those of one thread, and the levels of both."""
