"""Allocation of shared memory: gives each buffer its bytes, and writes them into types.

Buffers whose live ranges do not overlap may share memory. But a barrier must come between the last
read of one and the store to the next. Where there would be none otherwise, they are moved apart, as
far as `context.shared_budget` allows.

Afterwards the type of every address names the buffers that it may point into (ir/addresses.py),
which is all that barrier insertion needs.
"""

from __future__ import annotations

from collections.abc import Mapping

from blockdsl.analysis.liveness import LiveRange
from blockdsl.errors import OutOfResources
from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.addresses import Buffer, SharedPointer
from blockdsl.gpu.memory.aliasing import SharedAliases
from blockdsl.gpu.memory.membar import LOOP_WEIGHT, costs_of_sharing
from blockdsl.gpu.memory.timeline import Timeline, extent, room_outside_loops
from blockdsl.ir.rewrite import transform
from blockdsl.ir.uop import Program, UOp

SWEEPS = 2  # A buffer that has moved may leave room for one that could not.


def allocate_shared(program: Program, context: Context) -> Program:
    """Place the buffers, and raise `OutOfResources` if they do not fit."""
    aliases = SharedAliases(program.body)
    timeline = Timeline(program.body, aliases)
    places = timeline.packed()
    context.shared_bytes = extent(places)
    if context.shared_bytes > context.chip.shared_bytes:
        raise _too_much(program, context, places, timeline.live)
    if sum(map(len, places.values())) > context.shared_bytes:
        costs = costs_of_sharing(program.body, list(places), aliases)
        _spread(places, timeline.live, costs, context)
        context.shared_bytes = extent(places)
    buffers = {x: Buffer(place.start, place.stop, x.arg.managed) for x, place in places.items()}

    def typed(old: UOp, new: UOp) -> UOp | None:
        if not (allocs := [old] if old in buffers else aliases.points_to.get(old)):
            return None
        pointer = SharedPointer(tuple(sorted({buffers[alloc] for alloc in allocs})))
        return new.replace(type=new.type._replace(layout=pointer))

    return program.with_body(transform(program.body, typed)) if places else program


def _spread(
    places: dict[UOp, range],
    live: Mapping[UOp, LiveRange],
    costs: Mapping[UOp, Mapping[UOp, int]],
    context: Context,
) -> None:
    """Move each buffer, the smallest first, to the lowest place where it costs least."""
    size = extent(places)
    room, modest = max(context.shared_budget, size), room_outside_loops(size, context)
    for alloc in sorted(costs, key=lambda alloc: alloc.arg.size) * SWEEPS:
        size, alignment = alloc.arg.size, alloc.arg.alignment
        dear = [(places[other], cost) for other, cost in costs[alloc].items()]
        if not (paid := [cost for place, cost in dear if _overlap(places[alloc], place)]):
            continue
        limit = max(room if max(paid) >= LOOP_WEIGHT else modest, extent(places))
        taken = [places[x] for x in places if x is not alloc and live[x].overlaps(live[alloc])]
        stops = {0, *(place.stop for place in taken), *(place.stop for place, _ in dear)}
        starts = sorted(-(-stop // alignment) * alignment for stop in stops)
        free = [
            choice
            for choice in (range(start, start + size) for start in starts)
            if choice.stop <= limit and not any(_overlap(choice, place) for place in taken)
        ]
        places[alloc] = min(
            (places[alloc], *free),
            key=lambda choice: sum(cost for place, cost in dear if _overlap(choice, place)),
        )


def _overlap(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop


def _too_much(
    program: Program, context: Context, places: Mapping[UOp, range], live: Mapping[UOp, LiveRange]
) -> OutOfResources:
    highest = max(places, key=lambda alloc: places[alloc].stop)
    together = [alloc for alloc in places if live[alloc].overlaps(live[highest])]
    lines = [f"{x.arg.size} bytes for {x.arg.purpose} ({x.loc})" for x in together[:4]]
    staged = any(alloc.arg.managed for alloc in together)
    return OutOfResources(
        f"`{program.name}` needs {context.shared_bytes} bytes of shared memory in each program, "
        f"and {context.chip.name} has {context.chip.shared_bytes}",
        "\n".join([*lines, f"Use smaller blocks{' or a lower num_stages' if staged else ''}."]),
        together[0].loc,
    )
