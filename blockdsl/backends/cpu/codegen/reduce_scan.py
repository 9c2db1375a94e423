"""Reductions and scans, along any axis and with any combiner.

Lanes follow memory, whichever axis that is, so some lane bits may be folded and others not. A
reduction keeps an accumulator for each unrolled copy, and folds copies and lanes together last. A
scan doubles its reach within a vector, and carries the total so far from one vector to the next.
"""

from __future__ import annotations

import functools
import itertools
import math

from blockdsl.backends.cpu.codegen.index import Index
from blockdsl.backends.cpu.codegen.loop_nest import Nest, memory_order
from blockdsl.backends.cpu.codegen.memory import coordinate
from blockdsl.backends.cpu.codegen.vectorize import Frame, Lanes
from blockdsl.backends.cpu.fusion.plan import Step
from blockdsl.backends.llvm.builder import Value, Variable
from blockdsl.ir.numerics import Scalar, fit
from blockdsl.ir.ops import Op, OpKind
from blockdsl.ir.shapes import axis_bits
from blockdsl.ir.uop import UOp, combining_op, results_of

_COLUMN_VECTORS = 4  # the widest row whose totals stay in registers


def _identity(frame: Frame, fold: UOp) -> Value | None:
    """The value that the combiner ignores, if it is known."""
    op, dtype = combining_op(fold), fold.src[0].dtype
    known: dict[OpKind | None, Scalar]
    if dtype.is_floating():
        known = {Op.ADD: -0.0, Op.MUL: 1.0, Op.MAX: math.nan, Op.MIN: math.nan}
    else:
        known = {Op.ADD: 0, Op.OR: 0, Op.XOR: 0, Op.MUL: 1, Op.AND: -1}
        known |= {Op.MAX: dtype.min, Op.MIN: dtype.max}
    return frame.alu.constant(fit(known[op], dtype), dtype) if op in known else None


class _Totals:
    """What has been folded so far. With no identity, a last variable says if anything has."""

    def __init__(self, frame: Frame, fold: UOp, lanes: int) -> None:
        self.frame, self.fold, self.lanes = frame, fold, lanes
        self.identity = _identity(frame, fold)

    def start(self) -> list[Variable]:
        f, alu = self.frame.f, self.frame.alu
        if self.identity is not None:
            return [f.variable(self.identity.splat(self.lanes))]
        types = [alu.dialect.type(block.dtype) for block in self.fold.src[:-1]]
        zeros = [f.zero(element, self.lanes) for element in types]
        return [*map(f.variable, zeros), f.variable(f.integer(0, "i1"))]

    def get(self, state: list[Variable]) -> list[Value]:
        return [variable.get() for variable in state[: len(self.fold.src) - 1]]

    def then(self, state: list[Variable], values: list[Value]) -> list[Value]:
        """The totals, followed by `values`."""
        combined = self.frame.combine(self.fold.body, self.get(state), values)
        if self.identity is not None:
            return combined
        begun = state[-1].get()
        return [begun.select(both, alone) for both, alone in zip(combined, values)]

    def add(self, state: list[Variable], values: list[Value]) -> None:
        begun = self.frame.f.integer(1, "i1")
        for variable, value in zip(state, [*self.then(state, values), begun]):
            variable.set(value)


def _inputs(lanes: Lanes, fold: UOp, index: Index) -> list[Value]:
    return [lanes.value(block, index).splat(lanes.count) for block in fold.src[:-1]]


def reduce(frame: Frame, step: Step) -> None:
    """A reduction. It also keeps the blocks that the plan has made its by-products."""
    fold, results = step.node, results_of(step.node)
    folded = axis_bits(step.domain.shape, fold.arg.axis)
    order = memory_order(step)
    # Long rows are read whole, a few at a time, into totals that live in the result's memory.
    row = len(list(itertools.takewhile(lambda bit: bit not in folded, order)))
    by_rows = bool(folded) and 1 << row > _COLUMN_VECTORS * frame.cpu.lanes()
    unroll = 4 if len(results) == 1 else 2
    nest = Nest(frame, step, order, unroll=unroll, may_unroll=folded if by_rows else None)
    inner = [bit for bit in nest.looped if bit in folded and not by_rows]
    totals = _Totals(frame, fold, nest.lanes)

    def accumulate(lanes: Lanes, index: Index, state: list[Variable]) -> None:
        totals.add(state, _inputs(lanes, fold, index))
        for block in step.makes[len(results) :]:
            lanes.keep(block, block.dtype, index, lanes.value(block, index))

    with nest.loops([bit for bit in nest.looped if bit not in inner]):
        state = [totals.start() for _ in range(1 << len(nest.unrolled))]
        with nest.loops(inner):
            nest.chunk(accumulate, state)
        for number, values in _fold_chunk(nest, folded, list(map(totals.get, state))).items():
            lanes, whole = Lanes(frame, step, nest.lanes), nest.copy(number)
            index = whole[: folded.start] + whole[folded.stop :]
            if by_rows:
                rows = tuple(whole[bit] for bit in nest.looped if bit in folded)
                begun = coordinate(frame.f, rows, 1).compare("ne", 0)
                so_far = [lanes.fetch(result, index) for result in results]
                both = frame.combine(fold.body, so_far, values)
                values = [begun.select(*choices) for choices in zip(both, values)]
            for result, value in zip(results, values):
                if result.shape:
                    lanes.keep(result, result.dtype, index, value)
                else:
                    frame.scalars[result] = value.extract(0)


def _fold_chunk(nest: Nest, folded: range, totals: list[list[Value]]) -> dict[int, list[Value]]:
    """Fold a chunk's copies together, and then its lanes, as far as their bits are `folded`."""
    combine = functools.partial(nest.frame.combine, nest.step.node.body)
    copies = dict(enumerate(totals))
    for position, bit in enumerate(nest.unrolled):
        if bit in folded:
            copies = {
                number: combine(values, copies[number | (1 << position)])
                for number, values in copies.items()
                if not (number >> position) & 1
            }
    for position, bit in reversed(list(enumerate(nest.lane_bits))):
        if bit in folded:
            others = [lane ^ (1 << position) for lane in range(nest.lanes)]
            for number, values in copies.items():
                copies[number] = combine(values, [value.shuffle(others) for value in values])
    return copies


def scan(frame: Frame, step: Step) -> None:
    """A forward scan. Its lanes are the lowest bits, so any that it scans are the axis's lowest."""
    fold = step.node
    scanned = axis_bits(step.domain.shape, fold.arg.axis)
    nest = Nest(frame, step, may_unroll=scanned, unroll=2, may_transpose=False)
    totals = _Totals(frame, fold, nest.lanes)
    within = [bit for bit in nest.lane_bits if bit in scanned]
    field = sum(1 << bit for bit in within)  # the bits of a lane's number that are scanned
    every = range(nest.lanes)

    def advance(lanes: Lanes, index: Index, _: list[Variable]) -> None:
        values = _inputs(lanes, fold, index)
        for bit in within:
            reaches = [(lane & field) >= (1 << bit) for lane in every]
            picks = [lane - (1 << bit) if reaches[lane] else nest.lanes for lane in every]
            if totals.identity is not None:
                earlier = [values[0].shuffle(picks, totals.identity.splat(nest.lanes))]
                values = frame.combine(fold.body, earlier, values)
            else:
                both = frame.combine(fold.body, [x.shuffle(picks, x) for x in values], values)
                picks = [lane if reaches[lane] else lane + nest.lanes for lane in every]
                values = [new.shuffle(picks, old) for new, old in zip(both, values)]
        for result, value in zip(results_of(fold), totals.then(state, values)):
            lanes.keep(result, result.dtype, index, value)
        totals.add(state, [value.shuffle([lane | field for lane in every]) for value in values])

    with nest.loops([bit for bit in nest.looped if bit not in scanned]):
        state = totals.start()
        with nest.loops([bit for bit in nest.looped if bit in scanned]):
            nest.chunk(advance)
