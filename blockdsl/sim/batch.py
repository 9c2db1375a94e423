"""The scheduler, which runs a batch of blocks: divergence, reconvergence, barriers and spin loops.

Threads that are at the same step run it together, whichever blocks they are in. After a branch, the
group of lowest rank runs first, so the others wait for it where the paths join. A group that has
polled memory and loops, or that lacks the rest of its warp, sleeps until no other group can run.
When all sleep and nothing has changed since they last did, the batch is stuck.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import NamedTuple, TypeVar, cast

import numpy as np

from blockdsl.errors import KernelFault
from blockdsl.forks import cached_property
from blockdsl.sim.barriers import SAME_BARRIER, Barrier
from blockdsl.sim.counters import Counters
from blockdsl.sim.happens_before import Access
from blockdsl.sim.lanes import Array, Geometry, Lanes, first, some, some_along
from blockdsl.sim.memory import GlobalAccess, GlobalMemory, PrivateMemory
from blockdsl.sim.program import Program, Site
from blockdsl.sim.races import IntraBlockRaces
from blockdsl.sim.registers import RegisterPlan, Registers
from blockdsl.sim.shared import SharedMemory

LOOPS_BETWEEN_SLEEPS = 256  # even a loop that polls nothing lets others run
SLEEPS_BETWEEN_PAUSES = 64
MAX_CYCLE = 4  # the longest cycle of states, in sleeps, that is detected


class Kernel(NamedTuple):
    """What a batch needs to know of the code that it runs."""

    program: Program
    registers: RegisterPlan
    warp_size: int
    shared_base: int
    shared_bytes: int
    private_bytes: int


class Pause(Enum):
    SPINNING = auto()  # it may be waiting for another batch
    STUCK = auto()  # only a write by another batch can change anything


class Unit:
    """The state that one family of instructions, such as `wgmma`, keeps for a batch.

    `Batch.unit` creates it on first use.
    """

    def __init__(self, batch: Batch) -> None:
        self.batch = batch

    def finish(self) -> None:
        """Check or complete outstanding work, once every thread has exited."""


SomeUnit = TypeVar("SomeUnit", bound=Unit)


class Batch:
    """Several blocks of a launch: their threads' state, and which threads wait at which step."""

    def __init__(
        self, kernel: Kernel, geometry: Geometry, memory: GlobalMemory, counters: Counters
    ) -> None:
        self.kernel = kernel
        self.program = kernel.program
        self.geometry = geometry
        self.memory = memory
        self.counters = counters
        self.registers = Registers(kernel.registers, geometry)
        self.alive = Lanes(geometry.thread < geometry.threads, alone=True)
        self.pc = 0
        self.polled = False  # a step sets this when it reads what another thread may be changing
        self.events = 0  # a step increments this when it changes a unit's state
        # Called with the addresses, size and threads of each ordinary write to global memory.
        self.on_global_write: Callable[[Array, int, Array], None] | None = None
        self._ready = {0: self.alive}
        self._sleeping: dict[int, Lanes] = {}
        self._barriers: dict[int, Barrier] = {}
        self._units: dict[type[Unit], Unit] = {}
        self._loops = 0

    @cached_property
    def shared(self) -> SharedMemory:
        kernel = self.kernel
        return SharedMemory(self.geometry, kernel.shared_base, kernel.shared_bytes, self.site)

    @cached_property
    def private(self) -> PrivateMemory:
        return PrivateMemory(self.geometry, self.kernel.private_bytes)

    @cached_property
    def _races(self) -> IntraBlockRaces:
        return IntraBlockRaces(self.shared.clocks)

    def unit(self, kind: type[SomeUnit]) -> SomeUnit:
        if kind not in self._units:
            self._units[kind] = kind(self)
        return cast(SomeUnit, self._units[kind])

    def site(self) -> Site:
        return self.program.sites[self.pc]

    def global_access(
        self,
        access: str,
        addresses: Array,
        size: int,
        threads: Array,
        slot: int | None,
        ordering: str | None = None,
        stored: Array | None = None,
    ) -> GlobalAccess:
        """Check and count a "load", "store" or "atomic" at addresses made from register `slot`.

        `ordering` is as in `accesses.Request`, and `stored` holds a store's bytes.
        """
        origin = None if slot is None else self.registers.origins.get(slot)
        window = self.memory.window(access, addresses, size, origin, threads, self.geometry)
        self.counters.note_access(self.pc, f"global {access}", addresses, size, threads)
        if self.on_global_write and access != "load":
            self.on_global_write(addresses, size, threads)
        if (inter_block_races := self.memory.inter_block_races) is None:
            return window
        clocks = self.shared.clocks
        if ordering or access == "atomic":
            inter_block_races.synchronise(clocks, access, addresses, threads, ordering or "relaxed")
            return window
        changes = None if stored is None else some_along(window.read() != stored)
        self._races.note(access, addresses, size, threads, self.site(), changes)
        if access == "store":
            inter_block_races.note_store(clocks, addresses, size, threads, self.site())
        else:
            inter_block_races.check_load(clocks, addresses, size, threads)
        return window

    def device_fence(self, lanes: Lanes, ordering: str) -> None:
        """Run a fence whose scope is the device, or wider."""
        if self.memory.inter_block_races:
            self.memory.inter_block_races.fence(self.shared.clocks, lanes.index, ordering)

    def shared_access(self, access: str, addresses: Array, size: int, threads: Array) -> Access:
        """Check the bounds of an access to shared memory, and count it."""
        located = self.shared.locate(addresses, size, threads)
        self.counters.note_access(self.pc, f"shared {access}", addresses, size, threads)
        return located

    # A step calls these to hand its lanes to the scheduler. Each returns True if it took them.

    def jump(self, target: int, lanes: Lanes) -> bool:
        if target <= self.pc:
            self._loops += 1
            if self.polled or self._loops % LOOPS_BETWEEN_SLEEPS == 0:
                self.polled = False
                return self._queue(self._sleeping, target, lanes)
        return self._queue(self._ready, target, lanes)

    def branch(self, slot: int, taken: int, otherwise: int, lanes: Lanes) -> bool:
        condition = self.registers.defined(slot, lanes, "a branch's condition")
        if chosen := lanes.where(condition):
            self.jump(taken, chosen)
        if chosen is not lanes:
            self.jump(otherwise, Lanes(lanes.mask & ~condition) if chosen else lanes)
        return True

    def requeue(self, lanes: Lanes) -> bool:
        """Queue these lanes to run the current step later, by themselves."""
        return self._queue(self._ready, self.pc, lanes)

    def exit(self, lanes: Lanes) -> bool:
        self.alive = Lanes(self.alive.mask & ~lanes.mask, alone=True)
        for number in list(self._barriers):
            self._complete(number)
        return True

    def converge(self, lanes: Lanes, size: int, members: Array | None = None) -> bool:
        """Put to sleep the lanes whose group of `size` threads has not yet converged at this step.

        `members` is a mask of the warp's lanes that a thread must wait for; by default, all.
        """
        if lanes.alone:
            return False
        absent = (self.alive.mask & ~lanes.mask).reshape(-1, size)
        if members is None:
            held = lanes.where(absent.any(axis=1).repeat(size))
        else:
            bits = (absent << np.arange(size, dtype=members.dtype)).sum(1, dtype=members.dtype)
            held = lanes.where(bits.repeat(size) & members != 0)
        if held is None:
            return False
        if held is not lanes:
            self.requeue(Lanes(lanes.mask & ~held.mask))
        return self._queue(self._sleeping, self.pc, held)

    def barrier(
        self,
        lanes: Lanes,
        number: int = 0,
        count: int | None = None,
        wait: bool = True,
        aligned: bool = True,
    ) -> bool:
        """Arrive at a barrier for `count` threads, or the whole block, and optionally wait."""
        if count is None and wait and lanes.alone and number not in self._barriers:
            self.shared.clocks.sync_blocks(slice(None))
            return False
        nobody = np.zeros(self.geometry.size, bool)
        fresh = Barrier(self.geometry, count, nobody, aligned and count is None)
        barrier = self._barriers.setdefault(number, fresh)
        if barrier.count != count:
            raise KernelFault(f"threads disagree on how many of them use barrier {number}")
        barrier.arrive(lanes.mask, self.shared.clocks)
        if wait:
            barrier.wait(self.pc, lanes.mask)
        else:
            self._queue(self._ready, self.pc + 1, lanes)
        self._complete(number)
        return True

    def _complete(self, number: int) -> None:
        barrier = self._barriers[number]
        for pc, mask in barrier.complete(self.alive.mask, self.shared.clocks).items():
            self._queue(self._ready, pc + 1, Lanes(mask))
        if not some(barrier.arrived):
            del self._barriers[number]

    def _queue(self, queue: dict[int, Lanes], pc: int, lanes: Lanes) -> bool:
        queue[pc] = Lanes(queue[pc].mask | lanes.mask) if pc in queue else lanes
        return True

    # The scheduler.

    def run(self) -> Iterator[Pause]:
        """Run to the end, pausing whenever other batches should get a turn."""
        sleeps = 0
        remembered: list[object] = []
        while self.alive.count:
            if self._ready:
                self._run_group()
                continue
            if not self._sleeping:
                raise self.deadlock()
            sleeps += 1
            # Cycle detection: the state is saved at each power of two, and compared with the next
            # few.
            age = sleeps - (1 << sleeps.bit_length() - 1)
            if sleeps >= 2 * MAX_CYCLE and age == 0:
                remembered = self._state()
            elif remembered and age <= MAX_CYCLE and _same(remembered, self._state()):
                sleeps, remembered = 0, []
                yield Pause.STUCK
            elif sleeps % SLEEPS_BETWEEN_PAUSES == SLEEPS_BETWEEN_PAUSES - 1:
                yield Pause.SPINNING
            self._ready, self._sleeping = self._sleeping, {}
        for unit in self._units.values():
            unit.finish()

    def _run_group(self) -> None:
        ready, steps = self._ready, self.program.steps
        start = self.pc = min(ready, key=self.program.rank) if len(ready) > 1 else next(iter(ready))
        lanes = ready.pop(start)
        if lanes.count == self.alive.count:
            lanes = self.alive
        try:
            if self._barriers:
                self._check_not_past_barrier(lanes)
            while not steps[self.pc](self, lanes):
                self.pc += 1
        except KernelFault as fault:
            raise self.site().blame(fault) from None
        # A group that was put to sleep will run its last step again, so that is not counted.
        stop = self.pc + (self.pc in self.program.jumps or not self._holds(self.pc, lanes))
        warps = self.geometry.size // self.geometry.warp_size
        if not lanes.everyone:
            warps = int(np.count_nonzero(self.geometry.by_warp(lanes.mask).any(axis=1)))
        self.counters.note_run(start, stop, warps)

    def _holds(self, pc: int, lanes: Lanes) -> bool:
        return pc in self._sleeping and some(self._sleeping[pc].mask & lanes.mask)

    def _check_not_past_barrier(self, lanes: Lanes) -> None:
        """Fault if `lanes` have skipped a barrier that others wait at. Exiting is allowed."""
        program, geometry, here = self.program, self.geometry, self.pc
        blocks = geometry.blocks_of(lanes.mask)
        for barrier in self._barriers.values():
            for pc, waiting in barrier.waiting.items():
                if not barrier.aligned or not some(waiting & blocks) or program.is_exit(here):
                    continue
                if program.reaches(pc, here) and not program.reaches(here, pc):
                    self.pc = pc
                    who = geometry.describe(first(waiting & blocks))
                    cause = f"divergent barrier: {who} waits here, and others have gone past"
                    raise KernelFault(cause, SAME_BARRIER)

    def _state(self) -> list[object]:
        """Return all the state that decides what the batch does next."""
        state: list[object] = [self.memory.version, self.events, self.alive.count]
        for pc, lanes in sorted(self._sleeping.items()):
            state += [pc, lanes.mask]
        state += [barrier.arrived for barrier in self._barriers.values()]
        return [*state, self.shared.data.copy(), self.private.data.copy(), *self.registers.values]

    def deadlock(self) -> KernelFault:
        """Build the fault for a batch in which no thread can make progress."""
        waits = [(pc, lanes.mask, "waits for ever") for pc, lanes in self._sleeping.items()]
        for barrier in self._barriers.values():
            how = "waits at a divergent barrier"
            waits += [(pc, mask, how) for pc, mask in barrier.waiting.items()]
        sites, describe = self.program.sites, self.geometry.describe
        (pc, mask, how), *others = waits
        advice = [f"{describe(first(mask))} {how} at {sites[pc]}" for pc, mask, how in others[:4]]
        fault = KernelFault(f"deadlock: {describe(first(mask))} {how}", "\n".join(advice))
        return sites[pc].blame(fault)


def _same(before: list[object], after: list[object]) -> bool:
    return len(before) == len(after) and all(
        old is new or np.array_equal(np.asarray(old), np.asarray(new))
        for old, new in zip(before, after)
    )
