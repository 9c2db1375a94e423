"""Arrays in a stand-in GPU's memory, as the libraries that own such memory present them."""

import ctypes

import numpy as np

from blockdsl.backends.target import gpu_driver
from blockdsl.runtime import dlpack

DLPACK_DEVICES = {"cuda": 2, "hip": 10}


class DeviceArray:
    """The stand-in's memory is the host's, so `contents` shows what has really been done so far."""

    def __init__(self, values, device):
        driver = gpu_driver(device)
        self.address = int(driver.call_on(device, driver.calls.allocate, values.nbytes))
        memory = (ctypes.c_char * values.nbytes).from_address(self.address)
        self.contents = np.frombuffer(memory, values.dtype).reshape(values.shape)
        self.contents[...] = values
        self.place, self.dtype, self.device = device, values.dtype, str(device)


class InterfaceArray(DeviceArray):
    """As Numba's."""

    stream = None

    @property
    def __cuda_array_interface__(self):
        return {**self.contents.__array_interface__, "stream": self.stream}


class DlpackArray(DeviceArray):
    """As CuPy's and JAX's."""

    def __dlpack_device__(self):
        return DLPACK_DEVICES[self.place.kind], self.place.ordinal

    def __dlpack__(self, *, stream):
        self.consumer_stream = stream
        capsule = self.contents.__dlpack__()
        tensor = dlpack._Tensor.from_address(dlpack._capsule_pointer(capsule, b"dltensor"))
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        return capsule
