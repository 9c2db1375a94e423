"""Emits the loops of one loop nest, vectorised and unrolled.

Each bit of an element's position in the iteration space becomes a lane bit, an unrolled bit or a
bit of a loop counter. The lanes and the unrolled copies make a *chunk*. Its code is written in up
to three versions, by where it lies against the masks' boxes:

    for each chunk:
        if it lies inside every box:    the copies one after another, with no masks
        elif outside every box:         the same, with what the masks leave: mostly constants
        else:                           a loop over the copies, with masks; unrolled for short rows

So the size of the code does not depend on the size of the block. In a nest that follows runs, the
chunk is a whole row of the block, and runs.py writes its loop.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence

from blockdsl.backends.cpu.codegen.memory import row_major, shared_offsets
from blockdsl.backends.cpu.codegen.prefetch import prefetch
from blockdsl.backends.cpu.codegen.runs import Walk, walked_bits
from blockdsl.backends.cpu.codegen.vectorize import Codegen, Vectorizer
from blockdsl.backends.cpu.fusion.plan import CHEAP, LoopNest
from blockdsl.backends.cpu.index import (
    CONSTANT,
    DOMAIN,
    LANE,
    Bit,
    Index,
    bind,
    constant,
    counted,
    split,
)
from blockdsl.backends.cpu.ops import SAMPLING, CpuOp
from blockdsl.backends.llvm.builder import Value, Variable
from blockdsl.ir.ops import Op
from blockdsl.ir.shapes import axis_bits, log2
from blockdsl.ir.uop import UOp

_UNROLLED_COST = 160  # the highest cost of an unrolled chunk
_UNROLLED_EDGE_COST = 32  # the highest cost of a vector whose masked version is unrolled too
_TRANSPOSED_COST = 512  # the highest cost of a chunk that transposes
# A row this long gets the version outside the boxes. Its length is a power of two, so up to half of
# it is past the edge.
_LONG_ROW = 512
EVERY_BIT = range(64)
_MAX_LOOPS = 4  # in one nest; the outermost takes all the bits that are left

# A function that writes the code for one vector, given the variables of its unrolled copy.
Body = Callable[[Vectorizer, Index, list[Variable]], None]


class NestEmitter:
    """Maps the iteration space of a loop nest to lanes, unrolled copies and loops, and emits them.

    `order` lists the bits of the iteration space from the innermost out, and `unroll` limits the
    copies in a chunk. Each bit goes into one of `lane_bits`, `unrolled` and `looped`. `index` holds
    the source of each bit at the point where code is being written. The `walked` lowest bits are a
    `Walk`'s instead, if they are all among `may_walk`: their vectors then share one state.
    """

    def __init__(
        self,
        codegen: Codegen,
        nest: LoopNest,
        order: Sequence[int] | None = None,
        lanes: int | None = None,
        unroll: int = 4,
        may_unroll: Collection[int] | None = None,
        may_transpose: bool = True,
        may_walk: Collection[int] = (),
    ) -> None:
        self.codegen, self.nest = codegen, nest
        count = log2(nest.domain.numel)
        order = list(range(count) if order is None else order)
        self.lane_bits = order[: log2(lanes or codegen.cpu.lanes())]
        self.lanes = 1 << len(self.lane_bits)
        rest = order[len(self.lane_bits) :]
        allowed = [bit for bit in rest if may_unroll is None or bit in may_unroll]
        while unroll > 1 and unroll * nest.cost > _UNROLLED_COST:
            unroll //= 2
        transposed = self._transposed_bits() if may_transpose else []
        self.transposes = bool(transposed)
        self.walked = 0 if transposed else walked_bits(nest, may_walk)
        if self.walked <= len(self.lane_bits) or order[: self.walked] != list(range(self.walked)):
            self.walked = 0
        else:
            rest, allowed = order[self.walked :], []
        self.unrolled = transposed or allowed[: log2(unroll)]
        self.looped = [bit for bit in rest if bit not in self.unrolled]
        self.index = list(constant(0, count))
        for position, bit in enumerate(self.lane_bits):
            self.index[bit] = Bit(LANE, position)

    def _transposed_bits(self) -> list[int]:
        """Return the bits to unroll so that an input read down its columns can be read by rows."""
        nest, width = self.nest, len(self.lane_bits)
        found: dict[int, None] = {}
        for node, index in nest.inputs + nest.masks_and_loads:
            if node.op in (CpuOp.BOX, CpuOp.GUARDED, *SAMPLING):
                continue
            far = [b for b in index[width:] if b.source is DOMAIN and b.position in self.lane_bits]
            near = [b.position for b in index[:width] if b.source is DOMAIN]
            if far:
                found.update(dict.fromkeys(bit for bit in near if bit not in self.lane_bits))
        fits = len(found) <= width and nest.cost * (1 << len(found)) <= _TRANSPOSED_COST
        return list(found) if fits else []

    @contextlib.contextmanager
    def loops(self, bits: Sequence[int] | None = None) -> Iterator[None]:
        """Open loops over some `looped` bits: one for each run of adjacent bits within an axis."""
        shape = self.nest.domain.shape
        starts = {axis_bits(shape, axis).start for axis in range(len(shape))}
        runs: list[list[int]] = []
        for bit in self.looped if bits is None else bits:
            follows = runs and runs[-1][-1] == bit - 1 and bit not in starts
            if follows or len(runs) == _MAX_LOOPS:
                runs[-1].append(bit)
            else:
                runs.append([bit])
        with contextlib.ExitStack() as stack:
            for run in reversed(runs):
                counter = stack.enter_context(self.codegen.f.for_range(self._trip_count(run)))
                self.bind(run, counted(counter, 1 << len(run)))
            yield

    def _trip_count(self, run: list[int]) -> Value | int:
        """Return the iterations of a loop over some bits, as far as the nest's limits need them."""
        for bits, count in self.nest.limits.items():
            if run[0] in bits and run == list(range(run[0], bits.stop)):
                return self.codegen.count(count, 1 << run[0] - bits.start)
        return 1 << len(run)

    def bind(self, bits: Sequence[int], values: Index) -> Index:
        """Give some bits of the iteration space their sources, and return the whole index."""
        for bit, value in zip(bits, values):
            self.index[bit] = value
        return tuple(self.index)

    def copy(self, number: int) -> Index:
        """Return the index of one of a chunk's unrolled copies."""
        return self.bind(self.unrolled, constant(number, len(self.unrolled)))

    def chunk(
        self,
        body: Body,
        state: Sequence[list[Variable]] = (),
        split: bool = True,
        pooled: bool = False,
    ) -> None:
        """Emit a chunk. `state` has a list of variables for each unrolled copy, or is empty.

        If `split` is false, only the version with masks is written. If the state is `pooled`, any
        copy may use any other's.
        """
        codegen, copies = self.codegen, 1 << len(self.unrolled)

        def walking(vectorizer: Vectorizer, index: Index) -> None:
            prefetch(codegen, self.nest, index[len(self.lane_bits) :])
            body(vectorizer, index, state[0] if state else [])

        if self.walked:
            outer = tuple(self.index[self.walked :])
            Walk(codegen, self.nest, self.lanes, self.walked, outer).emit(walking)
            return

        def unrolled(inside: bool | None) -> None:
            vectorizer = Vectorizer(codegen, self.nest, self.lanes, inside)
            if not self.transposes:
                for block in self.nest.blocks:
                    vectorizer.prepare([(block, self.copy(number)) for number in range(copies)])
            for number in range(copies):
                body(vectorizer, self.copy(number), state[number] if state else [])

        def edge() -> None:
            with codegen.f.for_range(copies) as number:
                index = self.bind(self.unrolled, counted(number, copies))
                body(Vectorizer(codegen, self.nest, self.lanes), index, state[0] if state else [])
                _rotate(() if pooled else state)

        def not_inside() -> None:
            nest = self.nest
            is_short_row = self._cuts_short_rows()
            worth_it = nest.cost > CHEAP or max(nest.domain.shape, default=1) >= _LONG_ROW
            if is_short_row and nest.cost <= _UNROLLED_EDGE_COST and not self.transposes:
                unrolled(None)
            elif self.looped and worth_it and nest.node.op is not Op.STORE and not self.transposes:
                codegen.f.if_else(self._outside(), lambda: unrolled(False), edge)
            else:
                edge()

        prefetch(codegen, self.nest, tuple(self.index[bit] for bit in self.looped), self.copy(0))
        one_vector = self.lanes == self.nest.domain.numel
        if not split or (one_vector and codegen.cpu.cheap_masks):
            edge()
        else:
            codegen.f.if_else(self.inside(), lambda: unrolled(True), not_inside, likely=True)

    def run(self, body: Callable[[Vectorizer, Index], None], split: bool = True) -> None:
        """Emit the whole loop nest, for a body that carries nothing from one vector to the next."""
        with self.loops():
            self.chunk(lambda vectorizer, index, _: body(vectorizer, index), split=split)

    def _limits(self, box: UOp, index: Index) -> Iterator[tuple[Value, int, Value, bool]]:
        """Yield `(start, reach, limit, is_upper)` for each limit of a box that cuts its block.

        `start` is the chunk's least coordinate on that axis. `reach` is how far the chunk extends
        from there, whatever its constant bits are.
        """
        f = self.codegen.f
        for axis, part in enumerate(split(bind(index, self.copy(0)), box.shape)):
            free = [bit.source.counter is None for bit in part]
            least = tuple(Bit(CONSTANT) if is_free else bit for bit, is_free in zip(part, free))
            reach = sum(is_free << position for position, is_free in enumerate(free))
            for upper, limit in zip((False, True), box.src[2 * axis : 2 * axis + 2]):
                if not limit.is_const(box.shape[axis] if upper else 0):
                    start = sum(shared_offsets(f, least, row_major(len(part))), f.integer(0))
                    wide = self.codegen.scalars[limit].convert("sext", "i64")
                    yield start, reach, wide, upper

    def inside(self) -> Value:
        """Emit the test that every box and every scalar guard holds throughout the chunk."""
        inside = self._guards()
        for node, index in self.nest.masks_and_loads:
            if node.op is CpuOp.BOX:
                for start, reach, limit, upper in self._limits(node, index):
                    test = ("slt", limit - reach) if upper else ("sge", limit)
                    inside &= start.compare(*test)
        return inside

    def _cuts_short_rows(self) -> bool:
        """Return whether a box may cut the rows, and every chunk then has some of the edge."""
        chunk = self.lanes << len(self.unrolled)
        return any(
            node.op is CpuOp.BOX
            and node.shape[-1] <= chunk
            and not node.src[-1].is_const(node.shape[-1])
            for node, _ in self.nest.masks_and_loads
        )

    def _guards(self) -> Value:
        """Emit the test that every scalar guard holds."""
        hold = self.codegen.f.integer(1, "i1")
        for node, _ in self.nest.masks_and_loads:
            if node.op is CpuOp.GUARDED and not node.operand("guard").shape:
                hold &= self.codegen.scalars[node.operand("guard")]
        return hold

    def _outside(self) -> Value:
        """Emit the test that the chunk is outside every box, where it mostly computes constants."""
        f = self.codegen.f
        outside = f.integer(1, "i1")
        for node, index in self.nest.masks_and_loads:
            if node.op is CpuOp.BOX:
                clear = f.integer(0, "i1")
                for start, reach, limit, upper in self._limits(node, index):
                    test = ("sge", limit) if upper else ("slt", limit - reach)
                    clear |= start.compare(*test)
                outside &= clear
        return outside & self._guards() if outside.known is None else f.integer(0, "i1")


def _rotate(state: Sequence[list[Variable]]) -> None:
    """Pass each copy's values to the copy before it, so that a loop finds each in `state[0]`."""
    values = [[variable.get() for variable in copy] for copy in state]
    for copy, successors in zip(state, values[1:] + values[:1]):
        for variable, value in zip(copy, successors):
            variable.set(value)


def memory_order(nest: LoopNest, lanes: int = 1) -> list[int]:
    """Return the loop order: the lane bits, then the rest in the order of the largest input."""
    count = log2(nest.domain.numel)
    loads = [use for use in nest.masks_and_loads if use[0].op is Op.LOAD]
    _, index = max(loads + nest.inputs, key=lambda use: len(use[1]), default=(None, ()))
    order = [bit.position for bit in index if bit.source is DOMAIN]
    if len(order) < count:
        return list(range(count))
    return list(dict.fromkeys([*range(min(count, log2(lanes))), *order]))
