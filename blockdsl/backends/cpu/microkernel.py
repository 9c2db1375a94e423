"""The step of a MATMUL, whose operands dot.py has laid out: a tile of sums stays in registers.

for each strip of a few rows of a, which stay in the first-level cache:
    for each panel of b:
        tile = acc[strip, panel]
        for each k:  tile += a[strip, k] * b[panel, k]
"""

from __future__ import annotations

import itertools

from blockdsl.backends.cpu.evaluate import Frame, Lanes
from blockdsl.backends.cpu.index import LANE, Index, bits, constant, counted
from blockdsl.backends.cpu.plan import Step
from blockdsl.backends.cpu.prefetch import prefetch
from blockdsl.backends.cpu.target import DotInstruction
from blockdsl.backends.llvm.builder import Value, Variable
from blockdsl.ir.dtypes import bf16
from blockdsl.ir.shapes import log2
from blockdsl.ir.uop import UOp

_RUN = 8  # values of k between prefetches, which stall the FMAs if they come all at once
_NARROW_TILE_ROWS = 8  # A panel that is narrower than the processor's tile leaves room for more.
_SMALL_TILE = 16  # vectors; fewer cannot hide the loop over k,
_SMALL_TILE_UNROLL = 4  # so it is unrolled


def matmul(frame: Frame, step: Step) -> None:
    f, node = frame.f, step.node
    a, b, acc = node.src
    m, n = node.shape[-2:]
    depth, width = b.shape[-2:]
    batches, panels = node.numel // (m * n), n // width
    lanes = min(width, frame.cpu.lanes(node.dtype))
    vectors = width // lanes
    height = min(m, frame.cpu.tile[0] if vectors >= frame.cpu.tile[1] else _NARROW_TILE_ROWS)
    element = frame.alu.dialect.type(b.dtype)
    run = min(depth, _RUN)
    unroll = min(run, _SMALL_TILE_UNROLL if height * vectors < _SMALL_TILE else 1)

    def accumulate(sums: list[list[Variable]], lefts: list[Value], right: Value, k: Value) -> None:
        right = right.offset(k * width, element)
        for ahead in range(unroll):
            starts = (right.offset(ahead * width + v * lanes, element) for v in range(vectors))
            columns = [start.load(element, lanes) for start in starts]
            for left, totals in zip(lefts, sums):
                factor = left.offset(k, element).offset(ahead, element).load(element)
                for total, column in zip(totals, columns):
                    total.set(_multiply_add(node, factor, column, total.get()))

    def strip(batch: Index, top: Value, height: int, progress: Index | None) -> None:
        """`height` rows from `top` on. `progress` tells the strips apart, for prefetching."""
        rows = [counted(top + row, m) + batch for row in range(height)]
        start = constant(0, log2(a.shape[-1]))
        lefts = [Lanes(frame, step, 1).find(a, start + row).first() for row in rows]
        with f.count(panels) as number:
            panel, reader = counted(number, panels), Lanes(frame, step, lanes)
            columns = [bits(LANE, log2(lanes)) + constant(v, log2(vectors)) for v in range(vectors)]
            cells = [[column + panel + row for column in columns] for row in rows]
            sums = [[f.variable(reader.value(acc, at).splat(lanes)) for at in row] for row in cells]
            corner = constant(0, log2(depth * width)) + panel + batch
            right = Lanes(frame, step, 1).find(b, corner).first()
            with f.count(depth // run) as part:
                if progress is not None:
                    prefetch(frame, step, counted(part, depth // run) + panel + progress)
                with f.count(run // unroll) as k:
                    accumulate(sums, lefts, right, part * run + k * unroll)
            for at, total in zip(itertools.chain(*cells), itertools.chain(*sums)):
                reader.keep(node, node.dtype, at, total.get())

    with f.count(batches) as number:
        batch, strips = counted(number, batches), m // height
        with f.count(strips) as group:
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
