"""Ordinary tensor maps: recovers the array that a tile is cut from, out of its pointers and mask.

TMA takes a tensor's sizes and strides from a tensor map, and a box's coordinates from the kernel.
It clips the box to the tensor, so the sizes must come from the mask. With `n = start + arange`,

    load(k + head * length * 64 + n[:, None] * 64 + arange(0, 64), mask=n[:, None] < length)

is the box at (0, start, head) of a tensor with the sizes (64, length, heads). An axis with no mask
is as long as the tile. The terms of the address that belong to neither axis become batch
dimensions, one for each distinct stride. TMA also reads near a map's base when it fills in zeros,
so that base must be real memory.

TMA clips below 0 too. Unless the mask does the same, a coordinate must be one that only an overflow
or a negative divisor could make negative. The launch rules those out if it can, and otherwise the
kernel tests the sign.
"""

from __future__ import annotations

from blockdsl.gpu.context import Context
from blockdsl.gpu.tma import inference
from blockdsl.gpu.tma.inference import MOST_BATCHES, Placement
from blockdsl.gpu.tma.polynomials import expand_polynomial
from blockdsl.gpu.tma.tiles import Tile
from blockdsl.ir.dtypes import i32
from blockdsl.ir.uop import UOp


def ordinary_map(tile: Tile, context: Context) -> tuple[UOp, Placement] | None:
    """Return a test that no coordinate is negative, and the tile's place in an ordinary map.

    A load may leave its alignment for the launch to check. A store is not worth that risk, since
    the whole kernel falls back.
    """
    offset, stride = map(expand_polynomial, (tile.origin, tile.stride))
    columns, rows = (inference.clipped_axis(tile, axis) for axis in (tile.inner, tile.outer))
    if offset is None or stride is None or stride.varying.terms or columns is None or rows is None:
        return None
    rest = offset - columns.start - rows.start * stride
    batches = inference.batches(rest)
    strides = (stride, *(batch.stride for batch in batches))
    if len(batches) > MOST_BATCHES or any(inference.is_never_aligned(x, tile) for x in strides):
        return None
    starts = [axis.start for axis in (columns, rows) if not axis.may_be_negative]
    signs = inference.signs(starts + [x.start for x in batches], tile.wanted, context.counters)
    aligned = inference.alignments(columns, tile.unit)
    column, row = (inference.narrowed(axis, storing=tile.storing) for axis in (columns, rows))
    if signs is None or aligned is None or column is None or row is None:
        return None
    if tile.storing and (aligned or not inference.stores_whole(tile, columns.size, stride)):
        return None
    not_negative = [*signs.at_launch, stride - columns.size]  # the last, so that no rows overlap
    sizes = columns.size, rows.size
    spec = inference.spec_of(tile, rest.fixed, sizes, strides, aligned, not_negative)
    coordinates = (column, row, *(batch.start.node(i32) for batch in batches))
    return context.addresses.simplify(signs.in_kernel), Placement(spec, coordinates, tile.wanted)
