"""Makes integer division by zero give what the IR defines: a quotient of 0, and the dividend left.

Ranges and axis info rely on those values, while an instruction gives whatever its chip does. This
pass runs after every analysis, because they cannot see through its selects.
"""

from __future__ import annotations

from blockdsl.analysis.ranges import range_of
from blockdsl.analysis.splats import as_scalar
from blockdsl.ir.ops import Op
from blockdsl.ir.rewrite import transform
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import Program, UOp


def _may_divide_by_zero(node: UOp) -> bool:
    if node.op not in (Op.IDIV, Op.MOD) or not node.dtype.is_int():
        return False
    divisors = range_of(node.src[1])
    return divisors.low <= 0 <= divisors.high


def guard_divisions(program: Program, context: object = None) -> Program:
    """Add a select to each integer division or remainder whose divisor may be 0."""
    unsafe = set(filter(_may_divide_by_zero, toposort([program.body])))

    def guarded(old: UOp, new: UOp) -> UOp | None:
        if old not in unsafe:
            return None
        dividend, divisor = new.src[0], as_scalar(new.src[1]) or new.src[1]
        if new.dtype.is_int_signed() and range_of(old.src[0]).low > new.dtype.min:
            # The lowest value divides every other as 0 should, and one select serves all of them.
            return dividend.alu(new.op, divisor.eq(0).where(new.dtype.min, divisor))
        return divisor.eq(0).where(0 if new.op is Op.IDIV else dividend, new)

    return program.with_body(transform(program.body, guarded)) if unsafe else program
