"""Starts TMA loads, and waits for them on mbarriers.

An mbarrier is a word of shared memory that counts bytes as they arrive. The issuing thread says how
many to expect. When all have arrived, the mbarrier's phase completes and its parity flips, which is
what the waiting threads watch.
"""

from __future__ import annotations

import math

from blockdsl.gpu.ir.async_ops import AsyncOp
from blockdsl.gpu.ir.registers import INT, do, in_first_warp, thread_id
from blockdsl.gpu.ir.thread_ops import Allocation, ThreadOp
from blockdsl.gpu.tma.accesses import TmaAccess
from blockdsl.ir.ops import Op
from blockdsl.ir.uop import UOp, located, region

MBARRIER_BYTES = 8


class Mbarriers:
    """One mbarrier for each slot of a multibuffer. All of a slot's tiles share it."""

    def __init__(self, slots: int) -> None:
        space = Allocation(MBARRIER_BYTES * slots, MBARRIER_BYTES, "mbarriers", managed=True)
        self._slots, self._buffer = slots, UOp(ThreadOp.SHARED_ALLOC, INT, (), space)

    def _at(self, slot: UOp) -> UOp:
        return self._buffer + slot * MBARRIER_BYTES

    def _each(self, op: ThreadOp) -> UOp:
        """Return an effect in which thread i does `op` to the mbarrier of slot i."""
        return do(op, thread_id().lt(self._slots), self._at(thread_id()))

    def init(self) -> list[UOp]:
        """Return the effects that allocate and initialise the mbarriers."""
        return [self._buffer, self._each(ThreadOp.MBARRIER_INIT), do(Op.BARRIER)]

    def invalidate(self) -> list[UOp]:
        """Return the effects after which their memory may be reused."""
        return [do(Op.BARRIER), self._each(ThreadOp.MBARRIER_INVAL)]

    def start_loads(self, exists: UOp, slot: UOp, loads: dict[UOp, TmaAccess]) -> list[UOp]:
        """Return effects in which the first warp starts a TMA load into `slot` of each buffer."""
        mbarrier = self._at(slot)
        blocks = [buffer.arg.block for buffer in loads]
        size = sum(math.prod(block.shape) * block.dtype.itemsize for block in blocks)
        sends = [do(ThreadOp.MBARRIER_EXPECT_TX, mbarrier, arg=size)]
        # A coordinate may come from a reduction, which must not sink into a branch of one warp.
        scalars = [x for tma in loads.values() for x in tma.coordinates if x.src]
        ready = {x: UOp(ThreadOp.SEQUENCE_POINT, x.type, (x,)) for x in dict.fromkeys(scalars)}
        for buffer in located(loads):
            tma = loads[buffer].replaced(ready)
            copies = [
                do(
                    AsyncOp.ASYNC_TMA_LOAD,
                    buffer,
                    slot,
                    mbarrier,
                    x.map,
                    *x.coordinates,
                    arg=tma.tile,
                )
                for x in tma.boxes
            ]
            if len(copies) > 1:
                copies = [do(Op.IF, tma.boxes[0].chosen, *(region([], [x]) for x in copies))]
            sends += copies
        sending = do(Op.IF, exists & in_first_warp(), region([], sends), region([], []))
        return [*ready.values(), sending]

    def wait(self, exists: UOp, slot: UOp, phase: UOp) -> UOp:
        """Return a wait for the phase with that parity, which is skipped unless `exists`."""
        return do(ThreadOp.MBARRIER_WAIT, exists, self._at(slot), phase)
