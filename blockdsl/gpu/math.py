"""Builds a GPU's rules for legalising math functions, from two tables that its back end gives."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.ir.declaration import OpKind
from blockdsl.ir.dtypes import DType, fp32
from blockdsl.ir.ops import Op, Rounding
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.uop import UOp
from blockdsl.libm import math_rules, software_rules, through_exp2

_reciprocals = Rules[UOp]()


@_reciprocals.rule(
    Pat(Op.FDIV, "a", Pat(Op.ADD, Pat(Op.EXP2, name="e"), Pat(Op.CONST, name="c")), arg=None)
)
def divide_by_sum_with_exponential(division: UOp, a: UOp, e: UOp, c: UOp) -> UOp | None:
    """Multiply by the reciprocal, as in a sigmoid, with no test for a divisor that is out of range.

    The divisor is at least 1, so a quarter of it has a reciprocal that is not subnormal.
    """
    if division.dtype is not fp32 or c.arg < 1:
        return None
    inverse = e.mulacc(0.25, c.arg / 4).alu(ThreadOp.RCP)
    if a.op is Op.CONST and abs(a.arg) >= 1:
        return inverse * float(a.arg / 4)
    return a.alu(Op.MUL, inverse * 0.25, arg=Rounding.NEAREST)


def gpu_math_rules(
    instructions: Collection[tuple[str, DType]], lacking: Mapping[DType, Collection[OpKind]]
) -> Rules[UOp]:
    """Return rules that expand the `lacking` ops, and every MATH function but the `instructions`.

    `instructions` has the name and operand dtype of each function that the hardware computes. Its
    MATH nodes are left for the renderer.
    """
    kept = Rules[UOp]()

    @kept.rule(Pat(Op.MATH, "x"))
    def keep_instruction(call: UOp, x: UOp) -> UOp | None:
        return call if (call.arg, x.dtype) in instructions else None

    return Rules(kept, _reciprocals, through_exp2, math_rules, software_rules(lacking))
