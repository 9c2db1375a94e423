"""Sliding tensor maps: one map that the launch encodes, for tiles anywhere in an array.

In variable-length attention or a grouped GEMM, a program loads where its rows start and how many
there are. An ordinary map cannot clip those. But TMA checks each coordinate only against its own
dimension, and then adds up coordinates times strides. So a box of 64 rows at row 64 - n of a
dimension of 64 has n rows inside, and a further dimension can slide them to any address:

    dimension   size            stride              coordinate
    0, 1        the tile's      the tile's          the size, less the count that the mask allows
    2           about 2^31      16 bytes            2^30, plus whatever brings the box to the tile
    3           2^30 + 1        2^34 - 16 bytes     2^30

Addresses wrap at 2^64, so the last dimension subtracts 2^30 times 16 bytes. That lets the third
slide backwards too, while the map's base stays real memory. Triton's ragged descriptors rest on the
same wrap. An axis whose size the launch knows keeps that size, which costs the kernel less.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from blockdsl.analysis.masks import Limit
from blockdsl.analysis.ranges import range_of
from blockdsl.gpu.context import Context
from blockdsl.gpu.tma import inference
from blockdsl.gpu.tma.inference import Axis, Placement
from blockdsl.gpu.tma.polynomials import Polynomial, Term, expand_polynomial
from blockdsl.gpu.tma.tensor_map import LARGEST_SIZE, LONGEST_DIMENSION
from blockdsl.gpu.tma.tiles import Tile
from blockdsl.ir.dtypes import i32, i64, u1
from blockdsl.ir.shapes import log2
from blockdsl.ir.uop import UOp, const

_WRAP = 1 << 34  # times LARGEST_SIZE, this is 2^64


class _Window(NamedTuple):
    """One of the tile's two dimensions. Wherever the box has an element, it is at `start`."""

    size: Polynomial
    start: Polynomial
    coordinate: UOp
    wanted: UOp
    aligned: list[Polynomial] | None  # as `inference.alignments` returns, if it is the columns
    not_negative: list[Polynomial]
    length: Polynomial = Polynomial()  # of the array along it, if the launch knows that


def sliding_map(tile: Tile, context: Context) -> Placement | None:
    """Return the tile's place in a sliding map, or None if the launch lacks its stride."""
    offset, stride = map(expand_polynomial, (tile.origin, tile.stride))
    if offset is None or stride is None or stride.varying.terms:
        return None
    columns, rows = (_window(tile, axis, context) for axis in (tile.inner, tile.outer))
    if columns is None or rows is None or inference.is_never_aligned(stride, tile):
        return None
    origin = [] if tile.starts_whole else inference.term_alignments(offset, tile.unit)
    if origin is None or columns.aligned is None:
        return None
    aligned = [*origin, *columns.aligned]
    if tile.storing and (aligned or not inference.stores_whole(tile, columns.length, stride)):
        return None
    sizes = (columns.size, rows.size, *_constants(LONGEST_DIMENSION, LARGEST_SIZE + 1))
    strides = (stride, *_constants(tile.unit, _WRAP - tile.unit))
    not_negative = [*columns.not_negative, *rows.not_negative, stride - columns.length]
    spec = inference.spec_of(tile, Polynomial(), sizes, strides, aligned, not_negative)
    spec = spec._replace(overhang=(columns.size + rows.size * stride).formula())
    slide = _quotient(offset - columns.start - rows.start * stride, tile.unit) + LARGEST_SIZE
    coordinates = (columns.coordinate, rows.coordinate, slide, const(LARGEST_SIZE, i32))
    return Placement(spec, coordinates, tile.wanted & columns.wanted & rows.wanted)


def _constants(*values: int) -> list[Polynomial]:
    return [Polynomial.constant(value) for value in values]


def _window(tile: Tile, axis: int, context: Context) -> _Window | None:
    """Return the dimension for an axis: the array's own if that will do, or else a moving one."""
    if own := _own_window(tile, axis, context):
        return own
    length, limits = tile.block.shape[axis], tile.limits_on(axis)
    uppers, wanted = [limit for limit in limits if limit.upper], const(True, u1)
    for lower in (limit for limit in limits if not limit.upper):
        # TMA clips only one end of a moving box. So this limit must keep all of it, or none.
        if not lower.strict or any(
            range_of(x).divisor % length for x in (lower.origin, lower.bound)
        ):
            return None
        wanted &= lower.origin.ge(lower.bound)
    if len(uppers) == 1 and (extended := _extended_window(uppers[0], length, tile.unit)):
        return extended._replace(wanted=wanted)
    counts = [upper.count_before(length) for upper in uppers]
    skipped = length - functools.reduce(UOp.minimum, counts, const(length, i32))
    skipped = context.addresses.simplify(skipped)
    size, start = Polynomial.constant(length), Polynomial.variable(skipped)
    return _Window(size, start, skipped, wanted, [] if tile.clips_whole else None, [])


def _own_window(tile: Tile, axis: int, context: Context) -> _Window | None:
    """Return the dimension that an ordinary map would have, if it needs no test in the kernel."""
    if (own := inference.clipped_axis(tile, axis)) is None:
        return None
    starts = [] if own.may_be_negative else [own.start]
    signs = inference.signs(starts, tile.wanted, context.counters)
    coordinate = inference.narrowed(own, storing=tile.storing)
    if signs is None or coordinate is None:
        return None
    if not context.addresses.simplify(signs.in_kernel).is_const(True):
        return None
    aligned, always = inference.alignments(own, tile.unit), const(True, u1)
    return _Window(own.size, own.start, coordinate, always, aligned, signs.at_launch, own.size)


def _extended_window(upper: Limit, length: int, unit: int) -> _Window | None:
    """Return a dimension that starts one tile before the array's, if the launch knows its end.

    A tile that starts even earlier is unclipped, as one at the coordinate 0 is.
    """
    origin, bound = expand_polynomial(upper.origin), expand_polynomial(upper.bound)
    if origin is None or bound is None or bound.varying.terms or not upper.strict:
        return None
    coordinate = (upper.origin.maximum(-length).minimum(LARGEST_SIZE) + length).cast(i32)
    aligned = inference.alignments(Axis(bound, origin, upper.origin, length), unit)
    size, start = bound + Polynomial.constant(length), Polynomial.variable(coordinate)
    return _Window(size, start, coordinate, const(True, u1), aligned, [bound], bound)


def _quotient(total: Polynomial, unit: int) -> UOp:
    """Return the low 32 bits of `total / unit`, which is a whole number.

    A term that `unit` divides by itself takes int32 arithmetic. Only the others need int64.
    """
    quotient, others = const(0, i32), []
    for term in total.terms:
        if term.factor % unit == 0:
            quotient += Polynomial((term._replace(factor=term.factor // unit),)).node(i32)
        elif term._replace(variables=()).divisor % unit == 0:
            factor = term.coefficient.node(i64) >> log2(unit)
            quotient += Polynomial((Term(1, (), (factor, *term.variables)),)).node(i32)
        else:
            others.append(term)
    return quotient + (Polynomial(tuple(others)).node(i64) >> log2(unit)).cast(i32)
