"""The rings of shared memory that a pipelined loop's tiles pass through, and how to use them.

A tile arrives as a bulk copy if it can, and is awaited through its slot's signal. Otherwise every
thread copies a share of it, and waits for its own copies before a barrier.
"""

from __future__ import annotations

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
        roots += [x for each in self.transfers.values() for x in (each.wanted, *each.coordinates)]
        self.runner = Runner(body, roots)
        graph.location = body.loop.loc
        space = Space(SIGNAL_BYTES * stages, SIGNAL_BYTES, "signals", managed=True)
        self._signals = UOp(ThreadOp.BUFFER, INT, (), space)

    def _inner_axis(self, load: UOp) -> int | None:
        """Of a tile that should be a standard one."""
        if load in self.transfers:
            return self.transfers[load].window.inner
        operands = [Operand.of(x, 0).block for each in self.body.products for x in each.src[:2]]
        first = access_pattern(load, self.context).order[0]
        [inner] = (axis for axis in range(len(load.shape)) if first in axis_bits(load.shape, axis))
        row, rows = load.shape[inner] * load.dtype.itemsize, load.numel // load.shape[inner]
        return inner if load in operands and row >= SHORTEST_ROW and rows >= FEWEST_ROWS else None

    def _signal(self, slot: UOp) -> UOp:
        return self._signals + slot * SIGNAL_BYTES

    def _each_signal(self, op: ThreadOp) -> UOp:
        return do(op, thread_index().lt(self.stages), self._signal(thread_index()))

    def open(self) -> tuple[list[UOp], list[UOp]]:
        """Effects that fill every slot but the last, and the runner's state after them."""
        effects = list(self.of.values())
        if self.transfers:
            effects += [self._signals, self._each_signal(ThreadOp.SIGNAL_INIT)]
            effects += [do(ThreadOp.PROXY_FENCE), do(Op.BARRIER)]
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
            effects += [do(Op.BARRIER), self._each_signal(ThreadOp.SIGNAL_DROP)]
        return effects

    def fill(
        self, trip: UOp, exists: UOp, slot: UOp, state: list[UOp]
    ) -> tuple[list[UOp], list[UOp]]:
        """Effects that start a trip's tiles on their way, and the runner's next state."""
        effects, copies, following = self.runner.run(trip, exists, state)
        graph = current_graph()
        size = sum(load.numel * load.dtype.itemsize for load in self.transfers)
        sends = [do(ThreadOp.SIGNAL_EXPECT, self._signal(slot), arg=size)]
        for load, (window, wanted, coordinates) in self.transfers.items():
            graph.location = load.loc
            wanted, column, row, step = (copies.get(x, x) for x in (wanted, *coordinates))
            step = step if wanted.is_const(True) else wanted.where(step, -1)
            src = (self.of[load], slot, self._signal(slot), column, row, step)
            sends.append(do(TileOp.BULK_FILL, *src, arg=window))
        if self.transfers:
            sender = exists & warp_start().eq(0)
            effects.append(do(Op.IF, sender, region([], sends), region([], [])))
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
        return (
            [do(ThreadOp.SIGNAL_WAIT, exists, self._signal(slot), phase)] if self.transfers else []
        )

    def fetch(self, slot: UOp) -> dict[UOp, UOp]:
        return {load: UOp(TileOp.FETCH, load.type, (ring, slot)) for load, ring in self.of.items()}

    def hold_operands(self, product: UOp) -> bool:
        """Whether both operands stay in shared memory, untouched, beyond the end of the trip."""
        for operand in (Operand.of(product.src[0], 1), Operand.of(product.src[1], 0)):
            ring = self.of.get(operand.block)
            if operand.block in self.body.varying and not (ring and operand.reads(ring.arg.inner)):
                return False
        return True
