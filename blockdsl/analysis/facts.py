"""What the address analysis can say about a block."""

from __future__ import annotations

from typing import NamedTuple

from blockdsl.ir.uop import UOp


class Affine(NamedTuple):
    """`x[i, j] == origin + i * strides[0] + j * strides[1]`, wherever `guard` is true.

    Strides are scalars. For an integer they have its dtype, and the sum wraps as it does; for a
    pointer they count elements, in int64. An axis of size 1 has stride 0.
    """

    origin: UOp
    strides: tuple[UOp, ...]
    guard: UOp


class Bounds(NamedTuple):
    """`mask[i, j] == (lower[0] <= i < upper[0]) & (lower[1] <= j < upper[1]) & rest[i, j]`.

    The limits are int32 scalars from 0 to the axis' size; a lower one may exceed its upper one.
    """

    lower: tuple[UOp, ...]
    upper: tuple[UOp, ...]
    rest: UOp


class Alignment(NamedTuple):
    """Powers of two, one for each axis; a scalar has one of each.

    Cut an axis into runs of `contiguity` elements: each run counts up by one element, from a
    multiple of `divisibility` (bytes, for a pointer). Runs of `constancy` elements are equal.
    """

    contiguity: tuple[int, ...]
    divisibility: tuple[int, ...]
    constancy: tuple[int, ...]
