"""Recognises tiles: accesses to evenly spaced rows, under a mask that only bounds each axis."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from blockdsl.analysis.conjuncts import conjuncts
from blockdsl.analysis.masks import Limit
from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.async_ops import TmaTile
from blockdsl.gpu.ir.thread_ops import TmaBoxes
from blockdsl.gpu.layouts.shared import LONGEST_ROW
from blockdsl.gpu.tma.polynomials import Polynomial, expand_polynomial, pointer_root
from blockdsl.gpu.tma.tensor_map import ALIGNMENT
from blockdsl.ir import dtypes
from blockdsl.ir.dtypes import pointee
from blockdsl.ir.ops import Op
from blockdsl.ir.uop import Type, UOp

SHORTEST_ROW = 32  # bytes, with a swizzle
FEWEST_ROWS, MOST_ROWS = 8, 256  # in a box
_NOT_THROUGH_TMA = (".cv", ".cs", ".wt")  # TMA uses the second-level cache in the ordinary way

Multiples = tuple[tuple[Polynomial, int], ...]  # each must be a multiple of its power of two


class Tile(NamedTuple):
    """An access to rows that run along the axis `inner`, `stride` elements apart, from `origin`.

    It is wholly masked off unless `wanted` is true. It stands for the access only if the launch
    finds that `multiples` hold, and that none of `not_negative` is negative.
    """

    storing: bool
    block: Type
    inner: int
    outer: int
    origin: UOp
    stride: UOp
    limits: tuple[Limit, ...]
    wanted: UOp
    starts_whole: bool  # whether each row is known to start at a multiple of 16 bytes
    clips_whole: bool  # whether the mask is known not to change within 16 bytes
    multiples: Multiples = ()
    not_negative: tuple[Polynomial, ...] = ()

    @property
    def root(self) -> UOp:
        return pointer_root(self.origin)

    @property
    def unit(self) -> int:
        """The elements in 16 bytes."""
        return ALIGNMENT // self.block.dtype.itemsize

    @property
    def box(self) -> tuple[int, int]:
        return _box(self.block, self.inner)

    def limits_on(self, axis: int) -> list[Limit]:
        return [limit for limit in self.limits if limit.axis == axis]


def as_tile(access: UOp, pointer: UOp, mask: UOp, context: Context) -> Tile | None:
    """Return the tile that the load or store would access with these operands, or None."""
    addresses, block = context.addresses, Type(pointee(pointer.dtype), pointer.shape)
    axes = [axis for axis, size in enumerate(block.shape) if size > 1]
    if len(axes) != 2 or block.dtype is dtypes.u1:
        return None
    if access.arg.cache in _NOT_THROUGH_TMA or access.arg.volatile or access.arg.cold:
        return None
    affine, (limits, wanted, rest, guard) = addresses.affine(pointer), addresses.limits(mask)
    if affine is None or not affine.guard.is_const(True) or not rest.is_const(True):
        return None
    if not all(_is_promised(test, affine.origin, block) for test in conjuncts(guard)):
        return None
    outer, inner = sorted(axes, key=lambda axis: affine.strides[axis].is_const(1))
    itemsize = block.dtype.itemsize
    if block.shape[inner] * itemsize < SHORTEST_ROW or block.shape[outer] < FEWEST_ROWS:
        return None
    if not affine.strides[inner].is_const(1):
        return None
    if any(limit.axis not in axes or limit.step != 1 for limit in limits):
        return None
    starts_whole = addresses.axis_info(pointer).divisibility[inner] >= ALIGNMENT
    clips_whole = addresses.axis_info(mask).constancy[inner] * itemsize >= ALIGNMENT
    place = (inner, outer, affine.origin, affine.strides[outer])
    return Tile(access.op is Op.STORE, block, *place, limits, wanted, starts_whole, clips_whole)


def _is_promised(test: UOp, origin: UOp, block: Type) -> bool:
    """Return whether a test in a mask's guard is true, or says only that an offset does not wrap.

    The language gives true values to the comparisons of a sum that feeds the pointer.
    """
    if test.op is not Op.CMPLE or test.src[1].op is not Op.CONST:
        return test.is_const(True)
    (first, highest), offset = test.src, expand_polynomial(origin)
    if highest.arg < first.dtype.max - max(block.shape) or offset is None:
        return False
    compared = expand_polynomial(first)
    return compared is not None and compared.parts <= offset.parts


def fills_with_zeros(load: UOp) -> bool:
    """Return whether the load's masked-off elements are +0, as an async copy makes them."""
    mask, other = load.operands("mask", "other")
    return mask.is_const(True) or (other.is_const(0) and math.copysign(1, other.arg) > 0)


def _box(block: Type, inner: int) -> tuple[int, int]:
    rows = math.prod(block.shape) // block.shape[inner]
    return min(block.shape[inner], LONGEST_ROW // block.dtype.itemsize), min(rows, MOST_ROWS)


def tma_boxes(block: Type, tile: TmaTile) -> TmaBoxes:
    """Return the boxes that TMA copies to cover `block` in shared memory, panel by panel."""
    width, height = _box(block, tile.inner)
    columns = block.shape[tile.inner]
    rows = math.prod(block.shape) // columns
    corners = itertools.product(range(0, columns, width), range(0, rows, height))
    size = width * height * block.dtype.itemsize
    return TmaBoxes(tuple((at * size, place) for at, place in enumerate(corners)))
