"""Races in global memory between the threads of one block, for launches with `races=True`.

Threads run in lockstep here, which hides such a race; a GPU's warps drift apart. Only the accesses
since a block's last barrier are kept, and only those whose ranges overlap are compared.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from blockdsl.errors import KernelFault
from blockdsl.sim.happens_before import Clocks
from blockdsl.sim.lanes import Array, first, some
from blockdsl.sim.program import Site

_ADDRESS_BITS = 48


class _Entry(NamedTuple):
    time: int
    site: Site
    access: str
    low: int
    high: int
    size: int
    keys: Array  # the block in the high bits, and the address in the low ones
    threads: Array

    def cells(self, size: int) -> tuple[Array, Array]:
        """Return the keys and threads, with each access cut into pieces of `size` bytes."""
        pieces = np.arange(0, self.size, size)
        return (self.keys[:, None] + pieces).ravel(), self.threads.repeat(len(pieces))


class IntraBlockRaces:
    """Finds a store and another access to one address, by two threads, that nothing orders."""

    def __init__(self, clocks: Clocks) -> None:
        self.clocks = clocks
        self.log: dict[str, list[_Entry]] = {"load": [], "store": []}

    def note(
        self,
        access: str,
        addresses: Array,
        size: int,
        threads: Array,
        site: Site,
        changes: Array | None = None,
    ) -> None:
        """Check an access against earlier ones, and log it.

        `changes` marks the rows of a store that change memory. Stores of one value do not race.
        """
        clocks = self.clocks
        clocks.now += 1
        keys = (clocks.geometry.block[threads] << _ADDRESS_BITS) + addresses
        low, high = int(addresses.min()), int(addresses.max()) + size
        entry = _Entry(clocks.now, site, access, low, high, size, keys, threads)
        for entries in self.log.values():
            if entries and entries[0].time <= clocks.lowest_floor:
                entries[:] = [kept for kept in entries if kept.time > clocks.lowest_floor]
        rivals = {"load" if access == "store" else "store": entry}
        if changes is not None:
            rivals["store"] = entry._replace(keys=keys[changes], threads=threads[changes])
        for kind, later in rivals.items():
            for earlier in self.log[kind]:
                if earlier.low < high and low < earlier.high:
                    self._compare(earlier, later)
        self.log[access].append(entry)

    def _compare(self, earlier: _Entry, later: _Entry) -> None:
        """Fault if two accesses race.

        Where several threads made the earlier access, only the first and the last are checked.
        """
        clocks, geometry = self.clocks, self.clocks.geometry
        size = min(earlier.size, later.size)
        (keys, others), (wanted, threads) = earlier.cells(size), later.cells(size)
        order = keys.argsort(kind="stable")
        starts, stops = (np.searchsorted(keys[order], wanted, side) for side in ("left", "right"))
        hit = starts < stops
        threads, racing = threads[hit], np.zeros(np.count_nonzero(hit), bool)
        for other in (others[order[starts[hit]]], others[order[stops[hit] - 1]]):
            known = clocks.known[geometry.warp[other], threads]
            known = np.maximum(known, clocks.floors[geometry.block[threads]])
            racing |= (other != threads) & (known < earlier.time)
        if some(racing):
            who = geometry.describe(threads[first(racing)])
            raise KernelFault(
                f"global-memory race: a {later.access} in {who} meets another thread's "
                f"{earlier.access} at {earlier.site.location}",
                "No barrier orders the two: in a kernel, that is a `debug_barrier()`.\n"
                f"The other instruction is at {earlier.site}",
            )
