"""Lowers each PARTIAL_DOT to a product that the code generator has: MATMUL or STREAMED.

A MATMUL (codegen/microkernel.py) uses each element of its operands many times, so they are packed.
Its right operand is a view of b as panels that are a few vectors wide. The fusion plan materializes
both operands, so the loop nest that fills each buffer does the packing, fused with the load, mask,
cast and transpose that the operand came from. An operand that is a plain load may be read in place
instead: see fusion/copy_elision.py.

A *thin* product, of a few rows or a few columns, uses each element of its large operand so seldom
that packing cannot pay. It becomes a STREAMED (codegen/streamed.py), which computes that operand in
registers, in the order of its memory.

dot_loops.py has already dealt with the dots that a loop accumulates.
"""

from __future__ import annotations

from typing import NamedTuple

from blockdsl.backends.cpu.ops import SHORT_STRIP, CpuOp, Packing, Streaming, UsualSize
from blockdsl.backends.cpu.passes.narrow_casts import dequantized
from blockdsl.backends.cpu.target import TILE_SIDE, Cpu, DotInstruction, Unit
from blockdsl.ir.dtypes import DType, i32, integer, u1
from blockdsl.ir.ops import Group, Op, Pick
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.shapes import Shape, next_power_of_2, with_size
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import Type, UOp, const, located

THIN_ROWS, _THIN_COLUMNS = 8, 4  # the most that a thin product has
_MOST_STREAMS = 8  # rows of memory that a thin product reads at once, and vectors of one row

dot_rules = Rules[UOp]()


@dot_rules.rule(Pat(CpuOp.PARTIAL_DOT))
def _lower(cpu: Cpu, dot: UOp) -> UOp:
    if has_few_columns(dot):
        return transposed(transposed_dot(dot, transposed(dot.operand("acc"))))
    if (streaming := streaming_of(dot, cpu)) is not None:
        a, b = streamed_operands(dot, streaming)
        return streamed(dot, streaming, a, b, dot.operand("acc"))
    packed = pack(dot, cpu)
    depth = const(packed.packing.depth, i32)
    return packed.matmul(packed.a, packed.b, dot.operand("acc"), depth)


def has_few_columns(dot: UOp) -> bool:
    """Return whether a dot is thin only once it is transposed."""
    rows, columns = _usual_size(dot)
    return columns <= _THIN_COLUMNS and columns < rows


def _is_thin_block(dot: UOp) -> bool:
    """Return whether a dot is so thin by its very shape that it may add its terms in any order.

    Other dots add in the order of k, so that a row's bits do not depend on what is masked off.
    """
    m, n = dot.shape[-2:]
    return m == 1 or n <= _THIN_COLUMNS


def _usual_size(dot: UOp) -> Shape:
    """Return the size to choose the code by. A mask has no say if that could change the order."""
    return dot.shape[-2:] if _is_thin_block(dot) else (dot.arg.rows, dot.arg.columns)


def transposed_dot(dot: UOp, acc: UOp) -> UOp:
    """Return the transpose of a dot, as a dot that adds to `acc`."""
    rows, columns, _, a, b, _ = dot.src
    sources = (columns, rows, const(False, u1), transposed(b), transposed(a), acc)
    height, width = _usual_size(dot)
    usual = UsualSize(width, height, any_order=_is_thin_block(dot))
    return dot.replace(type=acc.type, src=sources, arg=usual)


def transposed(block: UOp) -> UOp:
    """Return `block` with its last two axes swapped, behind any elementwise ops that make it.

    So the transpose of a transposed load is the load itself, with or without casts and scales.
    """
    rank = len(block.shape)
    swap = (*range(rank - 2), rank - 1, rank - 2)
    shape = tuple(block.shape[axis] for axis in swap)
    new: dict[UOp, UOp] = {}
    for node in located(toposort([block], _elementwise_sources)):
        if node.op in Group.ELEMENTWISE or node.op is Op.CONST:
            new[node] = node.replace(type=Type(node.dtype, shape), src=[new[x] for x in node.src])
        elif node.op is Op.EXPAND:
            source = node.operand("x")
            new[node] = (_permuted(source, swap) if source.shape else source).expand(shape)
        else:
            new[node] = _permuted(node, swap)
    return new[block]


def _permuted(block: UOp, order: tuple[int, ...]) -> UOp:
    if block.op is Op.PERMUTE:
        block, order = block.operand("x"), tuple(block.arg[axis] for axis in order)
    moved = [axis for axis in order if block.shape[axis] > 1]
    shape = tuple(block.shape[axis] for axis in order)
    return block.reshape(shape) if moved == sorted(moved) else block.permute(order)


def _elementwise_sources(node: UOp) -> tuple[UOp, ...]:
    return node.src if node.op in Group.ELEMENTWISE else ()


def _lies_along_k(b: UOp) -> bool:
    """Return whether a right operand most likely has its columns along memory."""
    nodes = toposort([b], _elementwise_sources)
    return any(node.op is Op.PERMUTE and node.arg[-1] != len(b.shape) - 1 for node in nodes)


def _rounded_up(count: UOp, multiple: int) -> UOp:
    if count.op is Op.CONST:
        return count.const_like(count.arg + -count.arg % multiple)
    return count if multiple == 1 else (count + (multiple - 1)) & -multiple


# Thin products.


def streaming_of(dot: UOp, cpu: Cpu) -> Streaming | None:
    """Return how to stream the right operand of a dot, or None if the dot has too many rows."""
    if (rows := _usual_size(dot)[0]) > THIN_ROWS:
        return None
    b, height = dot.operand("b"), next_power_of_2(rows)
    k, n = b.shape[-2:]
    along_k = n == 1 or (k > 1 and _lies_along_k(b))
    in_order = not along_k or not (dot.arg.any_order or _is_thin_block(dot))
    sums = 1 << (cpu.tile[0] * cpu.tile[1]).bit_length() - 1
    copies = _MOST_STREAMS if along_k and in_order else min(sums // height, _MOST_STREAMS)
    return Streaming(height, copies, along_k, in_order)


def streamed_operands(dot: UOp, streaming: Streaming) -> tuple[UOp, UOp]:
    a, b = (operand.cast(dot.dtype) for operand in dot.operands("a", "b"))
    b = transposed(b) if streaming.along_k else b
    return a, dequantized(b) or b


def streamed_rows(dot: UOp, streaming: Streaming) -> UOp:
    return _rounded_up(dot.operand("rows"), streaming.height)


def streamed(dot: UOp, streaming: Streaming, a: UOp, b: UOp, acc: UOp) -> UOp:
    # The columns may become rows of a MATMUL, whose test for subnormals reads whole strips.
    columns = _rounded_up(dot.operand("columns"), min(SHORT_STRIP, dot.shape[-1]))
    sources = (streamed_rows(dot, streaming), columns, a, b, acc)
    return UOp(CpuOp.STREAMED, dot.type, sources, streaming)


# Packed products.


class Packed(NamedTuple):
    """The operands of a dot as the microkernel reads them, and how much of them it reads.

    If `flipped`, 128 has been added to the bytes of `a`, or taken off, to change their signedness.
    """

    rows: UOp
    columns: UOp
    a: UOp
    b: UOp
    packing: Packing
    flipped: bool

    def matmul(self, a: UOp, b: UOp, acc: UOp, depth: UOp) -> UOp:
        """Return `acc + a @ b`, where each operand is the packed block or the panel that has it."""
        if self.flipped:
            acc -= self._excess(b, acc, depth)
        return UOp(
            CpuOp.MATMUL, acc.type, (self.rows, self.columns, depth, a, b, acc), self.packing
        )

    def _excess(self, b: UOp, acc: UOp, depth: UOp) -> UOp:
        """Return what flipping adds to each row: the product of a row of flipped zeros with b."""
        instruction = self.packing.instruction
        assert instruction is not None
        axis, height = len(acc.shape) - 2, 2 if instruction.unit is Unit.PAIRS else 1
        shape, pitch = with_size(acc.shape, axis, height), self.packing.depth * instruction.group
        zeros = const(128, instruction.a, (*shape[:-1], pitch))
        sources = (const(height, i32), self.columns, depth, zeros, b, const(0, i32, shape))
        product = UOp(CpuOp.MATMUL, Type(i32, shape), sources, self.packing._replace(pitch=pitch))
        return _picked(product, axis, 0).expand(acc.shape)


def pack(dot: UOp, cpu: Cpu) -> Packed:
    """Return the packed operands of a dot that is not thin."""
    rows, columns, _, a, b, _ = dot.src
    *batch, _, n = dot.shape
    depth = pitch = a.shape[-1]
    width, flipped = min(n, cpu.tile[1] * cpu.lanes(dot.dtype)), False
    instruction = _instruction_for(a, b, cpu)
    if instruction is None:
        a, b = a.cast(dot.dtype), b.cast(dot.dtype)
    else:
        flipped = not _takes(instruction.a, a.dtype)
        a = a.cast(instruction.a) ^ 128 if flipped else a.cast(instruction.a)
        b, depth = _in_words(b.cast(instruction.b), instruction.group), depth // instruction.group
        width = min(n, 2 * TILE_SIDE) if instruction.unit is Unit.TILES else width
    lead, panels = batch or [1], n // width
    if instruction is not None and instruction.unit is Unit.PAIRS:
        b = b.reshape((*lead, depth // 2, 2, panels, width)).permute((0, 3, 1, 4, 2))
    elif panels > 1:
        b = b.reshape((*lead, depth, panels, width)).permute((0, 2, 1, 3))
    packing = Packing(instruction, width, depth, depth, pitch, depth * width)
    rows, columns = _rounded_up(rows, SHORT_STRIP), _rounded_up(columns, width)
    return Packed(rows, columns, a, b, packing, flipped)


def _instruction_for(a: UOp, b: UOp, cpu: Cpu) -> DotInstruction | None:
    """Return the fastest instruction for these operands, in a form that needs no flip if it can."""
    k, n = b.shape[-2:]
    suitable = [
        x
        for x in cpu.dots
        if _takes(x.b, b.dtype) and k >= x.group * x.unit.least_words
        if n >= (TILE_SIDE if x.unit is Unit.TILES else cpu.lanes())
    ]
    fastest = [x for x in suitable if (x.unit, x.group) == (suitable[0].unit, suitable[0].group)]
    return min(fastest, key=lambda x: not _takes(x.a, a.dtype), default=None)


def _takes(wanted: DType, given: DType) -> bool:
    """Return whether the type `wanted` holds every value of a `dot` operand's type."""
    return wanted is given or (wanted.bits > given.bits and wanted.is_int() == given.is_int())


def _in_words(b: UOp, group: int) -> UOp:
    """Return `b` with each `group` of successive rows packed into one row of int32."""
    *batch, k, n = b.shape
    if _lies_along_k(b):  # Its words are there already.
        columns = UOp(CpuOp.WORDS, Type(i32, (*batch, n, k // group)), (transposed(b),))
        return transposed(columns)
    rows = b.bitcast(integer(b.dtype.bits, signed=False)).reshape((*batch, k // group, group, n))
    words = const(0, i32, (*batch, k // group, n))
    for row in range(group):
        part = _picked(rows, len(batch) + 1, row)
        words |= part.reshape(words.shape).cast(i32) << (row * b.dtype.bits)
    return words


def _picked(block: UOp, axis: int, at: int) -> UOp:
    if block.shape[axis] == 1:
        return block
    picked = Type(block.dtype, with_size(block.shape, axis, 1))
    return UOp(Op.SHRINK, picked, (block,), Pick(axis, at))
