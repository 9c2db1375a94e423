"""Kernels as Python objects: arguments, specialisation, caches, launches and autotuning."""
