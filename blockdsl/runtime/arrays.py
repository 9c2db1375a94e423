"""Any library's array as a `Buffer`: address, type, device and allocation. Nothing is copied."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from blockdsl.backends.base import HOST, Buffer, Device
from blockdsl.ir.dtypes import DType, to_dtype

ANYWHERE = Device("any")  # of a pointer that does not say where it is: it goes with the others
UNBOUNDED = (0, 2**63 - 1)  # the allocation of an array that does not say what its own is


def byte_bounds(
    address: int, shape: Sequence[int], strides: Sequence[int] | None, itemsize: int
) -> tuple[int, int]:
    """The bytes that an array covers. `strides` are in bytes, or None for a dense array."""
    if 0 in shape:
        return address, address
    if strides is None:
        return address, address + itemsize * int(np.prod(shape, dtype=np.int64))
    reach = [(size - 1) * stride for size, stride in zip(shape, strides)]
    low, high = sum(r for r in reach if r < 0), sum(r for r in reach if r > 0)
    return address + low, address + high + itemsize


@functools.cache
def element_type(dtype: Any) -> DType:
    """`to_dtype` of an array's dtype, remembered."""
    return to_dtype(dtype)


def _numpy_bounds(array: np.ndarray[Any, Any]) -> tuple[int, int, int]:
    address = array.ctypes.data
    if array.flags.forc:
        return address, address, address + array.nbytes
    return address, *byte_bounds(address, array.shape, array.strides, array.itemsize)


def _from_numpy(array: np.ndarray[Any, Any]) -> Buffer:
    address, low, high = _numpy_bounds(array)
    base = array.base
    while base is not None:  # a view's allocation is that of the arrays under it
        if isinstance(base, np.ndarray):
            _, base_low, base_high = _numpy_bounds(base)
            low, high = min(low, base_low), max(high, base_high)
        base = getattr(base, "base", None)
    dtype = element_type(array.dtype)
    return Buffer(address, dtype, low, high, HOST, array.flags.writeable, array)


@functools.cache
def torch_device(device: Any) -> Device:
    """PyTorch for ROCm calls its GPUs "cuda" too."""
    if device.type == "cuda":
        return Device("hip" if sys.modules["torch"].version.hip else "cuda", device.index)
    return Device(device.type)


def _from_torch(tensor: Any) -> Buffer:
    if tensor.is_neg():
        raise ValueError("its memory holds the negated values; pass `.resolve_neg()`")
    storage, address = tensor.untyped_storage(), tensor.data_ptr()
    low = storage.data_ptr() if address else 0  # an empty view has a null address
    high = low + storage.nbytes() if address else 0
    dtype = element_type(tensor.dtype)
    return Buffer(address, dtype, low, high, torch_device(tensor.device), True, tensor)


def _from_cuda_interface(array: Any, interface: dict[str, Any]) -> Buffer:
    from blockdsl.backends.nvidia.driver import DRIVER

    address, read_only = interface["data"]
    named = getattr(array, "dtype", None)  # a typestr cannot spell bf16 or fp8
    dtype = element_type(named if isinstance(named, np.dtype) else np.dtype(interface["typestr"]))
    if not address:
        return Buffer(0, dtype, 0, 0, ANYWHERE, not read_only, array)
    device = DRIVER.pointer_device(address)
    if interface.get("stream") is not None:
        DRIVER.wait_for(interface["stream"], device)
    return Buffer(address, dtype, *DRIVER.allocation(address), device, not read_only, array)


def _from_pointer(wrapper: Any) -> Buffer:
    """An object with `data_ptr()` and `dtype`, which usually wraps a tensor."""
    address, dtype = wrapper.data_ptr(), element_type(wrapper.dtype)
    inner = getattr(wrapper, "base", getattr(wrapper, "_base", None))
    whole = None if inner is None else to_buffer(inner)
    if whole is not None:
        return whole._replace(address=address, dtype=dtype, owner=wrapper)
    device = getattr(wrapper, "device", None)
    place = torch_device(device) if hasattr(device, "type") else ANYWHERE
    return Buffer(address, dtype, *UNBOUNDED, place, True, wrapper)


def to_buffer(value: Any) -> Buffer | None:
    """`value` as a buffer, or None if it is no array."""
    if isinstance(value, np.ndarray):
        return _from_numpy(value)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return _from_torch(value)
    if hasattr(value, "data_ptr") and hasattr(value, "dtype"):
        return _from_pointer(value)
    if hasattr(value, "__dlpack__"):
        from blockdsl.runtime.dlpack import from_dlpack

        return from_dlpack(value)
    interface = getattr(value, "__cuda_array_interface__", None)
    return None if interface is None else _from_cuda_interface(value, interface)
