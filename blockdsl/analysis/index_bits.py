"""The bits of a block's row-major index, and where each view takes them.

Every size is a power of two, so each axis owns a run of bits: in a (4, 8) block, bits 0 to 2 are
the column and bits 3 and 4 the row. An analysis that speaks of bits sees through any reshape.
"""

from __future__ import annotations

import math

from blockdsl.ir.ops import Op
from blockdsl.ir.shapes import Shape, axis_bits, log2
from blockdsl.ir.uop import UOp


def all_bits(shape: Shape) -> range:
    return range(log2(math.prod(shape)))


def without_bits(shape: Shape, bits: frozenset[int]) -> Shape:
    """The shape of the elements whose `bits` are all 0."""
    return tuple(
        size >> len(bits.intersection(axis_bits(shape, axis))) for axis, size in enumerate(shape)
    )


def source_bits(view: UOp) -> list[int | None]:
    """For each bit of a view, that of its source; None where the view repeats the source."""
    shape = view.src[0].shape
    if view.op is Op.RESHAPE or view.op is Op.FLIP:
        return list(all_bits(shape))
    found: list[int | None] = []
    for axis in reversed(range(len(view.shape))):
        source = view.arg[axis] if view.op is Op.PERMUTE else axis
        if shape and shape[source] == view.shape[axis]:
            found += axis_bits(shape, source)
        else:
            found += [None] * len(axis_bits(view.shape, axis))
    return found


def set_bits(view: UOp) -> list[int]:
    """The bits that are 1 in the source's index of a view's first element."""
    if view.op is Op.FLIP:
        return list(axis_bits(view.shape, view.arg))
    if view.op is Op.SHRINK:
        picked = axis_bits(view.src[0].shape, view.arg.axis)
        return [bit for place, bit in enumerate(picked) if view.arg.at >> place & 1]
    return []
