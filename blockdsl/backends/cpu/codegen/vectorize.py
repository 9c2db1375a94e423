"""Vectorisation (or vectorization): emits LLVM instructions with a block element in each lane.

The `Vectorizer` reads a materialized block from its buffer in scratch memory, and computes any
other block from its sources. A value that is the same in every lane stays a scalar. loop_nest.py
chooses which elements share a vector.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager

from blockdsl.backends.cpu.codegen.memory import (
    Address,
    GuardedAddress,
    IndexedAddress,
    Memory,
    Stride,
    StridedAddress,
    any_lane,
    coordinate,
    every_lane,
    lane_offsets,
    pointers,
    row_major,
)
from blockdsl.backends.cpu.fusion.allocation import BufferOwner, Scratch
from blockdsl.backends.cpu.fusion.plan import FusionPlan, LoopNest
from blockdsl.backends.cpu.index import CONSTANT, LANE, Bit, Index, Use, operands, split
from blockdsl.backends.cpu.ops import SAMPLING, CpuOp, Extent, unlikely_operand
from blockdsl.backends.cpu.runtime import abi
from blockdsl.backends.cpu.runtime.abi import Site
from blockdsl.backends.cpu.runtime.printing import PrintSite
from blockdsl.backends.cpu.target import Cpu
from blockdsl.backends.llvm.alu import Alu
from blockdsl.backends.llvm.builder import Function, Value, Variable
from blockdsl.ir import dtypes
from blockdsl.ir.dtypes import DType, i32, pointee
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.shapes import axis_bits, log2
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import Region, UOp
from blockdsl.libm.unlikely_branch import UNLIKELY


@dataclasses.dataclass
class Codegen:
    """The state that all emitters share while the LLVM function of a program is being written."""

    cpu: Cpu
    alu: Alu
    plan: FusionPlan
    scratch: Scratch
    words: dict[int, int]  # the first argument word of each PARAM, by its position
    program_id: list[Value]
    scalars: dict[UOp, Value] = dataclasses.field(default_factory=dict)
    # For each elidable load, whether its copy is elided at run time.
    elided: dict[UOp, Value] = dataclasses.field(default_factory=dict)
    sites: list[Site] = dataclasses.field(default_factory=list)
    prints: list[PrintSite] = dataclasses.field(default_factory=list)
    # Set by polling.py: a flag for each waiting loop around this point, and the writes that set
    # those flags.
    change_flags: list[Variable] = dataclasses.field(default_factory=list)
    observed: set[UOp] = dataclasses.field(default_factory=set)

    @property
    def f(self) -> Function:
        return self.alu.function

    # The function's parameters, as abi.py lists them.

    @property
    def arguments(self) -> Value:
        return self.f.params[0]

    @property
    def thread(self) -> Value:
        return self.f.params[1]

    @property
    def scratch_memory(self) -> Value:
        return self.f.params[2]

    def address(self, owner: BufferOwner) -> Value:
        return self.scratch_memory.gep(self.scratch[owner])

    def count(self, scalar: UOp, unit: int = 1) -> Value:
        """Return how many of `unit`, a power of two, cover an int32 that is not negative."""
        if (value := self.scalars[scalar]).known is not None:
            return self.f.integer(-(-value.known // unit))
        return (value.convert("zext", "i64") + (unit - 1)) >> log2(unit)

    def extent(self, extent: Extent) -> Value:
        word = self.words[extent.position] + (1 if extent.end == "low" else 2)
        return abi.get(self.arguments, word)

    def stored(self, value: Value, dtype: DType) -> Value:
        """Return a value as memory holds it, with a bool as a byte. `loaded` is the inverse."""
        return value.convert("zext", "i8") if dtype is dtypes.u1 else value

    def loaded(self, value: Value, dtype: DType) -> Value:
        return value.compare("ne", 0) if dtype is dtypes.u1 else value

    def combine(self, combiner: Region, left: list[Value], right: list[Value]) -> list[Value]:
        """Apply a combiner, which is a region of scalars, to vectors."""
        values = dict(zip(combiner.args, left + right))
        for node in toposort(combiner.results):
            if node not in values:
                values[node] = self.alu.render(node, [values[source] for source in node.src])
        lanes = max(value.lanes for value in left + right)
        return [values[result].splat(lanes) for result in combiner.results]

    def every(self, period: int, counter: Value) -> AbstractContextManager[None]:
        """Enclose code that runs once in `period` (a power of two) values of a counter."""
        return self.f.if_then((counter & (period - 1)).compare("eq", period - 1), likely=False)

    def poll(self, waiting: bool) -> None:
        """Let the pool look for Ctrl-C, and stop if the launch has ended. No lock may be held."""
        f, poll = self.f, abi.get(self.thread, abi.Thread.POLL, "ptr")
        stop = f.call(poll, "i32", [self.thread, f.integer(waiting, "i32")])
        with f.if_then(stop.compare("ne", 0), likely=False):
            f.ret(f.integer(abi.Outcome.STOPPED, "i32"))

    def note_change(self, write: UOp, lanes: Callable[[], Value]) -> None:
        """Tell any waiting loops around a write whether any of its lanes has changed memory."""
        if write in self.observed:
            for flag in self.change_flags:
                flag.set(flag.get() | any_lane(lanes()))


class Vectorizer:
    """Evaluates blocks as vectors of `count` lanes, within one stretch of a loop nest's code.

    If `inside` is not None, every scalar guard that the nest meets is known to be true, and every
    BOX is known to equal `inside`. `known` has values that need no code.
    """

    def __init__(
        self,
        codegen: Codegen,
        nest: LoopNest,
        count: int,
        inside: bool | None = None,
        known: Mapping[Use, Address] | None = None,
    ) -> None:
        self.codegen, self.nest, self.count, self.inside = codegen, nest, count, inside
        self.f = codegen.f
        self.memory = Memory(codegen.f, codegen.cpu)
        self._values = dict(known or {})

    def value(self, node: UOp, index: Index) -> Value:
        """Return the elements `index` of `node`, as a vector or a scalar."""
        return pointers(self.address(node, index))

    def address(self, node: UOp, index: Index) -> Address:
        """Return the same as `value`, except that pointers keep what is known of their strides."""
        self.prepare([(node, index)])
        return self._values[node, index]

    def prepare(self, uses: Iterable[Use]) -> None:
        """Evaluate `uses` interleaved, since a core overlaps only instructions that are close."""
        for _ in itertools.zip_longest(*map(self._evaluate, uses)):
            pass

    def _evaluate(self, root: Use) -> Iterator[None]:
        """Evaluate `root` and what it needs, pausing after each node."""
        values = self._values
        pending: list[tuple[Use, list[Use] | None]] = [(root, None)]
        while pending:
            use, inputs = pending.pop()
            if use in values:
                continue
            if inputs is not None:
                self.f.locate(use[0].loc)
                values[use] = self._compute(*use, [values[each] for each in inputs])
                self.f.locate(self.nest.node.loc)
                yield
            elif use[0] in self.codegen.scalars:
                values[use] = self.codegen.scalars[use[0]]
            elif use[0] in self.codegen.plan.materialized and use[0] not in self.nest.outputs:
                values[use] = self.read_buffer(*use)
            else:
                inputs = operands(*use)
                if (position := unlikely_operand(use[0])) is not None:
                    del inputs[position]
                elif use[0].op in SAMPLING:  # Outside a `Walk`, it stands for its first operand.
                    del inputs[1:]
                pending += [(use, inputs), *[(each, None) for each in reversed(inputs)]]

    def in_branch(self, node: UOp, index: Index) -> Value:
        """Evaluate a node under a branch, so that the code after it reuses none of the values."""
        inner = Vectorizer(self.codegen, self.nest, self.count, self.inside, self._values)
        return inner.value(node, index)

    def scratch_address(self, owner: BufferOwner, dtype: DType, index: Index) -> StridedAddress:
        """Return the addresses of the elements `index` of a buffer in scratch memory."""
        element = self.codegen.alu.dialect.stored_type(dtype)
        start = self.codegen.address(owner)
        return StridedAddress(start, element, row_major(len(index)), index, self.count)

    def buffer_address(self, block: UOp, index: Index) -> StridedAddress:
        """Return where a materialized block is: in its buffer or, if elided, in the array."""
        if (elided := self.codegen.elided.get(block)) is None:
            return self.scratch_address(block, block.dtype, index)
        pointer = block.operand("pointer")
        in_array = [self.value(*use) for use in operands(pointer, index)]
        strides = (math.prod(block.shape[axis + 1 :]) for axis in range(len(block.shape)))
        in_buffer = [self.codegen.address(block), *map(self.f.integer, strides)]
        origin, *axis_strides = map(elided.select, in_array, in_buffer)
        return self._strided(pointer, index, origin, axis_strides)

    def read_buffer(self, block: UOp, index: Index) -> Value:
        """Load elements of a materialized block."""
        return self.codegen.loaded(self.memory.read(self.buffer_address(block, index)), block.dtype)

    def write_buffer(self, owner: BufferOwner, dtype: DType, index: Index, value: Value) -> None:
        """Store to a buffer in scratch memory. Lanes that have the same `index` must be equal."""
        address = self.scratch_address(owner, dtype, index)
        self.memory.store(address, self.f.integer(1, "i1"), self.codegen.stored(value, dtype))

    def _compute(self, node: UOp, index: Index, inputs: list[Address]) -> Address:
        if node.op in Group.VIEW or node.op in SAMPLING:
            return inputs[0]
        if node.op is CpuOp.GUARDED:
            return self._guarded(node, index, pointers(inputs[0]), inputs[1])
        if node.op is Op.LOAD:
            return self._load(node, inputs[0], pointers(inputs[1]), pointers(inputs[2]))
        if node.op is Op.INDEX and (indexed := self._indexed(node, inputs[0], pointers(inputs[1]))):
            return indexed
        values = [pointers(each) for each in inputs]
        if node.arg is UNLIKELY:
            return self._unlikely_branch(node, index, *values)
        if node.op is Op.IOTA:
            return coordinate(self.f, index, self.count)
        if node.op is CpuOp.BOX:
            return self._box(node, index, values)
        if node.op is CpuOp.STRIDED:
            return self._strided(node, index, values[0], values[1:])
        if node.op is CpuOp.WORDS:
            return self.memory.read(self.scratch_address(node.operand("x"), node.dtype, index))
        if node.op is Op.STACK:
            # A mask must not turn out constant: `Memory.read` would touch the other half too.
            if index[0].source is CONSTANT and node.dtype is not dtypes.u1:
                return values[index[0].inverted]
            second = coordinate(self.f, index[:1], self.count).compare("ne", 0)
            return second.select(values[1], values[0])
        if node.op is Op.GATHER:
            return self._gather(node, index, values[0])
        return self.codegen.alu.render(node, values)

    def _indexed(self, node: UOp, base: Address, offset: Value) -> IndexedAddress | None:
        """Return an INDEX as a scalar pointer and a vector of offsets, if it is that."""
        element = self.codegen.alu.dialect.stored_type(pointee(node.dtype))
        if isinstance(base, IndexedAddress) and offset.lanes == 1:
            return base._replace(base=base.base.gep(offset, element))
        if isinstance(base, Value) and base.lanes == 1 and offset.lanes > 1:
            return IndexedAddress(base, offset, element)
        return None

    def _guarded(self, node: UOp, index: Index, guard: Value, usual: Address) -> Address:
        if guard.known or (self.inside is not None and not node.operand("guard").shape):
            return usual

        def general() -> Value:
            return self.in_branch(node.operand("general"), index)

        if isinstance(usual, StridedAddress):
            return GuardedAddress(
                every_lane(guard), usual, lambda: guard.select(usual.pointers(), general())
            )
        # A mask is computed in its general form: passing it out of a branch would cost more.
        return self.value(node.operand("general"), index)

    def _unlikely_branch(self, node: UOp, index: Index, condition: Value, usual: Value) -> Value:
        def unlikely() -> Value:
            if_true = self.in_branch(node.operand("if_true"), index)
            return condition.select(if_true, usual).splat(self.count)

        wanted = any_lane(condition)
        return self.f.if_else_value(wanted, unlikely, lambda: usual.splat(self.count), likely=False)

    def _load(self, node: UOp, where: Address, mask: Value, other: Value) -> Value:
        element = self.codegen.alu.dialect.stored_type(node.dtype)
        if node.arg.fetches_anew:  # The fence keeps LLVM from merging this load with any other.
            self.f.emit_void("fence acquire")
        value = self.memory.load(where, element, mask, self.codegen.stored(other, node.dtype))
        return self.codegen.loaded(value, node.dtype)

    def _box(self, node: UOp, index: Index, limits: list[Value]) -> Value:
        if self.inside is not None:
            return self.f.integer(self.inside, "i1")
        inside, varying = self.f.integer(1, "i1"), []
        for axis, part in enumerate(split(index, node.shape)):
            lower, upper = limits[2 * axis : 2 * axis + 2]
            first = coordinate(
                self.f, tuple(Bit(CONSTANT) if b.source is LANE else b for b in part), 1
            )
            steps = lane_offsets(part, row_major(len(part)), self.count).get(None)
            for limit, edge, test in ((lower, 0, "sge"), (upper, node.shape[axis], "slt")):
                if limit.known != edge and steps:
                    varying.append((self.f.integers(steps, "i32"), test, limit - first))
                elif limit.known != edge:
                    inside &= first.compare(test, limit)
        # The scalar tests go into a limit, since LLVM is clumsy at joining them to a vector mask.
        for steps_of_lanes, test, limit in varying:
            if inside.lanes == 1:
                never = limit.like(0 if test == "slt" else i32.max)
                limit, inside = inside.select(limit, never), inside.like(1)
            inside &= steps_of_lanes.compare(test, limit)
        return inside

    def _strided(
        self, node: UOp, index: Index, origin: Value, axis_strides: list[Value]
    ) -> StridedAddress:
        strides = tuple(
            Stride(1 << bit, stride) if stride.known is None else Stride(stride.known << bit)
            for size, stride in zip(reversed(node.shape), reversed(axis_strides))
            for bit in range(log2(size))
        )
        element = self.codegen.alu.dialect.stored_type(pointee(node.dtype))
        return StridedAddress(origin, element, strides, index, self.count)

    def _gather(self, node: UOp, index: Index, picks: Value) -> Value:
        block, axis = node.operand("x"), node.arg
        ours, theirs = axis_bits(node.shape, axis), axis_bits(block.shape, axis)
        strides = row_major(log2(block.numel))
        address = self.scratch_address(block, node.dtype, index[: ours.start] + index[ours.stop :])
        picks = (picks & (block.shape[axis] - 1)) << theirs.start
        address = dataclasses.replace(
            address,
            origin=address.origin.gep(picks, address.element),
            strides=strides[: theirs.start] + strides[theirs.stop :],
        )
        return self.codegen.loaded(self.memory.read(address), node.dtype)
