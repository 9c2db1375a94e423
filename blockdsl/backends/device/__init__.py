"""What the CUDA and HIP back ends share on the host: the driver, binaries and copies."""
