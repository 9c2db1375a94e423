"""TMA tensor maps as plain data. A launch completes them from its arguments."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

ALIGNMENT = 16  # bytes, of a map's base and strides, and of where a box starts
LARGEST_SIZE = 1 << 30  # of an array's dimension, so that this coordinate is outside it
LONGEST_DIMENSION = (1 << 31) - (1 << 16)  # of any map: a box at its end has int32 coordinates
LARGEST_STRIDE = 1 << 40  # bytes; a stride is less
SLIDING_BYTES = (LONGEST_DIMENSION - LARGEST_SIZE) * ALIGNMENT  # a sliding map's reach each way


class Formula(NamedTuple):
    """A sum of terms: each a constant times the integer arguments at some positions."""

    terms: tuple[tuple[int, tuple[int, ...]], ...]

    def at(self, args: Sequence[Any]) -> int:
        return sum(factor * math.prod([args[at] for at in places]) for factor, places in self.terms)


class TensorMapSpec(NamedTuple):
    """A tensor in the array `argument`. Everything counts elements, innermost dimension first.

    The first two dimensions are the tile's, and the contiguous one has no entry in `strides`. Those
    that have no entry in `sizes`, such as a batch, reach to the end of the allocation.
    """

    argument: int
    itemsize: int
    offset: Formula  # of the tensor from the argument
    sizes: tuple[Formula, ...]
    strides: tuple[Formula, ...]
    box: tuple[int, int]
    # The kernel's coordinates are right only if each of these is a multiple of its power of two,
    # and none of those is negative.
    multiples: tuple[tuple[Formula, int], ...]
    not_negative: tuple[Formula, ...]
    # Only a sliding map has this: how far before the allocation its first two dimensions may start.
    overhang: Formula | None = None
