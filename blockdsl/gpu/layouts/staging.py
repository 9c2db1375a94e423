"""Plans the blocks in shared memory once all their readers are known: laid-out UOps in and out.

Layout assignment plans each trip through shared memory by itself. Here a block that makes several
trips is stored once, and each multibuffer gets the swizzle that suits all who read it. If shared
memory is short, every trip is instead cut into rounds that fit beside the other buffers.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Sequence

from blockdsl.gpu.chip import Chip
from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.async_ops import AsyncOp
from blockdsl.gpu.ir.layout_ops import LayoutOp, LocalAlloc
from blockdsl.gpu.layouts.conversion import DOT_OPERAND, through_shared_memory
from blockdsl.gpu.layouts.gather import staged_gather
from blockdsl.gpu.layouts.linear import Layout
from blockdsl.gpu.layouts.shared import SharedLayout, choose_shared_layout, plan_shared_access
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.rewrite import transform
from blockdsl.ir.traverse import Schedule, toposort, users
from blockdsl.ir.uop import Program, UOp

SMALLEST_ROUND = 2 << 10  # bytes

Changes = dict[UOp, Callable[[UOp], UOp]]  # for some nodes, what becomes of each one's copy


def share_staging(program: Program, context: Context) -> Program:
    """Store each staged block once, or in rounds, and swizzle each multibuffer for its readers."""
    nodes, chip = toposort([program.body]), context.chip
    readers = users(nodes)
    changes: Changes = {}
    for node in nodes:
        if node.op is AsyncOp.MULTIBUFFER and node.arg.inner is None:
            changes |= _swizzled_for_readers(node, readers, chip)
    if context.frugal:
        changes |= _in_rounds(nodes, chip)
    elif any(sum(map(_stages_whole, each)) > 1 for each in readers.values()):
        for trips in _trips_of_one_block(Schedule(program.body)):
            changes |= _stored_once(trips, chip)
    if not changes:
        return program
    body = transform(program.body, lambda old, new: changes[old](new) if old in changes else None)
    return program.with_body(body)


def _cost(layouts: Iterable[Layout], shared: SharedLayout, chip: Chip, storing: bool) -> int:
    plans = (plan_shared_access(layout, shared, chip, storing=storing) for layout in layouts)
    return sum(plan.cost(shared, chip) for plan in plans)


def _local_load(descriptor: UOp, like: UOp, chip: Chip) -> UOp:
    """Return a load of a memory descriptor's block, in the layout of `like`."""
    plan = plan_shared_access(like.type.layout, descriptor.type.layout, chip, storing=False)
    return like.replace(op=LayoutOp.LOCAL_LOAD, src=(descriptor,), arg=plan)


def _swizzled_for_readers(buffer: UOp, readers: dict[UOp, list[UOp]], chip: Chip) -> Changes:
    """Return the changes that give a multibuffer that cp.async fills its cheapest shared layout."""
    slots = [x for x in readers[buffer] if x.op is LayoutOp.MEMDESC_INDEX]
    copies = [x.arg for x in readers[buffer] if x.op is LayoutOp.ASYNC_COPY]
    loads = [x for slot in slots for x in readers[slot] if x.op is not Op.REGION]
    if not (copies and loads) or any(load.op is not LayoutOp.LOCAL_LOAD for load in loads):
        return {}
    block, wanted = buffer.arg.block, list(dict.fromkeys(load.type.layout for load in loads))
    writer, itemsize = copies[0].values, block.dtype.itemsize
    copied = writer.registers[: len(writer.registers) - len(copies[0].masks.registers)]
    if any(copy.values != writer for copy in copies):
        return {}
    choices = [choose_shared_layout(writer, each, itemsize, chip, copied)[0] for each in wanted]
    best = min((block.layout, *choices), key=lambda shared: _cost(wanted, shared, chip, False))
    if best == block.layout:
        return {}
    block = block._replace(layout=best)
    return {
        buffer: lambda new: new.replace(arg=new.arg._replace(block=block)),
        **{slot: lambda new: new.replace(type=block) for slot in slots},
        **{load: lambda new: _local_load(new.src[0], new, chip) for load in loads},
    }


def _stages_whole(node: UOp) -> bool:
    """Return whether `node` puts all of its operand in shared memory at once."""
    staging = node.arg.staging if node.op is LayoutOp.CONVERT_LAYOUT else None
    whole = staging and staging.shared.size == node.numel * node.dtype.itemsize
    return bool(whole) or node.op is LayoutOp.LOCAL_ALLOC


def _trips_of_one_block(schedule: Schedule) -> list[list[UOp]]:
    """Return the groups of nodes that stage one block, with no loop between them."""
    groups: dict[tuple[UOp, UOp], list[UOp]] = collections.defaultdict(list)
    for region in schedule.depth:
        since: UOp = region
        for node in schedule[region]:
            if node.op in Group.LOOP:
                since = node
            elif _stages_whole(node):
                groups[node.src[0], since].append(node)
    return [trips for trips in groups.values() if len(trips) > 1]


def _stored_once(trips: Sequence[UOp], chip: Chip) -> Changes:
    """Return the changes by which conversions read one buffer, where that costs them no more.

    A LOCAL_ALLOC among the trips keeps its shared layout, since hardware reads that.
    """
    block = trips[0].src[0]
    conversions = [trip for trip in trips if trip.op is LayoutOp.CONVERT_LAYOUT]
    buffers = {x.type.layout: x.arg for x in trips if x.op is LayoutOp.LOCAL_ALLOC}
    is_stored, alone = bool(buffers), {}
    for conversion in conversions:
        staging = conversion.arg.staging
        alone[conversion] = sum(x.cost(staging.shared, chip) for x in (staging.store, staging.load))
        if not is_stored:
            how = LocalAlloc(staging.store, staging.purpose, staging.shared.alignment)
            buffers.setdefault(staging.shared, how)

    def savings(shared: SharedLayout) -> dict[UOp, int]:
        saved = {x: alone[x] - _cost([x.type.layout], shared, chip, False) for x in conversions}
        return {conversion: amount for conversion, amount in saved.items() if amount >= 0}

    def gain(shared: SharedLayout) -> int:
        store = 0 if is_stored else buffers[shared].store.cost(shared, chip)
        return sum(savings(shared).values()) - store

    best = max(buffers, key=gain)
    type = block.type._replace(layout=best)

    def loaded(new: UOp) -> UOp:
        stored = new.replace(op=LayoutOp.LOCAL_ALLOC, type=type, arg=buffers[best])
        return _local_load(stored, new, chip)

    return dict.fromkeys(savings(best), loaded)


def _in_rounds(nodes: Sequence[UOp], chip: Chip) -> Changes:
    """Return the changes that cut conversions and gathers down to what other buffers leave."""
    taken = sum(x.type.layout.size for x in nodes if x.op is LayoutOp.LOCAL_ALLOC)
    taken += sum(
        x.arg.block.layout.size * x.arg.slots for x in nodes if x.op is AsyncOp.MULTIBUFFER
    )
    room = max(chip.shared_bytes - taken, SMALLEST_ROUND)

    def cut(node: UOp) -> UOp:
        block, layout = node.src[0], node.type.layout
        if node.op is LayoutOp.GATHER:
            axis, source = node.arg.axis, node.arg.source
            return node.replace(
                arg=staged_gather(block, layout, node.shape, axis, source, chip, room)
            )
        source, for_dot = block.type.layout.compact(), node.arg.staging.purpose == DOT_OPERAND
        plan = through_shared_memory(source, layout, node.dtype.itemsize, chip, for_dot, room)
        return node.replace(arg=plan)

    moves = (x for x in nodes if x.op in (LayoutOp.CONVERT_LAYOUT, LayoutOp.GATHER))
    return {x: cut for x in moves if x.arg.staging and x.arg.staging.shared.size > room}
