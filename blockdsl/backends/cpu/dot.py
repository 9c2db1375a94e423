"""`dot`: packed operands, and a tile of the result that stays in registers.

A rule turns each DOT into a MATMUL, whose right operand is a view of b as panels of a few vectors'
width. The plan keeps both operands in scratch memory, so the step that fills each one is the
packing, fused with the load, mask, cast and transpose that the operand came from.
"""

from __future__ import annotations

from blockdsl.backends.cpu.evaluate import Frame, Lanes
from blockdsl.backends.cpu.index import LANE, Index, bits, constant, counted, log2
from blockdsl.backends.cpu.ops import CpuOp
from blockdsl.backends.cpu.plan import Step
from blockdsl.backends.cpu.target import Cpu
from blockdsl.backends.llvm.builder import Value
from blockdsl.ir.ops import Op
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.uop import UOp

dot_rules = Rules[UOp]()


@dot_rules.rule(Pat(Op.DOT, "a", "b", "acc"))
def _pack_operands(cpu: Cpu, dot: UOp, a: UOp, b: UOp, acc: UOp) -> UOp:
    *batch, m, n = dot.shape
    k = a.shape[-1]
    rows, vectors = cpu.tile
    while rows >= 2 * m and vectors < 8:  # Too few rows to hide an FMA's latency: widen the tile.
        rows, vectors = rows // 2, vectors * 2
    width = min(n, vectors * cpu.lanes(dot.dtype))
    a, b = a.cast(dot.dtype), b.cast(dot.dtype)
    if width < n:
        b = b.reshape((*(batch or [1]), k, n // width, width)).permute((0, 2, 1, 3))
    return UOp(CpuOp.MATMUL, dot.type, (a, b, acc))


def matmul(frame: Frame, step: Step) -> None:
    f, node = frame.f, step.node
    a, b, acc = node.src
    m, n = node.shape[-2:]
    depth, width = a.shape[-1], b.shape[-1]
    batches = node.numel // (m * n)
    lanes = min(width, frame.cpu.lanes(node.dtype))
    vectors = width // lanes
    height = min(m, frame.cpu.tile[0])
    element = frame.alu.dialect.type(node.dtype)

    def tile(batch: Value, panel: Value, top: Value, rows: int) -> None:
        def index(row: int, vector: int) -> Index:
            across = bits(LANE, log2(lanes)) + constant(vector, log2(vectors))
            down = counted(top + row, m) + counted(batch, batches)
            return across + counted(panel, n // width) + down

        cells = {(row, v): index(row, v) for row in range(rows) for v in range(vectors)}
        reader = Lanes(frame, step, lanes)
        sums = {cell: f.variable(reader.value(acc, at).splat(lanes)) for cell, at in cells.items()}
        left = frame.address(a).offset((batch * m + top) * depth, element)
        right = frame.address(b).offset((batch * n + panel * width) * depth, element)
        with f.count(depth) as k:
            across = right.offset(k * width, element)
            columns = [
                across.offset(v * lanes, element).load(element, lanes) for v in range(vectors)
            ]
            for row in range(rows):
                factor = left.offset(k, element).offset(row * depth, element).load(element)
                for vector, column in enumerate(columns):
                    total = sums[row, vector]
                    total.set(_multiply_add(node, factor, column, total.get()))
        for cell, at in cells.items():
            reader.keep(node, node.dtype, at, sums[cell].get())

    with f.count(batches) as batch, f.count(n // width) as panel:
        with f.count(m // height) as group:
            tile(batch, panel, group * height, height)
        if m % height:
            tile(batch, panel, f.integer(m - m % height), m % height)


def _multiply_add(node: UOp, a: Value, b: Value, total: Value) -> Value:
    return a.intrinsic("fmuladd", b, total) if node.dtype.is_floating() else total + a * b
