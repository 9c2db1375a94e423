"""`dot`: packed operands, and a tile of the result that stays in registers.

A rule turns each DOT into a MATMUL, whose right operand is a view of b as panels of a few vectors'
width. The plan keeps both operands in scratch memory, so the step that fills each one is the
packing, fused with the load, mask, cast and transpose that the operand came from. An operand that
is a plain load may be read where it lies instead: see borrowing.py.
"""

from __future__ import annotations

import itertools

from blockdsl.backends.cpu.evaluate import Frame, Lanes
from blockdsl.backends.cpu.index import LANE, Index, bits, constant, counted, log2
from blockdsl.backends.cpu.ops import CpuOp, fold_with
from blockdsl.backends.cpu.plan import Step
from blockdsl.backends.cpu.prefetch import prefetch
from blockdsl.backends.cpu.target import Cpu, DotInstruction
from blockdsl.backends.llvm.builder import Value, Variable
from blockdsl.ir.dtypes import bf16, fp32, fp64, i32, integer
from blockdsl.ir.ops import Group, Op, Pick
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.shapes import with_size
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import Type, UOp, const

_RUN = 8  # values of k between prefetches, which stall the FMAs if they come all at once

dot_rules = Rules[UOp]()


@dot_rules.rule(Pat(Op.DOT, "a", "b", "acc", dtype=(fp32, fp64)))
def _vector_product(cpu: Cpu, dot: UOp, a: UOp, b: UOp, acc: UOp) -> UOp | None:
    """With one row or column no element of the matrix is used twice, so packing it cannot pay."""
    *batch, m, n = dot.shape
    if m > 1 and n > 1:
        return None
    k = a.shape[-1]
    left = a.cast(dot.dtype).reshape((*batch, m, k, 1)).expand((*batch, m, k, n))
    right = b.cast(dot.dtype).reshape((*batch, 1, k, n)).expand(left.shape)
    return acc + fold_with(Op.ADD, left * right, len(batch) + 1)


@dot_rules.rule(Pat(Op.DOT, "a", "b", "acc"))
def _pack_operands(cpu: Cpu, dot: UOp, a: UOp, b: UOp, acc: UOp) -> UOp:
    *batch, m, n = dot.shape
    k = a.shape[-1]
    rows, vectors = cpu.tile
    while rows >= 2 * m and vectors < 8:  # Too few rows to hide an FMA's latency: widen the tile.
        rows, vectors = rows // 2, vectors * 2
    width = min(n, vectors * cpu.lanes(dot.dtype))
    instruction = cpu.integer_dot if dot.dtype is i32 else cpu.bf16_dot if a.dtype is bf16 else None
    if instruction is None or k < instruction.group or width < cpu.lanes():
        a, b, instruction = a.cast(dot.dtype), b.cast(dot.dtype), None
    else:
        a, b, acc = _signed_as_wanted(a, b, acc, instruction)
        b, k = _in_words(b, instruction.group), k // instruction.group
    if width < n:
        b = b.reshape((*(batch or [1]), k, n // width, width)).permute((0, 2, 1, 3))
    return UOp(CpuOp.MATMUL, dot.type, (a, b, acc), instruction)


def _signed_as_wanted(a: UOp, b: UOp, acc: UOp, instruction: DotInstruction) -> tuple[UOp, ...]:
    """Bytes change sign by adding 128, or taking it away, which the sums then make up for."""
    if instruction.a.bits > 8:
        return a.cast(instruction.a), b.cast(instruction.b), acc
    operands, rank = [a, b], len(acc.shape)
    for side, wanted in enumerate((instruction.a, instruction.b)):
        if operands[side].dtype is not wanted:
            operands[side] = operands[side].cast(wanted) ^ 128
            other, axis = operands[1 - side], rank - 2 + side
            sums = fold_with(Op.ADD, other.cast(i32), axis).reshape(with_size(other.shape, axis, 1))
            acc += (sums * (128 if wanted.is_int_signed() else -128)).expand(acc.shape)
    return *operands, acc


def _in_words(b: UOp, group: int) -> UOp:
    """b with each `group` of successive rows in one row of int32."""
    *batch, k, n = b.shape
    swap = (*range(len(batch)), len(batch) + 1, len(batch))
    if any(node.op is Op.PERMUTE for node in toposort([b], _same_shape_sources)):
        # Most likely b's columns lie along memory, and so its words are there already.
        columns = Type(i32, (*batch, n, k // group))
        return UOp(CpuOp.WORDS, columns, (b.permute(swap),)).permute(swap)
    rows = b.bitcast(integer(b.dtype.bits, signed=False)).reshape((*batch, k // group, group, n))
    words = const(0, i32, (*batch, k // group, n))
    for row in range(group):
        pick = Pick(len(batch) + 1, row)
        part = UOp(Op.SHRINK, Type(rows.dtype, with_size(rows.shape, pick.axis, 1)), (rows,), pick)
        words |= part.reshape(words.shape).cast(i32) << row * b.dtype.bits
    return words


def _same_shape_sources(node: UOp) -> tuple[UOp, ...]:
    return node.src if node.op in Group.ALU else ()


def matmul(frame: Frame, step: Step) -> None:
    """For each few rows of a, which stay in the first-level cache, every panel of b streams by."""
    f, node = frame.f, step.node
    a, b, acc = node.src
    m, n = node.shape[-2:]
    depth, width = b.shape[-2:]
    batches, panels = node.numel // (m * n), n // width
    lanes = min(width, frame.cpu.lanes(node.dtype))
    vectors = width // lanes
    height = min(m, frame.cpu.tile[0] if vectors >= frame.cpu.tile[1] else 8)
    element = frame.alu.dialect.type(b.dtype)
    run = min(depth, _RUN)
    unroll = min(run, 4 if height * vectors < 16 else 1)  # A small tile cannot hide its loop.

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
            strip(batch, group * height, height, counted(group & shares - 1, shares) + batch)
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
