"""Multibuffering: the shared memory that a pipelined loop's tiles pass through.

Each pipelined load gets a circular buffer with one slot per stage. A tile arrives by a TMA load if
it can, and the loop then waits on the slot's mbarrier. Otherwise it arrives by cp.async: every
thread copies a share of the tile, waits for its own copies, and meets the others at a barrier.
"""

from __future__ import annotations

from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.async_ops import AsyncOp, Multibuffer
from blockdsl.gpu.ir.registers import INT, do
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.gpu.layouts.coalescing import access_pattern
from blockdsl.gpu.layouts.linear import axis_bases
from blockdsl.gpu.pipeline.backward_slice import BackwardSlice, LoopBody
from blockdsl.gpu.pipeline.wgmma import WgmmaOperand
from blockdsl.gpu.tma.accesses import TmaAccess
from blockdsl.gpu.tma.mbarriers import Mbarriers
from blockdsl.gpu.tma.tiles import FEWEST_ROWS, SHORTEST_ROW
from blockdsl.ir import dtypes
from blockdsl.ir.ops import Loop, Op
from blockdsl.ir.uop import UOp, located, region, results_of


class Multibuffers:
    """Builds the ops on the multibuffers of `loads`, which maps each to its TMA form or None."""

    def __init__(
        self, body: LoopBody, loads: dict[UOp, TmaAccess | None], stages: int, context: Context
    ) -> None:
        self.body, self.stages, self.context = body, stages, context
        self.tma_loads = {load: tma for load, tma in loads.items() if tma}
        self.buffer_of: dict[UOp, UOp] = {}
        for load in located(loads):
            buffer = Multibuffer(load.type, stages, self._inner_axis(load))
            self.buffer_of[load] = UOp(AsyncOp.MULTIBUFFER, INT, (), buffer)
        self.cp_async_loads = [load for load in loads if load not in self.tma_loads]
        roots = [x for load in self.cp_async_loads for x in load.operands("pointer", "mask")]
        roots += [x for each in self.tma_loads.values() for x in each.coordinates]
        self.address_slice = BackwardSlice(body, roots)
        self._mbarriers = Mbarriers(stages)

    def _inner_axis(self, load: UOp) -> int | None:
        """Return the contiguous axis of a slot, if TMA or wgmma dictates its shared layout."""
        if load in self.tma_loads:
            return self.tma_loads[load].tile.inner
        operands = [x for dot in self.body.async_dots for x in dot.operands("a", "b")]
        blocks = [WgmmaOperand.of(operand, 0).block for operand in operands]
        first = access_pattern(load, self.context).order[0]
        [inner] = (axis for axis in range(len(load.shape)) if first in axis_bases(load.shape, axis))
        row, rows = load.shape[inner] * load.dtype.itemsize, load.numel // load.shape[inner]
        return inner if load in blocks and row >= SHORTEST_ROW and rows >= FEWEST_ROWS else None

    def prologue(self) -> tuple[list[UOp], list[UOp]]:
        """Return effects that fill every slot but the last, and `address_slice`'s next state."""
        effects = list(self.buffer_of.values())
        if self.tma_loads:
            effects += self._mbarriers.init()
        iteration, state = UOp(Op.ARG, self.body.trip_count.type), self.address_slice.arguments()
        exists = self.body.is_iteration(iteration)
        fills, following = self.start_copies(iteration, exists, iteration.cast(dtypes.i32), state)
        src = (iteration.const_like(self.stages - 1), *self.address_slice.initial)
        loop = do(Op.FOR, *src, region([iteration, *state], fills, following), arg=Loop())
        return [*effects, loop], list(results_of(loop))

    def epilogue(self) -> list[UOp]:
        """Return the effects after which the shared memory may be reused."""
        effects = self.wait_cp_async(0)
        if self.tma_loads:
            effects += self._mbarriers.invalidate()
        return effects

    def start_copies(
        self, iteration: UOp, exists: UOp, slot: UOp, state: list[UOp]
    ) -> tuple[list[UOp], list[UOp]]:
        """Return effects that copy an iteration's tiles, and `address_slice`'s next state."""
        effects, copies, following = self.address_slice.clone(iteration, exists, state)
        if self.tma_loads:
            tiles = {self.buffer_of[x]: tma.replaced(copies) for x, tma in self.tma_loads.items()}
            effects += self._mbarriers.start_loads(exists, slot, tiles)
        for load in located(self.cp_async_loads):
            pointer, mask = (copies[x] for x in load.operands("pointer", "mask"))
            src = (self.buffer_of[load], slot, pointer, mask & exists)
            effects.append(do(AsyncOp.ASYNC_COPY, *src, arg=access_pattern(load, self.context)))
        if self.cp_async_loads:
            effects.append(do(ThreadOp.CP_ASYNC_COMMIT))
        return effects, following

    def wait_cp_async(self, newer: int) -> list[UOp]:
        """Return a wait for this thread's copies, except those of the `newer` last iterations.

        A barrier after it makes every thread's copies visible to the others.
        """
        buffers = [self.buffer_of[load] for load in self.cp_async_loads]
        return [do(ThreadOp.CP_ASYNC_WAIT, *buffers, arg=newer)] if buffers else []

    def wait_tma(self, exists: UOp, slot: UOp, phase: UOp) -> list[UOp]:
        """Return effects that wait for a slot's TMA loads."""
        return [self._mbarriers.wait(exists, slot, phase)] if self.tma_loads else []

    def local_loads(self, slot: UOp) -> dict[UOp, UOp]:
        """Return the local load that replaces each global load, once `slot` has arrived."""
        return {
            load: load.replace(op=AsyncOp.LOCAL_LOAD, src=(buffer, slot), arg=None)
            for load, buffer in self.buffer_of.items()
        }

    def holds_operands(self, dot: UOp) -> bool:
        """Return whether both operands stay unchanged in shared memory after the iteration."""
        for name, k_axis in (("a", 1), ("b", 0)):
            operand = WgmmaOperand.of(dot.operand(name), k_axis)
            buffer = self.buffer_of.get(operand.block)
            read_in_place = buffer and operand.reads(buffer.arg.inner)
            if operand.block in self.body.varying and not read_in_place:
                return False
        return True
