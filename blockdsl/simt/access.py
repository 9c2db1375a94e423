"""Loads, stores and atomics: the layouts that suit them, and the vectors that a layout allows."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from blockdsl.ir.dtypes import pointee
from blockdsl.ir.ops import Access, Group, Op
from blockdsl.ir.uop import UOp
from blockdsl.simt.context import Context
from blockdsl.simt.layout import Bases, Layout, axis_bits, log2
from blockdsl.simt.ops import Global, Reach
from blockdsl.simt.registers import Fragment

COALESCED_BYTES = 64  # in a row, from one instruction of a warp: more gains little


class Pattern(NamedTuple):
    """Index bits, those that are nearest in memory first.

    The first `contiguous` count consecutive elements, and the first `vector` can be one access.
    """

    order: Bases
    contiguous: int
    vector: int
    itemsize: int

    def vector_in(self, layout: Layout) -> Bases:
        return tuple(itertools.takewhile(layout.registers.__contains__, self.order[: self.vector]))

    def quality(self, layout: Layout) -> tuple[int, int]:
        """The bytes of a thread's access, and the consecutive bytes of its warp's."""
        vector = self.vector_in(layout)
        together = (*vector, *layout.lanes).__contains__
        run = tuple(itertools.takewhile(together, self.order[: self.contiguous]))
        return self.itemsize << len(vector), min(self.itemsize << len(run), COALESCED_BYTES)


def access_pattern(node: UOp, context: Context) -> Pattern:
    pointer, mask = node.src[:2]
    itemsize, shape = pointee(pointer.dtype).itemsize, pointer.shape
    if pointer.numel == 1:
        return Pattern((), 0, 0, itemsize)
    facts = context.addresses.alignment(pointer)
    axes = [axis for axis in reversed(range(len(shape))) if shape[axis] > 1]
    axes.sort(key=lambda axis: -facts.contiguity[axis])
    inner = axes[0]
    widest = context.chip.vector_bytes
    if node.op is Op.ATOMIC:
        vectors = dict(context.chip.atomic_bytes) if node.arg.kind == "add" else {}
        widest = vectors.get(pointee(pointer.dtype), itemsize)
    contiguous = min(facts.contiguity[inner], shape[inner])
    aligned = max(1, min(facts.divisibility[inner], widest) // itemsize)
    vector = min(contiguous, aligned, context.addresses.alignment(mask).constancy[inner])
    order = tuple(bit for axis in axes for bit in axis_bits(shape, axis))
    return Pattern(order, log2(contiguous), log2(vector), itemsize)


class Plan(NamedTuple):
    """The instructions of one access in one layout.

    `values` has the registers in their order, `masks` one register for each vector, and `pointers`
    one for each address that is not another plus a constant.
    """

    values: Layout
    masks: Layout
    pointers: Layout
    arg: Global

    def spread(self, pointers: UOp) -> UOp:
        """From the layout `pointers` to one for each vector."""
        return Fragment(pointers, self.pointers).renamed(self.masks)


def plan_access(
    node: UOp, pointer: UOp, pattern: Pattern, layout: Layout, context: Context
) -> Plan:
    layout = layout.compact()
    vector = pattern.vector_in(layout)
    masks = layout.with_registers(base for base in layout.registers if base not in vector)
    distances = _constant_distances(pointer, masks.registers, context)
    offsets = [0]
    for base in masks.registers:
        offsets += [offset + distances.get(base, 0) * pattern.itemsize for offset in offsets]
    root = context.addresses.root(pointer)
    replicated = node.op is Op.LOAD and bool(layout.replicas)
    reach = Reach(None if root is None else root.arg.overlap, layout, replicated)
    return Plan(
        layout.with_registers(vector + masks.registers),
        masks,
        masks.with_registers(base for base in masks.registers if base not in distances),
        Global(tuple(offsets), node.arg if node.op in Group.MEMORY else Access(), reach),
    )


def _constant_distances(pointer: UOp, bases: Bases, context: Context) -> dict[int, int]:
    """How many elements each of these index bits moves the pointer by, where that is known."""
    distances = {}
    for axis, size in enumerate(pointer.shape):
        own = [(at, bit) for at, bit in enumerate(axis_bits(pointer.shape, axis)) if bit in bases]
        line = context.addresses.along(pointer, axis) if own else None
        if line is not None and line.guard.is_const(True) and line.strides[0].op is Op.CONST:
            stride = line.strides[0].arg
            if abs(stride) * size * pointer.dtype.itemsize < 1 << 23:  # it fits in an instruction
                distances.update({bit: stride << at for at, bit in own})
    return distances
