"""The microkernel for a matrix unit with tile registers: Intel's AMX.

A register holds 16 rows of 64 bytes. Four of the eight hold a square of 32 x 32 sums, and the
others hold two tiles of each operand, so that every tile that is loaded is used twice:

    for each strip of 32 rows of a, and each panel of b:
        sums = 0
        for each 16 words of k:  sums[i][j] += a[i] @ b[j]
        result = acc + sums

The operands are packed as for the vector instructions on words. The registers are configured and
released within each product, since other code on the same thread may use them in other shapes.
"""

from __future__ import annotations

import itertools

from blockdsl.backends.cpu.codegen.packed_operands import PackedOperands
from blockdsl.backends.cpu.codegen.vectorize import Vectorizer
from blockdsl.backends.cpu.index import LANE, bits, constant
from blockdsl.backends.cpu.target import TILE_SIDE
from blockdsl.backends.llvm.builder import Value, Variable
from blockdsl.ir.shapes import log2

_WORD = 4  # bytes
_SUMS, _LEFT, _RIGHT = ((0, 1), (2, 3)), (4, 5), (6, 7)  # the registers' numbers


def multiply_tiles(operands: PackedOperands) -> None:
    f, words = operands.codegen.f, min(operands.packing.step, TILE_SIDE)
    configuration = f.alloca("[64 x i8], align 64")
    configuration.store(f.integers(_configuration(words), "i8"))
    f.call("llvm.x86.ldtilecfg", "void", [configuration])
    sums = f.alloca(f"[{4 * TILE_SIDE * TILE_SIDE} x i32], align 64")
    strips = operands.codegen.count(operands.nest.node.operand("rows"), TILE_SIDE)
    pairs = f.integer(strips.known // 2) if strips.known is not None else strips >> 1
    odd = f.integer(strips.known % 2) if strips.known is not None else strips & 1
    progress = f.variable(f.integer(0))
    for height, count, first in ((2, pairs, f.integer(0)), (1, odd, pairs * 2)):
        if count.known != 0 and height * TILE_SIDE <= operands.m:
            with f.for_range(count) as strip, f.for_range(operands.panels) as panel:
                top = (first + strip * height) * TILE_SIDE
                _square(operands, top, height, panel, sums, progress)
                _add_to_result(operands, top, height, panel, sums)
    f.call("llvm.x86.tilerelease", "void", [])


def _configuration(words: int) -> list[int]:
    """Return the bytes that give each register its shape, for `words` of k in each step."""
    shapes = [(TILE_SIDE, TILE_SIDE)] * 4 + [(TILE_SIDE, words)] * 2 + [(words, TILE_SIDE)] * 2
    row_bytes = [byte for _, columns in shapes for byte in (columns * _WORD, 0)]
    palette = [1, *[0] * 15]
    return [*palette, *row_bytes, *[0] * 16, *(rows for rows, _ in shapes), *[0] * 8]


def _square(
    operands: PackedOperands, top: Value, height: int, panel: Value, sums: Value, progress: Variable
) -> None:
    """Multiply `height` tiles of rows by a panel, and write the sums to `sums`."""
    f, (instruction, width, _, step, *_) = operands.codegen.f, operands.packing
    assert instruction is not None
    words, across = min(step, TILE_SIDE), width // TILE_SIDE
    cells = list(itertools.product(range(height), range(across)))

    def call(name: str, *args: Value | int) -> None:
        f.call(name, "void", [x if isinstance(x, Value) else f.integer(x, "i8") for x in args])

    for i, j in cells:
        call("llvm.x86.tilezero", _SUMS[i][j])
    lefts, right = [operands.row(top, i * TILE_SIDE) for i in range(height)], operands.panel(panel)
    below, first = (x.convert("ptrtoint", "i64") for x in (operands.row(top, 1), lefts[0]))
    pitches = below - first, f.integer(width * _WORD)
    with f.for_range(operands.runs(words)) as run:
        operands.prefetch(progress, 2 * TILE_SIDE, words)
        for i, j in cells:
            if j == 0:
                call("llvm.x86.tileloadd64", _LEFT[i], lefts[i].gep(run * words, "i32"), pitches[0])
            if i == 0:
                start = right.gep(run * (words * width) + j * TILE_SIDE, "i32")
                call("llvm.x86.tileloadd64", _RIGHT[j], start, pitches[1])
            call(instruction.name, _SUMS[i][j], _LEFT[i], _RIGHT[j])
    for i, j in cells:
        corner = sums.gep((i * width + j) * TILE_SIDE, "i32")
        call("llvm.x86.tilestored64", _SUMS[i][j], corner, pitches[1])


def _add_to_result(
    operands: PackedOperands, top: Value, height: int, panel: Value, sums: Value
) -> None:
    codegen, node, width = operands.codegen, operands.nest.node, operands.packing.width
    lanes, element = codegen.cpu.lanes(), codegen.alu.dialect.type(node.dtype)
    with codegen.f.for_range(height * TILE_SIDE) as row:
        vectorizer = Vectorizer(codegen, operands.nest, lanes)
        above = operands.panel_index(panel) + operands.row_index(top + row)
        for vector in range(width // lanes):
            at = bits(LANE, log2(lanes)) + constant(vector, log2(width // lanes)) + above
            total = sums.gep(row * width + vector * lanes, element).load(element, lanes)
            add = "fadd" if node.dtype.is_floating() else "add"
            total = total.binary(add, vectorizer.value(node.operand("acc"), at))
            vectorizer.write_buffer(node, node.dtype, at, total)
