"""Starting bulk loads, and waiting for them.

A signal is a word of shared memory that counts bytes as they arrive. The sender says how many to
expect; when all are in, the signal's phase ends and its parity flips, which is what waiters watch.
"""

from __future__ import annotations

import math

from blockdsl.gpu.ir.async_ops import AsyncOp
from blockdsl.gpu.ir.registers import INT, do, thread_id, warp_start
from blockdsl.gpu.ir.thread_ops import Allocation, ThreadOp
from blockdsl.gpu.tma.transfers import Transfer
from blockdsl.ir.ops import Op
from blockdsl.ir.uop import UOp, current_graph, region

SIGNAL_BYTES = 8


class Signals:
    """One for each slot. A slot's tiles arrive together."""

    def __init__(self, slots: int) -> None:
        space = Allocation(SIGNAL_BYTES * slots, SIGNAL_BYTES, "signals", managed=True)
        self._slots, self._buffer = slots, UOp(ThreadOp.SHARED_ALLOC, INT, (), space)

    def _at(self, slot: UOp) -> UOp:
        return self._buffer + slot * SIGNAL_BYTES

    def _each(self, op: ThreadOp) -> UOp:
        """Thread i does `op` to slot i's signal."""
        return do(op, thread_id().lt(self._slots), self._at(thread_id()))

    def open(self) -> list[UOp]:
        return [self._buffer, self._each(ThreadOp.MBARRIER_INIT), do(Op.BARRIER)]

    def close(self) -> list[UOp]:
        return [do(Op.BARRIER), self._each(ThreadOp.MBARRIER_INVAL)]

    def send(self, exists: UOp, slot: UOp, transfers: dict[UOp, Transfer]) -> list[UOp]:
        """The first warp starts a copy into each ring."""
        graph, signal = current_graph(), self._at(slot)
        blocks = [ring.arg.block for ring in transfers]
        size = sum(math.prod(block.shape) * block.dtype.itemsize for block in blocks)
        sends = [do(ThreadOp.MBARRIER_EXPECT_TX, signal, arg=size)]
        # A coordinate may come of a reduction, which must not sink into a branch of one warp.
        scalars = [x for transfer in transfers.values() for x in transfer.coordinates if x.src]
        ready = {x: UOp(ThreadOp.SEQUENCE_POINT, x.type, (x,)) for x in scalars}
        for ring, transfer in transfers.items():
            graph.location = ring.loc
            transfer = transfer.replaced(ready)
            src = (ring, slot, signal, *transfer.coordinates)
            sends.append(do(AsyncOp.ASYNC_TMA_LOAD, *src, arg=transfer.window))
        sending = do(Op.IF, exists & warp_start().eq(0), region([], sends), region([], []))
        return [*ready.values(), sending]

    def wait(self, exists: UOp, slot: UOp, phase: UOp) -> UOp:
        """If the trip `exists`, wait for the end of the phase of that parity."""
        return do(ThreadOp.MBARRIER_WAIT, exists, self._at(slot), phase)
