"""Numbers a thread program's effects, and says what is live at each: buffers, and registers.

The order of the effects is kept apart from the program, so that a pass can try several orders and
rebuild the UOps once.
"""

from __future__ import annotations

import collections
import itertools
import sys
from collections.abc import Mapping, Sequence

from blockdsl.analysis.liveness import LiveRange, Request, allocate_first_fit
from blockdsl.forks import cached_property
from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.gpu.memory.aliasing import SharedAliases
from blockdsl.ir.declaration import SHARED
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.uop import Region, UOp, results_of

Order = Mapping[Region, Sequence[UOp]]  # the effects of each region that has been rearranged

ONE_BARRIER_BYTES = 16 << 10
OTHER_REGISTERS = 24  # what a thread has besides its data: addresses, counters and temporaries
_RENAMING = (ThreadOp.SHUFFLE_VECTOR, Op.EXPAND, Op.BITCAST)


class Timeline:
    """`step` numbers the effects in program order. A loop or a branch lasts until its `end`."""

    def __init__(self, body: Region, aliases: SharedAliases, order: Order | None = None) -> None:
        self.body, self.aliases = body, aliases
        self.effects: dict[Region, Sequence[UOp]] = {}
        self.step: dict[UOp, int] = {}
        self.end: dict[UOp, int] = {}  # of effects and regions
        self.live: dict[UOp, LiveRange] = {}  # of each SHARED_ALLOC
        self.accesses: dict[UOp, list[UOp]] = collections.defaultdict(list)  # to each of them
        self._walk(body, order or {})
        self.loops = [effect for effect in self.step if effect.op in Group.LOOP]  # outer ones first

    def _use(self, alloc: UOp, step: int) -> None:
        known = self.live.get(alloc)
        self.live[alloc] = known.including(step) if known else LiveRange(step, step)

    def _walk(self, region: Region, order: Order) -> None:
        aliases = self.aliases
        self.effects[region] = list(order.get(region, region.effects))
        for effect in self.effects[region]:
            start = self.step[effect] = len(self.step) + 1
            if effect.op is ThreadOp.SHARED_ALLOC:
                self._use(effect, start)
            for alloc in aliases.accessed_by(effect):
                self._use(alloc, start)
                self.accesses[alloc].append(effect)
            for inner in effect.regions if effect.op in Group.CONTROL else ():
                self._walk(inner, order)
            end = self.end[effect] = len(self.step)
            if effect.op in Group.LOOP:
                # The next iteration needs what the loop carries, and what it takes from outside.
                carried = [x for arg in effect.body.args for x in aliases.points_to.get(arg, ())]
                outer = [x for x, (first, last) in self.live.items() if first < start <= last]
                for alloc in (*carried, *outer):
                    self._use(alloc, start)
                    self._use(alloc, end)
        self.end[region] = len(self.step)

    def is_staging(self, alloc: UOp) -> bool:
        """Return whether a buffer is stored as soon as it is allocated, and then only read."""
        store, *reads = self.accesses[alloc] or [alloc]
        return (
            not alloc.arg.managed
            and store.op is ThreadOp.SHARED_STORE
            and self.live[alloc].first == self.step[alloc] == self.step[store] - 1
            and not any(SHARED in read.op.writes for read in reads)
        )

    def bytes_live(self) -> list[int]:
        """Return the bytes of the buffers that are live at each step."""
        changes = [0] * (len(self.step) + 2)
        for alloc, (first, last) in self.live.items():
            changes[first] += alloc.arg.size
            changes[last + 1] -= alloc.arg.size
        return list(itertools.accumulate(changes))

    def packed(self) -> dict[UOp, range]:
        """Return bytes for each buffer, which it shares wherever it can. The largest go first."""
        by_size = sorted(self.live, key=lambda alloc: -alloc.arg.size)
        return allocate_first_fit(
            {x: Request(x.arg.size, x.arg.alignment, self.live[x]) for x in by_size}
        )

    @cached_property
    def size(self) -> int:
        """The bytes that the buffers take when they are `packed`."""
        return extent(self.packed())

    def ready(self, nodes: Sequence[UOp]) -> dict[UOp, int]:
        """Return for each node of a topological order the last step that its operands need."""
        found: dict[UOp, int] = {}
        end = self.end
        for node in nodes:
            found[node] = max([end[x] if x in end else found[x] for x in node.src], default=0)
        return found

    def uses(self, nodes: Sequence[UOp], *, indirect: bool = False) -> dict[UOp, LiveRange]:
        """Return the steps that read each value, or if `indirect` anything computed from it.

        A pure node is computed when it is first read.
        """
        found: dict[UOp, LiveRange] = {}
        for node in reversed(nodes):
            sources = node.src
            if isinstance(node, Region):
                sources, first, last = node.results, self.end[node] + 1, self.end[node] + 1
            elif node.op.declaration.waits and node not in found:
                continue  # It only names an accumulator, which a later dot has updated in place.
            elif node in self.step:
                first = last = self.step[node]
            elif node in found:
                first, last = found[node]
                last = last if indirect or node.op in _RENAMING else first
            else:
                continue
            for source in sources:
                earliest, latest = found.get(source, (sys.maxsize, 0))
                found[source] = LiveRange(min(first, earliest), max(last, latest))
        return found

    def registers(self, uses: Mapping[UOp, LiveRange]) -> int:
        """Return an estimate of the registers that a thread needs, given the `uses` of its values.

        It errs low. Integers that are only computed are left out, since many of them repeat.
        """
        loops = [(self.step[loop], self.end[loop]) for loop in self.loops]
        made = dict(self.step)  # the step that gives each value, unless it is pure
        for effect, at in self.step.items():
            if effect.op in Group.LOOP:
                made.update(dict.fromkeys(effect.body.args, at))
            if effect.op in Group.CONTROL:
                made.update(dict.fromkeys(results_of(effect), self.end[effect] + 1))
        changes = [0] * (len(self.step) + 2)
        for node, (first, last) in uses.items():
            computed = node.dtype.is_floating() and node.src and node.op not in _RENAMING
            if node.shape and (node in made or computed):
                start = made.get(node, first)
                # The assembler delays a load from shared memory until it is needed, but for a loop.
                held = node.op is not ThreadOp.SHARED_LOAD or any(
                    start < x <= first for x, _ in loops
                )
                first = start if held else first
                last = max([last, *(end + 1 for at, end in loops if first < at < last <= end)])
                changes[first] += words(node)
                changes[last] -= words(node)
        return max(itertools.accumulate(changes)) + OTHER_REGISTERS


def free_room(size: int, context: Context) -> int:
    """Return the most shared memory with which as many programs run at once as with `size`."""
    chip = context.chip
    return chip.shared_share(chip.resident(context.threads, context.needed_registers, size))


def room_outside_loops(size: int, context: Context) -> int:
    """Return how far `size` may grow to save barriers that are passed only once.

    That is not far, since shared memory comes out of the L1 cache.
    """
    return min(free_room(size, context), size + ONE_BARRIER_BYTES)


def words(node: UOp) -> int:
    """Return the 32-bit registers that an array takes."""
    return -(-node.numel * node.dtype.bits // 32)


def extent(places: Mapping[UOp, range]) -> int:
    """Return the bytes of shared memory that buffers in these places take."""
    return max((place.stop for place in places.values()), default=0)
