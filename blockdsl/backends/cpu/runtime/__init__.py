"""The runtime of compiled CPU kernels: the loader, the thread pool and their ABI."""
