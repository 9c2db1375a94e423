"""What runs compiled CPU code: the loader, the thread pool and their ABI."""
