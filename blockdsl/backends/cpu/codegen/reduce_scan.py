"""Emits reductions and scans, along any axis and with any combiner, and histograms.

Lanes follow memory, whichever axis that is, so some lane bits may be reduced and others not. A
reduction has an accumulator for each unrolled copy, and combines the copies and then the lanes at
the end. A scan takes log2(lanes) shuffles within a vector (Sklansky), and carries the running
total from one vector to the next.
"""

from __future__ import annotations

import functools
import itertools
import math

from blockdsl.backends.cpu.codegen.loop_nest import EVERY_BIT, NestEmitter, memory_order
from blockdsl.backends.cpu.codegen.memory import coordinate
from blockdsl.backends.cpu.codegen.vectorize import Codegen, Vectorizer
from blockdsl.backends.cpu.fusion.plan import CHEAP, LoopNest
from blockdsl.backends.cpu.index import Index
from blockdsl.backends.cpu.runtime.abi import CACHE_LINE
from blockdsl.backends.llvm.builder import Value, Variable
from blockdsl.ir.declaration import OpKind
from blockdsl.ir.dtypes import DType
from blockdsl.ir.numerics import Scalar, fit
from blockdsl.ir.ops import Op
from blockdsl.ir.shapes import axis_bits, log2
from blockdsl.ir.uop import UOp, results_of

_COLUMN_VECTORS = 4  # the widest row whose totals stay in registers


def _identities(codegen: Codegen, node: UOp) -> list[Value] | None:
    """Return an identity element for each block, if the combiner joins each by one plain op."""
    body, count = node.body, len(node.body.results)
    found = [
        _identity(codegen, total.op, total.dtype) if {*total.src} == {left, right} else None
        for total, left, right in zip(body.results, body.args, body.args[count:])
    ]
    return [x for x in found if x] if all(found) else None


def _identity(codegen: Codegen, op: OpKind, dtype: DType) -> Value | None:
    known: dict[OpKind, Scalar]
    if dtype.is_floating():
        known = {Op.ADD: -0.0, Op.MUL: 1.0, Op.MAX: math.nan, Op.MIN: math.nan}
    else:
        known = {Op.ADD: 0, Op.OR: 0, Op.XOR: 0, Op.MUL: 1, Op.AND: -1}
        known |= {Op.MAX: dtype.min, Op.MIN: dtype.max}
    return codegen.alu.constant(fit(known[op], dtype), dtype) if op in known else None


class _Accumulator:
    """The running totals of a reduce or scan, in variables.

    If the combiner has no known identity, one more variable says whether the totals hold anything
    yet.
    """

    def __init__(self, codegen: Codegen, node: UOp, lanes: int) -> None:
        self.codegen, self.node, self.lanes = codegen, node, lanes
        self.identities = _identities(codegen, node)

    def start(self) -> list[Variable]:
        f, alu = self.codegen.f, self.codegen.alu
        if self.identities is not None:
            return [f.variable(identity.splat(self.lanes)) for identity in self.identities]
        types = [alu.dialect.type(block.dtype) for block in self.node.operands("blocks")]
        zeros = [f.zero(element, self.lanes) for element in types]
        return [*map(f.variable, zeros), f.variable(f.integer(0, "i1"))]

    def get(self, state: list[Variable]) -> list[Value]:
        return [variable.get() for variable in state[: len(self.node.operands("blocks"))]]

    def combined(self, state: list[Variable], values: list[Value]) -> list[Value]:
        """Return the totals combined with `values`, which come after them."""
        merged = self.codegen.combine(self.node.body, self.get(state), values)
        if self.identities is not None:
            return merged
        begun = state[-1].get()
        return [begun.select(both, alone) for both, alone in zip(merged, values)]

    def add(self, state: list[Variable], values: list[Value]) -> None:
        begun = self.codegen.f.integer(1, "i1")
        for variable, value in zip(state, [*self.combined(state, values), begun]):
            variable.set(value)


def _inputs(vectorizer: Vectorizer, node: UOp, index: Index) -> list[Value]:
    return [
        vectorizer.value(block, index).splat(vectorizer.count) for block in node.operands("blocks")
    ]


def reduce(codegen: Codegen, nest: LoopNest) -> None:
    """Emit a reduction, which also writes any other blocks that the plan has made its outputs."""
    node, results = nest.node, results_of(nest.node)
    reduced = axis_bits(nest.domain.shape, node.arg.axis)
    order = memory_order(nest)
    # Long rows are read whole, a few at a time, into totals that live in the result's memory.
    row = len(list(itertools.takewhile(lambda bit: bit not in reduced, order)))
    by_rows = bool(reduced) and 1 << row > _COLUMN_VECTORS * codegen.cpu.lanes()
    is_light = len(results) == 2 and nest.cost <= CHEAP and _identities(codegen, node)
    unroll = 4 if len(results) == 1 or is_light else 2
    may_unroll = None
    if by_rows:  # A chunk takes whole cache lines from each of its rows.
        lanes = log2(codegen.cpu.lanes())
        line = log2(CACHE_LINE // nest.domain.dtype.itemsize)
        across = order[lanes:line][: 1 if unroll == 4 else 0]
        may_unroll, unroll = [*across, *reduced], unroll << len(across)
    emitter = NestEmitter(
        codegen, nest, order, unroll=unroll, may_unroll=may_unroll, may_walk=reduced
    )
    inner = [bit for bit in emitter.looped if bit in reduced and not by_rows]
    accumulator = _Accumulator(codegen, node, emitter.lanes)
    pooled = accumulator.identities is not None and all(bit in reduced for bit in emitter.unrolled)

    def accumulate(vectorizer: Vectorizer, index: Index, state: list[Variable]) -> None:
        accumulator.add(state, _inputs(vectorizer, node, index))
        for block in nest.outputs[len(results) :]:
            vectorizer.write_buffer(block, block.dtype, index, vectorizer.value(block, index))

    with emitter.loops([bit for bit in emitter.looped if bit not in inner]):
        state = [accumulator.start() for _ in range(1 << len(emitter.unrolled))]
        with emitter.loops(inner):
            emitter.chunk(accumulate, state, pooled=pooled)
        totals = list(map(accumulator.get, state))
        for number, values in _reduce_chunk(emitter, reduced, totals).items():
            vectorizer, whole = Vectorizer(codegen, nest, emitter.lanes), emitter.copy(number)
            index = whole[: reduced.start] + whole[reduced.stop :]
            if by_rows:
                rows = tuple(whole[bit] for bit in emitter.looped if bit in reduced)
                begun = coordinate(codegen.f, rows, 1).compare("ne", 0)
                so_far = [vectorizer.read_buffer(result, index) for result in results]
                both = codegen.combine(node.body, so_far, values)
                values = [begun.select(*choices) for choices in zip(both, values)]
            for result, value in zip(results, values):
                if result.shape:
                    vectorizer.write_buffer(result, result.dtype, index, value)
                else:
                    codegen.scalars[result] = value.extract(0)


def _reduce_chunk(
    emitter: NestEmitter, reduced: range, totals: list[list[Value]]
) -> dict[int, list[Value]]:
    """Combine a chunk's unrolled copies, and then its lanes, along the bits that are `reduced`."""
    combine = functools.partial(emitter.codegen.combine, emitter.nest.node.body)
    copies = dict(enumerate(totals))
    for position, bit in enumerate(emitter.unrolled):
        if bit in reduced:
            copies = {
                number: combine(values, copies[number | (1 << position)])
                for number, values in copies.items()
                if not (number >> position) & 1
            }
    for position, bit in reversed(list(enumerate(emitter.lane_bits))):
        if bit in reduced:
            others = [lane ^ (1 << position) for lane in range(emitter.lanes)]
            for number, values in copies.items():
                copies[number] = combine(values, [value.shuffle(others) for value in values])
    return copies


def scan(codegen: Codegen, nest: LoopNest) -> None:
    """Emit a forward scan.

    Its lanes are the lowest bits of the iteration space, so any lane bits that it scans are the
    lowest of the scanned axis. A scan that is `in_order` has no such lane bits.
    """
    node = nest.node
    scanned = axis_bits(nest.domain.shape, node.arg.axis)
    lanes = min(1 << scanned.start, codegen.cpu.lanes()) if node.arg.in_order else None
    walked = () if node.arg.in_order else scanned
    emitter = NestEmitter(
        codegen,
        nest,
        lanes=lanes,
        may_unroll=scanned,
        unroll=2,
        may_transpose=False,
        may_walk=walked,
    )
    accumulator = _Accumulator(codegen, node, emitter.lanes)
    within = [bit for bit in emitter.lane_bits if bit in scanned]
    field = sum(1 << bit for bit in within)  # the bits of a lane's number that are scanned
    every = range(emitter.lanes)

    def advance(vectorizer: Vectorizer, index: Index, _: list[Variable]) -> None:
        values = _inputs(vectorizer, node, index)
        for bit in within:
            # The upper half of each group of lanes takes the total of the lower half.
            reaches = [lane >> bit & 1 for lane in every]
            picks = [lane & ~(1 << bit) | field & (1 << bit) - 1 for lane in every]
            blend = [lane if reaches[lane] else lane + emitter.lanes for lane in every]
            earlier = [value.shuffle(picks) for value in values]
            if accumulator.identities is not None:
                pairs = zip(earlier, accumulator.identities)
                earlier = [x.shuffle(blend, identity.splat(emitter.lanes)) for x, identity in pairs]
                values = codegen.combine(node.body, earlier, values)
            else:
                both = codegen.combine(node.body, earlier, values)
                values = [new.shuffle(blend, old) for new, old in zip(both, values)]
        for result, value in zip(results_of(node), accumulator.combined(state, values)):
            if result in codegen.plan.materialized:
                vectorizer.write_buffer(result, result.dtype, index, value)
        last_lanes = [lane | field for lane in every]
        accumulator.add(state, [value.shuffle(last_lanes) for value in values])

    with emitter.loops([bit for bit in emitter.looped if bit not in scanned]):
        state = accumulator.start()
        with emitter.loops([bit for bit in emitter.looped if bit in scanned]):
            emitter.chunk(advance)


def histogram(codegen: Codegen, nest: LoopNest) -> None:
    """Emit a HISTOGRAM: its indices are computed as vectors, and counted one at a time."""
    f, node, counts = codegen.f, nest.node, codegen.address(nest.node)
    size = f.integer(node.numel * node.dtype.itemsize)
    f.call("llvm.memset.p0.i64", "void", [counts, f.integer(0, "i8"), size, f.integer(0, "i1")])

    def vector(vectorizer: Vectorizer, index: Index) -> None:
        bins = vectorizer.value(node.operand("indices"), index) & (node.numel - 1)
        # Loading the lanes back from the stack is faster than extracting them.
        slot = f.alloca(bins.type)
        f.emit_void(f"store volatile {bins}, {slot}")
        for lane in range(bins.lanes):
            position = f.emit("i32", 1, f"load volatile i32, {slot.gep(lane, 'i32')}")
            cell = counts.gep(position.convert("zext", "i64"), "i32")
            cell.store(cell.load("i32") + vectorizer.count // bins.lanes)

    NestEmitter(codegen, nest, unroll=1, may_transpose=False, may_walk=EVERY_BIT).run(vector)
