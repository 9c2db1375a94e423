"""The async proxy: `wgmma` and bulk copies see a thread's write only after `fence.proxy.async`.

The fence may be the writer's, after the write, or that of any thread which knows of the write, so
it counts on either side of a barrier.
"""

from __future__ import annotations

import numpy as np

from blockdsl.sim.batch import Batch, Unit
from blockdsl.sim.lanes import Lanes, first, some
from blockdsl.sim.ordering import Access
from blockdsl.sim.program import Step
from blockdsl.sim.ptx.instruction import Instruction, decodes
from blockdsl.sim.ptx.spaces import SHARED
from blockdsl.sim.shared import WIDEST, Hazard

_UNFENCED = Hazard(
    "written outside the async proxy", "No `fence.proxy.async` comes between the two."
)


class AsyncProxy(Unit):
    """Keeps the last ordinary write to each 16 bytes, the unit that the proxy works in."""

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        geometry, chunks = batch.geometry, len(batch.shared.data) // WIDEST
        self.written = np.zeros(chunks, np.int32)
        self.writer = np.zeros(chunks, np.int64)
        self.fenced_own = np.zeros(geometry.size, np.int32)  # the time of each lane's last fence
        self.fenced_known = np.zeros((geometry.warps, geometry.blocks), np.int32)
        batch.shared.on_write = self._note

    def _note(self, access: Access) -> None:
        chunks = access.chunks * access.size // WIDEST
        self.written[chunks] = self.batch.shared.clocks.now
        self.writer[chunks] = access.threads

    def fence(self, lanes: Lanes) -> None:
        geometry, clocks = self.batch.geometry, self.batch.shared.clocks
        self.fenced_own[lanes.index] = clocks.now
        known = np.maximum(clocks.known[: geometry.warps], clocks.floors[geometry.block])
        by_block = (known * lanes.mask).reshape(geometry.warps, geometry.blocks, -1)
        self.fenced_known = np.maximum(self.fenced_known, by_block.max(axis=2))

    def check(self, access: Access, does: str) -> None:
        geometry = self.batch.geometry
        times, writers = self.written[access.chunks], self.writer[access.chunks]
        by_others = self.fenced_known[geometry.warp[writers], geometry.block[writers]]
        if some(unfenced := times > np.maximum(self.fenced_own[writers], by_others)):
            row = first(unfenced)
            raise self.batch.shared.race(access, row, does, int(times[row]), _UNFENCED)


def track_writes(batch: Batch) -> AsyncProxy:
    """An instruction that uses the proxy has this called at the start of each batch."""
    return batch.unit(AsyncProxy)


@decodes("fence.proxy.async")
def _fence(instruction: Instruction) -> Step:
    if instruction.take("global", *SHARED) == "global":
        return lambda batch, lanes: None
    return lambda batch, lanes: batch.unit(AsyncProxy).fence(lanes)
