"""The rings of shared memory that a pipelined loop's tiles pass through, and how to use them.

A tile arrives as a bulk copy if it can, and is awaited through its slot's signal. Otherwise every
thread copies a share of it, and waits for its own copies before a barrier.
"""

from __future__ import annotations

from collections.abc import Sequence

from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.async_ops import AsyncOp, Multibuffer
from blockdsl.gpu.ir.registers import INT, do
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.gpu.layouts.coalescing import access_pattern
from blockdsl.gpu.layouts.linear import axis_bases
from blockdsl.gpu.pipeline.backward_slice import LoopBody, Runner
from blockdsl.gpu.pipeline.wgmma import WgmmaOperand
from blockdsl.gpu.tma.mbarriers import Signals
from blockdsl.gpu.tma.transfers import FEWEST_ROWS, SHORTEST_ROW, Transfer
from blockdsl.ir import dtypes
from blockdsl.ir.ops import Loop, Op
from blockdsl.ir.uop import UOp, current_graph, region, results_of


class Rings:
    """One for each of `loads`, which come with their bulk copy if they have one."""

    def __init__(
        self, body: LoopBody, loads: dict[UOp, Transfer | None], stages: int, context: Context
    ) -> None:
        self.body, self.stages, self.context = body, stages, context
        self.transfers = {load: transfer for load, transfer in loads.items() if transfer}
        self.of: dict[UOp, UOp] = {}
        graph = current_graph()
        for load in loads:
            graph.location = load.loc
            ring = Multibuffer(load.type, stages, self._inner_axis(load))
            self.of[load] = UOp(AsyncOp.MULTIBUFFER, INT, (), ring)
        self.copied = [load for load in loads if load not in self.transfers]
        roots = [source for load in self.copied for source in load.src[:2]]
        roots += [x for each in self.transfers.values() for x in each.coordinates]
        self.runner = Runner(body, roots)
        fallbacks = {load: each.fallback for load, each in self.transfers.items()}
        self._fallbacks = {load: each for load, each in fallbacks.items() if each}
        # A second runner keeps pace with the tiles that arrive.
        self.late_runner = Runner(body, [x for each in self._fallbacks.values() for x in each])
        graph.location = body.loop.loc
        self._signals = Signals(stages)

    def _inner_axis(self, load: UOp) -> int | None:
        """The axis that rows run along, if a bulk copy or a group needs a standard tile."""
        if load in self.transfers:
            return self.transfers[load].window.inner
        operands = [
            WgmmaOperand.of(x, 0).block for each in self.body.products for x in each.src[:2]
        ]
        first = access_pattern(load, self.context).order[0]
        [inner] = (axis for axis in range(len(load.shape)) if first in axis_bases(load.shape, axis))
        row, rows = load.shape[inner] * load.dtype.itemsize, load.numel // load.shape[inner]
        return inner if load in operands and row >= SHORTEST_ROW and rows >= FEWEST_ROWS else None

    def open(self) -> tuple[list[UOp], list[UOp]]:
        """Effects that fill every slot but the last, and the runner's state after them."""
        effects = list(self.of.values())
        if self.transfers:
            effects += self._signals.open()
        trip, state = UOp(Op.ARG, self.body.trips.type), self.runner.arguments()
        exists = self.body.is_trip(trip)
        fills, following = self.fill(trip, exists, trip.cast(dtypes.i32), state)
        src = (trip.const_like(self.stages - 1), *self.runner.initial)
        loop = do(Op.FOR, *src, region([trip, *state], fills, following), arg=Loop())
        return [*effects, loop], list(results_of(loop))

    def close(self) -> list[UOp]:
        """After these, the memory may be reused."""
        effects = [self._copy_wait(0)] if self.copied else []
        if self.transfers:
            effects += self._signals.close()
        return effects

    def fill(
        self, trip: UOp, exists: UOp, slot: UOp, state: list[UOp]
    ) -> tuple[list[UOp], list[UOp]]:
        """Effects that start a trip's tiles on their way, and the runner's next state."""
        effects, copies, following = self.runner.run(trip, exists, state)
        graph = current_graph()
        moved = {self.of[load]: each.replaced(copies) for load, each in self.transfers.items()}
        if moved:
            effects += self._signals.send(exists, slot, moved)
        for load in self.copied:
            graph.location = load.loc
            pointer, mask = (copies.get(source, source) for source in load.src[:2])
            src = (self.of[load], slot, pointer, mask & exists)
            effects.append(do(AsyncOp.ASYNC_COPY, *src, arg=access_pattern(load, self.context)))
        graph.location = self.body.loop.loc
        return [*effects, do(ThreadOp.CP_ASYNC_COMMIT)] if self.copied else effects, following

    def await_copies(self, newer: int) -> list[UOp]:
        """With a barrier after, this shows everyone all but the `newer` last trips' copies."""
        return [self._copy_wait(newer)] if self.copied else []

    def _copy_wait(self, newer: int) -> UOp:
        return do(ThreadOp.CP_ASYNC_WAIT, *(self.of[load] for load in self.copied), arg=newer)

    def await_transfers(
        self, trip: UOp, exists: UOp, slot: UOp, phase: UOp, state: Sequence[UOp]
    ) -> tuple[list[UOp], list[UOp]]:
        """Effects after which a trip's bulk copies are complete, and `late_runner`'s next state."""
        if not self.transfers:
            return [], []
        effects, copies, following = self.late_runner.run(trip, exists, state)
        effects.append(self._signals.wait(exists, slot, phase))
        graph = current_graph()
        for load, fallback in self._fallbacks.items():
            graph.location = load.loc
            fallback, ring = fallback.replaced(copies), self.of[load]
            fallback = fallback._replace(needed=fallback.needed & exists)
            start = ring + slot * (load.numel * load.dtype.itemsize)
            effects.append(fallback.copy(load, start))
        graph.location = self.body.loop.loc
        return effects, following

    def fetch(self, slot: UOp) -> dict[UOp, UOp]:
        """What stands for each load, once that slot has arrived."""
        return {
            load: UOp(AsyncOp.LOCAL_LOAD, load.type, (ring, slot)) for load, ring in self.of.items()
        }

    def hold_operands(self, product: UOp) -> bool:
        """Whether both operands stay in shared memory, untouched, beyond the end of the trip."""
        for operand in (WgmmaOperand.of(product.src[0], 1), WgmmaOperand.of(product.src[1], 0)):
            ring = self.of.get(operand.block)
            if operand.block in self.body.varying and not (ring and operand.reads(ring.arg.inner)):
                return False
        return True
