"""Happens-before within a block, by vector clocks: the basis of shared-memory race detection.

Every access takes the next tick of one clock, and is made by an *agent*: a warp, or an asynchronous
unit such as TMA. A thread *knows* an agent's accesses up to some time: those happen before its own.
A block's *floor* is the time of its last barrier. For example:

    time 1   warp 0 writes x
    time 2   warp 1 reads x      a race: its threads know warp 0 up to time 0
             block barrier       the block's floor becomes 2: all know everything until then
    time 3   warp 1 reads x      ordered

Block barriers, by far the commonest case, only move the floor. Narrower synchronisation passes
vector clocks from the threads that `release` to those that `acquire`.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from blockdsl.sim.lanes import Array, Geometry, some

VectorClock = dict[int, int]  # agent -> time


def merge(into: VectorClock, more: VectorClock) -> None:
    for agent, time in more.items():
        into[agent] = max(time, into.get(agent, 0))


class Clocks:
    """Each thread's vector clock: the later of its block's floor and its entry in `known`."""

    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry
        self.now = 0
        self.floors = np.zeros(geometry.blocks, np.int32)
        self.lowest_floor = 0
        self.known = np.zeros((geometry.warps, geometry.size), np.int32)  # by agent and lane
        self._agents: dict[Hashable, int] = {}

    def agent(self, name: Hashable) -> int:
        """Return the agent number of an asynchronous unit. A block's warps are numbered first."""
        if name not in self._agents:
            self._agents[name] = len(self.known)
            self.known = np.vstack([self.known, np.zeros_like(self.known[:1])])
        return self._agents[name]

    def sync_blocks(self, blocks: Array | slice) -> None:
        """Run a barrier in `blocks`, which orders every access that has been recorded.

        That is safe for a unit's access, which is recorded only once some thread has waited for it.
        """
        self.floors[blocks] = self.now
        self.lowest_floor = int(self.floors.min())

    def sync_warps(self, threads: Array) -> None:
        """Synchronise `threads` with their warps: each learns all that any lane of it knows."""
        size = self.geometry.warp_size
        pooled = self.known.reshape(len(self.known), -1, size).max(axis=2)
        self.known[:, threads] = pooled[:, threads // size]
        self.known[self.geometry.warp[threads], threads] = self.now

    def release(self, threads: Array) -> VectorClock:
        """Return the joint vector clock of threads of one block, with their warps' own work."""
        times = self.known[:, threads].max(axis=1)
        times[self.geometry.warp[threads]] = self.now
        return dict(enumerate(times.tolist()))

    def acquire(self, threads: Array, clock: VectorClock) -> None:
        times = np.zeros((len(self.known), 1), np.int32)
        times[list(clock), 0] = list(clock.values())
        self.known[:, threads] = np.maximum(self.known[:, threads], times)


class Access(NamedTuple):
    """One instruction's accesses: chunks of `size` bytes, numbered across the batch's blocks."""

    chunks: Array
    size: int
    threads: Array
    agents: Array | None = None  # None means each thread's warp
    collective: bool = False  # made by the warp as a whole, so every lane knows of it

    def select(self, rows: Array) -> Access:
        agents = None if self.agents is None else self.agents[rows]
        return Access(self.chunks[rows], self.size, self.threads[rows], agents, self.collective)

    def entries(self, table: Array, granule: int) -> Array:
        """Return a row for each chunk, from a table with an entry for each `granule` bytes."""
        return table.reshape(-1, self.size // granule).take(self.chunks, axis=0)

    def cells(self, granule: int) -> Access:
        """Return the same access, split into chunks of `granule` bytes."""
        split = self.size // granule
        if split == 1:
            return self
        repeated = self.select(np.arange(len(self.chunks)).repeat(split))
        cells = (self.chunks[:, None] * split + np.arange(split)).ravel()
        return repeated._replace(chunks=cells, size=granule)


class Conflicts(NamedTuple):
    """For each cell of an access, the times of two earlier accesses to it, or 0."""

    cells: Access
    unordered: Array  # the latest that does not happen before this access
    ordered: Array  # the latest that does


class History:
    """The last access of one kind, by each agent, to each cell of shared memory.

    An access is only logged at first. Usually a barrier follows and the log is dropped. The tables
    are filled in only when a later access may conflict.
    """

    MAX_LOG = 256

    def __init__(self, clocks: Clocks, size: int, granule: int) -> None:
        self.clocks = clocks
        self.granule = granule
        self.newest = 0
        self.log: list[tuple[int, Access]] = []
        self.latest = np.zeros(size // granule, np.int32)  # by any agent, up to time `marked`
        self.marked = 0
        self.times = np.zeros((0, size // granule), np.int32)
        self.lanes = np.zeros((0, size // granule), np.uint64)  # a bit for each lane of the warp

    def refine(self, granule: int) -> None:
        """Switch to smaller cells, of `granule` bytes."""
        split, self.granule = self.granule // granule, granule
        self.latest = self.latest.repeat(split)
        self.times, self.lanes = self.times.repeat(split, 1), self.lanes.repeat(split, 1)

    def record(self, access: Access) -> None:
        if self.newest <= self.clocks.lowest_floor:
            self.log.clear()
        elif len(self.log) >= self.MAX_LOG:
            self._tabulate()
        self.newest = self.clocks.now
        self.log.append((self.newest, access))

    def _mark(self) -> None:
        """Bring `latest` up to date, which is enough to show that most accesses do not race."""
        for time, access in reversed(self.log):
            if time <= self.marked:
                break
            rows = self.latest.reshape(-1, access.size // self.granule)
            rows[access.chunks] = np.maximum(rows.take(access.chunks, axis=0), time)
        self.marked = self.newest

    def _tabulate(self) -> None:
        """Empty the log into `times` and `lanes`."""
        self._mark()
        clocks, geometry = self.clocks, self.clocks.geometry
        if missing := len(clocks.known) - len(self.times):
            self.times = np.pad(self.times, ((0, missing), (0, 0)))
            self.lanes = np.pad(self.lanes, ((0, missing), (0, 0)))
        for time, access in self.log:
            cells, _, threads, agents, collective = access.cells(self.granule)
            agents = geometry.warp[threads] if agents is None else agents
            known = np.maximum(
                clocks.known[agents, threads], clocks.floors[geometry.block[threads]]
            )
            # The lanes of the agent's last access stay, unless this one is ordered after it.
            self.lanes[agents, cells] *= self.times[agents, cells] > known
            self.times[agents, cells] = time
            if access.agents is None and not collective:
                np.bitwise_or.at(self.lanes, (agents, cells), self._bits(threads))
        self.log.clear()

    def _bits(self, threads: Array) -> Array:
        return np.left_shift(np.uint64(1), self.clocks.geometry.lane[threads].astype(np.uint64))

    def conflicts(self, access: Access) -> Conflicts | None:
        """Return the conflicts of `access`, or None if it is ordered after all recorded ones."""
        clocks, geometry = self.clocks, self.clocks.geometry
        if self.newest <= clocks.lowest_floor:
            return None
        self._mark()
        latest = access.entries(self.latest, self.granule)
        if not some(latest > clocks.floors[geometry.block[access.threads], None]):
            return None
        self._tabulate()
        cells = access.cells(self.granule)
        threads, times = cells.threads, self.times.take(cells.chunks, axis=1)
        floors = clocks.floors[geometry.block[threads]]
        unknown = times > np.maximum(clocks.known.take(threads, axis=1), floors)
        if not some(unknown):
            return None
        # Of its own warp's accesses, a thread knows those that its own lane made.
        own = geometry.warp[threads], np.arange(len(threads))
        lanes, bit = self.lanes[own[0], cells.chunks], self._bits(threads)
        known = ~unknown
        known[own] |= lanes & bit != 0
        unknown[own] &= lanes & ~bit != 0
        if not some(unknown):
            return None
        return Conflicts(cells, (times * unknown).max(axis=0), (times * known).max(axis=0))
