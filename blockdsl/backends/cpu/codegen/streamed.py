"""The thin product: emits a STREAMED, which reads its large operand once and never stores it.

The loop nest runs over `b`, so its loads, masks, unpacking and scaling are fused into the product.
Each vector of `b` is multiplied by a few rows of `a`, into sums that stay in registers.

    b along n:             sums[row][columns] += a[row, k] * b[k, columns]
    b along k:             the same, once a square of vectors has been transposed in registers
    b along k, unordered:  sums[row][column] += a[row, ks] * b[column, ks], and the lanes are added

The first two add in the order of k, as the microkernel does. Along n, long rows are read whole, 8
at a time, and the sums wait in memory in between. Along k, a loop that does nothing else moves
inside the loops over columns (loop interchange). So memory is read in a few long streams.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

from blockdsl.backends.cpu.codegen.loop_nest import NestEmitter
from blockdsl.backends.cpu.codegen.memory import StridedAddress, coordinate, row_major
from blockdsl.backends.cpu.codegen.microkernel import multiply_add
from blockdsl.backends.cpu.codegen.prefetch import prefetch
from blockdsl.backends.cpu.codegen.vectorize import Codegen, Vectorizer
from blockdsl.backends.cpu.fusion.plan import LoopNest
from blockdsl.backends.cpu.index import LANE, Index, bits, constant, counted
from blockdsl.backends.cpu.ops import CpuOp, Streaming
from blockdsl.backends.llvm.builder import Value, Variable
from blockdsl.ir.ops import Op
from blockdsl.ir.shapes import axis_bits, log2
from blockdsl.ir.uop import UOp

_STRETCH_BITS = 3  # One test of the masks serves 8 steps along k.
_MOST_STEPS, _UNROLLED_COST = 4, 128  # the limits on unrolling along k
_INTERLEAVED = 4  # vectors of b that are computed together; more would spill the sums
_LONG_ROW_BYTES = 1024
_SEGMENT_BYTES = 16  # Shuffles are cheapest within a segment of a vector.

_Enclosure = Callable[[], contextlib.AbstractContextManager[None]]


def can_interchange(codegen: Codegen, loop: UOp) -> bool:
    """Return whether a loop only streams a product, and is cheap to repeat for a few columns."""
    plan, results = codegen.plan, loop.body.results
    if loop.op is not Op.FOR or len(results) != 1 or results[0].op is not CpuOp.STREAMED:
        return False
    (product,), (copy,) = results, plan.exit_copies[loop.body]
    if product.operand("a").shape or not codegen.scratch.in_place(copy):
        return False  # Only passes/dot_loops.py makes `a` a pointer, in a loop that only loads.
    others = [
        plan.nests[x] for x in plan.schedule[loop.body] if x in plan.nests and x is not product
    ]
    repeats: int = product.shape[-1] // product.arg.copies
    return sum(nest.work for nest in others) * repeats <= plan.nests[product].work


def interchanged(codegen: Codegen, loop: UOp, emit: Callable[[Sequence[UOp]], None]) -> None:
    """Emit a loop inside its product's loops over columns. `emit` writes its other nodes."""
    (product,) = loop.body.results

    @contextlib.contextmanager
    def iterations() -> Iterator[None]:
        with codegen.f.for_range(codegen.scalars[loop.operand("trip_count")]) as counter:
            codegen.scalars[loop.body.args[0]] = counter
            emit([node for node in codegen.plan.schedule[loop.body] if node is not product])
            codegen.f.locate(product.loc)
            yield

    streamed(codegen, codegen.plan.nests[product], iterations)


def streamed(codegen: Codegen, nest: LoopNest, around: _Enclosure = contextlib.nullcontext) -> None:
    """Emit a thin product. `around` encloses its loops over k."""
    form: Streaming = nest.node.arg
    kind = _AlongN if not form.along_k else _Transposing if form.in_order else _Unordered
    kind(codegen, nest).emit(around)


class _AlongN:
    """Emits a product whose vectors of b run along its columns. The other forms differ in parts.

    `sums` has a variable for each row, in a list for each vector of sums across the tile.
    """

    def __init__(self, codegen: Codegen, nest: LoopNest) -> None:
        self.codegen, self.nest, self.f, self.node = codegen, nest, codegen.f, nest.node
        self.form: Streaming = nest.node.arg
        self.a, self.b, self.acc = nest.node.operands("a", "b", "acc")
        shape, self.element = self.b.shape, codegen.alu.dialect.type(self.b.dtype)
        axes = (1, 2) if self.form.along_k else (2, 1)
        self.k_bits, self.n_bits = (axis_bits(shape, len(shape) - axis) for axis in axes)
        self.emitter = self._emitter(min(shape[-1], codegen.cpu.lanes(self.b.dtype)))
        self.lanes, self.copies = self.emitter.lanes, 1 << len(self.emitter.unrolled)
        self.inner = [bit for bit in self.emitter.looped if bit in self.k_bits]
        self.slabs: list[int] = []  # the bits of k whose loops are outside those over columns
        if not self.form.along_k and shape[-1] * self.b.dtype.itemsize >= _LONG_ROW_BYTES:
            self.inner, self.slabs = self.inner[:_STRETCH_BITS], self.inner[_STRETCH_BITS:]
        self.rows: list[Index] = []
        self.top = self.f.integer(0)
        self.sums: list[list[Variable]] = []

    def _emitter(self, lanes: int) -> NestEmitter:
        copies, n_bits = self.form.copies, self.n_bits
        return NestEmitter(
            self.codegen, self.nest, None, lanes, copies, n_bits, may_transpose=False
        )

    def emit(self, around: _Enclosure) -> None:
        emitter, height = self.emitter, self.form.height
        with (
            emitter.loops([bit for bit in emitter.looped if bit not in self.inner]),
            self.f.for_range(self.codegen.count(self.node.operand("rows"), height)) as group,
        ):
            above = counted(group, self.node.shape[-2] // height)
            self.top = group * height
            self.rows = [constant(row, log2(height)) + above for row in range(height)]
            self.sums = [[self.f.variable(x.splat(self.lanes)) for x in xs] for xs in self._start()]
            with around(), emitter.loops(self.inner[_STRETCH_BITS:]):
                self.f.if_else(emitter.inside(), self._unmasked, self._masked, likely=True)
            self._finish()

    def _unmasked(self) -> None:
        emitter, stretch = self.emitter, self.inner[:_STRETCH_BITS]
        steps = int(_UNROLLED_COST // (self.copies * self.nest.cost))
        unrolled = stretch[: log2(min(max(steps, 1), _MOST_STEPS))]
        with emitter.loops(stretch[len(unrolled) :]):
            progress = tuple(emitter.index[bit] for bit in emitter.looped if bit not in unrolled)
            prefetch(self.codegen, self.nest, progress)
            for step in range(1 << len(unrolled)):
                emitter.bind(unrolled, constant(step, len(unrolled)))
                self._step(Vectorizer(self.codegen, self.nest, self.lanes, inside=True))

    def _masked(self) -> None:
        with self.emitter.loops(self.inner[:_STRETCH_BITS]):
            self._masked_step()

    def _step(self, vectorizer: Vectorizer) -> None:
        for first in range(0, self.copies, _INTERLEAVED):
            copies = range(self.copies)[first : first + _INTERLEAVED]
            vectorizer.prepare([(self.b, self.emitter.copy(copy)) for copy in copies])
            for copy in copies:
                self._accumulate(vectorizer, self.emitter.copy(copy), self.sums[copy])

    def _masked_step(self) -> None:
        self.emitter.chunk(self._accumulate, self.sums, split=False)

    def _accumulate(self, vectorizer: Vectorizer, index: Index, sums: list[Variable]) -> None:
        self._multiply(vectorizer, index, vectorizer.value(self.b, index), sums)

    def _multiply(
        self, reader: Vectorizer, index: Index, right: Value, sums: list[Variable]
    ) -> None:
        """Add `right` times each row's elements of `a`, at the k of an index into `b`."""
        ks = index[self.k_bits.start : self.k_bits.stop]
        for number, (row, total) in enumerate(zip(self.rows, sums)):
            if self.a.shape:
                left = reader.read_buffer(self.a, ks + row + self._batch(index))
            else:
                start = self.codegen.scalars[self.a].gep(self.top * self.form.pitch, self.element)
                start = start.gep(number * self.form.pitch, self.element)
                address = StridedAddress(start, self.element, row_major(len(ks)), ks, self.lanes)
                left = reader.memory.read(address)
            total.set(multiply_add(left, right, total.get()))

    def _batch(self, index: Index) -> Index:
        return index[len(self.k_bits) + len(self.n_bits) :]

    def _cell(self, copy: int, row: Index, lanes: int) -> Index:
        """Return the index into the result of `lanes` columns, from those of one copy on."""
        index = self.emitter.copy(copy)
        columns = index[self.n_bits.start + log2(lanes) : self.n_bits.stop]
        return bits(LANE, log2(lanes)) + columns + row + self._batch(index)

    def _cells(self) -> list[list[Index]]:
        firsts = range(0, self.copies, self.lanes if self.form.along_k else 1)
        return [[self._cell(copy, row, self.lanes) for row in self.rows] for copy in firsts]

    def _start(self) -> list[list[Value]]:
        reader = Vectorizer(self.codegen, self.nest, self.lanes)

        def so_far(at: Index) -> Value:
            if not self.slabs:
                return reader.read_buffer(self.acc, at)
            slab = coordinate(self.f, tuple(self.emitter.index[bit] for bit in self.slabs), 1)
            choices = (reader.read_buffer(block, at) for block in (self.acc, self.node))
            return slab.compare("eq", 0).select(*choices)

        return [list(map(so_far, cells)) for cells in self._cells()]

    def _finish(self) -> None:
        writer = Vectorizer(self.codegen, self.nest, self.lanes)
        for cells, sums in zip(self._cells(), self.sums):
            for at, total in zip(cells, sums):
                writer.write_buffer(self.node, self.node.dtype, at, total.get())


class _Transposing(_AlongN):
    """Computes a vector along k for each of several columns, and transposes each square."""

    def _emitter(self, lanes: int) -> NestEmitter:
        copies = min(self.b.shape[-2], max(lanes, self.form.copies))
        lanes = min(lanes, copies)
        emitter = NestEmitter(self.codegen, self.nest, None, lanes, 1, may_transpose=False)
        emitter.unrolled = list(self.n_bits[: log2(copies)])
        emitter.looped = [bit for bit in emitter.looped if bit not in emitter.unrolled]
        return emitter

    def _step(self, vectorizer: Vectorizer) -> None:
        self._squares(vectorizer, lambda copy: vectorizer.value(self.b, self.emitter.copy(copy)))

    def _masked_step(self) -> None:
        """Compute the vectors in a loop, which keeps the code with masks short."""
        f, lanes, element = self.f, self.lanes, self.element
        vectors = f.alloca(f"[{self.copies * lanes} x {element}]")

        def put(vectorizer: Vectorizer, index: Index, _: list[Variable]) -> None:
            copy = coordinate(f, tuple(index[bit] for bit in self.emitter.unrolled), 1)
            vectors.gep(copy * lanes, element).store(vectorizer.value(self.b, index).splat(lanes))

        self.emitter.chunk(put, split=False)
        reader = Vectorizer(self.codegen, self.nest, lanes)
        self._squares(reader, lambda copy: vectors.gep(copy * lanes, element).load(element, lanes))

    def _squares(self, reader: Vectorizer, vector: Callable[[int], Value]) -> None:
        lanes, segment = self.lanes, _SEGMENT_BYTES // self.b.dtype.itemsize
        for square, sums in enumerate(self.sums):
            columns = [vector(square * lanes + column).splat(lanes) for column in range(lanes)]
            above = self.emitter.copy(0)[log2(lanes) :]
            for k, right in enumerate(_transposed(columns, min(segment, lanes))):
                self._multiply(reader, constant(k, log2(lanes)) + above, right, sums)


class _Unordered(_AlongN):
    """Gives each column a vector of partial sums, and adds their lanes at the end."""

    def _start(self) -> list[list[Value]]:
        dtype = self.node.dtype
        zero = self.codegen.alu.constant(-0.0 if dtype.is_floating() else 0, dtype)
        return [[zero] * len(self.rows)] * self.copies

    def _finish(self) -> None:
        count = min(self.copies, self.lanes)
        writer = Vectorizer(self.codegen, self.nest, count)
        totals = [sums[row].get() for row in range(len(self.rows)) for sums in self.sums]
        for number, total in enumerate(_sum_lanes(totals, count)):
            row, copy = divmod(number * count, self.copies)
            at = self._cell(copy, self.rows[row], count)
            total = _add(writer.read_buffer(self.acc, at), total)
            writer.write_buffer(self.node, self.node.dtype, at, total)


def _transposed(vectors: list[Value], segment: int) -> list[Value]:
    """Transpose a square: first its segments of so many lanes, and then within each segment."""
    lanes = range(len(vectors))
    for bit in (segment << position for position in range(log2(len(vectors) // segment))):
        vectors = [
            vectors[n & ~bit].shuffle(
                [lane & ~bit | n & bit | (len(lanes) if lane & bit else 0) for lane in lanes],
                vectors[n | bit],
            )
            for n in lanes
        ]
    half = segment // 2
    for _ in range(log2(segment)):  # Each round interleaves the halves of two vectors.
        vectors = [
            vectors[first := n - n % segment + n % segment // 2].shuffle(
                [
                    x - x % segment + n % 2 * half + x % segment // 2 + x % 2 * len(lanes)
                    for x in lanes
                ],
                vectors[first + half],
            )
            for n in lanes
        ]
    return vectors


def _add(a: Value, b: Value) -> Value:
    return a + b if a.element.startswith("i") else a.binary("fadd", b)


def _sum_lanes(vectors: list[Value], count: int) -> list[Value]:
    """Return the sum of each vector's lanes, `count` sums to a vector.

    Each step adds the lanes that differ in one bit, and uses that bit to tell two vectors apart.
    """
    lanes, total = vectors[0].lanes, len(vectors)
    for bit in (1 << position for position in range(log2(lanes))):
        own = [lane + lanes if lane & bit else lane for lane in range(lanes)]
        pairs = zip(vectors[::2], vectors[1::2] or vectors)
        vectors = [_add(x.shuffle(own, y), x.shuffle([n ^ bit for n in own], y)) for x, y in pairs]
    starts = range(0, total, count)
    return [vectors[n // lanes].shuffle(range(n % lanes, n % lanes + count)) for n in starts]
