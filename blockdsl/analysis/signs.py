"""Sign analysis: finds the values that could make an index negative.

Ranges hold under wrap-around, so they cannot prove that `pid // groups * 128` is not negative.
This analysis sets aside overflow and negative divisors, and follows the sign back to `pid`. Its
answer is therefore no proof: a pass that relies on it checks the sign at the launch or in the
kernel, as TMA's coordinates and the modulo guard do.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from blockdsl.analysis.ranges import choices, range_of
from blockdsl.ir.dtypes import i32
from blockdsl.ir.ops import Op
from blockdsl.ir.rewrite import substitute
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import UOp

HASH_FACTOR = 1 << 16  # a product with a constant this large may be meant to wrap


def is_nonnegative(node: UOp) -> bool:
    """Return whether `node` is an integer whose range proves that it is not negative."""
    return node.dtype.is_int() and range_of(node).low >= 0


def _sign_operands(node: UOp) -> tuple[UOp, ...]:
    """Return operands of which one is negative if `node` is, overflow and divisors aside."""
    if not node.dtype.is_int():
        return ()
    if node.op is Op.MUL and node.src[1].op is Op.CONST and node.src[1].arg >= HASH_FACTOR:
        return ()
    if node.op in (Op.IDIV, Op.MOD, Op.SHR, Op.AND, Op.CAST, Op.HINT):
        return node.src[:1]
    return node.src if node.op in (Op.ADD, Op.MUL, Op.MIN, Op.MAX) else choices(node)


def sign_sources(values: Iterable[UOp], stop: Callable[[UOp], bool] = is_nonnegative) -> list[UOp]:
    """Return the nodes at which the search for a negative operand of `values` ends.

    If none of them is negative, only an overflow or a negative divisor can make one of `values`
    negative. The search does not look behind a node for which `stop` is true.
    """

    def follow(node: UOp) -> tuple[UOp, ...]:
        return () if stop(node) else _sign_operands(node)

    return [node for node in toposort(values, follow) if not follow(node)]


def params_proving_sign(value: UOp, limit: int) -> list[UOp] | None:
    """Return int32 PARAMs such that, if each is from 0 to `limit`, `value` is not negative.

    Ranges give the proof, so it covers overflow and divisors too. Return None if they give none.
    """

    def follow(node: UOp) -> tuple[UOp, ...]:
        if node.op is Op.IDIV:
            return node.src
        return () if is_nonnegative(node) else _sign_operands(node)

    params = [x for x in toposort([value], follow) if x.op is Op.PARAM and x.dtype is i32]
    [bounded] = substitute([value], {x: x.maximum(0).minimum(limit) for x in params})
    return params if is_nonnegative(bounded) else None
