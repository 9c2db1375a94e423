"""Block barriers (`bar.sync`, `s_barrier`): which threads have arrived, wait or may continue."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from blockdsl.errors import KernelFault
from blockdsl.sim.happens_before import Clocks, VectorClock, merge
from blockdsl.sim.lanes import Array, Geometry, first, some, some_along

SAME_BARRIER = "Every thread of a block must come to the same barrier."


@dataclass
class Barrier:
    """One numbered barrier, in every block of a batch.

    It completes when `count` threads arrive or, if that is None, all that have not exited.
    """

    geometry: Geometry
    count: int | None
    arrived: Array
    aligned: bool  # whether all threads of a block must arrive at the same instruction
    waiting: dict[int, Array] = field(default_factory=dict)  # lanes, by the step they wait at
    released: dict[int, VectorClock] = field(default_factory=dict)  # by block

    def arrive(self, mask: Array, clocks: Clocks) -> None:
        if some(again := self.arrived & mask):
            who = self.geometry.describe(first(again))
            raise KernelFault(f"{who} arrives twice at a barrier before it completes")
        self.arrived = self.arrived | mask
        if self.count is not None:
            for block in np.unique(self.geometry.block[mask]).tolist():
                threads = (mask & (self.geometry.block == block)).nonzero()[0]
                merge(self.released.setdefault(block, {}), clocks.release(threads))

    def wait(self, pc: int, mask: Array) -> None:
        if self.aligned:
            blocks = self.geometry.blocks_of(mask)
            for other, waiting in self.waiting.items():
                if other != pc and some(apart := waiting & blocks):
                    who = self.geometry.describe(first(apart))
                    raise KernelFault(f"divergent barrier: {who} waits at another", SAME_BARRIER)
        self.waiting[pc] = self.waiting.get(pc, False) | mask

    def complete(self, alive: Array, clocks: Clocks) -> dict[int, Array]:
        """Reset the barrier in the blocks where it is complete, and return the freed lanes."""
        geometry = self.geometry
        absent = alive & ~self.arrived
        if self.count is None:
            done = ~some_along(geometry.by_block(absent))
            clocks.sync_blocks(done)
        else:
            warps = geometry.by_warp(self.arrived).any(1) & ~geometry.by_warp(absent).any(1)
            counts = warps.reshape(geometry.blocks, -1).sum(axis=1) * geometry.warp_size
            if counts.max() > self.count:
                raise KernelFault(f"{counts.max()} threads arrive at a barrier for {self.count}")
            done = counts == self.count
        lanes = done[geometry.block]
        freed = {pc: mask & lanes for pc, mask in self.waiting.items() if some(mask & lanes)}
        self.arrived = self.arrived & ~lanes
        self.waiting = {pc: m & ~lanes for pc, m in self.waiting.items() if some(m & ~lanes)}
        for block in set(self.released) & set(done.nonzero()[0].tolist()):
            clock = self.released.pop(block)
            for mask in freed.values():
                clocks.acquire((mask & (geometry.block == block)).nonzero()[0], clock)
        return freed
