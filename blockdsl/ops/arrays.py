"""What the ops ask of an array on the host, whichever library it is from.

Checks and allocation use only shapes and dtypes, so they also run on the fake tensors, with
symbolic sizes, that `torch.compile` traces with.
"""

from __future__ import annotations

import functools
import importlib
import math
import sys
import types
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from blockdsl.backends.base import HOST, Buffer
from blockdsl.ir import dtypes
from blockdsl.ir.dtypes import DType, to_dtype
from blockdsl.runtime import targets
from blockdsl.runtime.arrays import byte_bounds, to_buffer

Array = Any  # a tensor, a NumPy array, or an array with NumPy's attributes such as CuPy's

REALS = (dtypes.fp16, dtypes.bf16, dtypes.fp32, dtypes.fp64)

_LIBRARY_NAMES = {
    dtypes.bf16: "bfloat16",
    dtypes.fp8e4nv: "float8_e4m3fn",
    dtypes.fp8e5: "float8_e5m2",
    dtypes.fp8e4b8: "float8_e4m3fnuz",
    dtypes.fp8e5b16: "float8_e5m2fnuz",
}
FP8S = tuple(dtype for dtype in _LIBRARY_NAMES if dtype.is_fp8())
FLOATS = (*REALS, *FP8S)

_to_dtype = functools.cache(to_dtype)


def is_tensor(x: object) -> bool:
    return "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor)


def dtype_of(x: Array) -> DType:
    return _to_dtype(x.dtype)


def wide_dtype(x: Array) -> DType:
    """The float type in which to compute on `x`."""
    return dtypes.fp64 if dtype_of(x) is dtypes.fp64 else dtypes.fp32


def strides_of(x: Array) -> tuple[int, ...]:
    """In elements."""
    return tuple(x.stride() if is_tensor(x) else [stride // x.itemsize for stride in x.strides])


def empty(like: Array, shape: Sequence[int] | None = None, dtype: DType | None = None) -> Array:
    """A dense array of the library and device of `like`; by default, of its shape and dtype too."""
    shape = like.shape if shape is None else tuple(shape)
    kind = like.dtype
    if dtype is not None and dtype is not dtype_of(like):
        name = _LIBRARY_NAMES.get(dtype, dtype.name.replace("fp", "float"))
        narrow = dtype in _LIBRARY_NAMES
        library = "torch" if is_tensor(like) else "ml_dtypes" if narrow else "numpy"
        kind = getattr(importlib.import_module(library), name)
    if is_tensor(like):
        return like.new_empty(shape, dtype=kind)
    return np.empty_like(like, kind, "C", shape=shape)


def buffer_of(x: Array) -> Buffer:
    buffer = to_buffer(x)
    assert buffer is not None
    return buffer


def target_of(x: Array) -> str:
    """What a launch on `x` compiles for. The interpreter and the checker take the CPU's tiles."""
    target = targets.route_for(HOST if isinstance(x, np.ndarray) else buffer_of(x).device).target
    return target if target in targets.TARGETS else "cpu"


def check_together(arrays: dict[str, Array]) -> None:
    """All must be arrays that a kernel can index, of one library and on one device."""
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
    """A word in `expected` stands for any size."""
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


def _outline(x: Array) -> dict[str, Any]:
    """Where the elements of `x` are, as NumPy's array interface, whatever their device."""
    buffer = buffer_of(x)
    size = buffer.dtype.itemsize
    strides = tuple(stride * size * (n > 1) for stride, n in zip(strides_of(x), x.shape))
    data = buffer.address, True
    return {"data": data, "shape": tuple(x.shape), "strides": strides, "typestr": f"|V{size}"}


def check_output(out: Array, whole: dict[str, Array], in_place: dict[str, Array]) -> None:
    """`out` must overlap no input, except that it may be the very elements of one of `in_place`."""

    def bounds(x: dict[str, Any]) -> tuple[int, int]:
        return byte_bounds(x["data"][0], x["shape"], x["strides"], int(x["typestr"][2:]))

    def unread(x: dict[str, Any]) -> Array:
        return np.asarray(types.SimpleNamespace(__array_interface__=x))

    mine = _outline(out)
    low, high = bounds(mine)
    if low < high and any(n > 1 and not step for n, step in zip(out.shape, mine["strides"])):
        raise ValueError("`out` is a broadcast view, so its elements overlap each other")
    if not is_tensor(out) and not getattr(out.flags, "writeable", True):
        raise ValueError("`out` is read-only")
    for name, x in (whole | in_place).items():
        theirs = _outline(x)
        start, end = bounds(theirs)
        near = max(low, start) < min(high, end) and not (name in in_place and theirs == mine)
        if near and np.shares_memory(unread(mine), unread(theirs)):
            raise ValueError(
                f"`out` overlaps `{name}`, which would be overwritten before it is read"
            )
