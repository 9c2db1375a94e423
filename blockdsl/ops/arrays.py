"""Reads, checks and allocates arrays on the host, whichever library they come from.

`empty` and the checks of shapes and dtypes read only an array's shape and dtype. So they also work
on a plan's operands, and on the fake tensors, with symbolic sizes, that `torch.compile` traces
with.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from blockdsl.backends.base import HOST, Buffer
from blockdsl.backends.target import CPU, Target
from blockdsl.ir import dtypes
from blockdsl.ir.dtypes import DType
from blockdsl.runtime import routes
from blockdsl.runtime.arrays import to_buffer
from blockdsl.runtime.buffers import element_type
from blockdsl.runtime.pytorch import is_tensor as is_tensor
from blockdsl.runtime.pytorch import torch_device

Array = Any  # a tensor, a NumPy array, or an array with NumPy's attributes such as CuPy's
Sizes = tuple[int, ...]

REALS = (dtypes.fp16, dtypes.bf16, dtypes.fp32, dtypes.fp64)

_LIBRARY_NAMES = {
    dtypes.bf16: "bfloat16",
    dtypes.fp8e4nv: "float8_e4m3fn",
    dtypes.fp8e5: "float8_e5m2",
    dtypes.fp8e4b8: "float8_e4m3fnuz",
    dtypes.fp8e5b16: "float8_e5m2fnuz",
}
FP8S = tuple(dtype for dtype in _LIBRARY_NAMES if dtype.is_fp8())  # the kinds that arrays can hold
FLOATS = (*REALS, *FP8S)
BYTES = (dtypes.i8, dtypes.u8)


def dtype_of(x: Array) -> DType:
    return element_type(x.dtype)


def wide_dtype(x: Array) -> DType:
    """Return the float type in which to compute on `x`: fp64 for fp64, and otherwise fp32."""
    return dtypes.fp64 if dtype_of(x) is dtypes.fp64 else dtypes.fp32


def sum_dtype(x: Array) -> DType:
    """Return the type in which to add up products of the elements of `x`."""
    return dtypes.i32 if dtype_of(x).is_int() else wide_dtype(x)


def strides_of(x: Array) -> Sizes:
    """Return the strides of `x` in elements."""
    if is_tensor(x):
        return tuple(x.stride())
    size = x.itemsize
    return tuple([stride // size for stride in x.strides])


def _buffer_of(x: Array) -> Buffer:
    buffer = to_buffer(x)
    assert buffer is not None
    return buffer


def address_of(x: Array) -> int:
    if isinstance(x, np.ndarray):
        return x.ctypes.data
    return int(x.data_ptr()) if is_tensor(x) else _buffer_of(x).address


def target_of(x: Array) -> Target:
    """Return the target of a launch on `x`. The interpreter and the checker count as the CPU."""
    if isinstance(x, np.ndarray):
        device = HOST
    else:
        device = torch_device(x.device) if is_tensor(x) else _buffer_of(x).device
    target = routes.route_for(device).target
    return CPU if target.is_interpreted else target


def allocate(like: Array, shape: Sizes, dtype: Any) -> Array:
    """Allocate a contiguous array in the library and on the device of `like`.

    `dtype` is one of that library's dtypes.
    """
    if isinstance(like, np.ndarray):
        return np.empty(shape, dtype)  # never a subclass: an `np.matrix` would change the shape
    if is_tensor(like):
        return like.new_empty(shape, dtype=dtype)
    return np.empty_like(like, dtype, "C", shape=shape)


def empty(like: Array, shape: Sequence[int] | None = None, dtype: DType | None = None) -> Array:
    """Return a contiguous operand or fake tensor, by default of the shape and dtype of `like`."""
    kind = like.dtype
    if dtype is not None and dtype is not dtype_of(like):
        library = "ml_dtypes" if dtype in _LIBRARY_NAMES else "numpy"
        module = importlib.import_module(library if isinstance(kind, np.dtype) else "torch")
        named = getattr(module, _LIBRARY_NAMES.get(dtype, dtype.name.replace("fp", "float")))
        kind = np.dtype(named) if isinstance(kind, np.dtype) else named
    return like.new_empty(like.shape if shape is None else tuple(shape), dtype=kind)


def check_compatible(arrays: dict[str, Array]) -> None:
    """Check that a kernel can index all `arrays`, and that they share one library and device."""
    first_name, first = next(iter(arrays.items()))
    tensors, device = is_tensor(first), getattr(first, "device", "cpu")
    for name, x in arrays.items():
        if not (tensor := is_tensor(x)):
            if isinstance(x, np.generic) or not hasattr(x, "strides") or not hasattr(x, "dtype"):
                raise TypeError(f"`{name}` is a {type(x).__name__}, not an array or a tensor")
            if math.gcd(*x.strides) % x.itemsize:
                raise ValueError(f"the strides of `{name}` are not whole numbers of elements")
        if tensor != tensors:
            raise TypeError(
                f"`{name}` is a {type(x).__name__}, but `{first_name}` is a {type(first).__name__}"
            )
        if (own := getattr(x, "device", "cpu")) != device:
            raise ValueError(f"`{name}` is on the device {own}, but `{first_name}` is on {device}")


def check_dtype(name: str, x: Array, allowed: Collection[DType]) -> None:
    try:
        fits = dtype_of(x) in allowed
    except ValueError:
        fits = False
    if not fits:
        choices = " or ".join(map(str, allowed))
        raise TypeError(f"`{name}` has the dtype {x.dtype}, but must be {choices}")


def check_shape(name: str, x: Array, *expected: int | str) -> None:
    """Check that `x` has the `expected` shape, in which a string stands for any size."""
    if x.ndim != len(expected) or any(
        not isinstance(want, str) and size != want for size, want in zip(x.shape, expected)
    ):
        wanted = ", ".join(map(str, expected))
        raise ValueError(f"`{name}` has the shape {tuple(x.shape)}, but must be ({wanted})")


def check_broadcast(name: str, x: Array, shape: Sequence[int]) -> None:
    pairs = zip(reversed(x.shape), reversed(shape))
    if x.ndim > len(shape) or any(size != want and size != 1 for size, want in pairs):
        raise ValueError(
            f"`{name}` has the shape {tuple(x.shape)}, which does not broadcast to {tuple(shape)}"
        )
