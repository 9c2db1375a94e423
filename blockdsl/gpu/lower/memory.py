"""The lowering rules for accesses to global memory, and for the ops on memory descriptors."""

from __future__ import annotations

from blockdsl.gpu.ir.async_ops import AsyncOp
from blockdsl.gpu.ir.layout_ops import LayoutOp
from blockdsl.gpu.ir.registers import (
    Fragment,
    concatenate,
    do,
    restored,
    storable,
    thread_bits_are,
)
from blockdsl.gpu.ir.thread_ops import Allocation, CpAsync, ThreadOp
from blockdsl.gpu.layouts.coalescing import GlobalPlan
from blockdsl.gpu.layouts.shared import CANONICAL_ALIGNMENT
from blockdsl.gpu.lower.convert_layout import convert_layout
from blockdsl.gpu.lower.shared_memory import byte_offsets, load_shared, store_shared
from blockdsl.gpu.lower.state import Lowering, Registers
from blockdsl.gpu.tma.tiles import tma_boxes
from blockdsl.ir.dtypes import void
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.uop import VOID, Type, UOp

memory_rules = Rules[UOp]()


def _addresses(plan: GlobalPlan, pointers: UOp, strides: Registers) -> UOp:
    """Return a pointer for each vector, from the few that were computed and the strides."""
    for stride in strides:
        pointers = concatenate([pointers, pointers.index(stride)])
    layout = plan.pointers.with_registers(plan.pointers.registers + plan.strided)
    return Fragment(pointers, layout).renamed(plan.masks)


@memory_rules.rule(Pat((LayoutOp.LOAD, LayoutOp.STORE, LayoutOp.ATOMIC)))
def _global_access(lowering: Lowering, src: Registers, access: UOp) -> UOp:
    """Every replica does a plain load. Only the first does any other access."""
    plan, count = access.arg, len(src) - len(access.arg.strided)
    (pointers, masks, *values), layout = src[:count], plan.values
    plain_load = access.op is LayoutOp.LOAD and not plan.access.how.volatile
    if layout.replicas and not plain_load:
        masks &= thread_bits_are(layout.replicas)
    values = list(map(storable, values))
    type = VOID if access.dtype is void else values[0].type
    operands = (_addresses(plan, pointers, src[count:]), masks, *values)
    new = lowering.effects[access] = UOp(ThreadOp[access.op.name], type, operands, plan.access)
    if plan.broadcast:
        new = convert_layout(Fragment(new, layout), layout, plan.broadcast)
    return restored(new, access.dtype)


@memory_rules.rule(Pat(AsyncOp.MULTIBUFFER))
def _multibuffer(lowering: Lowering, src: Registers, buffer: UOp) -> UOp:
    (dtype, shape, shared), slots, inner = buffer.arg
    alignment = shared.alignment if inner is None else CANONICAL_ALIGNMENT
    purpose = f"{slots} stages of a {Type(dtype, shape)} block"
    allocation = Allocation(shared.size * slots, alignment, purpose, managed=True)
    return UOp(ThreadOp.SHARED_ALLOC, buffer.type, (), allocation)


def _slot_address(access: UOp, buffer: UOp, slot: UOp) -> UOp:
    size: int = access.src[0].arg.block.layout.size
    return buffer + slot * size


@memory_rules.rule(Pat(LayoutOp.ASYNC_COPY))
def _async_copy(lowering: Lowering, src: Registers, copy: UOp) -> UOp:
    buffer, slot, pointers, masks, *strides = src
    plan, shared = copy.arg, copy.src[0].arg.block.layout
    computed, offsets = byte_offsets(shared, plan.masks)
    size = shared.itemsize * plan.values.length // plan.masks.length
    return do(
        ThreadOp.CP_ASYNC,
        *(_slot_address(copy, buffer, slot), computed),
        *(_addresses(plan, pointers, strides), masks, thread_bits_are(plan.masks.replicas)),
        arg=CpAsync(size, offsets, plan.access),
    )


@memory_rules.rule(Pat(AsyncOp.ASYNC_TMA_LOAD))
def _tma_load(lowering: Lowering, src: Registers, load: UOp) -> UOp:
    buffer, slot, mbarrier, *box = src
    start, boxes = _slot_address(load, buffer, slot), tma_boxes(load.src[0].arg.block, load.arg)
    return do(ThreadOp.TMA_LOAD, start, mbarrier, *box, arg=boxes)


@memory_rules.rule(Pat(LayoutOp.MEMDESC_INDEX))
def _slot(lowering: Lowering, src: Registers, index: UOp) -> UOp:
    buffer, slot = src
    ready = lowering.effects[index] = UOp(ThreadOp.SEQUENCE_POINT, buffer.type, (buffer,))
    return _slot_address(index, ready, slot)


@memory_rules.rule(Pat(LayoutOp.LOCAL_ALLOC))
def _local_alloc(lowering: Lowering, src: Registers, alloc: UOp) -> UOp:
    return store_shared(src[0], alloc.type.layout, alloc.arg)


@memory_rules.rule(Pat(LayoutOp.LOCAL_LOAD))
def _local_load(lowering: Lowering, src: Registers, load: UOp) -> UOp:
    loaded = load_shared(src[0], load.src[0].type.layout, load.dtype, load.arg)
    return Fragment(loaded, load.arg.layout).renamed(load.type.layout)
