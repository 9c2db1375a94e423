"""The math library (libm), written once: rules that expand MATH nodes and float MOD to ALU ops.

An expansion has no branch and reads no table, so it works on blocks of any shape and on any level's
registers. A back end uses its own instructions by putting its rules before these.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from blockdsl.ir.declaration import OpKind
from blockdsl.ir.dtypes import DType, fp32, fp64
from blockdsl.ir.ops import Op
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.uop import UOp
from blockdsl.libm import (  # noqa: F401 (each module registers its expansions)
    bessel,
    direct,
    exponential,
    floats,
    gamma,
    gaussian,
    integers,
    logarithm,
    norms,
    remainder,
    rounding,
    trigonometric,
)
from blockdsl.libm.registry import EXPANSIONS

__all__ = ["math_rules", "software_rules", "through_exp2"]

math_rules = Rules[UOp]()

# For a target whose fp32 EXP2 is one instruction. They go before `math_rules`.
through_exp2 = Rules[UOp]()


@math_rules.rule(Pat(Op.MATH))
def expand_function(call: UOp) -> UOp:
    return EXPANSIONS[call.arg](*call.src)


@math_rules.rule(Pat(Op.MOD, "x", "y", dtype=(fp32, fp64)))
def expand_remainder(mod: UOp, x: UOp, y: UOp) -> UOp:
    return remainder.fmod(x, y)


@through_exp2.rule(Pat(Op.MATH, "x", arg="exp", dtype=fp32))
def exp_through_exp2(call: UOp, x: UOp) -> UOp:
    """Call the function `exp2`, which unlike the op keeps a subnormal result on a GPU."""
    return (x * exponential.LOG2_E).alu(Op.MATH, arg="exp2")


@through_exp2.rule(Pat(Op.MATH, "x", arg="tanh", dtype=fp32))
def tanh_through_exp2(call: UOp, x: UOp) -> UOp:
    return exponential.tanh_through_exp2(x)


def software_rules(ops_by_dtype: Mapping[DType, Collection[OpKind]]) -> Rules[UOp]:
    """Return rules that expand those of EXP2, LOG2 and RSQRT that a target lacks.

    `ops_by_dtype` names the missing ops for fp32 and for fp64.
    """
    rules = Rules[UOp]()

    @rules.rule(*(Pat(ops, "x", dtype=dtype) for dtype, ops in ops_by_dtype.items()))
    def expand_op(node: UOp, x: UOp) -> UOp:
        if node.op is Op.RSQRT:
            return floats.reciprocal(floats.square_root(x))
        return exponential.exp2(x) if node.op is Op.EXP2 else logarithm.log2(x)

    return rules
