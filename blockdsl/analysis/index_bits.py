"""View-to-bit maps: where a reshape, transpose, broadcast, flip or slice takes each index bit.

Every size is a power of two, so each axis owns a run of the bits of the row-major index. In a
(4, 8) block, bits 0 to 2 are the column and bits 3 and 4 are the row. A view only moves, drops,
fixes or inverts those bits. To find the source's index of one of a view's elements, move each bit
to where `source_bits` says, and then invert the `inverted_bits`.

Axis info, affine forms, the GPU's layouts and the CPU's loop indices all use these maps.
"""

from __future__ import annotations

import functools
import math

from blockdsl.ir.ops import Op
from blockdsl.ir.shapes import Shape, axis_bits, log2
from blockdsl.ir.uop import UOp

# For each index bit of a result, the source's bit. It is None where the result repeats the source.
BitMap = tuple[int | None, ...]


def all_bits(shape: Shape) -> range:
    """Return the positions of all the index bits of a block."""
    return range(log2(math.prod(shape)))


def without_bits(shape: Shape, bits: frozenset[int]) -> Shape:
    """Return the shape of the elements whose `bits` are all 0."""
    return tuple(
        size >> len(bits.intersection(axis_bits(shape, axis))) for axis, size in enumerate(shape)
    )


def source_bits(view: UOp) -> BitMap:
    """Return the bit of the source's index that each bit of the view's index comes from."""
    source = view.src[0].shape
    if view.op is Op.RESHAPE or view.op is Op.FLIP:
        return tuple(all_bits(source))
    return _bit_map(view.shape, source, tuple(view.arg) if view.op is Op.PERMUTE else None)


def broadcast_bits(shape: Shape, source: Shape) -> BitMap:
    """Return the `source_bits` of a broadcast from a scalar, or from a block of the same rank."""
    return _bit_map(shape, source, None)


@functools.lru_cache(maxsize=4096)
def _bit_map(shape: Shape, source: Shape, order: tuple[int, ...] | None) -> BitMap:
    found: list[int | None] = []
    for axis in reversed(range(len(shape))):
        source_axis = order[axis] if order else axis
        if source and source[source_axis] == shape[axis]:
            found += axis_bits(source, source_axis)
        else:
            found += [None] * log2(shape[axis])
    return tuple(found)


def inverted_bits(view: UOp) -> list[int]:
    """Return the bits that are 1 in the source's index of the view's first element."""
    if view.op is Op.FLIP:
        return list(axis_bits(view.shape, view.arg))
    if view.op is Op.SHRINK:
        picked = axis_bits(view.src[0].shape, view.arg.axis)
        return [bit for place, bit in enumerate(picked) if view.arg.at >> place & 1]
    return []
