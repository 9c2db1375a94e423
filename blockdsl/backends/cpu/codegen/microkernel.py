"""The GEMM microkernel: emits a MATMUL with a tile of accumulators in registers.

passes/dot.py has packed the operands.

    for each strip of a few rows of a, which stay in the first-level cache:
        for each panel of b:
            tile = acc[strip, panel]
            for each k:  tile += a[strip, k] * b[panel, k]

The bf16 instruction flushes subnormal operands and sums to zero. So the code first inspects the
operands, and uses the instruction only if no subnormal can arise. It then adds `acc` last.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

from blockdsl.backends.cpu.codegen.prefetch import prefetch
from blockdsl.backends.cpu.codegen.vectorize import Codegen, Vectorizer
from blockdsl.backends.cpu.fusion.plan import LoopNest
from blockdsl.backends.cpu.index import LANE, Index, bits, constant, counted
from blockdsl.backends.cpu.target import DotInstruction
from blockdsl.backends.llvm.builder import Value, Variable
from blockdsl.ir.dtypes import bf16
from blockdsl.ir.shapes import log2
from blockdsl.ir.uop import UOp

_RUN = 8  # values of k between prefetches, which stall the FMAs if they come all at once
_NARROW_TILE_ROWS = 8  # A panel that is narrower than the processor's tile leaves room for more.
_SMALL_TILE = 16  # A tile of fewer vectors cannot hide the overhead of the loop over k.
_SMALL_TILE_UNROLL = 4  # how far that loop is then unrolled

# The path for very small bf16 operands is rare, so a small tile keeps its code short.
_WIDENED_TILE_ROWS = 2
_SCANNED_LANES, _SCANNED_ROWS = 128, 4  # that the test for subnormals reads at a time
# From this sum of two bf16 exponent fields up, a product is a multiple of the least normal fp32.
_LEAST_EXPONENT_SUM = 2 * (127 + 7) - 126

_MultiplyAdd = Callable[[Value, Value, Value], Value]


def matmul(codegen: Codegen, nest: LoopNest) -> None:
    instruction: DotInstruction | None = nest.node.arg
    multiply_add = functools.partial(_multiply_add, nest.node)
    if instruction is None or instruction.a is not bf16:
        _tiles(codegen, nest, multiply_add)
        return
    acc_last = not nest.node.operand("acc").is_const(0)
    codegen.f.if_else(
        _stays_normal(codegen, nest),
        lambda: _tiles(codegen, nest, multiply_add, acc_last),
        lambda: _tiles(codegen, nest, _multiply_add_widened, most_rows=_WIDENED_TILE_ROWS),
        likely=True,
    )


def _tiles(
    codegen: Codegen,
    nest: LoopNest,
    multiply_add: _MultiplyAdd,
    acc_last: bool = False,
    most_rows: int = _NARROW_TILE_ROWS,
) -> None:
    f, node = codegen.f, nest.node
    a, b, acc = node.src
    m, n = node.shape[-2:]
    depth, width = b.shape[-2:]
    batches, panels = node.numel // (m * n), n // width
    lanes = min(width, codegen.cpu.lanes(node.dtype))
    vectors = width // lanes
    height = min(m, most_rows, codegen.cpu.tile[0] if vectors >= codegen.cpu.tile[1] else m)
    element = codegen.alu.dialect.type(b.dtype)
    run = min(depth, _RUN)
    unroll = min(run, _SMALL_TILE_UNROLL if height * vectors < _SMALL_TILE else 1)

    def accumulate(sums: list[list[Variable]], lefts: list[Value], right: Value, k: Value) -> None:
        right = right.gep(k * width, element)
        for ahead in range(unroll):
            starts = (right.gep(ahead * width + v * lanes, element) for v in range(vectors))
            columns = [start.load(element, lanes) for start in starts]
            for left, totals in zip(lefts, sums):
                factor = left.gep(k, element).gep(ahead, element).load(element)
                for total, column in zip(totals, columns):
                    total.set(multiply_add(factor, column, total.get()))

    def initial(reader: Vectorizer, at: Index) -> Value:
        return codegen.alu.constant(-0.0, node.dtype) if acc_last else reader.value(acc, at)

    def strip(batch: Index, top: Value, height: int, progress: Index | None) -> None:
        """Emit `height` rows from `top` on. `progress` numbers the strips, for prefetching."""
        rows = [counted(top + row, m) + batch for row in range(height)]
        start = constant(0, log2(a.shape[-1]))
        lefts = [
            Vectorizer(codegen, nest, 1).buffer_address(a, start + row).first() for row in rows
        ]
        with f.for_range(panels) as number:
            panel, reader = counted(number, panels), Vectorizer(codegen, nest, lanes)
            columns = [bits(LANE, log2(lanes)) + constant(v, log2(vectors)) for v in range(vectors)]
            cells = [[column + panel + row for column in columns] for row in rows]
            sums = [[f.variable(initial(reader, at).splat(lanes)) for at in row] for row in cells]
            corner = constant(0, log2(depth * width)) + panel + batch
            right = Vectorizer(codegen, nest, 1).buffer_address(b, corner).first()
            with f.for_range(depth // run) as part:
                if progress is not None:
                    prefetch(codegen, nest, counted(part, depth // run) + panel + progress)
                with f.for_range(run // unroll) as k:
                    accumulate(sums, lefts, right, part * run + k * unroll)
            for at, total in zip(itertools.chain(*cells), itertools.chain(*sums)):
                value = total.get()
                value = value.binary("fadd", reader.value(acc, at)) if acc_last else value
                reader.write_buffer(node, node.dtype, at, value)

    with f.for_range(batches) as number:
        batch, strips = counted(number, batches), m // height
        with f.for_range(strips) as group:
            shares = 1 << log2(strips)
            strip(batch, group * height, height, counted(group & (shares - 1), shares) + batch)
        if m % height:
            strip(batch, f.integer(strips * height), m % height, None)


def _multiply_add(node: UOp, a: Value, b: Value, total: Value) -> Value:
    instruction: DotInstruction | None = node.arg
    if instruction is None:
        return a.intrinsic("fmuladd", b, total) if node.dtype.is_floating() else total + a * b
    narrow = "bfloat" if instruction.a is bf16 else f"i{instruction.a.bits}"
    lanes, name = b.lanes, instruction.name.format(bits=32 * b.lanes)
    args = [a.splat(lanes), b]
    if not instruction.takes_words:
        args = [x.convert("bitcast", narrow, lanes * instruction.group) for x in args]
    if instruction.accumulates:
        return a.function.call(name, total.element, [total, *args], lanes)
    return total + a.function.call(name, total.element, args, lanes)


def _multiply_add_widened(a: Value, b: Value, total: Value) -> Value:
    """Do the work of the bf16 instruction in fp32. Each word holds two elements."""
    for words in ([a << 16, b << 16], [a & -(1 << 16), b & -(1 << 16)]):
        left, right = (word.convert("bitcast", "float") for word in words)
        total = left.intrinsic("fmuladd", right, total)
    return total


def _stays_normal(codegen: Codegen, nest: LoopNest) -> Value:
    """Return whether no bf16 operand of a MATMUL is subnormal, and no sum of products can be."""
    f, (a, b, _) = codegen.f, nest.node.src

    def least_exponent(block: UOp, rows: int) -> Value:
        """Return at most the least exponent field of the nonzero elements, which lie in `rows`."""
        length = block.numel * block.dtype.itemsize // (2 * rows)
        lanes = min(length, _SCANNED_LANES)
        least = f.variable(f.integer(-1, "i16").splat(lanes))
        together = min(rows, _SCANNED_ROWS)
        column = constant(0, log2(block.numel // rows))
        with f.for_range(rows // together) as group, f.for_range(length // lanes) as part:
            for row in range(together):
                index = column + constant(row, log2(together)) + counted(group, rows // together)
                start = (
                    Vectorizer(codegen, nest, 1)
                    .buffer_address(block, index)
                    .first()
                    .gep(part * lanes, "i16")
                )
                # The shift drops the sign, and then zero wraps round to the greatest number.
                least.set(least.get().intrinsic("umin", (start.load("i16", lanes) << 1) - 1))
        return f.call(f"llvm.vector.reduce.umin.v{lanes}i16", "i16", [least.get()]) >> 8

    left, right = least_exponent(a, a.numel // a.shape[-1]), least_exponent(b, 1)
    normal = left.compare("ne", 0) & right.compare("ne", 0)
    return normal & (left + right).compare("uge", _LEAST_EXPONENT_SUM)
