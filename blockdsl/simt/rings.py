"""The rings of shared memory that a pipelined loop's tiles pass through, and how to use them.

A tile arrives as a bulk copy if it can, and is awaited through its slot's signal. Otherwise every
thread copies a share of it, and waits for its own copies before a barrier.
"""

from __future__ import annotations

import math

from blockdsl.ir import dtypes
from blockdsl.ir.ops import Loop, Op, OpKind
from blockdsl.ir.uop import VOID, Type, UOp, current_graph, region, results_of
from blockdsl.simt.access import access_pattern
from blockdsl.simt.bulk import FEWEST_ROWS, SHORTEST_ROW, Transfer
from blockdsl.simt.context import Context
from blockdsl.simt.groups import Operand
from blockdsl.simt.layout import axis_bits
from blockdsl.simt.lookahead import Body, Runner
from blockdsl.simt.ops import Space, ThreadOp
from blockdsl.simt.registers import thread_index, warp_start
from blockdsl.simt.tile_ops import Ring, TileOp

INT = Type(dtypes.i32)
SIGNAL_BYTES = 8


def do(op: OpKind, *src: UOp, arg: object = None) -> UOp:
    return UOp(op, VOID, src, arg)


class Signals:
    """One for each slot. A slot's tiles arrive together."""

    def __init__(self, slots: int) -> None:
        space = Space(SIGNAL_BYTES * slots, SIGNAL_BYTES, "signals", managed=True)
        self._slots, self._buffer = slots, UOp(ThreadOp.BUFFER, INT, (), space)

    def _at(self, slot: UOp) -> UOp:
        return self._buffer + slot * SIGNAL_BYTES

    def _each(self, op: ThreadOp) -> UOp:
        return do(op, thread_index().lt(self._slots), self._at(thread_index()))

    def open(self) -> list[UOp]:
        ready = self._each(ThreadOp.SIGNAL_INIT), do(ThreadOp.PROXY_FENCE), do(Op.BARRIER)
        return [self._buffer, *ready]

    def close(self) -> list[UOp]:
        return [do(Op.BARRIER), self._each(ThreadOp.SIGNAL_DROP)]

    def send(self, exists: UOp, slot: UOp, transfers: dict[UOp, Transfer]) -> list[UOp]:
        """The first warp starts a copy into each ring."""
        graph, signal = current_graph(), self._at(slot)
        blocks = [ring.arg.block for ring in transfers]
        size = sum(math.prod(block.shape) * block.dtype.itemsize for block in blocks)
        sends = [do(ThreadOp.SIGNAL_EXPECT, signal, arg=size)]
        # A coordinate may come of a reduction, which must not sink into a branch of one warp.
        scalars = [x for transfer in transfers.values() for x in transfer.scalars if x.src]
        ready = {x: UOp(ThreadOp.READY, x.type, (x,)) for x in scalars}
        for ring, transfer in transfers.items():
            graph.location = ring.loc
            transfer = transfer.replaced(ready)
            src = (ring, slot, signal, *transfer.coordinates)
            sends += [*transfer.checks(), do(TileOp.BULK_FILL, *src, arg=transfer.window)]
        sending = do(Op.IF, exists & warp_start().eq(0), region([], sends), region([], []))
        return [*ready.values(), sending]

    def wait(self, exists: UOp, slot: UOp, phase: UOp) -> UOp:
        return do(ThreadOp.SIGNAL_WAIT, exists, self._at(slot), phase)


class Rings:
    """One for each of `loads`, which come with their bulk copy if they have one."""

    def __init__(
        self, body: Body, loads: dict[UOp, Transfer | None], stages: int, context: Context
    ) -> None:
        self.body, self.stages, self.context = body, stages, context
        self.transfers = {load: transfer for load, transfer in loads.items() if transfer}
        self.of: dict[UOp, UOp] = {}
        graph = current_graph()
        for load in loads:
            graph.location = load.loc
            self.of[load] = UOp(
                TileOp.RING, INT, (), Ring(load.type, stages, self._inner_axis(load))
            )
        self.copied = [load for load in loads if load not in self.transfers]
        roots = [source for load in self.copied for source in load.src[:2]]
        roots += [x for each in self.transfers.values() for x in each.scalars]
        self.runner = Runner(body, roots)
        graph.location = body.loop.loc
        self._signals = Signals(stages)

    def _inner_axis(self, load: UOp) -> int | None:
        """Of a tile that should be a standard one."""
        if load in self.transfers:
            return self.transfers[load].window.inner
        operands = [Operand.of(x, 0).block for each in self.body.products for x in each.src[:2]]
        first = access_pattern(load, self.context).order[0]
        [inner] = (axis for axis in range(len(load.shape)) if first in axis_bits(load.shape, axis))
        row, rows = load.shape[inner] * load.dtype.itemsize, load.numel // load.shape[inner]
        return inner if load in operands and row >= SHORTEST_ROW and rows >= FEWEST_ROWS else None

    def open(self) -> tuple[list[UOp], list[UOp]]:
        """Effects that fill every slot but the last, and the runner's state after them."""
        effects = list(self.of.values())
        if self.transfers:
            effects += self._signals.open()
        trip, state = UOp(Op.ARG, self.body.trips.type), self.runner.arguments()
        unsigned = dtypes.integer(trip.dtype.bits, signed=False)
        exists = trip.bitcast(unsigned).lt(self.body.trips.bitcast(unsigned))
        fills, following = self.fill(trip, exists, trip.cast(dtypes.i32), state)
        src = (trip.const_like(self.stages - 1), *self.runner.initial)
        loop = do(Op.FOR, *src, region([trip, *state], fills, following), arg=Loop())
        return [*effects, loop], list(results_of(loop))

    def close(self) -> list[UOp]:
        """After these, the memory may be reused."""
        effects = self.await_copies(0)[:1]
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
            effects.append(do(TileOp.FILL, *src, arg=access_pattern(load, self.context)))
        graph.location = self.body.loop.loc
        return [*effects, do(ThreadOp.COPY_COMMIT)] if self.copied else effects, following

    def await_copies(self, newer: int) -> list[UOp]:
        """With a barrier after, this shows everyone all but the `newer` last trips' copies."""
        if not self.copied:
            return []
        wait = do(ThreadOp.COPY_WAIT, *(self.of[load] for load in self.copied), arg=newer)
        return [wait, do(ThreadOp.PROXY_FENCE)] if self.body.products else [wait]

    def await_transfers(self, exists: UOp, slot: UOp, phase: UOp) -> list[UOp]:
        return [self._signals.wait(exists, slot, phase)] if self.transfers else []

    def fetch(self, slot: UOp) -> dict[UOp, UOp]:
        return {load: UOp(TileOp.FETCH, load.type, (ring, slot)) for load, ring in self.of.items()}

    def hold_operands(self, product: UOp) -> bool:
        """Whether both operands stay in shared memory, untouched, beyond the end of the trip."""
        for operand in (Operand.of(product.src[0], 1), Operand.of(product.src[1], 0)):
            ring = self.of.get(operand.block)
            if operand.block in self.body.varying and not (ring and operand.reads(ring.arg.inner)):
                return False
        return True
