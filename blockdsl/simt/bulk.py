"""Finds the accesses that can be bulk copies: an affine tile whose mask bounds each axis.

The copy engine clips a box to the tensor, so a mask must become a tensor's size and a coordinate.
For `offset + i` between 0 and `size`, those are the obvious ones. For an upper bound alone, which
may be any run-time value, the tensor is as large as the tile and the coordinate slides the box off
its end: to keep 5 of 64 rows, the box starts at row 59. recipes.py says how the address is made up.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

from blockdsl.ir import dtypes
from blockdsl.ir.dtypes import pointee
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.traverse import all_effects
from blockdsl.ir.uop import Program, Type, UOp, const
from blockdsl.passes.address import Limit, may_alias
from blockdsl.passes.ranges import range_of
from blockdsl.simt.context import Context
from blockdsl.simt.layout import log2
from blockdsl.simt.ops import Boxes
from blockdsl.simt.recipes import (
    HEADROOM,
    LARGEST_SIZE,
    LOWEST_BASE,
    STEP,
    STEPS,
    MapRecipe,
    Polynomial,
    Size,
    multiple_if,
    polynomial,
)
from blockdsl.simt.tile_ops import Window
from blockdsl.simt.tiles import LONGEST_ROW

SHORTEST_ROW = 32  # bytes, with a swizzle
FEWEST_ROWS, MOST_ROWS = 8, 256  # in a box


class Transfer(NamedTuple):
    """The tile is at `coordinates` if `wanted`, and otherwise wholly masked off."""

    window: Window
    wanted: UOp
    coordinates: tuple[UOp, UOp, UOp]


class _Clipping(NamedTuple):
    """One axis of a tensor, the box's place on it, and what a launch must find to be aligned."""

    size: Size
    coordinate: UOp
    conditions: list[Polynomial]


def _slid(limits: list[Limit], size: int, unit: int) -> _Clipping | None:
    """For upper limits alone. The coordinate is a multiple of `unit`; the size has the rest."""
    gaps = [polynomial(limit.bound - limit.origin + (not limit.strict), unit) for limit in limits]
    kept = functools.reduce(
        UOp.minimum, [each.cut(size) for each in limits], const(size, dtypes.i32)
    )
    if unit > 1 and any(limit.step != 1 for limit in limits):
        return None
    if unit == 1 or all(gap == Polynomial() for gap in gaps):
        return _Clipping(Size(size), size - kept, [])
    if len(gaps) > 1 or gaps[0] is None:
        return None
    coordinate = kept.eq(0).where(size + unit, (size + unit - 1 - kept) & -unit)
    return _Clipping(Size(size, gaps[0], unit), coordinate, [])


def _clipped(limits: list[Limit], size: int, unit: int, storing: bool) -> _Clipping | None:
    if all(limit.upper for limit in limits):
        return _slid(limits, size, unit)
    if sorted(limit.upper for limit in limits) != [False, True]:
        return None
    lower, upper = sorted(limits, key=lambda limit: limit.upper)
    origin = upper.origin
    plain = all(each.strict and each.step == 1 and each.origin is origin for each in limits)
    extent, conditions = polynomial(upper.bound), multiple_if(origin, unit)
    if not plain or not lower.bound.is_const(0) or extent is None or conditions is None:
        return None
    if storing and range_of(origin).low < 0:  # the coordinate of a store may not be negative
        if range_of(origin).divisor % size:
            return None
        origin = origin.lt(0).where(LARGEST_SIZE, origin)
    coordinate = origin.maximum(-size).minimum(LARGEST_SIZE).cast(dtypes.i32)
    return _Clipping(Size(0, extent), coordinate, conditions)


def find_transfer(access: UOp, context: Context) -> Transfer | None:
    """If the access can be a bulk copy, say how, and add its tensor map to `context`.

    A load may leave its alignment for the launch to check. A store is not worth that risk, since
    the whole kernel falls back; and it is trusted to clip only at whole steps.
    """
    (pointer, mask), addresses = access.src[:2], context.addresses
    if not context.unordered:
        return None
    block, storing = Type(pointee(pointer.dtype), pointer.shape), access.op is Op.STORE
    shape, unit = block.shape, STEP // block.dtype.itemsize
    axes, root = [axis for axis, size in enumerate(shape) if size > 1], addresses.root(pointer)
    if root is None or (access.op, root) not in context.unordered or root.arg.divisor % STEP:
        return None
    if len(axes) != 2 or block.dtype is dtypes.u1:
        return None
    affine, (limits, wanted, rest, guard) = addresses.affine(pointer), addresses.limits(mask)
    if affine is None or not all(fact.is_const(True) for fact in (affine.guard, guard, rest)):
        return None
    outer, inner = sorted(axes, key=lambda axis: affine.strides[axis].is_const(1))
    large = shape[inner] * block.dtype.itemsize >= SHORTEST_ROW and shape[outer] >= FEWEST_ROWS
    if (
        not large
        or not affine.strides[inner].is_const(1)
        or any(x.axis not in axes for x in limits)
    ):
        return None
    aligned = addresses.alignment(pointer).divisibility[inner] >= STEP
    conditions = [] if aligned else multiple_if(affine.origin, unit)
    stride = polynomial(affine.strides[outer])
    along = _clipped([x for x in limits if x.axis == inner], shape[inner], unit, storing)
    down = _clipped([x for x in limits if x.axis == outer], shape[outer], 1, storing)
    if conditions is None or stride is None or along is None or down is None:
        return None
    whole_steps = addresses.alignment(mask).constancy[inner] >= unit or along.size == Size(
        0, stride
    )
    if storing and not (aligned and whole_steps and not along.conditions):
        return None
    sizes, checks = (along.size, down.size), tuple(dict.fromkeys(conditions + along.conditions))
    recipe = MapRecipe(
        root.arg.position, block.dtype.itemsize, sizes, stride, _box(block, inner), checks
    )
    context.tensor_maps.append(recipe)
    column, row = along.coordinate, down.coordinate
    corner = affine.origin.index(-(row.cast(dtypes.i64) * affine.strides[outer])).index(-column)
    column, row, step = map(addresses.simplify, (column, row, _steps_to(corner, root)))
    return Transfer(Window(len(context.tensor_maps) - 1, inner), wanted, (column, row, step))


def _steps_to(corner: UOp, root: UOp) -> UOp:
    """The third coordinate. For a tile that is wholly masked off it is any that is not negative."""
    base = (root.bitcast(dtypes.i64) - HEADROOM).maximum(LOWEST_BASE)
    return ((corner.bitcast(dtypes.i64) - base) >> log2(STEP)).cast(dtypes.i32) & STEPS - 1


def _box(block: Type, inner: int) -> tuple[int, int]:
    rows = math.prod(block.shape) // block.shape[inner]
    return min(block.shape[inner], LONGEST_ROW // block.dtype.itemsize), min(rows, MOST_ROWS)


def boxes(block: Type, window: Window) -> Boxes:
    """The copies that fill a standard tile, panel by panel."""
    width, height = _box(block, window.inner)
    columns = block.shape[window.inner]
    rows = math.prod(block.shape) // columns
    corners = itertools.product(range(0, columns, width), range(0, rows, height))
    size = width * height * block.dtype.itemsize
    return Boxes(
        window.tensor_map, tuple((at * size, (*corner, 0)) for at, corner in enumerate(corners))
    )


def fills_with_zeros(load: UOp) -> bool:
    """Whether its masked-off elements are what a copy makes them."""
    _, mask, other = load.src
    return mask.is_const(True) or (other.is_const(0) and math.copysign(1, other.arg) > 0)


def orders_memory(effect: UOp) -> bool:
    """Whether an effect may make promises about accesses other than its own."""
    if effect.op is Op.ATOMIC:
        return bool(effect.arg.ordering != "relaxed")
    volatile = effect.op is Op.LOAD and effect.arg.volatile
    return volatile or effect.op is Op.BARRIER or effect.op is Op.CUSTOM_EFFECT


def find_unordered(program: Program, context: Context) -> Program:
    """Bulk copies are in no order with other accesses, so none may conflict with one."""
    effects = list(all_effects(program.body))
    if not (context.chip.bulk_copy and context.options.tma) or any(map(orders_memory, effects)):
        return program
    accesses = [effect for effect in effects if effect.op in Group.MEMORY]
    kinds = {(each.op, context.addresses.root(each.src[0])): each for each in accesses}
    for (op, root), access in kinds.items():
        rivals = [each for each in accesses if op is not Op.LOAD or each.op is not Op.LOAD]
        conflicts = (
            each is not access and may_alias(access.src[0], each.src[0]) for each in rivals
        )
        if root is not None and not any(conflicts):
            context.unordered.add((op, root))
    return program
