"""Gives a loop's staging buffers two slots, which halves its barriers: thread UOps in and out.

    loop:  barrier; store a; barrier; load a      becomes      loop:  store a[i % 2]; barrier
                                                                      load a[i % 2]

The first barrier kept a store from overtaking the last iteration's loads. With two slots, the
barrier of the iteration in between does that. A loop that has other barriers gains nothing.
"""

from __future__ import annotations

from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.registers import do
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.gpu.memory.aliasing import SharedAliases
from blockdsl.gpu.memory.timeline import Timeline, free_room
from blockdsl.ir.dtypes import i32
from blockdsl.ir.ops import Op
from blockdsl.ir.rewrite import sequence, transform
from blockdsl.ir.traverse import all_effects
from blockdsl.ir.uop import Program, UOp


def double_buffer_staging(program: Program, context: Context) -> Program:
    """Double the buffers of each loop that stages behind one barrier, if no occupancy is lost."""
    loops = list(filter(_has_only_buffers, all_effects(program.body)))
    if not loops or context.frugal:
        return program
    timeline = Timeline(program.body, SharedAliases(program.body))
    room = free_room(timeline.size, context)
    used = timeline.bytes_live()
    doubled: dict[UOp, UOp] = {}  # each buffer, with its loop
    first_reads: set[UOp] = set()
    for loop in loops:
        allocs = [effect for effect in loop.body.effects if effect.op is ThreadOp.SHARED_ALLOC]
        most = max(used[timeline.step[loop] : timeline.end[loop] + 1])
        fits = most + sum(alloc.arg.size for alloc in allocs) <= room
        if fits and (read := _first_read(loop, allocs, timeline)):
            doubled |= dict.fromkeys(allocs, loop)
            first_reads.add(read)
    if not doubled:
        return program
    changed = program.with_body(_with_two_slots(program.body, doubled, first_reads))
    return changed if Timeline(changed.body, SharedAliases(changed.body)).size <= room else program


def _has_only_buffers(loop: UOp) -> bool:
    """Return whether this is a FOR that allocates buffers in its own body, and has no barrier."""
    if loop.op is not Op.FOR or loop.operand("trip_count").is_const(1):
        return False
    own = [x for x in loop.body.effects if x.op is ThreadOp.SHARED_ALLOC]
    every = (x for x in all_effects(loop.body) if x.op in (ThreadOp.SHARED_ALLOC, Op.BARRIER))
    return bool(own) and list(every) == own


def _first_read(loop: UOp, allocs: list[UOp], timeline: Timeline) -> UOp | None:
    """Return the first read of the buffers, if all are stored before it and no branch skips it."""
    if not all(map(timeline.is_staging, allocs)):
        return None
    step = timeline.step
    reads = [read for alloc in allocs for read in timeline.accesses[alloc][1:]]
    first = min(reads, key=step.__getitem__, default=None)
    return (
        first if first and first in loop.body.effects and step[allocs[-1]] < step[first] else None
    )


def _with_two_slots(body: UOp, doubled: dict[UOp, UOp], first_reads: set[UOp]) -> UOp:
    """Allocate each buffer before its loop. It is then managed: this pass orders its accesses."""
    hoisted: dict[UOp, list[UOp]] = {loop: [] for loop in doubled.values()}

    def change(old: UOp, new: UOp) -> UOp | None:
        if loop := doubled.get(old):
            stride = max(old.arg.size, old.arg.alignment)
            buffer = old.replace(arg=old.arg._replace(size=2 * stride, managed=True))
            hoisted[loop].append(buffer)
            return sequence([], buffer + (loop.body.args[0].cast(i32) & 1) * stride)
        if old in first_reads:
            return sequence([do(Op.BARRIER, arg="shared"), new], new)
        return sequence([*hoisted[old], new], new) if old in hoisted else None

    return transform(body, change)
