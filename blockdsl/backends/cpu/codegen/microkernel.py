"""The GEMM microkernel: emits a MATMUL with a tile of accumulators in registers.

passes/dot.py has packed the operands.

    for each strip of a few rows of a, which stay in the first-level cache:
        for each panel of b:
            tile = acc[strip, panel]
            for each k:  tile += a[strip, k] * b[panel, k]

Strips have two heights, which together cover just the rows that are needed: 16 rows are 6 + 6 + 4.
An instruction on pairs, such as Arm's `smmla`, keeps a square of 2 x 2 sums in each vector.

The bf16 instructions flush subnormal operands and sums to zero. So the code first inspects the
operands, and uses such an instruction only if no subnormal can arise. It then adds `acc` last.
"""

from __future__ import annotations

import functools
import itertools
import math

from blockdsl.backends.cpu.codegen.packed_operands import PackedOperands
from blockdsl.backends.cpu.codegen.tiles import multiply_tiles
from blockdsl.backends.cpu.codegen.vectorize import Codegen, Vectorizer
from blockdsl.backends.cpu.fusion.plan import LoopNest
from blockdsl.backends.cpu.index import LANE, bits, constant, counted
from blockdsl.backends.cpu.ops import SHORT_STRIP
from blockdsl.backends.cpu.target import DotInstruction, Unit
from blockdsl.backends.llvm.builder import Value, Variable
from blockdsl.ir.dtypes import bf16
from blockdsl.ir.shapes import log2

_RUN = 32  # words of k between prefetches, which stall the FMAs if they come all at once
_NARROW_TILE_ROWS = 8  # A panel that is narrower than the processor's tile leaves room for more.
_SMALL_TILE = 16  # A tile of fewer vectors cannot hide the overhead of the loop over k.
_SMALL_TILE_UNROLL = 4  # how far that loop is then unrolled
# The path for very small bf16 operands is rare, so a small tile keeps its code short.
_WIDENED_TILE_ROWS = 2

# Exchanges two rows of four columns with the two squares that hold them, in either direction.
_SQUARES = ([0, 1, 4, 5], [2, 3, 6, 7])

_Tile = list[list[Value]]  # by row, then by vector


def matmul(codegen: Codegen, nest: LoopNest) -> None:
    node = nest.node
    batches = node.numel // (node.shape[-2] * node.shape[-1])
    with codegen.f.for_range(batches) as number:
        operands = PackedOperands(codegen, nest, counted(number, batches))
        instruction = operands.packing.instruction
        flushes = instruction is not None and instruction.a is bf16
        emit = _Microkernel(operands, flushes and not node.operand("acc").is_const(0)).emit
        if instruction is not None and instruction.unit is Unit.TILES:
            emit = functools.partial(multiply_tiles, operands)
        if flushes:
            widened = _Microkernel(operands, widens=True).emit
            codegen.f.if_else(operands.stay_normal(), emit, widened, likely=True)
        else:
            emit()


def multiply_add(a: Value, b: Value, total: Value) -> Value:
    return total + a * b if total.element.startswith("i") else a.intrinsic("fmuladd", b, total)


class _Microkernel:
    """Emits one product. If it `widens`, it does the work of a bf16 instruction in fp32."""

    def __init__(
        self, operands: PackedOperands, acc_last: bool = False, widens: bool = False
    ) -> None:
        self.operands, self.acc_last, self.widens = operands, acc_last, widens
        self.codegen, self.nest, self.f = operands.codegen, operands.nest, operands.codegen.f
        self.instruction, self.width = operands.packing.instruction, operands.packing.width
        self.lanes = min(self.width, self.codegen.cpu.lanes(self.nest.node.dtype))
        self.vectors = self.width // self.lanes
        self.paired = self.instruction is not None and self.instruction.unit is Unit.PAIRS
        self.run = min(operands.packing.step, _RUN)

    def _strips(self) -> list[tuple[int, Value]]:
        """Return each height of strip, and how many strips have it."""
        f, rows, (tall, vectors) = self.f, self.operands.rows, self.codegen.cpu.tile
        tall = tall if self.vectors >= vectors else _NARROW_TILE_ROWS
        tall = min(self.operands.m, _WIDENED_TILE_ROWS if self.widens else tall)
        period = math.lcm(tall, SHORT_STRIP) // SHORT_STRIP
        if rows.known is not None:
            short = next(n for n in range(period) if (rows.known - n * SHORT_STRIP) % tall == 0)
            counts = [(tall, (rows.known - short * SHORT_STRIP) // tall), (SHORT_STRIP, short)]
            return [(height, f.integer(count)) for height, count in counts if count]
        if period == 1:
            return [(tall, rows >> log2(tall))]
        shorts = (rows >> log2(SHORT_STRIP)).binary("urem", period)
        return [(tall, (rows - shorts * SHORT_STRIP).binary("udiv", tall)), (SHORT_STRIP, shorts)]

    def emit(self) -> None:
        f, operands = self.f, self.operands
        top, progress = f.integer(0), f.variable(f.integer(0))
        for height, count in self._strips():
            with f.for_range(count) as strip, f.for_range(operands.panels) as panel:
                self._tile(top + strip * height, height, panel, progress)
            top += count * height

    def _tile(self, top: Value, height: int, panel: Value, progress: Variable) -> None:
        """Emit the product of `height` rows from `top` on, and one panel."""
        f, operands, node, lanes = self.f, self.operands, self.nest.node, self.lanes
        reader, acc = Vectorizer(self.codegen, self.nest, lanes), node.operand("acc")
        above = operands.panel_index(panel)
        columns = [
            bits(LANE, log2(lanes)) + constant(v, log2(self.vectors)) for v in range(self.vectors)
        ]
        rows = [operands.row_index(top + row) for row in range(height)]
        cells = [[column + above + row for column in columns] for row in rows]
        zero = self.codegen.alu.constant(-0.0, node.dtype) if self.acc_last else None
        initial = [[(zero or reader.value(acc, at)).splat(lanes) for at in row] for row in cells]
        sums = [[f.variable(value) for value in row] for row in self._arranged(initial)]
        lefts, right = [operands.row(top, row) for row in range(height)], operands.panel(panel)
        unroll = (
            _SMALL_TILE_UNROLL if height * self.vectors < _SMALL_TILE and not self.widens else 1
        )
        unroll = min(self.run, max(unroll, 2 if self.paired else 1))
        with f.for_range(operands.runs(self.run)) as part:
            if not self.widens:
                operands.prefetch(progress, self.codegen.cpu.tile[0], self.run)
            with f.for_range(self.run // unroll) as step:
                k = part * self.run + step * unroll
                starts = [left.gep(k, operands.word) for left in lefts]
                self._accumulate(sums, starts, right.gep(k * self.width, operands.word), unroll)
        totals = self._arranged([[total.get() for total in row] for row in sums])
        for at, value in zip(itertools.chain(*cells), itertools.chain(*totals)):
            value = value.binary("fadd", reader.value(acc, at)) if self.acc_last else value
            reader.write_buffer(node, node.dtype, at, value)

    def _arranged(self, tile: _Tile) -> _Tile:
        """Turn rows of sums into the 2 x 2 squares that a paired instruction adds to, or back."""
        if not self.paired or self.widens:
            return tile
        pairs = zip(tile[::2], tile[1::2])
        return [
            [x.shuffle(picks, y) for x, y in zip(*pair)] for pair in pairs for picks in _SQUARES
        ]

    def _accumulate(
        self, sums: list[list[Variable]], lefts: list[Value], right: Value, words: int
    ) -> None:
        """Add the products of the next few words of k."""
        word, lanes = self.operands.word, self.lanes
        for k in range(0, words, 2 if self.paired else 1):
            count = self.vectors * (2 if self.paired else 1)
            columns = [
                right.gep(k * self.width + v * lanes, word).load(word, lanes) for v in range(count)
            ]
            if self.paired and not self.widens:
                for row in range(0, len(lefts), 2):
                    upper, lower = (
                        left.gep(k, word).load(word, 2) for left in lefts[row : row + 2]
                    )
                    factor = upper.shuffle(range(4), lower)
                    for v, column in enumerate(columns):
                        total = sums[row + v % 2][v // 2]
                        total.set(self._multiply_add(factor, column, total.get()))
                continue
            layers = [columns]
            if self.paired:  # The two words of each column are side by side.
                pairs = list(zip(columns[::2], columns[1::2]))
                layers = [[x.shuffle(range(n, 2 * lanes, 2), y) for x, y in pairs] for n in (0, 1)]
            for ahead, layer in enumerate(layers, k):
                for left, totals in zip(lefts, sums):
                    factor = left.gep(ahead, word).load(word)
                    for total, column in zip(totals, layer):
                        total.set(self._multiply_add(factor, column, total.get()))

    def _multiply_add(self, a: Value, b: Value, total: Value) -> Value:
        if self.instruction is None:
            return multiply_add(a, b, total)
        if not self.widens:
            return _dot_instruction(self.instruction, a, b, total)
        for words in ([a << 16, b << 16], [a & -(1 << 16), b & -(1 << 16)]):
            left, right = (word.convert("bitcast", "float") for word in words)
            total = multiply_add(left, right, total)
        return total


def _dot_instruction(instruction: DotInstruction, a: Value, b: Value, total: Value) -> Value:
    narrow = "bfloat" if instruction.a is bf16 else f"i{instruction.a.bits}"
    lanes, name = b.lanes, instruction.name.format(bits=32 * b.lanes)
    args = [a.splat(lanes), b]
    if not instruction.takes_words:
        args = [x.convert("bitcast", narrow, lanes * instruction.group) for x in args]
    if instruction.accumulates:
        return a.function.call(name, total.element, [total, *args], lanes)
    return total + a.function.call(name, total.element, args, lanes)
