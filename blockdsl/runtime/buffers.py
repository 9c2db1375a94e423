"""What the readers of each library's arrays share: the bytes of a view, and of its allocation."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from blockdsl.backends.base import Device
from blockdsl.backends.target import gpu_driver
from blockdsl.ir.dtypes import DType, to_dtype

ANYWHERE = Device("any")  # of a pointer that does not say where it is: it goes with the others
UNBOUNDED = (0, 2**63 - 1)  # the allocation of an array that does not say what its own is


def byte_bounds(
    address: int, shape: Sequence[int], strides: Sequence[int] | None, itemsize: int
) -> tuple[int, int]:
    """Return the bytes that an array covers. `strides` are in bytes, or None if it is dense."""
    if 0 in shape:
        return address, address
    if strides is None:
        return address, address + itemsize * math.prod(shape)
    reach = [(size - 1) * stride for size, stride in zip(shape, strides)]
    low, high = sum(r for r in reach if r < 0), sum(r for r in reach if r > 0)
    return address + low, address + high + itemsize


def gpu_allocation(array: Any, view: tuple[int, int], device: Device) -> tuple[int, int]:
    """Return the allocation around a view in GPU memory, all of which a kernel may reach.

    The driver knows only its own blocks, and a library's pool is one such block. CuPy says which
    part of its pool an array lies in, so its arrays are not all taken to overlap.
    """
    memory = getattr(getattr(array, "data", None), "mem", None)
    if type(memory).__name__ == "PooledMemory":
        low, high = memory.ptr, memory.ptr + memory.size  # type: ignore[union-attr]
    else:
        low, high = gpu_driver(device).allocation(view[0], device)
    return min(low, view[0]), max(high, view[1])  # a view may span several mapped blocks


def interface_stream(interface: dict[str, Any]) -> int | None:
    """Return the stream that a CUDA array interface names. It spells the default stream 1."""
    stream: int | None = interface.get("stream")
    return 0 if stream == 1 else stream


@functools.cache
def element_type(dtype: Any) -> DType:
    """Return `to_dtype` of an array's dtype, from a cache."""
    return to_dtype(dtype)
