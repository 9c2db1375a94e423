"""The ten reference workloads: their kernels, inputs and expected results."""
