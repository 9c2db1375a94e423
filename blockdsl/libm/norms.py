"""Euclidean lengths and their reciprocals, with no overflow or underflow on the way."""

from __future__ import annotations

import functools
from math import inf

from blockdsl.ir.uop import UOp
from blockdsl.libm.floats import reciprocal, square_root
from blockdsl.libm.registry import EXPANSIONS


def _scaled_length(sides: tuple[UOp, ...]) -> tuple[UOp, UOp]:
    """Return length * factor, and the factor, a power of two. An infinite side outweighs a NaN."""
    longest = functools.reduce(UOp.maximum, map(abs, sides))
    bias = longest.dtype.format.bias
    limit, jump = 2.0 ** (bias * 2 // 5), 2.0 ** (bias * 3 // 4)
    factor = longest.lt(1 / limit).where(jump, longest.const_like(1))
    factor = longest.gt(limit).where(1 / jump, factor)
    first, *others = (side * factor for side in sides)
    total = first * first
    for side in others:
        total = side.mulacc(side, total)
    return longest.eq(inf).where(inf, square_root(total)), factor


def norm(*sides: UOp) -> UOp:
    length, factor = _scaled_length(sides)
    return length * reciprocal(factor)


def reciprocal_norm(*sides: UOp) -> UOp:
    length, factor = _scaled_length(sides)
    return reciprocal(length) * factor


for _name in ("hypot", "norm3d", "norm4d"):
    EXPANSIONS[_name], EXPANSIONS[f"r{_name}"] = norm, reciprocal_norm
