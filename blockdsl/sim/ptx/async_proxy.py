"""The async proxy, through which `wgmma` and TMA (`cp.async.bulk`) reach shared memory.

They see a thread's write only after `fence.proxy.async`. A TMA load also needs that fence before it
overwrites what a thread has read, or else the read may get the new bytes.

The fence may be executed by the accessing thread, after the access, or by any thread that the
access happens before. So it counts on either side of a barrier.
"""

from __future__ import annotations

import numpy as np

from blockdsl.sim.batch import Batch, Unit
from blockdsl.sim.happens_before import Access
from blockdsl.sim.lanes import Lanes, first, some
from blockdsl.sim.program import Step
from blockdsl.sim.ptx.instruction import Instruction, decodes
from blockdsl.sim.ptx.spaces import SHARED
from blockdsl.sim.shared import WIDEST, Hazard

_NEEDS_FENCE = "No `fence.proxy.async` comes between the two."


class _LastAccesses:
    """Each warp's last generic-proxy access of one kind to each 16 bytes of shared memory."""

    def __init__(self, batch: Batch, state: str) -> None:
        self.batch, self.hazard = batch, Hazard(f"{state} outside the async proxy", _NEEDS_FENCE)
        shape = batch.geometry.warps, len(batch.shared.data) // WIDEST
        self.times, self.threads = np.zeros(shape, np.int32), np.zeros(shape, np.int32)
        self.newest = 0

    def note(self, access: Access) -> None:
        cells = self.batch.geometry.warp[access.threads], access.chunks * access.size // WIDEST
        self.times[cells] = self.newest = self.batch.shared.clocks.now
        self.threads[cells] = access.threads


class AsyncProxy(Unit):
    """The generic-proxy accesses to shared memory, and the time up to which they are fenced."""

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        geometry = batch.geometry
        self.writes, self.reads = _LastAccesses(batch, "written"), _LastAccesses(batch, "read")
        self.fenced_own = np.zeros(geometry.size, np.int32)  # the time of each lane's last fence
        self.fenced_known = np.zeros((geometry.warps, geometry.blocks), np.int32)

    def fence(self, lanes: Lanes) -> None:
        geometry, clocks = self.batch.geometry, self.batch.shared.clocks
        self.fenced_own[lanes.index] = clocks.now
        known = np.maximum(clocks.known[: geometry.warps], clocks.floors[geometry.block])
        by_block = (known * lanes.mask).reshape(geometry.warps, geometry.blocks, -1)
        self.fenced_known = np.maximum(self.fenced_known, by_block.max(axis=2))

    def check_read(self, access: Access) -> None:
        self._check(self.writes, access, "reads")

    def check_write(self, access: Access) -> None:
        self._check(self.writes, access, "writes")
        self._check(self.reads, access, "writes")

    def _check(self, earlier: _LastAccesses, access: Access, does: str) -> None:
        if earlier.newest <= self.fenced_own.min():
            return
        times, threads = earlier.times[:, access.chunks], earlier.threads[:, access.chunks]
        by_others = self.fenced_known[:, self.batch.geometry.block[access.threads]]
        unfenced = (times * (times > np.maximum(self.fenced_own[threads], by_others))).max(axis=0)
        if some(unfenced):
            row = first(unfenced)
            raise self.batch.shared.race(access, row, does, int(unfenced[row]), earlier.hazard)


def track_writes(batch: Batch) -> None:
    """Start tracking generic-proxy writes. It runs for each batch of a kernel with async reads."""
    batch.shared.on_write = batch.unit(AsyncProxy).writes.note


def track_reads(batch: Batch) -> None:
    """Start tracking generic-proxy reads. It runs for each batch of a kernel with TMA loads."""
    batch.shared.on_read = batch.unit(AsyncProxy).reads.note


@decodes("fence.proxy.async")
def _fence(instruction: Instruction) -> Step:
    if instruction.take("global", *SHARED) == "global":
        return lambda batch, lanes: None
    return lambda batch, lanes: batch.unit(AsyncProxy).fence(lanes)
