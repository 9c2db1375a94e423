"""Builds a GPU's rules for legalising math functions, from two tables that its back end gives."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from blockdsl.ir.declaration import OpKind
from blockdsl.ir.dtypes import DType
from blockdsl.ir.ops import Op
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.uop import UOp
from blockdsl.libm import math_rules, software_rules, through_exp2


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

    return Rules(kept, through_exp2, math_rules, software_rules(lacking))
