"""Rewrites that compute some values in 64 bits: float arguments, and offsets.

They are part of what a kernel means, so the interpreter and the checker run their output too.
"""
