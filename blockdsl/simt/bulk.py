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
from blockdsl.ir.traverse import all_effects, toposort
from blockdsl.ir.uop import VOID, Program, Type, UOp, const
from blockdsl.passes.address import Limit, may_alias
from blockdsl.passes.ranges import range_of
from blockdsl.simt.context import Context
from blockdsl.simt.ops import Boxes
from blockdsl.simt.recipes import HEADROOM, LOWEST_BASE, STEP, STEPS, MapRecipe, Polynomial
from blockdsl.simt.registers import warp_start
from blockdsl.simt.tile_ops import TileOp, Window
from blockdsl.simt.tiles import LONGEST_ROW

SHORTEST_ROW = 32  # bytes, with a swizzle
FEWEST_ROWS, MOST_ROWS = 8, 256  # in a box
STORED_BYTES = range(
    4 << 10, (64 << 10) + 1
)  # a smaller tile gains nothing, a larger is in the way
POLYNOMIAL_NODES = 32


class Transfer(NamedTuple):
    """The tile is at `coordinates` if `wanted`, and otherwise wholly masked off."""

    window: Window
    wanted: UOp
    coordinates: tuple[UOp, UOp, UOp]


def _polynomial(value: UOp) -> Polynomial | None:
    """`value` in terms of the arguments alone."""
    nodes = toposort([value], lambda node: () if node.is_effect else node.src)
    terms: dict[UOp, tuple[tuple[int, tuple[int, ...]], ...]] = {}
    for node in nodes:
        parts = [terms[source] for source in node.src if source in terms]
        if len(nodes) > POLYNOMIAL_NODES or node.dtype not in (dtypes.i32, dtypes.i64):
            return None
        if node.op is Op.CONST:
            terms[node] = ((node.arg, ()),)
        elif node.op is Op.PARAM:
            terms[node] = ((1, (node.arg.position,)),)
        elif node.op is Op.HINT or (node.op is Op.CAST and node.dtype is dtypes.i64):
            terms[node] = parts[0]
        elif node.op is Op.ADD:
            terms[node] = parts[0] + parts[1]
        elif node.op is Op.SUB:
            terms[node] = parts[0] + tuple((-factor, places) for factor, places in parts[1])
        elif node.op is Op.SHL and node.src[1].op is Op.CONST and 0 <= node.src[1].arg < 32:
            terms[node] = tuple((factor << node.src[1].arg, places) for factor, places in parts[0])
        elif node.op is Op.MUL and len(parts[0]) * len(parts[1]) <= POLYNOMIAL_NODES:
            terms[node] = tuple((a * b, p + q) for (a, p), (b, q) in itertools.product(*parts))
        else:
            return None
    return Polynomial(terms[value])


def _clipped(limits: list[Limit], size: int, storing: bool) -> tuple[Polynomial, UOp] | None:
    """A tensor's size along one axis, and the coordinate at which it clips as `limits` do."""
    if all(limit.upper for limit in limits):
        cuts = [limit.cut(size) for limit in limits]
        return Polynomial(((size, ()),)), size - functools.reduce(
            UOp.minimum, cuts, const(size, dtypes.i32)
        )
    if sorted(limit.upper for limit in limits) != [False, True]:
        return None
    lower, upper = sorted(limits, key=lambda limit: limit.upper)
    plain = all(each.strict and each.step == 1 and each.origin is upper.origin for each in limits)
    if not plain or not lower.bound.is_const(0):
        return None
    extent = _polynomial(upper.bound)
    if extent is None or (storing and range_of(upper.origin).low < 0):
        return None
    return extent, upper.origin.maximum(-size).minimum(upper.bound).cast(dtypes.i32)


def find_transfer(access: UOp, context: Context) -> Transfer | None:
    """If the access can be a bulk copy, say how, and add its tensor map to `context`."""
    (pointer, mask), addresses = access.src[:2], context.addresses
    shape, itemsize = pointer.shape, pointee(pointer.dtype).itemsize
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    root = addresses.root(pointer)
    if not (context.chip.bulk_copy and context.options.tma) or len(axes) != 2:
        return None
    if root is None or root.arg.divisor % STEP:
        return None
    affine, (limits, wanted, rest, guard) = addresses.affine(pointer), addresses.limits(mask)
    if affine is None or not all(fact.is_const(True) for fact in (affine.guard, guard, rest)):
        return None
    outer, inner = sorted(axes, key=lambda axis: affine.strides[axis].is_const(1))
    stride = _polynomial(affine.strides[outer])
    if (
        stride is None
        or not affine.strides[inner].is_const(1)
        or shape[inner] * itemsize < SHORTEST_ROW
        or shape[outer] < FEWEST_ROWS
        or addresses.alignment(pointer).divisibility[inner] < STEP
        or any(limit.axis not in axes for limit in limits)
    ):
        return None
    along, down = (
        _clipped([each for each in limits if each.axis == axis], shape[axis], access.op is Op.STORE)
        for axis in (inner, outer)
    )
    if along is None or down is None:
        return None
    if addresses.alignment(mask).constancy[inner] * itemsize < STEP:  # a box starts aligned
        return None
    column, row = along[1], down[1]
    corner = affine.origin.index(-(row.cast(dtypes.i64) * affine.strides[outer])).index(-column)
    base = (root.bitcast(dtypes.i64) - HEADROOM).maximum(LOWEST_BASE)
    step = ((corner.bitcast(dtypes.i64) - base) >> STEP.bit_length() - 1).cast(
        dtypes.i32
    ) & STEPS - 1
    box = _box(Type(pointee(pointer.dtype), shape), inner)
    context.tensor_maps.append(
        MapRecipe(root.arg.position, itemsize, (along[0], down[0]), stride, box)
    )
    column, row, step = map(addresses.simplify, (column, row, step))
    return Transfer(Window(len(context.tensor_maps) - 1, inner), wanted, (column, row, step))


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


def orders_memory(effect: UOp) -> bool:
    """Whether an effect may make promises about accesses other than its own."""
    if effect.op is Op.ATOMIC:
        return bool(effect.arg.ordering != "relaxed")
    volatile = effect.op is Op.LOAD and effect.arg.volatile
    return volatile or effect.op is Op.BARRIER or effect.op is Op.CUSTOM_EFFECT


def is_alone(access: UOp, effects: list[UOp]) -> bool:
    """Bulk copies are in no order with other accesses, so none may conflict with one."""
    rivals = [each for each in effects if each.op in Group.MEMORY and each is not access]
    rivals = [each for each in rivals if access.op is not Op.LOAD or each.op is not Op.LOAD]
    conflicts = any(may_alias(access.src[0], each.src[0]) for each in rivals)
    return not conflicts and not any(map(orders_memory, effects))


def store_in_bulk(program: Program, context: Context) -> Program:
    """A dot's result crosses shared memory to be coalesced; from there one thread can send it."""
    effects = list(all_effects(program.body))
    if not context.chip.bulk_copy:
        return program
    replaced = {}
    for store in (effect for effect in program.body.effects if effect.op is Op.STORE):
        block = store.src[2]
        if (
            block.numel * block.dtype.itemsize in STORED_BYTES
            and any(node.op is Op.DOT for node in toposort([block]))
            and is_alone(store, effects)
            and (transfer := find_transfer(store, context))
        ):
            program.graph.location = store.loc
            src = (block, transfer.wanted & warp_start().eq(0), *transfer.coordinates)
            replaced[store] = UOp(TileOp.BULK_STORE, VOID, src, transfer.window)
    body = program.body
    return program.with_body(body.with_src(replaced.get(source, source) for source in body.src))
