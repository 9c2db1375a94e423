"""Lowers reduce and scan in any layout: in registers, then across lanes, then across warps.

Each works on the index bits of its axis, wherever the layout keeps them. The op's `WarpExchange`
moves the bits that warps hold into registers or lanes, by a layout conversion of partial results.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence

from blockdsl.forks import cached_property
from blockdsl.gpu.chip import Chip
from blockdsl.gpu.ir.registers import (
    Fragment,
    concatenate,
    shfl_bfly,
    shfl_up,
    shuffle,
    shuffle_vector,
    split,
    thread_bits_are,
    thread_id,
)
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.gpu.layouts.conversion import Conversion
from blockdsl.gpu.layouts.linear import Bases, Layout, span
from blockdsl.gpu.layouts.reductions import reduce_scattered
from blockdsl.gpu.lower.convert_layout import convert_layout
from blockdsl.ir import dtypes
from blockdsl.ir.ops import Op, Rounding
from blockdsl.ir.shapes import log2
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import Type, UOp, combining_op, const

Arrays = Sequence[UOp]  # one for each operand of the reduce or scan, all in one layout

CHAIN = 8  # So many registers are combined one after another, and any more in a tree.


def _where(condition: UOp, if_true: Arrays, if_false: Arrays) -> Arrays:
    return [condition.where(a, b) for a, b in zip(if_true, if_false)]


def _renamed(values: Arrays, old: Layout, new: Layout) -> Arrays:
    return [Fragment(value, old).renamed(new) for value in values]


def _converted(values: Arrays, old: Layout, new: Layout, plans: Sequence[Conversion]) -> Arrays:
    return [convert_layout(Fragment(value, old), new, plan) for value, plan in zip(values, plans)]


@dataclasses.dataclass
class ReduceScan:
    """Applies a REDUCE's or SCAN's combiner to arrays of registers."""

    node: UOp
    chip: Chip

    @cached_property
    def _steps(self) -> list[UOp]:
        return [node for node in toposort(self.node.body.results) if node.op is not Op.ARG]

    def combine(self, left: Arrays, right: Arrays) -> Arrays:
        """Return the results of a copy of the combiner, on arrays in place of scalars."""
        combiner, shape = self.node.body, left[0].shape
        made = dict(zip(combiner.args, (*left, *right)))
        for node in self._steps:
            type = node.type if node.dtype is dtypes.void else Type(node.dtype, shape)
            src = tuple(made[source] for source in node.src)
            made[node] = src[0] if node.op is Op.HINT else UOp(node.op, type, src, node.arg)
        return [made[result] for result in combiner.results]

    def _butterfly(self, values: Arrays, mask: int) -> Arrays:
        """Combine with the lane `lane ^ mask`. Both must get one result, so a sum may not fuse."""
        others = [shfl_bfly(value, mask) for value in values]
        if combining_op(self.node) is Op.ADD and values[0].dtype.is_floating():
            return [values[0].alu(Op.ADD, others[0], arg=Rounding.NEAREST)]
        return self.combine(values, others)

    def _scatter(self, values: Arrays, mask: int) -> Arrays:
        """Send half of the registers to the lane `lane ^ mask`, and combine the other half."""
        (low, high), is_low = zip(*(split(value, 2) for value in values)), thread_bits_are(mask)
        others = [shfl_bfly(value, mask) for value in _where(is_low, high, low)]
        return self.combine(_where(is_low, low, high), others)

    def _has_redux(self, value: UOp) -> bool:
        is_word = value.dtype in (dtypes.i32, dtypes.u32)
        return self.chip.redux and is_word and combining_op(self.node) not in (None, Op.MUL)

    def _slices(self, values: Arrays, layout: Layout, bits: Bases, count: int) -> list[Arrays]:
        """Return `count` slices of the registers, along the highest of `bits`."""
        ordered = layout.with_registers(layout.without(bits).registers + bits)
        return list(zip(*(split(value, count) for value in _renamed(values, layout, ordered))))

    def reduce(self, values: Arrays, layout: Layout, axis: Bases) -> Arrays:
        """Return the result in `layout.without(axis)`, the same in every replica."""
        while own := tuple(bit for bit in axis if bit in layout.registers):
            # Use a chain, unless there is so little work beside it that its latency would show.
            chained = layout.length > CHAIN or layout.without(own).length > 1
            count = min(1 << len(own), CHAIN) if chained else 2
            values = functools.reduce(self.combine, self._slices(values, layout, own, count))
            kept = own[: len(own) - log2(count)]
            layout = layout.with_registers(layout.without(own).registers + kept)
        lanes = [at for at, base in enumerate(layout.lanes) if base in axis]
        partial, result = reduce_scattered(layout, axis, self.chip), layout.without(axis)
        leaves_warp = any(base in axis for base in layout.warps)
        has_redux = len(lanes) == self.chip.lane_bits and self._has_redux(values[0])
        if has_redux and (not leaves_warp or partial.lanes == result.lanes):
            values = [values[0].alu(ThreadOp.REDUX, arg=combining_op(self.node))]
            if not leaves_warp:
                return values
        else:
            for at in reversed(lanes):
                values = (self._scatter if partial.lanes[at] else self._butterfly)(values, 1 << at)
        if leaves_warp:
            gathered, gather, _ = self.node.arg.exchange
            return self.reduce(_converted(values, partial, gathered, gather), gathered, axis)
        if partial.lanes != result.lanes:
            return _converted(values, partial, result, [Conversion("shuffles")] * len(values))
        if lanes and combining_op(self.node) is None:
            # Each lane combined in its own order, and a user's combiner may tell orders apart.
            leader = thread_id() & (self.chip.wave_size - 1 - sum(1 << at for at in lanes))
            values = [shuffle(value, leader) for value in values]
        return values

    def scan(self, values: Arrays, layout: Layout, axis: Bases) -> tuple[Arrays, Arrays]:
        """Return the inclusive and the exclusive scan. The latter's first element is arbitrary.

        The lowest bits of the axis that lie together are scanned first. The scan of their totals
        over the other bits then gives each run what came before it.
        """
        if not axis:
            return values, values
        if axis[0] in layout.warps:
            gathered, gather, scatter = self.node.arg.exchange
            scans = self.scan(_converted(values, layout, gathered, gather), gathered, axis)
            inclusive, exclusive = (_converted(each, gathered, layout, scatter) for each in scans)
            return inclusive, exclusive
        if axis[0] in layout.registers:
            run = tuple(itertools.takewhile(layout.registers.__contains__, axis))
            inclusive, exclusive, totals = self._scan_registers(values, layout, run)
        else:
            lanes = layout.lanes[layout.lanes.index(axis[0]) :]
            alike = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(axis, lanes))
            run = tuple(bit for bit, _ in alike)
            inclusive, exclusive, totals = self._scan_lanes(values, layout, run)
        rest = axis[len(run) :]
        if not rest:
            return inclusive, exclusive
        _, before = self.scan(totals, layout.without(run), rest)
        before = _renamed(before, layout.without(run), layout)
        starts, leads = self._is_first(layout, rest), self._is_first(layout, run)
        inclusive = _where(starts, inclusive, self.combine(before, inclusive))
        exclusive = _where(starts, exclusive, self.combine(before, exclusive))
        return inclusive, _where(leads, before, exclusive)

    def _is_first(self, layout: Layout, bits: Bases) -> UOp:
        """Return whether these index bits are where the scan begins: all 0, or in reverse all 1."""
        reverse = self.node.arg.reverse
        mask = sum(1 << at for at, base in enumerate(layout.threads) if base in bits)
        first_thread = thread_bits_are(mask, mask if reverse else 0)
        choices = concatenate([const(False, dtypes.u1), first_thread])
        own = sum(base for base in layout.registers if base in bits)
        begins = own if reverse else 0
        return shuffle_vector(
            choices, ((index & own) == begins for index in span(layout.registers))
        )

    def _scan_registers(
        self, values: Arrays, layout: Layout, run: Bases
    ) -> tuple[Arrays, Arrays, Arrays]:
        """Return the inclusive and exclusive scans within each run, and the totals of the runs."""
        direction = -1 if self.node.arg.reverse else 1
        slices = self._slices(values, layout, run, 1 << len(run))[::direction]
        scanned = list(itertools.accumulate(slices, self.combine))
        ordered = layout.with_registers(layout.without(run).registers + run)

        def joined(parts: list[Arrays]) -> Arrays:
            arrays = [concatenate(each) for each in zip(*parts[::direction])]
            return _renamed(arrays, ordered, layout)

        return joined(scanned), joined(scanned[:1] + scanned[:-1]), scanned[-1]

    def _scan_lanes(
        self, values: Arrays, layout: Layout, run: Bases
    ) -> tuple[Arrays, Arrays, Arrays]:
        """Return the same for a run of adjacent lane bits, by shuffles over doubling distances."""
        reverse, wave = self.node.arg.reverse, self.chip.wave_size
        step = 1 << layout.lanes.index(run[0])
        mask = (step << len(run)) - step
        place = (thread_id() ^ mask if reverse else thread_id()) & mask

        def behind(arrays: Arrays, distance: int) -> Arrays:
            return [shfl_up(array, -distance if reverse else distance) for array in arrays]

        for level in range(len(run)):
            distance = step << level
            combined = self.combine(behind(values, distance), values)
            values = _where(place.lt(distance), values, combined)
        first = thread_id() & (wave - 1 - mask)
        last = first if reverse else first | mask
        return values, behind(values, step), [shuffle(value, last) for value in values]
