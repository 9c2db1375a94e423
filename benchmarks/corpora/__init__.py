"""Kernels that nobody tuned for a CPU, each with its inputs and its peers."""
