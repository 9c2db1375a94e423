"""Multibuffering: the shared memory that a pipelined loop's blocks pass through.

Each such load gets a circular buffer, and iteration i uses its slot i % slots. A block arrives by a
TMA load if it can, and the loop then waits on the slot's mbarrier. Otherwise it arrives by
cp.async: every thread copies a share, waits for its own copies, and meets the others at a barrier.

The ops are built for one iteration of the loop as it was written. The expander makes the others'.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from blockdsl.gpu.ir.async_ops import AsyncOp, Multibuffer
from blockdsl.gpu.ir.registers import INT, do
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.gpu.layouts.linear import axis_bases
from blockdsl.gpu.pipeline.prefetches import Prefetches
from blockdsl.gpu.pipeline.wgmma import WgmmaOperand
from blockdsl.gpu.tma.mbarriers import Mbarriers
from blockdsl.gpu.tma.tiles import FEWEST_ROWS, SHORTEST_ROW, fills_with_zeros
from blockdsl.ir import dtypes
from blockdsl.ir.ops import Op
from blockdsl.ir.shapes import log2
from blockdsl.ir.uop import UOp, const, located

# The effects of a step, by its lead.
ByLead = dict[int, list[UOp]]


class _Position(NamedTuple):
    """An iteration's slot in a ring, and the parity of the number of times it was used before."""

    slot: UOp
    phase: UOp


class Multibuffers:
    """Builds the ops on the multibuffers of `loads`. `allocate` follows once those are timed."""

    def __init__(self, loads: Prefetches) -> None:
        self.body = loads.body
        self.loads = {load: each for load, each in loads.items() if each.buffered}
        self.inner = {load: self._inner_axis(load) for load in self.loads}
        self.by_cp_async = [load for load, each in self.loads.items() if not each.tma]
        self.buffer_of: dict[UOp, UOp] = {}
        self.tiles: dict[UOp, UOp] = {}  # the local load that stands for each load
        self.carried: list[tuple[UOp, UOp, UOp]] = []  # initial, current and next values
        self._positions: dict[int, _Position] = {}
        self._rings: list[tuple[Mbarriers, list[UOp]]] = []  # TMA loads that start and end together
        self._exists = self.body.is_iteration(self.body.counter)

    def _inner_axis(self, load: UOp) -> int | None:
        """Return the contiguous axis of a slot, if TMA or wgmma dictates its shared layout."""
        if tma := self.loads[load].tma:
            return tma.tile.inner
        operands = [x for dot in self.body.async_dots for x in dot.operands("a", "b")]
        if not fills_with_zeros(load) or all(
            WgmmaOperand.of(x, 0).block is not load for x in operands
        ):
            return None
        first = self.loads[load].pattern.order[0]
        [inner] = (axis for axis in range(len(load.shape)) if first in axis_bases(load.shape, axis))
        row, rows = load.shape[inner] * load.dtype.itemsize, load.numel // load.shape[inner]
        return inner if row >= SHORTEST_ROW and rows >= FEWEST_ROWS else None

    def read_in_place(self, dot: UOp, name: str) -> UOp | None:
        """Return the load that is a dot's operand "a" or "b", if wgmma can read its slot."""
        operand = WgmmaOperand.of(dot.operand(name), int(name == "a"))
        return operand.block if operand.reads(self.inner.get(operand.block)) else None

    def holds(self, dot: UOp, name: str) -> bool:
        """Return whether that operand stays unchanged in shared memory after the iteration."""
        return dot.operand(name) not in self.body.varying or bool(self.read_in_place(dot, name))

    def allocate(self) -> list[UOp]:
        """Return the effects that come before the loop."""
        together: dict[tuple[int, ...], list[UOp]] = {}
        for load in located(self.loads):
            each = self.loads[load]
            space = Multibuffer(load.type, each.slots, self.inner[load])
            buffer = self.buffer_of[load] = UOp(AsyncOp.MULTIBUFFER, INT, (), space)
            self.tiles[load] = UOp(AsyncOp.LOCAL_LOAD, load.type, (buffer, self._at(load).slot))
            if each.tma:
                together.setdefault((each.lead, each.first_read, each.slots), []).append(load)
        self._rings = [(Mbarriers(slots), loads) for (*_, slots), loads in together.items()]
        return [*self.buffer_of.values(), *(x for ring, _ in self._rings for x in ring.init())]

    def free(self) -> list[UOp]:
        """Return the effects that follow the loop, after which the memory may be reused."""
        effects = [self._wait(self.by_cp_async)] if self.by_cp_async else []
        return effects + [effect for ring, _ in self._rings for effect in ring.invalidate()]

    def _at(self, load: UOp) -> _Position:
        slots = self.loads[load].slots
        if slots in self._positions:
            return self._positions[slots]
        if slots & (slots - 1):
            slot, phase, zero = UOp(Op.ARG, INT), UOp(Op.ARG, INT), const(0, dtypes.i32)
            wraps = slot.eq(slots - 1)
            self.carried.append((zero, slot, wraps.where(0, slot + 1)))
            self.carried.append((zero, phase, wraps.where(phase ^ 1, phase)))
        else:
            count = self.body.counter.cast(dtypes.i32)
            slot = count & (slots - 1) if slots > 1 else count.const_like(0)
            phase = (count >> log2(slots)) & 1
        return self._positions.setdefault(slots, _Position(slot, phase))

    def _wait(self, loads: Iterable[UOp]) -> UOp:
        return do(ThreadOp.CP_ASYNC_WAIT, *(self.buffer_of[load] for load in loads), arg=0)

    def copies(self) -> ByLead:
        """Return the effects that start the copies."""
        effects: ByLead = {}
        for ring, loads in self._rings:
            tiles = {self.buffer_of[x]: tma for x in loads if (tma := self.loads[x].tma)}
            started = ring.start_loads(self._exists, self._at(loads[0]).slot, tiles)
            effects.setdefault(self.loads[loads[0]].lead, []).extend(started)
        for load in located(self.by_cp_async):
            each, (pointer, mask) = self.loads[load], load.operands("pointer", "mask")
            mask &= self._exists
            mask = each.ragged.byte_counts(mask) if each.ragged else mask
            src = (self.buffer_of[load], self._at(load).slot, pointer, mask)
            effects.setdefault(each.lead, []).append(do(AsyncOp.ASYNC_COPY, *src, arg=each.pattern))
        return effects

    def commits(self) -> ByLead:
        return {self.loads[load].lead: [do(ThreadOp.CP_ASYNC_COMMIT)] for load in self.by_cp_async}

    def cp_async_waits(self) -> ByLead:
        """Return the waits for this thread's copies. The expander counts the groups in flight."""
        loads: ByLead = {}
        for load in self.by_cp_async:
            loads.setdefault(self.loads[load].first_read, []).append(load)
        return {lead: [self._wait(each)] for lead, each in loads.items()}

    def cp_async_tiles(self) -> ByLead:
        """Return the local loads of the blocks that cp.async copies."""
        tiles: ByLead = {}
        for load in self.by_cp_async:
            tiles.setdefault(self.loads[load].first_read, []).append(self.tiles[load])
        return tiles

    def tma_tiles(self, lead: int) -> list[UOp]:
        """Return the waits for the TMA loads that a stage reads first, and their local loads."""
        effects = []
        for ring, loads in self._rings:
            if self.loads[loads[0]].first_read == lead:
                effects.append(ring.wait(self._exists, *self._at(loads[0])))
                effects += [self.tiles[load] for load in loads]
        return effects
