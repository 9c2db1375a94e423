"""An array in a GPU's memory, for the tools that must run without PyTorch."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

from blockdsl.backends.base import Buffer, Device
from blockdsl.backends.device.driver import Driver
from blockdsl.ir.dtypes import to_dtype


class DeviceArray:
    """A dense array that a kernel takes as an argument. Dropping it frees its memory."""

    def __init__(self, driver: Driver, shape: tuple[int, ...], dtype: Any, device: Device) -> None:
        self.driver, self.shape, self.dtype, self.device = driver, shape, np.dtype(dtype), device
        self.nbytes = int(np.prod(shape, dtype=np.int64)) * self.dtype.itemsize
        self.address = int(driver.call_on(device, driver.calls.allocate, max(self.nbytes, 1)))
        free = weakref.finalize(self, driver.release, device, driver.calls.free, self.address)
        free.atexit = False

    @classmethod
    def from_host(cls, driver: Driver, array: np.ndarray[Any, Any], device: Device) -> DeviceArray:
        dense = np.ascontiguousarray(array)
        copy = cls(driver, array.shape, array.dtype, device)
        driver.upload(copy.address, dense.ctypes.data, copy.nbytes, device)
        return copy

    def to_host(self) -> np.ndarray[Any, Any]:
        """Wait for all work on the device, and return the contents."""
        array = np.empty(self.shape, self.dtype)
        self.driver.synchronize(self.device)
        self.driver.download(array.ctypes.data, self.address, self.nbytes, self.device)
        return array

    @property
    def kernel_argument(self) -> Buffer:
        low, high = self.address, self.address + self.nbytes
        return Buffer(low, to_dtype(self.dtype), low, high, self.device, True, self)
