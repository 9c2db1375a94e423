"""The thin product: emits a STREAMED, which reads its large operand once and never stores it.

The loop nest runs over `b`, so its loads, masks, unpacking and scaling are fused into the product.
Each vector of `b` is multiplied by a few rows of `a`, into sums that stay in registers.

    b along its columns:   sums[row][columns] += a[row, k] * b[k, columns]
    b along k:             sums[row][column] += a[row, ks] * b[column, ks], and the lanes are added

In the first form, long rows are read whole, 8 at a time, and the sums wait in memory in between.
In the second form, a loop that does nothing else moves inside the loops over columns (loop
interchange). Memory is then read in a few long streams, whatever the tile's shape.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

from blockdsl.backends.cpu.codegen.loop_nest import Body, NestEmitter
from blockdsl.backends.cpu.codegen.memory import StridedAddress, coordinate, row_major
from blockdsl.backends.cpu.codegen.microkernel import multiply_add
from blockdsl.backends.cpu.codegen.prefetch import prefetch
from blockdsl.backends.cpu.codegen.vectorize import Codegen, Vectorizer
from blockdsl.backends.cpu.fusion.plan import LoopNest
from blockdsl.backends.cpu.index import LANE, Index, bits, constant, counted
from blockdsl.backends.cpu.ops import CpuOp
from blockdsl.backends.llvm.builder import Value, Variable
from blockdsl.ir.ops import Op
from blockdsl.ir.shapes import axis_bits, log2
from blockdsl.ir.uop import UOp

_STRETCH_BITS = 3
_INTERLEAVED = 4  # vectors of b that are computed together; more would spill the sums
_LONG_ROW_BYTES = 1024
_MOST_STEPS, _UNROLLED_COST = 4, 128  # the limits on unrolling along k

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
    f, node = codegen.f, nest.node
    rows, _, a, b, acc = node.src
    height, copies, along_k, pitch = node.arg
    k_bits, n_bits = (axis_bits(b.shape, len(b.shape) - n) for n in ((1, 2) if along_k else (2, 1)))
    lanes, element = (
        min(b.shape[-1], codegen.cpu.lanes(node.dtype)),
        codegen.alu.dialect.type(b.dtype),
    )
    emitter = NestEmitter(codegen, nest, None, lanes, copies, n_bits, may_transpose=False)
    copies = 1 << len(emitter.unrolled)
    inner = [bit for bit in emitter.looped if bit in k_bits]
    long_rows = not along_k and b.shape[-1] * b.dtype.itemsize >= _LONG_ROW_BYTES
    inner, slabs = (inner[:_STRETCH_BITS], inner[_STRETCH_BITS:]) if long_rows else (inner, [])

    def part(index: Index, run: range, row: Index) -> Index:
        """Return the index into `a` or `acc` that goes with an index into `b`."""
        return index[run.start : run.stop] + row + index[len(k_bits) + len(n_bits) :]

    def left(vectorizer: Vectorizer, index: Index, row: int) -> Value:
        if a.shape:
            return vectorizer.read_buffer(a, part(index, k_bits, row_indices[row]))
        start = codegen.scalars[a].gep(top * pitch, element).gep(row * pitch, element)
        ks = index[k_bits.start : k_bits.stop]
        return vectorizer.memory.read(StridedAddress(start, element, row_major(len(ks)), ks, lanes))

    def accumulate(vectorizer: Vectorizer, index: Index, sums: list[Variable]) -> None:
        right = vectorizer.value(b, index)
        for row, total in enumerate(sums):
            total.set(multiply_add(left(vectorizer, index, row), right, total.get()))

    def initial(copy: int, row: Index) -> Value:
        if along_k:
            return codegen.alu.constant(-0.0 if node.dtype.is_floating() else 0, node.dtype)
        at, reader = part(emitter.copy(copy), n_bits, row), Vectorizer(codegen, nest, lanes)
        if not slabs:
            return reader.read_buffer(acc, at)
        begun = coordinate(f, tuple(emitter.index[bit] for bit in slabs), 1).compare("ne", 0)
        return begun.select(reader.read_buffer(node, at), reader.read_buffer(acc, at))

    with (
        emitter.loops([bit for bit in emitter.looped if bit not in inner]),
        f.for_range(codegen.count(rows, height)) as group,
    ):
        top = group * height
        above = counted(group, node.shape[-2] // height)
        row_indices = [constant(row, log2(height)) + above for row in range(height)]
        state = [
            [f.variable(initial(copy, row).splat(lanes)) for row in row_indices]
            for copy in range(copies)
        ]
        with around():
            _over_k(emitter, inner, accumulate, state)
        totals = [state[copy][row].get() for row in range(height) for copy in range(copies)]
        if along_k:
            writer = Vectorizer(codegen, nest, count := min(copies, lanes))
            totals = _sum_lanes(totals, count)
        else:
            writer, count = Vectorizer(codegen, nest, lanes), 1
        for number, total in enumerate(totals):
            row, copy = divmod(number * count, copies)
            at = part(emitter.copy(copy), n_bits, row_indices[row])
            if along_k:
                at = bits(LANE, log2(count)) + at[log2(count) :]
                total = _add(writer.read_buffer(acc, at), total)
            writer.write_buffer(node, node.dtype, at, total)


def _over_k(
    emitter: NestEmitter, looped: list[int], body: Body, state: list[list[Variable]]
) -> None:
    """Emit the loops over k. One test of the masks serves a stretch of several steps."""
    codegen, nest = emitter.codegen, emitter.nest
    stretch, steps = looped[:_STRETCH_BITS], int(_UNROLLED_COST // (len(state) * nest.cost))
    unrolled = stretch[: log2(min(max(steps, 1), _MOST_STEPS))]

    def unmasked() -> None:
        with emitter.loops(stretch[len(unrolled) :]):
            prefetch(
                codegen, nest, tuple(emitter.index[x] for x in emitter.looped if x not in unrolled)
            )
            for step in range(1 << len(unrolled)):
                emitter.bind(unrolled, constant(step, len(unrolled)))
                vectorizer = Vectorizer(codegen, nest, emitter.lanes, inside=True)
                for copy, sums in enumerate(state):
                    if copy % _INTERLEAVED == 0:
                        group = range(len(state))[copy : copy + _INTERLEAVED]
                        vectorizer.prepare([(nest.domain, emitter.copy(n)) for n in group])
                    body(vectorizer, emitter.copy(copy), sums)

    def masked() -> None:
        with emitter.loops(stretch):
            emitter.chunk(body, state, split=False)

    with emitter.loops(looped[len(stretch) :]):
        codegen.f.if_else(emitter.inside(), unmasked, masked, likely=True)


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
