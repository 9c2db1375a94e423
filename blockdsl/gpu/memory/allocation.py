"""Allocation of shared memory: gives each buffer its bytes, and writes them into types.

Buffers whose live ranges do not overlap share memory. Afterwards the type of every address names
the buffers that it may point into (ir/addresses.py), which is all that barrier insertion needs.
"""

from __future__ import annotations

from collections.abc import Mapping

from blockdsl.analysis.liveness import ALWAYS_LIVE, LiveRange, Request, allocate_first_fit
from blockdsl.errors import OutOfResources
from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.addresses import Buffer, SharedPointer
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.gpu.memory.aliasing import SharedAliases
from blockdsl.ir.ops import Group
from blockdsl.ir.rewrite import transform
from blockdsl.ir.uop import Program, Region, UOp

PRIVATE_BYTES = 1024  # Small buffers share no memory, up to this total: sharing costs barriers.


def allocate_shared(program: Program, context: Context) -> Program:
    """Place the buffers, the largest first, and raise `OutOfResources` if they do not fit."""
    aliases = SharedAliases(program.body)
    live = live_ranges(program.body, aliases)
    spare = PRIVATE_BYTES
    for alloc in sorted(live, key=lambda alloc: alloc.arg.size):
        if (spare := spare - alloc.arg.size) >= 0:
            live[alloc] = ALWAYS_LIVE
    by_size = sorted(live, key=lambda alloc: -alloc.arg.size)
    places = allocate_first_fit({x: Request(x.arg.size, x.arg.alignment, live[x]) for x in by_size})
    context.shared_bytes = max((place.stop for place in places.values()), default=0)
    if context.shared_bytes > context.chip.shared_bytes:
        raise _too_much(program, context, places, live)
    buffers = {x: Buffer(place.start, place.stop, x.arg.managed) for x, place in places.items()}

    def typed(old: UOp, new: UOp) -> UOp | None:
        if not (allocs := [old] if old in buffers else aliases.points_to.get(old)):
            return None
        pointer = SharedPointer(tuple(sorted({buffers[alloc] for alloc in allocs})))
        return new.replace(type=new.type._replace(layout=pointer))

    return program.with_body(transform(program.body, typed)) if places else program


def live_ranges(body: Region, aliases: SharedAliases) -> dict[UOp, LiveRange]:
    """Return the live range of each SHARED_ALLOC. The effects are numbered in program order."""
    live: dict[UOp, LiveRange] = {}
    now = 0

    def use(alloc: UOp, step: int) -> None:
        live[alloc] = live.get(alloc, LiveRange(step, step)).including(step)

    def walk(region: Region) -> None:
        nonlocal now
        for effect in region.effects:
            now = start = now + 1
            allocs = [effect] if effect.op is ThreadOp.SHARED_ALLOC else aliases.accessed_by(effect)
            for alloc in allocs:
                use(alloc, now)
            for inner in effect.regions:
                walk(inner)
            if effect.op in Group.LOOP:
                # The next iteration needs what the loop carries, and what it takes from outside.
                carried = [x for arg in effect.body.args for x in aliases.points_to.get(arg, ())]
                outer = [x for x, (first, last) in live.items() if first < start <= last]
                for alloc in (*carried, *outer):
                    use(alloc, start)
                    use(alloc, now)

    walk(body)
    return live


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
