"""Trades shared memory against barriers, by moving the accesses to staging buffers.

Thread UOps come in with each store just before its first load, and go out reordered. First buffers
take turns, so that they need little memory. That fixes how many programs a multiprocessor holds,
and so the *budget*: the most memory that costs no occupancy. Within it, stores then move up.

    in turns:  store a; load a; store b; load b        a barrier before every access
    together:  store a; store b; load a; load b        one barrier, and twice the memory

A loop-invariant operand is in registers, unless that costs spills or occupancy.
"""

from __future__ import annotations

import collections
import functools
import sys
from collections.abc import Mapping, Sequence

from blockdsl.analysis.liveness import LiveRange
from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.gpu.memory.aliasing import SharedAliases
from blockdsl.gpu.memory.timeline import Order, Timeline, room_outside_loops, words
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.rewrite import transform
from blockdsl.ir.traverse import all_effects, toposort
from blockdsl.ir.uop import Program, Region, UOp, region

FEW_WORDS = 32  # A thread loads so many registers early, sooner than a loop gives up a stage.
SPARE_REGISTERS = 16  # With fewer left by an estimate that errs low, some would spill.
WAITS_FOR_OCCUPANCY = 3  # To save a loop so many waits for a store is worth running fewer programs.
LARGE_SHARE = 0.25  # of a thread's registers: more than an estimate of them is off by
TRIES = 3  # at an order that still fits once its buffers have places, with gaps between them


def schedule_staging(program: Program, context: Context) -> Program:
    """Reorder the stores and loads of staging buffers, and set `context.shared_budget`."""
    body, limit = program.body, context.chip.shared_bytes
    ops = collections.Counter(effect.op for effect in all_effects(body))
    if ops[ThreadOp.SHARED_ALLOC] < (1 if ops[ThreadOp.MMA] else 2):
        return program
    nodes, written = toposort([body]), Timeline(body, SharedAliases(body))
    uses, ready = written.uses(nodes), written.ready(nodes)
    pipelined = any(alloc.arg.managed for alloc in written.live)
    most_words = FEW_WORDS if pipelined and not context.frugal else None
    lean = _within(limit, _Turns(written, ready, uses, most_words))
    registers = written.registers(uses)
    if excess := _excess_registers(written, uses, registers, lean.size, context):
        reread = _within(limit, _Rereading(lean, nodes, excess))
        if reread is not lean and reread.size <= limit:
            lean, registers = reread, registers - excess
    together = _Together(lean, ready if lean is written else lean.ready(nodes), context)
    final, waits = lean, sys.maxsize
    context.needed_registers = min(registers, context.registers)
    for budget in _budgets(lean, context):
        tried = _within(budget, together)
        if waits - together.in_loops >= WAITS_FOR_OCCUPANCY:
            final = tried if tried.size <= budget else final
            context.shared_budget, waits = budget, together.in_loops
        if waits <= WAITS_FOR_OCCUPANCY:
            break
    return program if final is written else program.with_body(_reordered(body, final.effects))


def _excess_registers(
    timeline: Timeline, uses: Mapping[UOp, LiveRange], registers: int, size: int, context: Context
) -> int:
    """Return how many registers of loop-invariant operands to save, by loading them in the loop.

    Those are all that would spill. If they are a large share and keep a program out, it is all.
    """
    starts, step = [timeline.step[loop] for loop in timeline.loops], timeline.step
    held = {
        load: alloc
        for alloc, accesses in timeline.accesses.items()
        for load in accesses
        if load.op is ThreadOp.SHARED_LOAD and load in uses and not alloc.arg.managed
        if any(step[load] < start < uses[load].first for start in starts)
    }
    savable, needed = sum(map(words, held)), registers + SPARE_REGISTERS
    if needed > context.registers:
        return min(savable, needed - context.registers)
    larger = size + sum(alloc.arg.size for alloc in set(held.values()))
    resident = functools.partial(context.chip.resident, context.threads)
    fits_more = resident(needed - savable, larger) > resident(needed, size)
    return savable if fits_more and savable >= LARGE_SHARE * needed else 0


def _within(room: int, step: _Turns | _Rereading | _Together) -> Timeline:
    """Return the order that `step` gives for `room` bytes, or for fewer until its buffers fit."""
    start, asked = step.timeline, room
    for _ in range(TRIES):
        order = step.arranged(asked)
        timeline = start if order == start.effects else Timeline(start.body, start.aliases, order)
        if timeline.size <= room:
            break
        asked = min(asked, max(timeline.bytes_live())) - 1
    return timeline


def _reordered(body: Region, order: Order) -> UOp:
    rebuilt: dict[UOp, UOp] = {}

    def arranged(old: UOp, new: UOp) -> UOp | None:
        rebuilt[old] = new
        if not isinstance(old, Region) or not isinstance(new, Region):
            return None
        return region(new.args, [rebuilt[effect] for effect in order[old]], new.results)

    return transform(body, arranged)


def _budgets(timeline: Timeline, context: Context) -> list[int]:
    """Return the most shared memory that keeps as many programs running as now, and then fewer.

    Half of a multiprocessor's threads are enough to keep its matrix units busy. The list ends at
    two programs, so that one can work while the other waits.
    """
    chip, unit, threads = context.chip, context.chip.multiprocessor, context.threads
    resident = chip.resident(threads, context.needed_registers, timeline.size)
    if any(effect.op in (ThreadOp.MMA, ThreadOp.WGMMA) for effect in timeline.step):
        resident = min(resident, unit.threads // 2 // threads)
    fewer = [count for count in (resident * 3 // 4, resident // 2) if count > 1]
    return list(dict.fromkeys(map(chip.shared_share, (resident, *fewer))))


class _Turns:
    """Empties buffers into registers before the next is allocated, if that is free or needed."""

    def __init__(
        self,
        timeline: Timeline,
        ready: Mapping[UOp, int],
        uses: Mapping[UOp, LiveRange],
        most_words: int | None,
    ) -> None:
        self.timeline, self.ready, self.uses, self.most_words = timeline, ready, uses, most_words

    def arranged(self, room: int) -> Order:
        used = self.timeline.bytes_live()
        return {x: self._region(old, used, room) for x, old in self.timeline.effects.items()}

    def _region(self, effects: Sequence[UOp], used: list[int], room: int) -> list[UOp]:
        timeline = self.timeline
        loads = collections.defaultdict[UOp, list[UOp]](list)
        for effect in effects:
            allocs = timeline.aliases.accessed_by(effect)
            if effect.op is ThreadOp.SHARED_LOAD and len(allocs) == 1:
                loads[allocs[0]].append(effect)
        placed: dict[UOp, None] = {}
        unread: list[UOp] = []  # the buffers that only loads of this region keep live
        for effect in effects:
            if effect.op is ThreadOp.SHARED_ALLOC:
                now = timeline.step[effect]
                rests = {x: [load for load in loads[x] if load not in placed] for x in unread}
                unread = [alloc for alloc in unread if rests[alloc]]
                for alloc in sorted(unread, key=lambda x: sum(map(words, rests[x]))):
                    last = timeline.live[alloc].last
                    if self._may_empty(rests[alloc], now, short=max(used[now : last + 1]) > room):
                        placed.update(dict.fromkeys(rests[alloc]))
                        used[now : last + 1] = [x - alloc.arg.size for x in used[now : last + 1]]
                if timeline.is_staging(effect) and self._ends_in_loads(effect, loads[effect]):
                    unread.append(effect)
            placed.setdefault(effect)
        return list(placed)

    def _ends_in_loads(self, alloc: UOp, loads: list[UOp]) -> bool:
        """Return whether nothing but its store and these loads accesses the buffer."""
        return bool(loads) and len(self.timeline.accesses[alloc]) == 1 + len(loads)

    def _may_empty(self, loads: list[UOp], now: int, short: bool) -> bool:
        """Return whether to do these loads `now`. It is free if all come before any is used."""
        if any(self.ready[load] >= now for load in loads):
            return False
        last = self.timeline.step[loads[-1]]
        if all(self.uses[load].first > last for load in loads if load in self.uses):
            return True
        return short and (self.most_words is None or sum(map(words, loads)) <= self.most_words)


class _Rereading:
    """Leaves loop-invariant operands in shared memory, until `excess` registers are saved.

    Their loads move into the loop, each to its first use. Those that save most per byte go first.
    """

    def __init__(self, timeline: Timeline, nodes: Sequence[UOp], excess: int) -> None:
        self.timeline, self.excess = timeline, excess
        self.uses = timeline.uses(nodes, indirect=True)

    def arranged(self, room: int) -> Order:
        timeline, excess = self.timeline, self.excess
        used, order = timeline.bytes_live(), {x: list(old) for x, old in timeline.effects.items()}
        home = {effect: each for each, effects in order.items() for effect in effects}
        loops = {x: self._loops(x) for x in timeline.live if timeline.is_staging(x)}
        saved = {alloc: sum(map(words, loads)) for alloc, loads in loops.items() if loads}
        for alloc in sorted(saved, key=lambda alloc: alloc.arg.size / saved[alloc]):
            first = timeline.live[alloc].last + 1
            stop = max(timeline.end[loop] for loop in loops[alloc].values()) + 1
            longer = [x + alloc.arg.size for x in used[first:stop]]
            if excess <= 0 or max(longer, default=0) > room:
                continue
            used[first:stop], excess = longer, excess - saved[alloc]
            for load, loop in loops[alloc].items():
                user = next(
                    x
                    for x in timeline.effects[loop.body]
                    if timeline.end[x] >= self.uses[load].first
                )
                order[home[load]].remove(load)
                order[loop.body].insert(order[loop.body].index(user), load)
        return order

    def _loops(self, alloc: UOp) -> dict[UOp, UOp]:
        """Return the buffer's loads that only a later loop's body uses, each with that loop."""
        timeline = self.timeline
        step, end = timeline.step, timeline.end
        return {
            load: loop
            for load in timeline.accesses[alloc]
            if load.op is ThreadOp.SHARED_LOAD and load in self.uses
            if timeline.aliases.accessed_by(load) == [alloc]
            for loop in timeline.loops
            if step[load] < step[loop] < self.uses[load].first and self.uses[load].last <= end[loop]
        }


class _Together:
    """Moves stores up to the last barrier, if that saves the one before their first read."""

    def __init__(self, timeline: Timeline, ready: Mapping[UOp, int], context: Context) -> None:
        self.timeline, self.ready, self.context = timeline, ready, context
        self.in_loops = 0  # the most barriers that reads wait at in one loop, in the last order
        self._waits: list[int] = []  # the steps of such reads

    def arranged(self, room: int) -> Order:
        timeline, used, self._waits = self.timeline, self.timeline.bytes_live(), []
        (body, top), *inner = timeline.effects.items()
        order = {x: self._region(old, used, room) for x, old in inner}
        spans = [range(timeline.step[loop], timeline.end[loop] + 1) for loop in timeline.loops]
        self.in_loops = max((sum(x in span for x in self._waits) for span in spans), default=0)
        return order | {
            body: self._region(top, used, min(room, room_outside_loops(max(used), self.context)))
        }

    def _region(self, effects: Sequence[UOp], used: list[int], room: int) -> list[UOp]:
        timeline = self.timeline
        places: dict[UOp, float] = {effect: timeline.step[effect] for effect in effects}
        barrier = 0  # the step that the last barrier will come before, if that is known
        unseen: dict[UOp, UOp] = {}  # the buffers that were stored since, each with its store
        for effect in effects:
            now, allocs = timeline.step[effect], timeline.aliases.accessed_by(effect)
            if (
                effect.op is ThreadOp.SHARED_STORE
                and len(allocs) == 1
                and timeline.is_staging(allocs[0])
            ):
                unseen[allocs[0]] = effect
            elif effect.op is Op.BARRIER:
                barrier, unseen = now, {}
            elif effect.op in Group.CONTROL and self._synchronises(effect):
                barrier, unseen = 0, {}
            elif not unseen.keys().isdisjoint(allocs):
                if barrier and self._reserve(unseen, barrier, used, room):
                    places.update(dict.fromkeys((*unseen, *unseen.values()), barrier - 0.5))
                else:
                    barrier = now
                    self._waits.append(now)
                unseen = {}
        return sorted(effects, key=places.__getitem__)

    def _synchronises(self, control: UOp) -> bool:
        """Return whether a loop or a branch may hold a barrier."""
        accessed_by = self.timeline.aliases.accessed_by
        inside = (effect for inner in control.regions for effect in all_effects(inner))
        return any(
            effect.op is Op.BARRIER or any(not x.arg.managed for x in accessed_by(effect))
            for effect in inside
        )

    def _reserve(self, stores: Mapping[UOp, UOp], step: int, used: list[int], room: int) -> bool:
        """Make the buffers live from before `step` on, if they fit and their values are ready."""
        timeline = self.timeline
        needs = (x for store in stores.values() for x in store.src[1:])
        if any(timeline.end.get(x, self.ready[x]) >= step for x in needs):
            return False
        longer = used[step - 1 : max(timeline.step[alloc] for alloc in stores)]
        for alloc in stores:
            for at in range(timeline.step[alloc] - step + 1):
                longer[at] += alloc.arg.size
        if max(longer) > room:
            return False
        used[step - 1 : step - 1 + len(longer)] = longer
        return True
