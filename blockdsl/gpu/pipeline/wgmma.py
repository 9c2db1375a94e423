"""Products that a group of four warps runs in the background, from tiles in shared memory.

A group makes 64 rows of the result at a time. It finds its way through an operand by a
descriptor, so the tile must be a standard one. The left operand may be in registers instead.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.async_ops import AsyncDot, AsyncOp
from blockdsl.gpu.ir.thread_ops import MatrixDescriptor, WgmmaSteps
from blockdsl.gpu.layouts.linear import Bases, Layout, bits, span
from blockdsl.gpu.layouts.mma import Axes, MmaLayouts, promotion_depth
from blockdsl.gpu.layouts.shared import LONGEST_ROW, WORD, SharedLayout, canonical_layout
from blockdsl.gpu.layouts.views import underlying
from blockdsl.gpu.pipeline.effect_scheduling import schedule_as_effects
from blockdsl.ir import dtypes
from blockdsl.ir.ops import Op
from blockdsl.ir.shapes import log2
from blockdsl.ir.traverse import all_effects
from blockdsl.ir.uop import Program, UOp

WARPGROUP_WARPS = 4
ROWS = 64  # of one instruction
K_BYTES = 32  # of one instruction
FEWEST_COLUMNS, MOST_COLUMNS = 16, 256
OTHER_REGISTERS = 32  # `ptxas` refuses a wgmma unless about so many are left beside its sums


def _suits_groups(dot: UOp, context: Context) -> bool:
    a, b, _ = dot.src
    return (
        {a.dtype, b.dtype} <= set(context.chip.wgmma_dtypes)
        and (a.dtype is not dtypes.fp32 or dot.arg.precision == "tf32")
        and len(dot.shape) == 2
        and dot.shape[0] >= ROWS
        and dot.shape[1] >= FEWEST_COLUMNS
        and context.registers >= FEWEST_COLUMNS // 2 + OTHER_REGISTERS
        and a.shape[1] * a.dtype.itemsize >= K_BYTES
    )


def make_dots_async(program: Program, context: Context) -> Program:
    """Turn each dot that groups can run into a ASYNC_DOT and its DOT_WAIT."""
    options = context.options
    if not (context.chip.wgmma_dtypes and options.wgmma and options.num_warps >= WARPGROUP_WARPS):
        return program

    def started(dot: UOp, src: tuple[UOp, ...]) -> tuple[list[UOp], UOp]:
        product = UOp(
            AsyncOp.ASYNC_DOT, dot.type, src, AsyncDot(promotion_depth(dot, context.chip))
        )
        done = UOp(AsyncOp.DOT_WAIT, dot.type, (product,), 0)
        return [product, done], done

    return schedule_as_effects(
        program, lambda node: node.op is Op.DOT and _suits_groups(node, context), started
    )


def sink_dot_waits(program: Program, context: Context) -> Program:
    """Wait for a product only where it is needed, so that those which follow start behind it."""
    effects = all_effects(program.body)
    if not context.options.overlap or all(effect.op is not AsyncOp.DOT_WAIT for effect in effects):
        return program
    counts: dict[UOp, int] = {}

    def arranged(nodes: list[UOp]) -> list[UOp]:
        placed: list[UOp] = []
        waits: dict[UOp, int] = {}  # each with the count of products that have started since
        for node in nodes:
            ends_all = node.is_effect and node.op not in (
                AsyncOp.ASYNC_DOT,
                AsyncOp.DOT_WAIT,
                Op.LOAD,
            )
            for wait in [each for each in waits if ends_all or each in node.src]:
                counts[wait] = waits.pop(wait)
                placed.append(wait)
            if node.op is AsyncOp.ASYNC_DOT:
                waits = {wait: count + 1 for wait, count in waits.items()}
            if node.op is AsyncOp.DOT_WAIT and not node.arg and node.src[0].op is AsyncOp.ASYNC_DOT:
                waits[node] = 0
            else:
                placed.append(node)
        counts.update(waits)
        return [*placed, *waits]

    def recounted(wait: UOp, src: tuple[UOp, ...]) -> tuple[list[UOp], UOp]:
        new = UOp(AsyncOp.DOT_WAIT, wait.type, src, counts.get(wait, wait.arg))
        return [new], new

    return schedule_as_effects(
        program, lambda node: node.op is AsyncOp.DOT_WAIT, recounted, arranged
    )


def _most_columns(product: UOp, context: Context) -> int:
    """The most that one instruction may have. A thread holds a sum for every two columns.

    They must all be in registers. Partial sums, which come on top of the accumulator, take half.
    """
    columns = min(MOST_COLUMNS, 1 << (context.registers - OTHER_REGISTERS).bit_length())
    return max(FEWEST_COLUMNS, columns // 2 if product.arg.promotion_depth else columns)


def wgmma_layouts(product: UOp, context: Context) -> MmaLayouts:
    """Groups take different rows while there are enough, and then different columns."""
    axes, itemsize = Axes.of(product), product.src[0].dtype.itemsize
    m, k = axes.m, axes.k
    rows, n = list(m[log2(ROWS) :]), list(axes.n)
    groups = []
    for _ in range(context.warp_bits - log2(WARPGROUP_WARPS)):
        if rows:
            groups.append(rows.pop(0))
        else:
            groups.append(n.pop() if 1 << len(n) > FEWEST_COLUMNS else 0)
    # The fragments are those of a 16 x 8 `mma`, and the four warps of a group take 16 rows each.
    warps, word = (m[4], m[5], *groups), log2(WORD // itemsize)
    a = Layout((*k[:word], m[3], *k[word + 2 :], *rows), (*k[word : word + 2], *m[:3]), warps)
    b = Layout((*n, *k), (0,) * context.chip.lane_bits, warps)
    c = Layout((n[0], m[3], *n[3:], *rows), (n[1], n[2], *m[:3]), warps)
    return MmaLayouts(None, *axes.project(a, b, c), (itemsize << len(k)) // K_BYTES, ())


class WgmmaOperand(NamedTuple):
    """The block that an operand is a rearrangement of, and that block's bit for each of its own.

    Of those, `across` count m or n, and `k` count k.
    """

    block: UOp
    bits: Bases
    across: Bases
    k: Bases

    @classmethod
    def of(cls, operand: UOp, k_axis: int) -> WgmmaOperand:
        own = bits(log2(operand.numel))
        block, seen = underlying(operand, Layout(own, ()))
        if block.numel != operand.numel or not all(seen.registers) or seen.origin:
            block, seen = operand, Layout(own, ())
        count = log2(operand.shape[1])
        columns, rows = seen.registers[:count], seen.registers[count:]
        return cls(block, seen.registers, *((rows, columns) if k_axis else (columns, rows)))

    def reads(self, inner: int | None) -> bool:
        """Whether a group can read the block from a standard tile with rows along that axis."""
        if inner is None:
            return False
        return (
            matrix_descriptor(canonical_layout(self.block.type, inner), self.across, self.k)
            is not None
        )


def matrix_descriptor(tile: SharedLayout, across: Bases, k: Bases) -> MatrixDescriptor | None:
    """How a group would read `tile`, in which these bits count m or n, and k; None if it cannot."""
    for transposed, (inner, outer) in enumerate(((k, across), (across, k))):
        readable = not transposed or tile.itemsize == 2
        if readable and tile == SharedLayout.canonical(inner, outer, tile.itemsize):
            row = min(LONGEST_ROW, tile.itemsize << len(inner))
            return MatrixDescriptor(row, bool(transposed), row << len(outer))
    return None


def plan_wgmma(
    product: UOp,
    tiling: MmaLayouts,
    context: Context,
    a: tuple[MatrixDescriptor, Bases] | None,
    b: tuple[MatrixDescriptor, Bases],
) -> WgmmaSteps:
    """The instructions of one product, k outermost.

    An operand in shared memory comes with the byte offset of each bit of its index. `a` is None if
    it is in registers.
    """
    left, right, _ = product.src
    k_bits, n_bits = log2(left.shape[1]), log2(right.shape[1])
    first_k = log2(K_BYTES // left.dtype.itemsize)
    own_n = len(tiling.b.registers) - k_bits
    width = min(own_n, log2(_most_columns(product, context)))
    rows = tiling.a.registers[k_bits - 1 :]  # past k, less its two bits in lanes, and one of m
    if a is None:
        a_rows = [row * tiling.rounds for row in range(1 << len(rows))]
        a_depths = list(range(tiling.rounds))
    else:
        a_rows, a_depths = span(a[1][log2(row)] for row in rows), span(a[1][first_k:k_bits])
    b_columns, b_depths = span(b[1][width:own_n]), span(b[1][n_bits + first_k :])
    steps = tuple(
        (a_depth + a_row, b_depth + b_column, at)
        for a_depth, b_depth in zip(a_depths, b_depths)
        for at, (a_row, b_column) in enumerate(itertools.product(a_rows, b_columns))
    )
    operands = left.dtype, right.dtype
    depth, in_place = product.arg
    chain = depth and depth >> first_k
    return WgmmaSteps(operands, 1 << width, a and a[0], b[0], steps, in_place, chain)
