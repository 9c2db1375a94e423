"""Async groups: the `commit_group` and `wait_group` of `cp.async`, TMA stores and `wgmma`."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from blockdsl.sim.lanes import Array, Lanes, some
from blockdsl.sim.program import Site


class Work(NamedTuple):
    """One instruction's asynchronous work, in rows. `finish` takes a mask of unfinished rows."""

    site: Site
    serial: int
    owners: Array
    groups: Array
    finish: Callable[[Array], None]


class AsyncGroups:
    """Each thread's committed groups. They finish oldest first, and only when a wait demands it."""

    def __init__(self, lanes: int) -> None:
        self.committed = np.zeros(lanes, np.int64)
        self.pending: list[Work] = []
        self._added = 0

    def add(self, site: Site, owners: Array, finish: Callable[[Array], None]) -> None:
        self.pending.append(Work(site, self._added, owners, self.committed[owners], finish))
        self._added += 1

    def commit(self, lanes: Lanes) -> None:
        self.committed += lanes.mask

    def wait(self, lanes: Lanes, newest: int) -> None:
        """Finish all that `lanes` have committed, except in their `newest` groups."""
        limits = np.where(lanes.mask, self.committed - newest, 0)
        self._finish(lambda work: work.groups < limits[work.owners])

    def deferred_finish(self, threads: Array) -> Callable[[], None]:
        """Return a function that finishes all that `threads` have begun, committed or not."""
        added = self._added
        return lambda: self._finish(lambda w: np.isin(w.owners, threads) & (w.serial < added))

    def _finish(self, choose: Callable[[Work], Array]) -> None:
        remaining = []
        for work in self.pending:
            done = choose(work)
            if not some(done):
                remaining.append(work)
                continue
            work.finish(done)
            if some(left := ~done):
                remaining.append(work._replace(owners=work.owners[left], groups=work.groups[left]))
        self.pending = remaining
