"""Any library's array as a `Buffer`: address, type, device and allocation. Nothing is copied."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from blockdsl.backends.base import HOST, Buffer, Device
from blockdsl.backends.target import gpu_driver
from blockdsl.runtime import mappings, pytorch
from blockdsl.runtime.buffers import (
    ANYWHERE,
    UNBOUNDED,
    byte_bounds,
    element_type,
    gpu_allocation,
    interface_stream,
)


def _numpy_bounds(array: np.ndarray[Any, Any]) -> tuple[int, int, int]:
    address = array.ctypes.data
    if array.flags.forc:
        return address, address, address + array.nbytes
    return address, *byte_bounds(address, array.shape, array.strides, array.itemsize)


def _from_numpy(array: np.ndarray[Any, Any]) -> Buffer:
    if (masked := sys.modules.get("numpy.ma")) and isinstance(array, masked.MaskedArray):
        raise TypeError("a kernel would ignore its mask; pass `.filled(value)` or `.data`")
    address, low, high = _numpy_bounds(array)
    root, base = array, array.base
    while base is not None:  # a view's allocation is that of the arrays under it
        if isinstance(base, np.ndarray):
            root, (_, base_low, base_high) = base, _numpy_bounds(base)
            low, high = min(low, base_low), max(high, base_high)
        base = getattr(base, "base", None)
    shared = not root.flags.owndata and mappings.is_shared(root, low, high)
    dtype = element_type(array.dtype)
    return Buffer(address, dtype, low, high, HOST, array.flags.writeable, array, shared)


def _from_cuda_interface(array: Any, interface: dict[str, Any]) -> Buffer:
    if interface.get("mask") is not None:
        raise TypeError("a kernel would ignore its mask")
    address, read_only = interface["data"]
    named = getattr(array, "dtype", None)  # a typestr cannot spell bf16 or fp8
    dtype = element_type(named if isinstance(named, np.dtype) else np.dtype(interface["typestr"]))
    if not address:
        return Buffer(0, dtype, 0, 0, ANYWHERE, not read_only, array)
    driver: Any = gpu_driver(Device("cuda"))
    device = driver.pointer_device(address)
    view = byte_bounds(address, interface["shape"], interface.get("strides"), dtype.itemsize)
    low, high = gpu_allocation(array, view, device)
    stream = interface_stream(interface)
    return Buffer(address, dtype, low, high, device, not read_only, array, stream=stream)


def _from_pointer(wrapper: Any) -> Buffer:
    """Describe an object with `data_ptr()` and `dtype`, which usually wraps a tensor."""
    address, dtype = wrapper.data_ptr(), element_type(wrapper.dtype)
    inner = getattr(wrapper, "base", getattr(wrapper, "_base", None))
    whole = None if inner is None else to_buffer(inner)
    if whole is not None:
        return whole._replace(address=address, dtype=dtype)
    device = getattr(wrapper, "device", None)
    place = pytorch.torch_device(device) if hasattr(device, "type") else ANYWHERE
    return Buffer(address, dtype, *UNBOUNDED, place, True, wrapper, shared=True)


def to_buffer(value: Any) -> Buffer | None:
    """Return `value` as a buffer, or None if it is no array."""
    if isinstance(value, np.ndarray):
        return _from_numpy(value)
    if pytorch.is_tensor(value):
        return pytorch.from_tensor(value)
    if isinstance(value, Buffer):
        return value
    if hasattr(value, "data_ptr") and hasattr(value, "dtype"):
        return _from_pointer(value)
    if hasattr(value, "__dlpack__"):
        from blockdsl.runtime.dlpack import from_dlpack

        return from_dlpack(value)
    interface = getattr(value, "__cuda_array_interface__", None)
    return None if interface is None else _from_cuda_interface(value, interface)
