"""Block shapes: what makes one valid, how two broadcast, and the bits of an element's index."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable
from typing import Any

Shape = tuple[int, ...]

MAX_BLOCK_NUMEL = 1 << 20
MAX_RANK = 32
MAX_GRID_SIZE = 2**31 - 1  # along one axis: a program id is an int32


def next_power_of_2(n: int) -> int:
    """Return the lowest power of two that is at least `n`, or 0 for 0."""
    n = operator.index(n)
    return 1 << (n - 1).bit_length() if n > 0 else 0


def log2(size: int) -> int:
    """Return the exponent of a power of two."""
    return size.bit_length() - 1


def validate_block_shape(shape: Iterable[Any]) -> int:
    """Return the element count of a block of this shape.

    A size that is no integer is a `TypeError`. One that is no positive power of two, or a count
    over `MAX_BLOCK_NUMEL`, is a `ValueError`.
    """
    sizes = []
    for size in shape:
        if isinstance(size, bool) or not hasattr(size, "__index__"):
            raise TypeError(f"block size {size!r} is not an integer")
        size = operator.index(size)
        if size <= 0 or size & (size - 1):
            raise ValueError(f"block size {size} is not a power of two")
        sizes.append(size)
    if len(sizes) > MAX_RANK:
        raise ValueError(f"a block has {len(sizes)} axes, over the limit of {MAX_RANK}")
    count = math.prod(sizes)
    if count > MAX_BLOCK_NUMEL:
        raise ValueError(
            f"a block of shape {tuple(sizes)} has {count} elements, "
            f"over the limit of {MAX_BLOCK_NUMEL}"
        )
    return count


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Return the shape that all of `shapes` broadcast to, aligned at their last axes."""
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        size = max(sizes)
        if any(other not in (1, size) for other in sizes):
            raise ValueError(f"shapes {' and '.join(map(str, shapes))} do not broadcast together")
        result.append(size)
    return tuple(reversed(result))


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    """Return `shape` with one axis resized."""
    return (*shape[:axis], size, *shape[axis + 1 :])


def without_axis(shape: Shape, axis: int) -> Shape:
    """Return `shape` with one axis removed."""
    return shape[:axis] + shape[axis + 1 :]


def axis_bits(shape: Shape, axis: int) -> range:
    """Return the bits of the row-major index that count along `axis`: 3 and 4 for 0 of (4, 8)."""
    low = log2(math.prod(shape[axis + 1 :]))
    return range(low, low + log2(shape[axis]))
