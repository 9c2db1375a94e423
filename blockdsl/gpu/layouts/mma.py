"""MMA layouts: how a dot is cut into matrix instructions, which lays out its operands and result.

A dot has index bits for its batch, m, n and k. The instruction takes the lowest of m, n and k.
The warps take some of the rest, never of k, and what remains counts registers. The layout of each
operand is that one choice, seen without the axis that the operand lacks.

Where a block is smaller than the instruction, its rows or columns are repeated to fill it.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

from blockdsl.gpu.chip import Chip, MatrixInstruction
from blockdsl.gpu.context import Context
from blockdsl.gpu.layouts.linear import Bases, Layout, apply, axis_bases, selecting
from blockdsl.ir import dtypes
from blockdsl.ir.dtypes import DType
from blockdsl.ir.ops import Accuracy, Op
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.rewrite import rewrite
from blockdsl.ir.shapes import log2
from blockdsl.ir.uop import Program, UOp

# Without matrix instructions, a thread keeps so many low column bits, to read them as one vector.
FMA_VECTOR_BITS = 2


class MmaLayouts(NamedTuple):
    """The layouts of a dot's operands and result, and the instructions that go with them.

    The last register bases of `a` and `b` count `rounds` of k, and each round does all the `steps`.
    With no instruction, a fragment is one register and a step is a multiply-add.
    """

    instruction: MatrixInstruction | None
    a: Layout
    b: Layout
    c: Layout
    rounds: int
    steps: tuple[tuple[int, int, int], ...]


class Axes(NamedTuple):
    """The index bits of a dot's four axes, in one index space."""

    batch: Bases
    m: Bases
    n: Bases
    k: Bases

    @classmethod
    def of(cls, dot: UOp) -> Axes:
        shape = (1, *dot.shape, dot.src[0].shape[-1])[-4:]
        return cls(*(axis_bases(shape, axis) for axis in range(4)))

    def project(self, a: Layout, b: Layout, c: Layout) -> tuple[Layout, Layout, Layout]:
        """Return these layouts of the dot's bits as layouts of each block's row-major index."""
        return (
            a.map(selecting(self.k + self.m + self.batch)),
            b.map(selecting(self.n + self.k + self.batch)),
            c.map(selecting(self.n + self.m + self.batch)),
        )


def choose_instruction(
    dot: UOp, operands: tuple[DType, DType], chip: Chip
) -> MatrixInstruction | None:
    """Return the chip's matrix instruction for `dot`, if its operands had these dtypes."""
    (*_, m, k), n = dot.src[0].shape, dot.shape[-1]
    usable = [
        each
        for each in chip.matrix
        if each.operands == operands and each.k <= k and each.meets(dot.arg)
    ]
    smallest = min(usable, key=lambda each: each.m * each.n, default=None)
    return next((each for each in usable if each.m <= m and each.n <= n), smallest)


def promotion_depth(dot: UOp, chip: Chip) -> int | None:
    """Return how much of k the matrix unit may sum from zero before an fp32 addition takes over.

    The result is None if the sum can start from the accumulator and stay in the unit.
    """
    a, b, acc = dot.src
    instruction, k = choose_instruction(dot, (a.dtype, b.dtype), chip), a.shape[-1]
    limit: int | None = dot.arg.imprecise_terms
    if instruction is None or not instruction.imprecise or limit is None:
        return None
    return None if acc.is_const(0) and k <= limit else min(k, 1 << limit.bit_length() - 1)


def mma_layouts(dot: UOp, context: Context, *, by_rows: bool, held: Layout | None) -> MmaLayouts:
    """Return the layouts of a dot that each warp runs by itself.

    `by_rows` keeps each row in one warp. `held` is the layout in which another dot has left `a`.
    """
    axes = Axes.of(dot)
    instruction = choose_instruction(dot, (dot.src[0].dtype, dot.src[1].dtype), context.chip)
    if instruction is None:
        return _multiply_add_layouts(axes, context)
    m_bits, n_bits, k_bits = log2(instruction.m), log2(instruction.n), log2(instruction.k)
    m, n = (*axes.m, *[0] * m_bits)[:m_bits], (*axes.n, *[0] * n_bits)[:n_bits]
    order = _order_of_k(axes, instruction, context.chip, held)
    k = order[:k_bits]
    batch, rows, columns = list(axes.batch), list(axes.m[m_bits:]), list(axes.n[n_bits:])
    warps = []
    for _ in range(context.warp_bits):
        taller = by_rows or not columns or m_bits + len(rows) > n_bits + len(columns)
        side = batch or (rows if rows and taller else columns)
        warps.append(side.pop(0) if side else 0)

    def placed(fragment: Layout, index: Bases, rest: list[int]) -> Layout:
        own = fragment.map(lambda element: apply(index, element))
        return Layout((*own.registers, *rest), own.lanes, tuple(warps))

    a = placed(instruction.a, k + m, [*rows, *batch, *order[k_bits:]])
    b = placed(instruction.b, n + k, [*columns, *batch, *order[k_bits:]])
    c = placed(instruction.c, n + m, [*columns, *rows, *batch])
    steps = _steps(len(batch), len(rows), len(columns))
    return MmaLayouts(instruction, *axes.project(a, b, c), 1 << (len(order) - k_bits), steps)


def _steps(batch_bits: int, row_bits: int, column_bits: int) -> tuple[tuple[int, int, int], ...]:
    """Return each fragment of the result in order, with the fragments of a and b that it takes."""
    places = itertools.product(
        range(1 << batch_bits), range(1 << row_bits), range(1 << column_bits)
    )
    return tuple(
        (batch << row_bits | row, batch << column_bits | column, at)
        for at, (batch, row, column) in enumerate(places)
    )


def _order_of_k(
    axes: Axes, instruction: MatrixInstruction, chip: Chip, held: Layout | None
) -> Bases:
    """Return the bits of k in the instruction's order. Any order is right if a and b share it."""
    across = {
        at: log2(base) for at, base in enumerate(instruction.a.lanes) if 0 < base < instruction.k
    }
    if held is not None and all(0 < held.lanes[at] < 1 << len(axes.k) for at in across):
        fixed = {place: axes.k[log2(held.lanes[at])] for at, place in across.items()}
    elif chip.ldmatrix:
        return axes.k
    else:  # A thread's own k come first, so that it reads them as one vector.
        wanted = log2(chip.vector_bytes // instruction.operands[0].itemsize)
        own = min(max(wanted, log2(instruction.k) - len(across)), len(axes.k) - len(across))
        fixed = dict(zip(sorted(across.values()), axes.k[own:]))
    free = (bit for bit in axes.k if bit not in fixed.values())
    return tuple(fixed.get(place) or next(free) for place in range(len(axes.k)))


def _multiply_add_layouts(axes: Axes, context: Context) -> MmaLayouts:
    """Give each thread as square a piece as can be, since it reads a row and a column of it."""
    lane_bits = context.chip.lane_bits
    count = lane_bits + context.warp_bits
    m, n = list(axes.m), list(axes.n)
    rows, columns, batch = list[int](), list[int](), list[int]()
    spread = list(axes.batch)
    while len(m) + len(n) + len(spread) > count:
        if n and (len(columns) <= len(rows) or not m):
            columns.append(n.pop(0 if len(columns) < FMA_VECTOR_BITS else -1))
        elif m:
            rows.append(m.pop())
        else:
            batch.append(spread.pop())
    threads = (*n, *m, *spread, *[0] * count)[:count]
    a, b, c = (
        Layout(tuple(registers), threads[:lane_bits], threads[lane_bits:])
        for registers in (
            [*rows, *batch, *axes.k],
            [*columns, *batch, *axes.k],
            columns + rows + batch,
        )
    )
    steps = _steps(len(batch), len(rows), len(columns))
    return MmaLayouts(None, *axes.project(a, b, c), 1 << len(axes.k), steps)


fitting = Rules[UOp]()


@fitting.rule(Pat(Op.DOT, "a", "b", "acc"))
def widen_operands(chip: Chip, dot: UOp, a: UOp, b: UOp, acc: UOp) -> UOp | None:
    """Cast operands that no instruction takes to the next type that holds them exactly."""
    if choose_instruction(dot, (a.dtype, b.dtype), chip):
        return None
    wider = dtypes.fp16 if a.dtype.is_fp8() else acc.dtype
    if a.dtype is wider:
        return None
    # Every narrow float fits in tf32, so nothing is lost.
    return UOp(Op.DOT, dot.type, (a.cast(wider), b.cast(wider), acc), Accuracy("tf32"))


@fitting.rule(Pat(Op.DOT, "a", "b", "acc", arg=Accuracy("tf32x3")))
def three_passes(chip: Chip, dot: UOp, a: UOp, b: UOp, acc: UOp) -> UOp | None:
    """Split each operand into a tf32 and a remainder, and leave out only the smallest product."""
    instruction = choose_instruction(dot, (a.dtype, b.dtype), chip)
    if instruction is None or not instruction.tf32:
        return None

    def product(left: UOp, right: UOp, addend: UOp) -> UOp:
        return UOp(Op.DOT, dot.type, (left, right, addend), Accuracy("tf32"))

    def nearest_tf32(x: UOp) -> UOp:
        """Round away the low 13 bits, or truncate them where rounding could overflow."""
        bits = x.bitcast(dtypes.u32)
        return (abs(x).lt(2.0**127).where(bits + 0x1000, bits) & 0xFFFFE000).bitcast(dtypes.fp32)

    high_a, high_b = nearest_tf32(a), nearest_tf32(b)
    small = product(high_a, b - high_b, product(a - high_a, high_b, acc.const_like(0.0)))
    # An infinite operand has NaN for a remainder. The main product alone says what it gives.
    return product(high_a, high_b, acc + small.ne(small).where(0.0, small))


def fit_dots(program: Program, context: Context) -> Program:
    """Leave each dot with operands that a matrix instruction takes, or of its result's dtype."""
    return program.with_body(rewrite(program.body, fitting, context.chip))
