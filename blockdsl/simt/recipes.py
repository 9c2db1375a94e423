"""Tensor maps as plain data that a launch completes from its arguments.

A map describes a tile's two axes, and has a third dimension with a stride of 16 bytes that starts
far below the argument. That one takes up whatever else is in the tile's address, such as a batch's
offset, so one map serves every program and every trip of a loop.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

STEP = 16  # bytes; the alignment of everything in a map
STEPS = 1 << 31  # the size of the third dimension
HEADROOM = STEP * STEPS // 2  # from a map's base up to its argument
LOWEST_BASE = 256


class Polynomial(NamedTuple):
    """A sum of terms: each a constant times the integer arguments at some positions."""

    terms: tuple[tuple[int, tuple[int, ...]], ...]

    def at(self, args: Sequence[Any]) -> int:
        return sum(factor * math.prod(args[at] for at in places) for factor, places in self.terms)


class MapRecipe(NamedTuple):
    """Pairs go contiguous axis first. `stride` is that of the other, in elements."""

    argument: int
    itemsize: int
    sizes: tuple[Polynomial, Polynomial]
    stride: Polynomial
    box: tuple[int, int]


def map_base(address: int) -> int:
    return max(address - HEADROOM, LOWEST_BASE)
