"""The rules of `assign_layouts` for dots, and for the shared memory that holds their operands.

Here each multibuffer gets its shared layout, and each operand of a wgmma its memory space.
"""

from __future__ import annotations

from blockdsl.gpu.ir.async_ops import AsyncOp
from blockdsl.gpu.ir.layout_ops import (
    LayoutOp,
    LocalAlloc,
    MmaPlan,
    WgmmaPlan,
    laid_out,
)
from blockdsl.gpu.ir.layout_rules import in_shared_memory
from blockdsl.gpu.ir.thread_ops import MatrixDescriptor
from blockdsl.gpu.layouts.anchors import Anchors
from blockdsl.gpu.layouts.coalescing import plan_global_access
from blockdsl.gpu.layouts.conversion import DOT_OPERAND
from blockdsl.gpu.layouts.linear import Bases, Layout, bits, selecting
from blockdsl.gpu.layouts.mma import promotion_depth
from blockdsl.gpu.layouts.rematerialize import Rematerializer
from blockdsl.gpu.layouts.shared import (
    CANONICAL_ALIGNMENT,
    SharedLayout,
    canonical_layout,
    choose_shared_layout,
    plan_shared_access,
)
from blockdsl.gpu.layouts.views import before_casts
from blockdsl.gpu.pipeline.wgmma import WgmmaOperand, matrix_descriptor, plan_wgmma
from blockdsl.ir.ops import Op
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.traverse import Schedule
from blockdsl.ir.uop import VOID, UOp

Effects = list[UOp]
operand_rules = Rules[Effects]()


class OperandAssignment(Rematerializer):
    """What the rules share. A rule returns the laid-out effects that stand for its node."""

    def __init__(self, anchors: Anchors, schedule: Schedule) -> None:
        super().__init__(anchors)
        self.schedule = schedule

    def define(self, old: UOp, new: UOp) -> Effects:
        """Make `new` the value of `old`, and return the effects that stand in its place."""
        self.defined[old] = new
        return [new] if new.is_effect else []

    def local_alloc(
        self, block: UOp, shared: SharedLayout, purpose: str, alignment: int, *, eager: bool = False
    ) -> UOp:
        """Return the memory descriptor of a new buffer that holds `block`."""
        store = plan_shared_access(self.anchors[block], shared, self.context.chip, storing=True)
        arg = LocalAlloc(store, purpose, alignment, eager)
        return UOp(LayoutOp.LOCAL_ALLOC, laid_out(block, shared), (self.anchored(block),), arg)

    def memory_descriptor(self, block: UOp) -> UOp | None:
        """Return the memory descriptor of `block`, if it lies in a multibuffer."""
        value = self.defined.get(block)
        return value if value and in_shared_memory(value) else None


@operand_rules.rule(Pat(Op.DOT, "a", "b", "acc"))
def _dot(state: OperandAssignment, dot: UOp, a: UOp, b: UOp, acc: UOp) -> Effects:
    layouts = state.anchors.mma_layouts[dot]
    src = (
        state.get(a, layouts.a, dot_operand=True),
        state.get(b, layouts.b, dot_operand=True),
        state.get(acc, layouts.c),
    )
    # It promotes after every instruction: a longer partial sum would take a second accumulator.
    plan = MmaPlan(layouts, promoted=promotion_depth(dot, state.context.chip) is not None)
    return state.define(dot, UOp(LayoutOp.DOT, laid_out(dot, layouts.c.compact()), src, plan))


def _reader_layout(anchors: Anchors, buffer: UOp) -> Layout | None:
    """Return the layout in which a dot will read the blocks of a multibuffer."""
    for dot, layouts in anchors.mma_layouts.items():
        for operand, wanted in zip(dot.src, (layouts.a, layouts.b)):
            block, layout = before_casts(operand, wanted)
            if dot.op is Op.DOT and block.op is AsyncOp.LOCAL_LOAD and block.src[0] is buffer:
                return layout.with_registers(filter(None, layout.registers))
    return None


@operand_rules.rule(Pat(AsyncOp.MULTIBUFFER))
def _multibuffer(state: OperandAssignment, buffer: UOp) -> Effects:
    """Swizzle the slots for the copy that fills them and the dot that reads them."""
    anchors, block = state.anchors, buffer.arg.block
    if buffer.arg.inner is not None:
        shared = canonical_layout(block, buffer.arg.inner)
    else:
        copy = anchors.async_copies[buffer]
        writer = anchors.access_layout(copy)
        reader = _reader_layout(anchors, buffer) or writer
        copied, chip = anchors.patterns[copy].vector_in(writer), state.context.chip
        shared, _, _ = choose_shared_layout(writer, reader, block.dtype.itemsize, chip, copied)
    arg = buffer.arg._replace(block=block._replace(layout=shared))
    return state.define(buffer, UOp(buffer.op, buffer.type, (), arg))


@operand_rules.rule(Pat(AsyncOp.ASYNC_COPY, "buffer", "slot", "pointer", "mask"))
def _async_copy(
    state: OperandAssignment, copy: UOp, buffer: UOp, slot: UOp, pointer: UOp, mask: UOp
) -> Effects:
    layout = state.anchors.access_layout(copy)
    plan, strides = plan_global_access(copy, pointer, copy.arg, layout, state.context)
    place = state.scalar(buffer), state.scalar(slot)
    pointers, distances = state.get(pointer, plan.pointers), list(map(state.scalar, strides))
    src = (*place, pointers, state.get(mask, plan.masks), *distances)
    return [UOp(LayoutOp.ASYNC_COPY, VOID, src, plan)]


@operand_rules.rule(Pat(AsyncOp.LOCAL_LOAD))
def _slot(state: OperandAssignment, load: UOp) -> Effects:
    """Leave the block in shared memory. Each user loads it in the layout that it wants."""
    buffer, slot = map(state.scalar, load.src)
    return state.define(load, UOp(LayoutOp.MEMDESC_INDEX, buffer.arg.block, (buffer, slot)))


@operand_rules.rule(Pat(AsyncOp.LOCAL_STORE, "block"))
def _local_store(state: OperandAssignment, store: UOp, block: UOp) -> Effects:
    shared = canonical_layout(block.type, store.arg)
    stored = state.local_alloc(block, shared, "a block to store", CANONICAL_ALIGNMENT)
    return state.define(store, UOp(LayoutOp.MEMDESC_ADDRESS, store.type, (stored,)))


def _shared_operand(
    state: OperandAssignment, operand: UOp, k_axis: int
) -> tuple[UOp, tuple[MatrixDescriptor, Bases]]:
    """Return a wgmma operand in shared memory, its matrix descriptor, and each index bit's offset.

    It stays in its multibuffer if wgmma can read it there. Otherwise it is stored in the canonical
    layout that costs least.
    """
    block, index, across, k = WgmmaOperand.of(operand, k_axis)
    stored, chip = state.memory_descriptor(block), state.context.chip
    if stored is None or not matrix_descriptor(stored.type.layout, across, k):

        def cost(shared: SharedLayout) -> int:
            store = plan_shared_access(state.anchors[block], shared, chip, storing=True)
            return store.cost(shared, chip)

        itemsize = operand.dtype.itemsize
        both = [SharedLayout.canonical(*axes, itemsize) for axes in ((k, across), (across, k))]
        best = min((each for each in both if matrix_descriptor(each, across, k)), key=cost)
        stored = state.local_alloc(block, best, DOT_OPERAND, CANONICAL_ALIGNMENT, eager=True)
    shared = stored.type.layout
    descriptor = matrix_descriptor(shared, across, k)
    assert descriptor is not None
    if block.shape != operand.shape or index != bits(len(index)):
        viewed = shared._replace(order=tuple(map(selecting(index), shared.order)))
        stored = UOp(LayoutOp.MEMDESC_VIEW, laid_out(operand, viewed), (stored,))
    return stored, (descriptor, tuple(map(shared.offset, index)))


@operand_rules.rule(Pat(AsyncOp.ASYNC_DOT, "a", "b", "acc"))
def _async_dot(state: OperandAssignment, dot: UOp, a: UOp, b: UOp, acc: UOp) -> Effects:
    """Take `a` from registers, unless it is loop-invariant or wgmma can read its multibuffer."""
    layouts, region_of = state.anchors.mma_layouts[dot], state.schedule.region_of
    operand = WgmmaOperand.of(a, 1)
    block = operand.block
    readable = state.memory_descriptor(block) and operand.reads(block.src[0].arg.inner)
    if readable or region_of[block] is not region_of[dot]:
        left, left_plan = _shared_operand(state, a, 1)
    else:
        left, left_plan = state.get(a, layouts.a, dot_operand=True), None
    right, right_plan = _shared_operand(state, b, 0)
    src = (left, right, state.get(acc, layouts.c))
    plan = WgmmaPlan(layouts, plan_wgmma(dot, layouts, state.context, left_plan, right_plan))
    return state.define(dot, UOp(LayoutOp.ASYNC_DOT, laid_out(dot, layouts.c.compact()), src, plan))


@operand_rules.rule(Pat(AsyncOp.DOT_WAIT, "dot"))
def _dot_wait(state: OperandAssignment, wait: UOp, dot: UOp) -> Effects:
    type = laid_out(wait, state.anchors[dot])
    return state.define(wait, UOp(wait.op, type, (state.anchored(dot),), wait.arg))
