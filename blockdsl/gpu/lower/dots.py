"""The lowering rules for dots, and for the tile ops that bring them their operands."""

from __future__ import annotations

from blockdsl.gpu.ir.async_ops import AsyncOp
from blockdsl.gpu.ir.registers import (
    do,
    shuffle_vector,
    split,
    thread_bits_are,
    thread_part,
    warp_start,
)
from blockdsl.gpu.ir.thread_ops import CpAsync, MatrixDescriptor, MmaSteps, ThreadOp
from blockdsl.gpu.layouts.coalescing import plan_access
from blockdsl.gpu.layouts.linear import Bases, Layout
from blockdsl.gpu.layouts.mma import promotion_depth
from blockdsl.gpu.layouts.shared import (
    MemoryDescriptor,
    SharedLayout,
    addresses,
    canonical_layout,
    choose_shared_layout,
    plan_walk,
    stage,
)
from blockdsl.gpu.layouts.views import before_casts
from blockdsl.gpu.lower.rematerialize import Values
from blockdsl.gpu.pipeline.wgmma import WARPGROUP_WARPS, WgmmaOperand, matrix_descriptor, plan_wgmma
from blockdsl.gpu.tma.accesses import tma_boxes
from blockdsl.ir.ops import Op
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.shapes import log2
from blockdsl.ir.traverse import Schedule
from blockdsl.ir.uop import UOp

Effects = list[UOp]
tile_rules = Rules[Effects]()


class TileLowering:
    """What the rules share. A rule gives the thread effects that stand for its node."""

    def __init__(self, values: Values, schedule: Schedule) -> None:
        self.values, self.homes, self.context = values, values.homes, values.context
        self.schedule = schedule
        self.tiles: dict[UOp, SharedLayout] = {}  # of each ring
        self.in_flight: list[UOp] = []  # the buffers that products may still be reading

    def slot_address(self, start: UOp, ring: UOp, slot: UOp) -> UOp:
        return start + self.values.scalar(slot) * self.tiles[ring].size

    def reader_of(self, ring: UOp) -> Layout | None:
        """The layout in which a dot will read the ring's blocks."""
        for dot, tiling in self.homes.tilings.items():
            for operand, wanted in zip(dot.src, (tiling.a, tiling.b)):
                block, layout = before_casts(operand, wanted)
                if dot.op is Op.DOT and block.op is AsyncOp.LOCAL_LOAD and block.src[0] is ring:
                    return layout.with_registers(base for base in layout.registers if base)
        return None


@tile_rules.rule(Pat(Op.DOT, "a", "b", "acc"))
def _dot(lowering: TileLowering, dot: UOp, a: UOp, b: UOp, acc: UOp) -> Effects:
    values, tiling = lowering.values, lowering.homes.tilings[dot]
    lefts = split(values.get(a, tiling.a, operand=True), tiling.rounds)
    rights = split(values.get(b, tiling.b, operand=True), tiling.rounds)
    total = values.get(acc, tiling.c)
    rows, columns, _ = zip(*tiling.steps)
    # After every instruction, since a longer partial sum would take a second set of registers.
    promoted = promotion_depth(dot, lowering.context.chip) is not None
    for left, right in zip(lefts, rights):
        if tiling.instruction is not None:
            products = MmaSteps(tiling.instruction, tiling.steps, promoted)
            total = UOp(ThreadOp.PURE_MMA, total.type, (left, right, total), products)
        elif dot.dtype.is_floating():
            total = shuffle_vector(left, rows).mulacc(shuffle_vector(right, columns), total)
        else:
            total = shuffle_vector(left, rows) * shuffle_vector(right, columns) + total
    values.define(dot, total, tiling.c)
    return []


@tile_rules.rule(Pat(AsyncOp.MULTIBUFFER))
def _ring(lowering: TileLowering, ring: UOp) -> Effects:
    block, slots, inner = ring.arg
    if inner is not None:
        tile = canonical_layout(block, inner)
    else:
        fill = lowering.homes.fill_of(ring)
        writer = lowering.homes.site(fill)
        copied = lowering.homes.patterns[fill].vector_in(writer)
        reader = lowering.reader_of(ring) or writer
        chip = lowering.context.chip
        tile, _, _ = choose_shared_layout(writer, reader, block.dtype.itemsize, chip, copied)
    lowering.tiles[ring] = tile
    slot = tile.space(f"{slots} stages of a {block} block", standard=inner is not None)
    space = slot._replace(size=tile.size * slots, managed=True)
    buffer = UOp(ThreadOp.SHARED_ALLOC, ring.type, (), space)
    lowering.values.define(ring, buffer, lowering.values.uniform)
    return [buffer]


@tile_rules.rule(Pat(AsyncOp.ASYNC_COPY, "ring", "slot", "pointer", "mask"))
def _fill(
    lowering: TileLowering, fill: UOp, ring: UOp, slot: UOp, pointer: UOp, mask: UOp
) -> Effects:
    values, homes, tile = lowering.values, lowering.homes, lowering.tiles[ring]
    plan = plan_access(fill, pointer, homes.patterns[fill], homes.site(fill), lowering.context)
    computed, offsets = addresses(tile, plan.masks)
    src = (
        lowering.slot_address(values.scalar(ring), ring, slot),
        computed,
        values.addresses(pointer, plan),
        values.get(mask, plan.masks),
        thread_bits_are(plan.masks.replicas),
    )
    size = tile.itemsize * plan.values.length // plan.masks.length
    return [do(ThreadOp.CP_ASYNC, *src, arg=CpAsync(size, offsets, plan.arg))]


@tile_rules.rule(Pat(AsyncOp.LOCAL_LOAD, "ring", "slot"))
def _fetch(lowering: TileLowering, fetch: UOp, ring: UOp, slot: UOp) -> Effects:
    ready = UOp(ThreadOp.SEQUENCE_POINT, ring.type, (lowering.values.scalar(ring),))
    start = lowering.slot_address(ready, ring, slot)
    lowering.values.resident[fetch] = MemoryDescriptor(start, lowering.tiles[ring], fetch.dtype)
    return [ready]


@tile_rules.rule(Pat(AsyncOp.ASYNC_TMA_LOAD))
def _bulk_fill(lowering: TileLowering, fill: UOp) -> Effects:
    ring, slot, *rest = fill.src
    signal, *coordinates = map(lowering.values.scalar, rest)
    start = lowering.slot_address(lowering.values.scalar(ring), ring, slot)
    places = tma_boxes(ring.arg.block, fill.arg)
    return [do(ThreadOp.TMA_LOAD, start, signal, *coordinates, arg=places)]


@tile_rules.rule(Pat(AsyncOp.LOCAL_STORE, "block"))
def _local_store(lowering: TileLowering, store: UOp, block: UOp) -> Effects:
    source, tile = lowering.values.at_home(block), canonical_layout(block.type, store.arg)
    walk = plan_walk(source.layout, tile, lowering.context.chip, storing=True)
    start = stage(source, tile, walk, "a block to store", eager=False, standard=True).start
    lowering.values.define(store, start, lowering.values.uniform)
    return []


def _shared_operand(
    lowering: TileLowering, operand: UOp, k_axis: int, warps: Bases
) -> tuple[UOp, tuple[MatrixDescriptor, Bases]]:
    """The address of a group's part of an operand, its descriptor, and each index bit's offset."""
    values, chip = lowering.values, lowering.context.chip
    block, index, across, k = WgmmaOperand.of(operand, k_axis)
    resident = values.resident.get(block)
    if resident is not None and matrix_descriptor(resident.tile, across, k):
        lowering.in_flight.append(values.scalar(block.src[0]))
    else:
        source, itemsize = values.at_home(block), operand.dtype.itemsize
        tiles = [
            SharedLayout.canonical(k, across, itemsize),
            SharedLayout.canonical(across, k, itemsize),
        ]
        walks = {tile: plan_walk(source.layout, tile, chip, storing=True) for tile in tiles}
        usable = (tile for tile in tiles if matrix_descriptor(tile, across, k))
        tile = min(usable, key=lambda tile: walks[tile].cost(tile, chip))
        resident = stage(
            source, tile, walks[tile], "an operand of a dot", eager=True, standard=True
        )
        lowering.in_flight.append(resident.start)
    descriptor = matrix_descriptor(resident.tile, across, k)
    assert descriptor is not None
    offsets = tuple(map(resident.tile.offset, index))
    groups = [offsets[log2(base)] if base else 0 for base in warps[log2(WARPGROUP_WARPS) :]]
    start = resident.start
    if any(groups):
        within_group = (0,) * log2(WARPGROUP_WARPS * chip.wave_size)
        start += thread_part((*within_group, *groups), warp_start())
    return start, (descriptor, offsets)


@tile_rules.rule(Pat(AsyncOp.ASYNC_DOT, "a", "b", "acc"))
def _product(lowering: TileLowering, product: UOp, a: UOp, b: UOp, acc: UOp) -> Effects:
    """`a` comes from registers, unless it is from outside the loop or a group can read its ring."""
    values, tiling = lowering.values, lowering.homes.tilings[product]
    operand, home = WgmmaOperand.of(a, 1), lowering.schedule.home
    block = operand.block
    readable = block in values.resident and operand.reads(block.src[0].arg.inner)
    if readable or home[block] is not home[product]:
        left, a_plan = _shared_operand(lowering, a, 1, tiling.a.warps)
    else:
        left, a_plan = values.get(a, tiling.a, operand=True), None
    right, b_plan = _shared_operand(lowering, b, 0, tiling.b.warps)
    total = values.get(acc, tiling.c)
    plan = plan_wgmma(product, tiling, lowering.context, a_plan, b_plan)
    new = UOp(ThreadOp.WGMMA, total.type, (total, left, right), plan)
    values.define(product, new, tiling.c)
    return [new]


@tile_rules.rule(Pat(AsyncOp.DOT_WAIT, "product"))
def _await(lowering: TileLowering, wait: UOp, product: UOp) -> Effects:
    total, layout = lowering.values.at_home(product)
    buffers = dict.fromkeys(lowering.in_flight)
    if not wait.arg:
        lowering.in_flight.clear()
    new = UOp(ThreadOp.WGMMA_WAIT, total.type, (total, *buffers), wait.arg)
    lowering.values.define(wait, new, layout)
    return [new]
