"""TMA tensor maps as plain data. A launch completes them from its arguments."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

ALIGNMENT = 16  # bytes, of a map's base and strides, and of where a box starts
LARGEST_SIZE = 1 << 30  # of a dimension, so that this coordinate is outside every tensor


class Formula(NamedTuple):
    """A sum of terms: each a constant times the integer arguments at some positions."""

    terms: tuple[tuple[int, tuple[int, ...]], ...]

    def at(self, args: Sequence[Any]) -> int:
        return sum(factor * math.prod([args[at] for at in places]) for factor, places in self.terms)


class TensorMapSpec(NamedTuple):
    """A tensor in the array `argument`. Everything counts elements, innermost dimension first.

    The first two dimensions are the tile's, and the contiguous one has no entry in `strides`. Any
    others, such as a batch, have no entry in `sizes`: they reach to the end of the allocation.
    """

    argument: int
    itemsize: int
    offset: Formula  # of the tensor from the argument
    sizes: tuple[Formula, Formula]
    strides: tuple[Formula, ...]
    box: tuple[int, int]
    # The kernel's coordinates are right only if these are aligned, and these are not negative.
    aligned: tuple[Formula, ...]
    not_negative: tuple[Formula, ...]
