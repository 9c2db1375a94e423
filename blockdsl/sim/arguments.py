"""Converts a launch's arguments to pointers, parameter bytes and three-axis shapes."""

from __future__ import annotations

import operator
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from blockdsl.sim.lanes import Array, Triple


@dataclass(frozen=True)
class Pointer:
    """An address in host memory, and the allocation [low, high) that a kernel may reach from it.

    Faults give offsets from `address` in elements of `itemsize` bytes.
    """

    address: int
    low: int
    high: int
    name: str = ""
    itemsize: int = 1
    writable: bool = True


def pointer_to(array: Array) -> Pointer:
    """Return a pointer to the first element of `array`, valid over the array that it views."""
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    low = high = owner.ctypes.data
    if owner.size:
        reaches = [(size - 1) * stride for size, stride in zip(owner.shape, owner.strides)]
        low += sum(reach for reach in reaches if reach < 0)
        high += sum(reach for reach in reaches if reach > 0) + owner.itemsize
    return Pointer(array.ctypes.data, low, high, "", array.itemsize, array.flags.writeable)


def named_pointer(arg: object, name: str) -> Pointer | None:
    """Return `arg` as a `Pointer`, called `name` if it has no name, or None if it is no pointer."""
    pointer = pointer_to(arg) if isinstance(arg, np.ndarray) else arg
    return replace(pointer, name=pointer.name or name) if isinstance(pointer, Pointer) else None


def three_axes(sizes: int | Sequence[int], what: str) -> Triple:
    """Return one to three sizes as (x, y, z), padded with ones."""
    listed = list(sizes) if isinstance(sizes, Sequence) else [sizes]
    if not 1 <= len(listed) <= 3 or any(operator.index(size) < 0 for size in listed):
        raise ValueError(f"{what} must be one to three sizes, none negative, not {sizes!r}")
    x, y, z = (operator.index(size) for size in [*listed, 1, 1][:3])
    return x, y, z


def parameter_bytes(value: object, size: int, is_float: bool, what: str) -> bytes:
    """Encode `value` as a parameter of `size` bytes. A float keeps its bits in an integer one."""
    if isinstance(value, np.generic) and not isinstance(value, np.integer | np.bool_):
        exact = value.itemsize == size or not isinstance(value, np.floating)
        value = value.tobytes() if exact else float(value)
    if value is None or isinstance(value, Pointer):
        value = struct.pack("<Q", value.address if value else 0)
    elif isinstance(value, int | np.integer | np.bool_) and not is_float:
        if not -(1 << 8 * size - 1) <= int(value) < 1 << 8 * size:
            raise ValueError(f"{what} has {size} bytes, which cannot hold {value}")
        value = (int(value) % (1 << 8 * size)).to_bytes(size, "little")
    elif isinstance(value, int | float | np.integer | np.bool_) and size in (2, 4, 8):
        with np.errstate(over="ignore"):
            value = np.array(value, f"f{size}").tobytes()
    if not isinstance(value, bytes):
        raise TypeError(f"{what} has {size} bytes, and cannot take a {type(value).__name__}")
    if len(value) != size:
        raise TypeError(f"{what} has {size} bytes, but its argument has {len(value)}")
    return value
