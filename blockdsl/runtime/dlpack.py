"""Reading a DLPack capsule. The structures are those of dlpack.h, version 1."""

from __future__ import annotations

import ctypes
import sys
from typing import Any, NamedTuple

from blockdsl.backends.base import HOST, Buffer, Device
from blockdsl.backends.target import gpu_driver
from blockdsl.ir.dtypes import to_dtype
from blockdsl.runtime import mappings
from blockdsl.runtime.buffers import byte_bounds, gpu_allocation, interface_stream

# DLDeviceType: pinned host memory is the host's, and managed memory its GPU's.
_DEVICES = {1: "cpu", 2: "cuda", 3: "cpu", 10: "hip", 11: "cpu", 13: "cuda"}
# DLDataTypeCode.
_SIZED_TYPES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_TYPES = {6: "bool", 10: "fp8e4nv", 11: "fp8e4b8", 12: "fp8e5", 13: "fp8e5b16"}
_READ_ONLY = 1


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Export(NamedTuple):
    """The capsule is never consumed, so dropping it calls the producer's deleter."""

    array: Any
    capsule: Any


def _is_of(array: Any, library: str, kind: str) -> bool:
    return library in sys.modules and isinstance(array, getattr(sys.modules[library], kind))


def _stream(array: Any, device: Device) -> int:
    """Return the stream on which the array's library works, if it says, or else the current one."""
    if _is_of(array, "cupy", "ndarray"):
        return int(sys.modules["cupy"].cuda.get_current_stream(device.ordinal).ptr)
    if not _is_of(array, "jax", "Array"):  # JAX names none, and raises for some dtypes
        named = interface_stream(getattr(array, "__cuda_array_interface__", {}))
        if named is not None:
            return named
    return gpu_driver(device).current_stream(device)


def from_dlpack(array: Any) -> Buffer:
    kind, ordinal = array.__dlpack_device__()
    if kind not in _DEVICES:
        raise ValueError(f"it is on a device of DLPack type {int(kind)}, which has no back end")
    device = Device(_DEVICES[kind], 0 if _DEVICES[kind] == "cpu" else ordinal)
    stream = None if device == HOST else _stream(array, device)
    # The producer orders its pending work before that stream. DLPack spells CUDA's default one 1.
    named = 1 if stream == 0 and device.kind == "cuda" else stream
    try:
        capsule = array.__dlpack__(stream=named, max_version=(1, 0), copy=False)
    except TypeError:  # how the protocol says that a producer predates version 1
        capsule = array.__dlpack__(stream=named)
    name = _capsule_name(capsule)
    pointer = _capsule_pointer(capsule, name)
    if name == b"dltensor_versioned":
        managed = _Versioned.from_address(pointer)
        tensor, writable = managed.tensor, not managed.flags & _READ_ONLY
    else:
        tensor, writable = _Tensor.from_address(pointer), True
    sized = f"{_SIZED_TYPES.get(tensor.code, f'code{tensor.code}_')}{tensor.bits}"
    dtype = to_dtype(_TYPES.get(tensor.code, sized) + f"x{tensor.lanes}" * (tensor.lanes != 1))
    address, rank = (tensor.data or 0) + tensor.byte_offset, tensor.ndim
    strides = [step * dtype.itemsize for step in tensor.strides[:rank]] if tensor.strides else None
    low, high = byte_bounds(address, tensor.shape[:rank] if rank else (), strides, dtype.itemsize)
    # A capsule describes only the view. A JAX array is never a view of a larger one.
    if device != HOST and address and not _is_of(array, "jax", "Array"):
        low, high = gpu_allocation(array, (low, high), device)
    shared = device == HOST and mappings.is_shared(array, low, high)
    owner = Export(array, capsule)
    return Buffer(address, dtype, low, high, device, writable, owner, shared, stream)
