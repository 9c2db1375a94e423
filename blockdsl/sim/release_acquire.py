"""Races in global memory between blocks: release and acquire, for launches with `races=True`.

Global memory is sequentially consistent here, so a lock with a missing fence or barrier would still
work. This checks the happens-before chain that a GPU needs between one block's store and another's
load:

    store; barrier; release, atomic        ...        atomic, acquire; barrier; load

A warp stands for its threads. Volatile accesses and those that bypass the caches are exempt. So is
a launch that has made no atomic or volatile access, since its blocks do not synchronise.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from blockdsl.errors import KernelFault
from blockdsl.sim.happens_before import Clocks
from blockdsl.sim.lanes import Array
from blockdsl.sim.program import Site

RELEASING, ACQUIRING = ("release", "acq_rel", "seq_cst"), ("acquire", "acq_rel", "seq_cst")


class _Warp(NamedTuple):
    program: int
    number: int


class _Release(NamedTuple):
    """For each warp of a program, the time up to which its stores have been made visible."""

    program: int
    times: tuple[int, ...]


class _Store(NamedTuple):
    time: int
    site: Site
    size: int
    addresses: Array  # sorted
    programs: Array
    warps: Array


def _programs(clocks: Clocks, threads: Array) -> Array:
    programs: Array = clocks.geometry.block[threads] + clocks.geometry.programs.start
    return programs


def _warps(clocks: Clocks, threads: Array) -> Iterator[tuple[_Warp, Array]]:
    """Yield each warp that has some of `threads`, with a mask of those threads."""
    geometry = clocks.geometry
    numbers = threads // geometry.warp_size
    for number in np.unique(numbers).tolist():
        block, warp = divmod(number, geometry.warps)
        yield _Warp(geometry.programs[block], warp), numbers == number


def _known_times(clocks: Clocks, threads: Array) -> tuple[int, ...]:
    """Return, for each warp of the block, the time up to which it happens before `threads`."""
    known, floor = clocks.release(threads), int(clocks.floors[clocks.geometry.block[threads[0]]])
    return tuple(max(floor, known[number]) for number in range(clocks.geometry.warps))


class InterBlockRaces:
    """Tracks each release from a warp to the addresses that it writes, and on to their readers."""

    def __init__(self) -> None:
        self._stores: list[_Store] = []
        self._released: dict[_Warp, set[_Release]] = collections.defaultdict(set)
        self._at: dict[int, set[_Release]] = collections.defaultdict(set)
        self._seen: dict[_Warp, set[_Release]] = collections.defaultdict(set)
        # For each program: which warp acquired each release, and when.
        self._acquired: dict[int, dict[tuple[int, _Release], int]] = collections.defaultdict(dict)

    def _known(self, warp: _Warp, times: tuple[int, ...]) -> set[_Release]:
        acquired = self._acquired[warp.program].items()
        return {release for (by, release), time in acquired if time <= times[by]}

    def fence(self, clocks: Clocks, threads: Array, ordering: str) -> None:
        """Run a fence whose scope is the device, or wider."""
        clocks.now += 1
        for warp, rows in _warps(clocks, threads):
            if ordering in ACQUIRING:
                for release in self._seen.pop(warp, ()):
                    self._acquired[warp.program].setdefault((warp.number, release), clocks.now)
            if ordering in RELEASING:
                times = _known_times(clocks, threads[rows])
                self._released[warp] = {_Release(warp.program, times), *self._known(warp, times)}

    def synchronise(
        self, clocks: Clocks, access: str, addresses: Array, threads: Array, ordering: str
    ) -> None:
        """Record an atomic or volatile "load", "store" or "atomic"."""
        if ordering in RELEASING:
            self.fence(clocks, threads, "release")
        for warp, rows in _warps(clocks, threads):
            for address in set(addresses[rows].tolist()):
                if access != "store":
                    self._seen[warp] |= self._at[address]
                if access != "load":
                    self._at[address] |= self._released[warp]
        if ordering in ACQUIRING:
            self.fence(clocks, threads, "acquire")

    def note_store(
        self, clocks: Clocks, addresses: Array, size: int, threads: Array, site: Site
    ) -> None:
        order = addresses.argsort()
        owners = _programs(clocks, threads[order]), clocks.geometry.warp[threads[order]]
        self._stores.append(_Store(clocks.now, site, size, addresses[order], *owners))

    def check_load(self, clocks: Clocks, addresses: Array, size: int, threads: Array) -> None:
        """Check each thread's load against the last store that overlaps it."""
        low, high = addresses.min(), addresses.max() + size
        for store in reversed(self._stores if self._at else ()):
            if store.addresses[0] >= high or store.addresses[-1] + store.size <= low:
                continue
            ends = store.addresses + store.size
            at = np.minimum(np.searchsorted(ends, addresses, "right"), len(ends) - 1)
            hit = (store.addresses[at] < addresses + size) & (addresses < ends[at])
            foreign = hit & (store.programs[at] != _programs(clocks, threads))
            self._check(clocks, store, at[foreign], threads[foreign])
            addresses, threads = addresses[~hit], threads[~hit]
            if not len(threads):
                return

    def _check(self, clocks: Clocks, store: _Store, sources: Array, threads: Array) -> None:
        """Check `threads`, each of which loads from one row of another program's `store`."""
        for warp, rows in _warps(clocks, threads):
            known = self._known(warp, _known_times(clocks, threads[rows]))
            own = sources[rows]
            for program, number in set(zip(store.programs[own], store.warps[own])):
                if not any(x.program == program and x.times[number] >= store.time for x in known):
                    who = clocks.geometry.describe(threads[rows][0])
                    raise KernelFault(
                        f"global-memory race: a load in {who} meets another program's store at "
                        f"{store.site.location}",
                        "The store needs a barrier and a release after it, and the load an acquire "
                        f"and a barrier before it.\nThe other instruction is at {store.site}",
                    )
