"""The private interfaces of Python, NumPy and PyTorch that a launch uses, each in one place.

Each is here because the public one costs more than a whole cached launch, or because there is none.
tests/peers/test_private_apis.py checks them against the public ones, on more than one version.
"""
