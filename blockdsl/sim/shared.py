"""The shared memory of a batch's blocks: bounds, undefined bytes, races and asynchronous access.

An asynchronous access (`cp.async`, TMA, `wgmma`) lasts from its `begin_` call to its `finish_`
call. Any conflicting access in between is a fault, so its bytes can safely move at once.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from blockdsl.errors import KernelFault
from blockdsl.sim.happens_before import Access, Clocks, History
from blockdsl.sim.lanes import CHUNK, Array, Geometry, first, some, some_along
from blockdsl.sim.memory import check_alignment, chunks_of, round_up, rows_of
from blockdsl.sim.program import Site

WIDEST = 16  # the widest access of a thread in bytes, and the unit of all asynchronous work


class Hazard(NamedTuple):
    """The words for one kind of race: what an earlier instruction did, and how to fix it."""

    state: str
    advice: str


_NEEDS_BARRIER = "No barrier orders the two."
_NEEDS_WAIT = "Wait for that to complete first."
_READ = Hazard("read by another thread", _NEEDS_BARRIER)
_WRITTEN = Hazard("written by another thread", _NEEDS_BARRIER)
_ATOMIC = Hazard("accessed atomically by another thread", _NEEDS_BARRIER)
_CONTESTED = Hazard("given another value by another thread", "Only one of the two values can stay.")
_BEING_READ = Hazard("still being read by the asynchronous operation", _NEEDS_WAIT)
_BEING_WRITTEN = Hazard("still being written by the asynchronous copy", _NEEDS_WAIT)
_RESERVED = Hazard("part of the barrier object made", "Invalidate that object first.")


class SharedMemory:
    """`size` bytes for each block, at addresses from `base`. `site()` is the running instruction.

    Races are tracked in cells of `granule` bytes, which is the narrowest access so far.
    """

    def __init__(self, geometry: Geometry, base: int, size: int, site: Callable[[], Site]) -> None:
        self.geometry = geometry
        self.base = base
        self.size = size
        self.site = site
        self.stride = round_up(size, max(CHUNK))
        total = geometry.blocks * self.stride
        self.data = np.full(total, 0xFF, np.uint8)
        self.undefined = np.full(total, 0xFF, np.uint8)
        self.clocks = Clocks(geometry)
        self.granule = WIDEST
        self.reads = History(self.clocks, total, WIDEST)
        self.writes = History(self.clocks, total, WIDEST)
        self.atomics = History(self.clocks, total, WIDEST)
        self.on_write: Callable[[Access], None] | None = None  # called on each ordinary write
        self.on_read: Callable[[Access], None] | None = None  # called on each load
        self._starts = geometry.block * self.stride
        self._sites: dict[int, Site] = {}  # the instruction at each time
        self._changed = np.zeros(total // WIDEST, np.int32)  # when each cell last changed
        self._claimed = np.zeros(total // WIDEST, np.int32)  # when an async write began
        self._reserved: set[int] = set()  # the times in `_claimed` that are mbarriers, not copies
        self._reading: dict[int, Access] = {}  # asynchronous reads, by the time they began

    def locate(self, addresses: Array, size: int, threads: Array) -> Access:
        """Check the bounds and alignment of int64 addresses, each in its thread's block."""
        check_alignment(addresses, size, threads, self.geometry, "shared-memory access")
        offsets = addresses - self.base
        if int(offsets.view(np.uint64).max()) + size > self.size:
            row = first((offsets < 0) | (offsets > self.size - size))
            raise KernelFault(
                f"shared-memory access out of bounds: {size} bytes at offset {offsets[row]} of "
                f"{self.size}, in {self.geometry.describe(threads[row])}"
            )
        if size < self.granule:
            self._changed = self._changed.repeat(self.granule // size)
            self._claimed = self._claimed.repeat(self.granule // size)
            self.granule = size
            for history in (self.reads, self.writes, self.atomics):
                history.refine(size)
        return Access((offsets + self._starts[threads]) >> (size.bit_length() - 1), size, threads)

    def peek(self, access: Access) -> tuple[Array, Array | None]:
        """Return the bytes and their undefined bits, with no checks."""
        chunk = CHUNK[access.size]
        undefined = rows_of(self.undefined.view(chunk).take(access.chunks))
        data = rows_of(self.data.view(chunk).take(access.chunks))
        return data, undefined if some(undefined) else None

    def poke(self, access: Access, rows: Array, undefined: Array | None) -> None:
        chunk = CHUNK[access.size]
        self.data.view(chunk)[access.chunks] = chunks_of(rows)
        bits = np.zeros(1, chunk) if undefined is None else chunks_of(undefined)
        self.undefined.view(chunk)[access.chunks] = bits

    def load(self, access: Access, atomic: bool = False) -> tuple[Array, Array | None]:
        """Check, record and do a load. An `atomic` one races only with ordinary accesses."""
        self._check_claims(access, "reads")
        if atomic:
            self._check_written(access)
            self._record(self.atomics, access)
        else:
            self.note_read(access)
        if self.on_read:
            self.on_read(access)
        return self.peek(access)

    def note_read(self, access: Access) -> None:
        """Check and record a read, which may be of an mbarrier's reserved bytes."""
        self._check_read(access)
        self._record(self.reads, access)

    def store(
        self, access: Access, rows: Array, undefined: Array | None, atomic: bool = False
    ) -> None:
        self._check_claims(access, "writes")
        if atomic:
            self._check_readers(access)
            self._check(self.writes, access, "writes", _WRITTEN)
            self.poke(access, rows, undefined)
        else:
            self._write(access, rows, undefined)
        self._record_write(access, self.site(), self.atomics if atomic else self.writes)

    def begin_read(self, access: Access) -> int:
        """Begin an asynchronous read, and return a ticket for `finish_read`."""
        self._check_claims(access, "reads")
        self._check_read(access)
        self._reading[self._tick(self.site())] = access
        return self.clocks.now

    def finish_read(self, ticket: int, rows: Array | None = None) -> None:
        """End an asynchronous read, or only those of its unfinished rows that `rows` selects."""
        access = self._reading.pop(ticket)
        if rows is not None and not rows.all():
            self._reading[ticket], access = access.select(~rows), access.select(rows)
        self._tick(self._sites[ticket])
        self.reads.record(access)

    def begin_write(self, access: Access, rows: Array) -> int:
        """Begin an asynchronous write, and return a ticket for `finish_write`."""
        # Two copies of the same value do not race.
        if some(access.entries(self._claimed, self.granule)):
            changing = some_along(self._differs(access, rows, None))
            self._check_claims(access.select(changing), "writes")
        self._write(access, rows, None)
        self._fill(self._claimed, access, self._tick(self.site()))
        return self.clocks.now

    def finish_write(self, ticket: int, access: Access) -> None:
        self._fill(self._claimed, access, 0)
        self._record_write(access, self._sites[ticket], self.writes)

    def reserve(self, access: Access) -> None:
        """Write an opaque object (an mbarrier). Accessing its bytes faults until `unreserve`."""
        junk = np.full((len(access.chunks), access.size), 0xFF, np.uint8)
        self.store(access, junk, junk)
        self._fill(self._claimed, access, self.clocks.now)
        self._reserved.add(self.clocks.now)

    def unreserve(self, access: Access) -> None:
        self._fill(self._claimed, access, 0)
        self._check_readers(access)
        self._check(self.writes, access, "writes", _WRITTEN)
        self._record(self.writes, access)

    def race(self, access: Access, row: int, does: str, time: int, hazard: Hazard) -> KernelFault:
        """Build the fault for a row of `access` that races with the instruction at `time`."""
        offset, other = access.chunks[row] * access.size % self.stride, self._sites[time]
        thread = self.geometry.describe(access.threads[row])
        return KernelFault(
            f"shared-memory race: {thread} {does} byte {offset}, "
            f"{hazard.state} at {other.location}",
            f"{hazard.advice} The other instruction is at {other}",
        )

    def _tick(self, site: Site) -> int:
        self.clocks.now += 1
        self._sites[self.clocks.now] = site
        return self.clocks.now

    def _record(self, history: History, access: Access) -> None:
        self._tick(self.site())
        history.record(access)

    def _record_write(self, access: Access, site: Site, history: History) -> None:
        self._tick(site)
        history.record(access)
        if self.on_write and access.agents is None:
            self.on_write(access)

    def _fill(self, table: Array, access: Access, time: int) -> None:
        table.reshape(-1, access.size // self.granule)[access.chunks] = time

    def _differs(self, access: Access, rows: Array, undefined: Array | None) -> Array:
        """Return the bits in which `rows` differ from memory. Two undefined bits are equal."""
        old, old_undefined = self.peek(access)
        differs: Array = old ^ rows
        if undefined is None:
            return differs if old_undefined is None else differs | old_undefined
        if old_undefined is None:
            return differs | undefined
        differs = differs & ~undefined | (undefined ^ old_undefined)
        return differs

    def _write(self, access: Access, rows: Array, undefined: Array | None) -> None:
        """Check and do a write. Writes of one value do not race, so only changes are checked."""
        self._check_readers(access)
        self._check(self.atomics, access, "writes", _ATOMIC)
        if found := self.writes.conflicts(access):
            differs = self._differs(access, rows, undefined).reshape(-1, self.granule).any(axis=1)
            self._refuse(found.cells, found.unordered * differs, "writes", _WRITTEN)
            self._changed[found.cells.chunks[found.unordered == 0]] = self.clocks.now + 1
        else:
            self._fill(self._changed, access, self.clocks.now + 1)
        self.poke(access, rows, undefined)
        if some(lost := self._differs(access, rows, undefined)):
            raise self.race(access, first(lost), "writes", self._tick(self.site()), _CONTESTED)

    def _check_read(self, access: Access) -> None:
        self._check(self.atomics, access, "reads", _ATOMIC)
        self._check_written(access)

    def _check_written(self, access: Access) -> None:
        if found := self.writes.conflicts(access):
            # Of several writes of one value, only one needs to happen before the read.
            unaware = found.ordered < self._changed[found.cells.chunks]
            self._refuse(found.cells, found.unordered * unaware, "reads", _WRITTEN)

    def _check(self, history: History, access: Access, does: str, hazard: Hazard) -> None:
        if found := history.conflicts(access):
            self._refuse(found.cells, found.unordered, does, hazard)

    def _refuse(self, cells: Access, times: Array, does: str, hazard: Hazard) -> None:
        if some(times):
            row = first(times)
            raise self.race(cells, row, does, int(times[row]), hazard)

    def _check_claims(self, access: Access, does: str) -> None:
        times = access.entries(self._claimed, self.granule)
        if some(times):
            row = first(times)
            time = int(times[row].max())
            hazard = _RESERVED if time in self._reserved else _BEING_WRITTEN
            raise self.race(access, row, does, time, hazard)

    def _check_readers(self, access: Access) -> None:
        """Fault if the write `access` races with an earlier read, or with one in flight."""
        self._check(self.reads, access, "writes", _READ)
        if self._reading:
            since = np.zeros(len(self.data) // WIDEST, np.int32)
            for time, reading in self._reading.items():
                since[reading.chunks * reading.size // WIDEST] = time
            times = since[access.chunks * access.size // WIDEST]
            self._refuse(access, times, "writes", _BEING_READ)
