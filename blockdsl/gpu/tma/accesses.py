"""Finds the loads and stores that TMA can do: affine tiles whose masks bound each axis.

A TMA load or store moves a box of a tensor between global and shared memory, at the request of one
thread. inference.py works out the tensor map and the box's coordinates.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

from blockdsl.analysis.aliasing import base_pointer, may_alias
from blockdsl.analysis.masks import Limit
from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.async_ops import TmaTile
from blockdsl.gpu.ir.thread_ops import TmaBoxes
from blockdsl.gpu.layouts.shared import LONGEST_ROW
from blockdsl.gpu.tma import inference
from blockdsl.gpu.tma.fallback import Fallback
from blockdsl.gpu.tma.polynomials import Polynomial, expand_polynomial
from blockdsl.gpu.tma.tensor_map import ALIGNMENT, LARGEST_SIZE, TensorMapSpec
from blockdsl.ir import dtypes
from blockdsl.ir.declaration import GLOBAL
from blockdsl.ir.dtypes import pointee
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.traverse import all_effects
from blockdsl.ir.uop import Program, Type, UOp

SHORTEST_ROW = 32  # bytes, with a swizzle
FEWEST_ROWS, MOST_ROWS = 8, 256  # in a box
MOST_BATCHES = 3  # a map has at most 5 dimensions
_NOT_THROUGH_TMA = (".cv", ".cs", ".wt")  # TMA uses the second-level cache in the ordinary way


class TmaAccess(NamedTuple):
    """A load or store as TMA does it.

    The tile is at `coordinates` if `wanted` is true, and is otherwise wholly masked off. There is a
    `fallback` if a coordinate could be negative where the mask does not clip it.
    """

    tile: TmaTile
    wanted: UOp
    coordinates: tuple[UOp, ...]
    fallback: Fallback | None

    def replaced(self, new: Mapping[UOp, UOp]) -> TmaAccess:
        return self._replace(coordinates=tuple(new.get(x, x) for x in self.coordinates))


class _Tile(NamedTuple):
    """An access to rows that run along the axis `inner`, `stride` elements apart."""

    root: UOp
    block: Type
    inner: int
    outer: int
    offset: Polynomial  # of its first element from `root`
    stride: Polynomial
    limits: tuple[Limit, ...]
    wanted: UOp
    in_kernel: tuple[UOp, UOp]  # the scalars that compute its first address and its stride

    def axis(self, axis: int) -> inference.Axis | None:
        limits = [limit for limit in self.limits if limit.axis == axis]
        return inference.clipped_axis(limits, self.block.shape[axis])


def _as_tile(access: UOp, context: Context) -> _Tile | None:
    (pointer, mask), addresses = access.operands("pointer", "mask"), context.addresses
    block, root = Type(pointee(pointer.dtype), pointer.shape), base_pointer(pointer)
    if (
        root is None
        or (access.op, root) not in context.tma_candidates
        or root.arg.divisor % ALIGNMENT
    ):
        return None
    if access.arg.cache in _NOT_THROUGH_TMA:
        return None
    axes = [axis for axis, size in enumerate(block.shape) if size > 1]
    if len(axes) != 2 or block.dtype is dtypes.u1:
        return None
    affine, (limits, wanted, rest, guard) = addresses.affine(pointer), addresses.limits(mask)
    if affine is None or not all(fact.is_const(True) for fact in (affine.guard, guard, rest)):
        return None
    outer, inner = sorted(axes, key=lambda axis: affine.strides[axis].is_const(1))
    if block.shape[inner] * block.dtype.itemsize < SHORTEST_ROW or block.shape[outer] < FEWEST_ROWS:
        return None
    if not affine.strides[inner].is_const(1) or any(limit.axis not in axes for limit in limits):
        return None
    in_kernel = affine.origin, affine.strides[outer]
    offset, stride = map(expand_polynomial, in_kernel)
    if offset is None or stride is None or stride.varying.terms:
        return None
    return _Tile(root, block, inner, outer, offset, stride, limits, wanted, in_kernel)


def _is_aligned(store: UOp, tile: _Tile, columns: inference.Axis, context: Context) -> bool:
    """Return whether a store's rows certainly begin, and are clipped, at multiples of 16 bytes."""
    pointer, mask = map(context.addresses.axis_info, store.operands("pointer", "mask"))
    clips_whole = mask.constancy[tile.inner] * tile.block.dtype.itemsize >= ALIGNMENT
    starts_whole = pointer.divisibility[tile.inner] >= ALIGNMENT
    return starts_whole and (clips_whole or columns.size == tile.stride)


def match_tma_access(access: UOp, context: Context) -> TmaAccess | None:
    """Return the TMA form of `access` and add its tensor map to `context`, or return None.

    A load may leave its alignment for the launch to check. A store is not worth that risk, since
    the whole kernel falls back.
    """
    tile = _as_tile(access, context) if context.tma_candidates else None
    if tile is None:
        return None
    columns, rows = tile.axis(tile.inner), tile.axis(tile.outer)
    if columns is None or rows is None:
        return None
    shape, itemsize, storing = tile.block.shape, tile.block.dtype.itemsize, access.op is Op.STORE
    rest = tile.offset - columns.start - rows.start * tile.stride
    batches, unit = inference.batches(rest), ALIGNMENT // itemsize
    strides = (tile.stride, *(batch.stride for batch in batches))
    if len(batches) > MOST_BATCHES or any(_is_never_aligned(stride, unit) for stride in strides):
        return None
    starts = [axis.start for axis in (columns, rows) if not axis.may_be_negative]
    signs = inference.signs(starts + [x.start for x in batches], tile.wanted, context.counters)
    aligned = inference.alignments(columns, unit)
    column = inference.narrowed(columns, shape[tile.inner], storing=storing)
    row = inference.narrowed(rows, shape[tile.outer], storing=storing)
    if signs is None or aligned is None or column is None or row is None:
        return None
    if storing and (aligned or not _is_aligned(access, tile, columns, context)):
        return None
    context.tensor_maps.append(
        TensorMapSpec(
            argument=tile.root.arg.position,
            itemsize=itemsize,
            offset=rest.fixed.formula(),
            sizes=(columns.size.formula(), rows.size.formula()),
            strides=tuple(stride.formula() for stride in strides),
            box=_box(tile.block, tile.inner),
            aligned=tuple(each.formula() for each in aligned),
            not_negative=tuple(each.formula() for each in signs.at_launch),
        )
    )
    if not storing:  # an unwanted tile is still loaded, from outside the tensor, to get its zeros
        row = tile.wanted.where(row, LARGEST_SIZE)
    coordinates = (column, row, *(batch.start.node(dtypes.i32) for batch in batches))
    simplify, fallback = context.addresses.simplify, None
    if not (needed := simplify(~signs.in_kernel)).is_const(False):
        where = (tile.block, tile.inner, *tile.in_kernel, tile.limits)
        fallback = Fallback.of(needed, *where, context.threads)
    mapped = TmaTile(len(context.tensor_maps) - 1, tile.inner)
    return TmaAccess(mapped, tile.wanted, tuple(map(simplify, coordinates)), fallback)


def _is_never_aligned(stride: Polynomial, unit: int) -> bool:
    """Return whether `stride` is a constant that no map may have: every launch would fall back."""
    if any(term.arguments for term in stride.terms):
        return False
    value = sum(term.factor for term in stride.terms)
    return value <= 0 or value % unit != 0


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
    return TmaBoxes(tile.tensor_map, tuple((at * size, place) for at, place in enumerate(corners)))


def fills_with_zeros(load: UOp) -> bool:
    """Return whether the load's masked-off elements are +0, as an async copy makes them."""
    mask, other = load.operands("mask", "other")
    return mask.is_const(True) or (other.is_const(0) and math.copysign(1, other.arg) > 0)


def orders_memory(effect: UOp) -> bool:
    """Return whether `effect` may order accesses other than its own, as a barrier does."""
    if effect.op is Op.ATOMIC:
        return bool(effect.arg.ordering != "relaxed")
    volatile = effect.op is Op.LOAD and effect.arg.fetches_anew
    return volatile or effect.op is Op.BARRIER or effect.op is Op.CUSTOM_EFFECT


def find_tma_candidates(program: Program, context: Context) -> Program:
    """Record in `context` the accesses that conflict with no other, since TMA is not ordered."""
    effects = list(all_effects(program.body))
    if not (context.chip.tma and context.options.tma) or any(map(orders_memory, effects)):
        return program
    context.counters.update(loop.body.args[0] for loop in effects if loop.op is Op.FOR)
    accesses = [effect for effect in effects if effect.op in Group.MEMORY]
    kinds = {(each.op, base_pointer(each.operand("pointer"))): each for each in accesses}
    for (op, root), access in kinds.items():
        rivals = [x for x in accesses if GLOBAL in op.writes or GLOBAL in x.op.writes]
        pointers = [rival.operand("pointer") for rival in rivals if rival is not access]
        if root is not None and not any(may_alias(access.operand("pointer"), x) for x in pointers):
            context.tma_candidates.add((op, root))
    return program
