"""The legalising rules for math functions, which differ between GPUs only in two tables."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from blockdsl.ir.dtypes import DType
from blockdsl.ir.ops import Op, OpKind
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.uop import UOp
from blockdsl.libm import math_rules, software_rules, through_exp2


def gpu_math_rules(
    instructions: Collection[tuple[str, DType]], lacking: Mapping[DType, Collection[OpKind]]
) -> Rules[UOp]:
    """Expand the ops that are `lacking`, and every MATH function but the `instructions`.

    Those are named with their operand's dtype, and are left for the renderer.
    """
    kept = Rules[UOp]()

    @kept.rule(Pat(Op.MATH, "x"))
    def keep_instruction(call: UOp, x: UOp) -> UOp | None:
        return call if (call.arg, x.dtype) in instructions else None

    return Rules(kept, through_exp2, math_rules, software_rules(lacking))
