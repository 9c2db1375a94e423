"""Rewrites a sum of broadcast products as a dot: block UOps in and out.

    sum(x[:, :, None] * y[None, :, :], 1)   becomes   dot(x, y, input_precision="ieee")

Then no thread holds a share of all M x K x N products. The axes may be in any order and of any
number: one that only x varies along counts rows, one that only y does counts columns, and the rest
are batches. The dot starts from zero and rounds no product, so it is at least as exact as the sum.
"""

from __future__ import annotations

import math
from collections import Counter

from blockdsl.gpu.context import Context
from blockdsl.ir.dtypes import FP8S, DType, bf16, fp16, fp32, fp64, i8, i32, u8
from blockdsl.ir.ops import Accuracy, Op
from blockdsl.ir.rewrite import transform
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import Program, Type, UOp, combining_op, const
from blockdsl.passes.simplify import Simplifier

SHORTEST_SIDE = 4  # A thinner dot reuses its operands too little to pay for moving them.


def sums_to_dots(program: Program, context: Context) -> Program:
    """Replace each sum of products of two broadcast blocks that a dot does faster."""
    nodes = toposort([program.body])
    sums = [node for node in nodes if _is_sum(node) and _terms(node)[-1].op is Op.MUL]
    if not sums:
        return program
    uses = Counter(source for node in nodes for source in node.src)
    chosen = {node for node in sums if all(uses[term] == 1 for term in _terms(node))}

    def replaced(old: UOp, new: UOp) -> UOp | None:
        return _as_dot(new, context) if old in chosen else None

    return program.with_body(transform(program.body, replaced))


def _is_sum(node: UOp) -> bool:
    is_reduction = node.op is Op.RESULT and node.src[0].op is Op.REDUCE
    return is_reduction and node.dtype in (fp32, fp64, i32) and combining_op(node.src[0]) is Op.ADD


def _is_exact_cast(node: UOp) -> bool:
    """Return whether `node` widens a float to a float, or an integer to an integer."""
    if node.op is not Op.CAST:
        return False
    source = node.src[0].dtype
    if source.is_floating():
        return node.dtype.is_floating() and source.bits < node.dtype.bits
    return source in (i8, u8) and node.dtype is i32


def _terms(total: UOp) -> list[UOp]:
    """Return the block that a sum adds up, then what is behind each transpose or widening."""
    chain = [total.src[0].src[0]]
    while chain[-1].op is Op.PERMUTE or (_is_exact_cast(chain[-1]) and total.dtype.is_floating()):
        chain.append(chain[-1].src[0])
    return chain


def _as_dot(total: UOp, context: Context) -> UOp | None:
    *between, product = _terms(total)
    may_fuse = context.options.enable_fp_fusion or total.dtype is i32
    if not may_fuse or product.arg is not None or product.dtype in FP8S:
        return None
    if any(factor.op is not Op.EXPAND or not factor.src[0].shape for factor in product.src):
        return None
    axes = list(range(len(product.shape)))  # the product's axis for each axis of the sum's operand
    for view in reversed(between):
        axes = [axes[axis] for axis in view.arg] if view.op is Op.PERMUTE else axes
    k = axes.pop(total.src[0].arg.axis)
    x, y = (factor.src[0] for factor in product.src)
    if axes and x.shape[axes[-1]] > y.shape[axes[-1]]:  # The result's last axis counts columns.
        x, y = y, x
    m = [axis for axis in axes if x.shape[axis] > y.shape[axis]]
    n = [axis for axis in axes if x.shape[axis] < y.shape[axis]]
    batch = [axis for axis in axes if axis not in m + n]
    sizes = [max(pair) for pair in zip(x.shape, y.shape)]
    batches, rows, columns = (math.prod(sizes[axis] for axis in group) for group in (batch, m, n))
    depth = min(x.shape[k], y.shape[k])
    # A dot does not share k among threads, so each thread needs a result of its own.
    if min(rows, columns, depth) < SHORTEST_SIDE or batches * rows * columns < context.threads:
        return None
    x, y = _narrowest(x, y, total.dtype, context)
    lead = (batches,) * (batches > 1)
    a = x.permute([*batch, *m, k, *n]).reshape((*lead, rows, depth))
    b = y.permute([*batch, k, *n, *m]).reshape((*lead, depth, columns))
    type = Type(total.dtype, (*lead, rows, columns))
    dot = UOp(Op.DOT, type, (a, b, const(0, total.dtype, type.shape)), Accuracy("ieee"))
    order = batch + m + n
    result = dot.reshape(tuple(sizes[axis] for axis in order)).permute(list(map(order.index, axes)))
    return Simplifier()(result.expand(total.shape))


def _narrowest(x: UOp, y: UOp, accumulator: DType, context: Context) -> tuple[UOp, UOp]:
    """Return the factors in a type that matrix instructions take, if that holds them exactly."""
    a, b = _before_widening(x), _before_widening(y)
    if accumulator is i32:
        is_narrow = {a.dtype, b.dtype} <= {i8, u8}
    else:
        halves = a.dtype is b.dtype and a.dtype in (fp16, bf16) and accumulator is fp32
        is_narrow = halves and not context.chip.matrix_flushes_subnormals
    return (a, b) if is_narrow else (x.cast(accumulator), y.cast(accumulator))


def _before_widening(x: UOp) -> UOp:
    """Return `x` as it would be without the exact casts behind its reshapes and transposes."""
    if _is_exact_cast(x) and x.src[0].dtype not in FP8S:
        return _before_widening(x.src[0])
    if x.op in (Op.RESHAPE, Op.PERMUTE):
        source = _before_widening(x.src[0])
        return x.replace(type=Type(source.dtype, x.shape), src=[source])
    return x
