"""Emits the innermost loop of a nest that goes through memory run by run: see passes/runs.py.

Vectors stay aligned to the block, so a run may end within one. A *cursor* holds where the current
run ends, and for that run the origin of each RUNS and the limits of each SPAN. The loop alternates:

    one vector:     move the cursor on until it covers the vector's last lane
                    if the vector meets at most two runs:  access each under a mask
                    else:                                  compute every lane's address
    some vectors:   as many as lie in the run, before any mask changes:
                    plain accesses, and masks that are scalars; unrolled if all are true
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection

from blockdsl.backends.cpu.codegen.memory import (
    Address,
    SplitAddress,
    Stride,
    StridedAddress,
    coordinate,
)
from blockdsl.backends.cpu.codegen.vectorize import Codegen, Vectorizer
from blockdsl.backends.cpu.fusion.plan import LoopNest
from blockdsl.backends.cpu.index import LANE, Index, Use, bind, bits, counted, whole
from blockdsl.backends.cpu.ops import CpuOp
from blockdsl.backends.cpu.passes.runs import axis_length, last_axis
from blockdsl.backends.llvm.builder import Value, Variable
from blockdsl.ir.dtypes import pointee
from blockdsl.ir.shapes import log2
from blockdsl.ir.uop import UOp

_COPIES, _UNROLLED_COST = 4, 128  # of the loop over a run, and the highest cost of them all

_Body = Callable[[Vectorizer, Index], None]
_Cursor = dict[Use, list[Value]]  # an origin for each RUNS, and two limits for each SPAN


def walked_bits(nest: LoopNest, allowed: Collection[int]) -> int:
    """Return how many of the nest's lowest bits, all `allowed`, some RUNS lies along, or 0."""
    for node, index in nest.masks_and_loads:
        count = log2(axis_length(node.shape))
        if node.op is CpuOp.RUNS and _lies_along(node, index, count):
            return count if all(bit in allowed for bit in range(count)) else 0
    return 0


def _lies_along(node: UOp, index: Index, count: int) -> bool:
    return axis_length(node.shape) == 1 << count and index[:count] == whole(1 << count)


class Walk:
    """The loop over the `count` lowest bits of a nest's iteration space. `outer` has the others."""

    def __init__(
        self, codegen: Codegen, nest: LoopNest, lanes: int, count: int, outer: Index
    ) -> None:
        self.codegen, self.nest, self.f = codegen, nest, codegen.f
        self.lanes, self.count, self.outer = lanes, count, outer
        self.size = 1 << count
        along = [use for use in nest.masks_and_loads if _lies_along(*use, count)]
        self.boxes = [use for use in along if use[0].op is CpuOp.BOX]
        self.end = self.f.variable(self.f.integer(0))
        self.variables = {
            use: self._variables(use[0]) for use in along if use[0].op in (CpuOp.RUNS, CpuOp.SPAN)
        }

    def _variables(self, node: UOp) -> list[Variable]:
        start = [self.codegen.scratch_memory] if node.op is CpuOp.RUNS else [self.f.integer(0)] * 2
        return list(map(self.f.variable, start))

    def _cursor(self) -> _Cursor:
        return {use: [x.get() for x in variables] for use, variables in self.variables.items()}

    def emit(self, body: _Body) -> None:
        f, shift = self.f, log2(self.lanes)
        number = f.variable(f.integer(0))

        def vector(at: Value, known: Callable[[Index], dict[Use, Address]]) -> None:
            index = self._index(at)
            body(Vectorizer(self.codegen, self.nest, self.lanes, known=known(index)), index)

        with f.infinite_loop() as break_if:
            at = number.get()
            before, split = self._move(at << shift)
            cursor, end, following = self._cursor(), self.end.get(), at + 1 << shift
            f.if_else(
                end.compare("sge", following),
                lambda: vector(at, lambda index: self._two_runs(index, before, cursor, split)),
                lambda: vector(at, lambda index: {}),
                likely=True,
            )
            stop, masks = self._stretch(following, end, cursor)
            plain = stop.intrinsic("smax", following) - following >> shift
            done = self._unmasked(body, at + 1, plain, cursor, masks)
            with f.for_range(plain - done) as step:
                vector(at + 1 + done + step, lambda index: self._one_run(index, cursor, masks))
            number.set(at + 1 + plain)
            break_if(number.get().compare("eq", self.size >> shift))

    def _index(self, number: Value) -> Index:
        """Return the index of the vector of that number."""
        return bits(LANE, log2(self.lanes)) + counted(number, self.size // self.lanes) + self.outer

    def _unmasked(
        self, body: _Body, first: Value, count: Value, cursor: _Cursor, masks: dict[Use, Value]
    ) -> Value:
        """Emit an unrolled loop over some of `count` vectors, for when all `masks` are true.

        Return how many vectors it takes.
        """
        f, true = self.f, self.f.integer(1, "i1")
        if self.nest.cost * _COPIES > _UNROLLED_COST or self.size < _COPIES * _COPIES * self.lanes:
            return f.integer(0)
        chunks = functools.reduce(operator.and_, masks.values(), true).select(
            count >> log2(_COPIES), 0
        )
        with f.for_range(chunks) as chunk:
            indices = [self._index(first + chunk * _COPIES + copy) for copy in range(_COPIES)]
            known: dict[Use, Address] = {}
            for index in indices:
                known |= self._one_run(index, cursor, dict.fromkeys(masks, true))
            vectorizer = Vectorizer(self.codegen, self.nest, self.lanes, known=known)
            vectorizer.prepare([(block, at) for block in self.nest.blocks for at in indices])
            for index in indices:
                body(vectorizer, index)
        return chunks * _COPIES

    def _move(self, start: Value) -> tuple[_Cursor, Value]:
        """Move the cursor, by two runs at most, towards the last lane of the vector at `start`.

        Return the cursor as it was before, and the position from which the new one counts.
        """
        f, scalars = self.f, self.codegen.scalars
        before = {use: list(map(f.variable, values)) for use, values in self._cursor().items()}
        split, wanted = f.variable(start), f.integer(1, "i1")
        for node, _ in self.variables:
            wanted &= scalars[node.operand("long")] if node.op is CpuOp.RUNS else -1
        with f.infinite_loop() as break_if:
            end = self.end.get()
            break_if(end.compare("sge", start + self.lanes) | ~wanted)
            for use, values in self._cursor().items():
                for variable, value in zip(before[use], values):
                    variable.set(value)
            split.set(at := end.intrinsic("smax", start))
            self._enter(at)
            break_if(at.compare("ne", start))
        return {use: [x.get() for x in held] for use, held in before.items()}, split.get()

    def _enter(self, at: Value) -> None:
        """Set the cursor to the run that starts at the position `at`."""
        sample, end = self._sampler(at), self.f.integer(self.size)
        for (node, index), variables in self.variables.items():

            def position(name: str, node: UOp = node, index: Index = index) -> Value:
                return at + sample(node.operand(name), index).convert("zext", "i64")

            end = end.intrinsic("smin", position("length"))
            if node.op is CpuOp.RUNS:
                stride = self.codegen.scalars[node.operand("stride")]
                first = sample(node.operand("general"), index)
                variables[0].set(first.gep(at * stride * -1, self._element(node)))
            else:
                variables[0].set(position("lower"))
                variables[1].set(position("upper"))
        self.end.set(end)

    def _sampler(self, at: Value) -> Callable[[UOp, Index], Value]:
        """Return a function that evaluates a block at the one position `at`."""
        vectorizer, domain = Vectorizer(self.codegen, self.nest, 1), counted(at, self.size)
        return lambda block, index: vectorizer.value(block, bind(index, domain + self.outer))

    def _element(self, pointer: UOp) -> str:
        return self.codegen.alu.dialect.stored_type(pointee(pointer.dtype))

    def _strided(self, node: UOp, origin: Value, index: Index) -> StridedAddress:
        stride = self.codegen.scalars[node.operand("stride")]
        if stride.known == 0:  # One address serves every vector, so they share its load.
            return StridedAddress(origin, self._element(node), (), (), self.lanes)
        strides = tuple(
            Stride(1 << bit, stride) if stride.known is None else Stride(stride.known << bit)
            for bit in range(self.count)
        )
        return StridedAddress(origin, self._element(node), strides, index[: self.count], self.lanes)

    def _two_runs(
        self, index: Index, before: _Cursor, after: _Cursor, split: Value
    ) -> dict[Use, Address]:
        """Return the addresses and masks of a vector whose lanes from `split` on are in `after`."""
        places = coordinate(self.f, index[: self.count], self.lanes)
        is_later = places.compare("sge", split.convert("trunc", "i32"))
        known: dict[Use, Address] = {}
        for use in self.variables:
            node, key = use[0], (use[0], bind(use[1], index))
            if node.op is CpuOp.RUNS:
                first, second = (self._strided(node, x[use][0], index) for x in (before, after))
                known[key] = SplitAddress(first, second, is_later)
            else:
                lower, upper = (
                    is_later.select(*(x.convert("trunc", "i32") for x in pair))
                    for pair in zip(after[use], before[use])
                )
                known[key] = places.compare("sge", lower) & places.compare("slt", upper)
        return known

    def _stretch(self, start: Value, end: Value, cursor: _Cursor) -> tuple[Value, dict[Use, Value]]:
        """Return how far from `start` the run goes on with no change in a mask, and those masks."""
        scalars, sample, masks = self.codegen.scalars, self._sampler(start), {}
        limits = {use: values for use, values in cursor.items() if use[0].op is CpuOp.SPAN}
        for use, (lower, upper) in limits.items():
            masks[use] = start.compare("sge", lower) & start.compare("slt", upper)
        for box, index in self.boxes:
            masks[box, index], axis = sample(box, index), last_axis(box.shape)
            pair = zip(box.src[2 * axis : 2 * axis + 2], (0, self.size))
            limits[box, index] = [
                scalars[x].convert("sext", "i64") for x, edge in pair if not x.is_const(edge)
            ]
        for limit in dict.fromkeys(limit for pair in limits.values() for limit in pair):
            end = limit.compare("sgt", start).select(end.intrinsic("smin", limit), end)
        for node, _ in self.nest.masks_and_loads:
            if node.op is CpuOp.GUARDED and not (guard := node.operand("guard")).shape:
                end = scalars[guard].select(end, start)
                masks[guard, ()] = self.f.integer(1, "i1")
        return end, masks

    def _one_run(
        self, index: Index, cursor: _Cursor, masks: dict[Use, Value]
    ) -> dict[Use, Address]:
        known: dict[Use, Address] = {(x, bind(at, index)): on for (x, at), on in masks.items()}
        for (node, at), values in cursor.items():
            if node.op is CpuOp.RUNS:
                known[node, bind(at, index)] = self._strided(node, values[0], index)
        return known


def any_run(codegen: Codegen, nest: LoopNest) -> None:
    """Emit an ANY_RUN, as a loop over the runs of each row."""
    f, (length, condition) = codegen.f, nest.node.src
    size = axis_length(length.shape)
    found = f.variable(f.integer(0, "i1"))
    with f.for_range(length.numel // size) as row:
        position = f.variable(f.integer(0))
        with f.infinite_loop() as break_if:
            at, sampler = position.get(), Vectorizer(codegen, nest, 1)
            index = counted(at, size) + counted(row, length.numel // size)
            position.set(at + sampler.value(length, index).convert("zext", "i64"))
            found.set(found.get() | sampler.value(condition, index))
            break_if(position.get().compare("uge", size))
    codegen.scalars[nest.node] = found.get()
