"""Lowers each `dot` to a MATMUL, with its operands packed for codegen/microkernel.py.

The right operand of a MATMUL is a view of b as panels that are a few vectors wide. The fusion plan
materializes both operands, so the loop nest that fills each buffer does the packing, fused with the
load, mask, cast and transpose that the operand came from. An operand that is a plain load may be
read in place instead: see fusion/copy_elision.py.
"""

from __future__ import annotations

from blockdsl.backends.cpu.ops import CpuOp, reduce_with
from blockdsl.backends.cpu.target import Cpu, DotInstruction
from blockdsl.ir.dtypes import bf16, fp32, fp64, i32, integer
from blockdsl.ir.ops import Group, Op, Pick
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.shapes import with_size
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import Type, UOp, const

_WIDEST_TILE = 8  # vectors

dot_rules = Rules[UOp]()


@dot_rules.rule(Pat(Op.DOT, "a", "b", "acc", dtype=(fp32, fp64)))
def _matrix_vector_dot(cpu: Cpu, dot: UOp, a: UOp, b: UOp, acc: UOp) -> UOp | None:
    """Turn a dot with one row or one column into a multiplication and a reduction.

    Such a dot uses no element of the matrix twice, so packing the matrix cannot pay.
    """
    *batch, m, n = dot.shape
    if m > 1 and n > 1:
        return None
    k = a.shape[-1]
    left = a.cast(dot.dtype).reshape((*batch, m, k, 1)).expand((*batch, m, k, n))
    right = b.cast(dot.dtype).reshape((*batch, 1, k, n)).expand(left.shape)
    return acc + reduce_with(Op.ADD, left * right, len(batch) + 1)


@dot_rules.rule(Pat(Op.DOT, "a", "b", "acc"))
def _pack_operands(cpu: Cpu, dot: UOp, a: UOp, b: UOp, acc: UOp) -> UOp:
    *batch, m, n = dot.shape
    k = a.shape[-1]
    rows, vectors = cpu.tile
    while rows >= 2 * m and vectors < _WIDEST_TILE:  # too few rows to hide an FMA's latency
        rows, vectors = rows // 2, vectors * 2
    width = min(n, vectors * cpu.lanes(dot.dtype))
    instruction = cpu.integer_dot if dot.dtype is i32 else cpu.bf16_dot if a.dtype is bf16 else None
    if instruction is None or k < instruction.group or width < cpu.lanes():
        a, b, instruction = a.cast(dot.dtype), b.cast(dot.dtype), None
    else:
        a, b, acc = _match_signedness(a, b, acc, instruction)
        b, k = _in_words(b, instruction.group), k // instruction.group
    if width < n:
        b = b.reshape((*(batch or [1]), k, n // width, width)).permute((0, 2, 1, 3))
    return UOp(CpuOp.MATMUL, dot.type, (a, b, acc), instruction)


def _match_signedness(a: UOp, b: UOp, acc: UOp, instruction: DotInstruction) -> tuple[UOp, ...]:
    """Return `a`, `b` and `acc`, with the operands cast to the instruction's types.

    A byte changes signedness by adding or subtracting 128, and `acc` is corrected to make up for
    that.
    """
    if instruction.a.bits > 8:
        return a.cast(instruction.a), b.cast(instruction.b), acc
    operands, rank = [a, b], len(acc.shape)
    for side, wanted in enumerate((instruction.a, instruction.b)):
        if operands[side].dtype is not wanted:
            operands[side] = operands[side].cast(wanted) ^ 128
            other, axis = operands[1 - side], rank - 2 + side
            sums = reduce_with(Op.ADD, other.cast(i32), axis).reshape(
                with_size(other.shape, axis, 1)
            )
            acc += (sums * (128 if wanted.is_int_signed() else -128)).expand(acc.shape)
    return *operands, acc


def _in_words(b: UOp, group: int) -> UOp:
    """Return `b` with each `group` of successive rows packed into one row of int32."""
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
        words |= part.reshape(words.shape).cast(i32) << (row * b.dtype.bits)
    return words


def _same_shape_sources(node: UOp) -> tuple[UOp, ...]:
    return node.src if node.op in Group.ALU else ()
