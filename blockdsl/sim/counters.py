"""Performance counters of a launch: instructions, memory requests, bank conflicts and sectors.

The unit is one instruction of one warp, as in NVIDIA's profiler. Addresses are stored, and are
analysed only when a figure is asked for, or when many have piled up.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from blockdsl.errors import Location
from blockdsl.forks import cached_property
from blockdsl.sim.lanes import Array
from blockdsl.sim.program import Program, Site

SECTOR_BYTES = 32
BANK_BYTES = 4
BANKS = 32


@dataclass
class Tally:
    """The counts for one instruction, one source line or a whole launch.

    `bank_conflicts` counts passes beyond the fewest possible at the access's width. `widths` counts
    requests by kind and by bytes for each thread, as in `("global load", 16)`. `bulk_sectors`
    counts the sectors that TMA moves.
    """

    instructions: int = 0
    shared_requests: int = 0
    bank_conflicts: int = 0
    global_requests: int = 0
    sectors: int = 0
    bulk_sectors: int = 0
    widths: Counter[tuple[str, int]] = field(default_factory=Counter)

    def add(self, other: Tally) -> None:
        self.instructions += other.instructions
        self.shared_requests += other.shared_requests
        self.bank_conflicts += other.bank_conflicts
        self.global_requests += other.global_requests
        self.sectors += other.sectors
        self.bulk_sectors += other.bulk_sectors
        self.widths += other.widths


class _Request(NamedTuple):
    pc: int
    kind: str
    addresses: Array
    size: int
    threads: Array


class Counters:
    """The figures of a launch: `total`, `by_instruction` and `by_line`."""

    MAX_STORED_ADDRESSES = 1 << 21
    REQUEST_OVERHEAD = 64  # the memory overhead of a stored request, in addresses

    def __init__(self, program: Program, warp_size: int) -> None:
        self._program = program
        self._warp_size = warp_size
        self._runs: Counter[tuple[int, int]] = Counter()
        self._requests: list[_Request] = []
        self._kept = 0
        self._tallies: defaultdict[int, Tally] = defaultdict(Tally)

    def note_run(self, start: int, stop: int, warps: int) -> None:
        self._runs[start, stop] += warps

    def note_access(self, pc: int, kind: str, addresses: Array, size: int, threads: Array) -> None:
        """Record a memory request. `kind` starts with "global" or "shared"."""
        self._requests.append(_Request(pc, kind, addresses, size, threads))
        self._kept += len(addresses) + self.REQUEST_OVERHEAD
        if self._kept > self.MAX_STORED_ADDRESSES:
            self._analyse()

    def note_bulk(self, pc: int, access: str, size: int, addresses: Array) -> None:
        """Record a TMA copy of `size` bytes, which does not count as a warp's request."""
        self._tallies[pc].widths[f"bulk {access}", size] += 1
        sectors = addresses // SECTOR_BYTES
        self._tallies[pc].bulk_sectors += int(np.count_nonzero(np.diff(sectors, prepend=-1)))

    def _analyse(self) -> None:
        for pc, kind, addresses, size, threads in self._requests:
            tally, warps = self._tallies[pc], threads // self._warp_size
            requests = 1 + int(np.count_nonzero(warps[1:] != warps[:-1]))
            tally.widths[kind, size] += requests
            if kind.startswith("global"):
                tally.global_requests += requests
                sectors = addresses // SECTOR_BYTES
                tally.sectors += len(_distinct(sectors * (warps[-1] + 1) + warps))
            else:
                tally.shared_requests += requests
                tally.bank_conflicts += _bank_conflicts(addresses, size, threads)
        self._requests.clear()
        self._kept = 0

    @cached_property
    def by_instruction(self) -> dict[Site, Tally]:
        """The tally of every instruction that ran, in the order of the text."""
        self._analyse()
        for (start, stop), warps in self._runs.items():
            for pc in range(start, stop):
                if pc not in self._program.uncounted:
                    self._tallies[pc].instructions += warps
        found: defaultdict[Site, Tally] = defaultdict(Tally)
        for pc in sorted(self._tallies):
            found[self._program.sites[pc]].add(self._tallies[pc])
        return dict(found)

    @cached_property
    def by_line(self) -> dict[Location, Tally]:
        """The tally of each `Location(file, line)` of the user's source that the code names."""
        found: defaultdict[Location, Tally] = defaultdict(Tally)
        for site, tally in self.by_instruction.items():
            found[Location(site.location.file, site.location.line)].add(tally)
        return dict(found)

    @cached_property
    def total(self) -> Tally:
        total = Tally()
        for tally in self.by_instruction.values():
            total.add(tally)
        return total


def _distinct(keys: Array) -> Array:
    """Do `np.unique`, without its overhead on short arrays."""
    keys = np.sort(keys)
    distinct: Array = keys[np.concatenate([[True], keys[1:] != keys[:-1]])]
    return distinct


def _bank_conflicts(addresses: Array, size: int, threads: Array) -> int:
    """Count the extra passes that an access to shared memory needs.

    One pass serves as many neighbouring lanes as fill the banks, and one word of each bank.
    """
    unit = max(size, BANK_BYTES)
    units = BANKS * BANK_BYTES // unit
    wanted = _distinct((threads // units << 32) + addresses // unit)
    phases = wanted >> 32
    demand = np.bincount(phases * units + wanted % units, minlength=(phases[-1] + 1) * units)
    passes = demand.reshape(-1, units).max(axis=1)
    return int(passes.sum()) - int(np.count_nonzero(passes))
