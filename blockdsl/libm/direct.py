"""Functions that are another name for an op or two: among them libdevice's `fast_` family."""

from __future__ import annotations

import functools

from blockdsl.ir.dtypes import DType
from blockdsl.ir.functions import FUNCTIONS
from blockdsl.ir.ops import Op
from blockdsl.ir.uop import UOp
from blockdsl.libm.coefficients import LN2, LN10
from blockdsl.libm.floats import is_finite, ldexp
from blockdsl.libm.registry import EXPANSIONS, expansion

_OPS = {
    "abs": Op.ABS,
    "ceil": Op.CEIL,
    "exp2": Op.EXP2,
    "fast_dividef": Op.FDIV,
    "fast_log2f": Op.LOG2,
    "floor": Op.FLOOR,
    "fma": Op.MULACC,
    "log2": Op.LOG2,
    "nearbyint": Op.RINT,
    "rint": Op.RINT,
    "rsqrt": Op.RSQRT,
    "sqrt": Op.SQRT,
    "trunc": Op.TRUNC,
}
_SYNONYMS = {"fast_sinf": "sin", "fast_cosf": "cos", "fast_tanf": "tan", "fast_tanhf": "tanh"}


def _alu(op: Op, first: UOp, *others: UOp) -> UOp:
    return first.alu(op, *others)


def _bitcast(dtype: DType, x: UOp) -> UOp:
    return x.bitcast(dtype)


def _renamed(name: str, x: UOp) -> UOp:
    return UOp(Op.MATH, x.type, (x,), name)


EXPANSIONS.update({name: functools.partial(_alu, op) for name, op in _OPS.items()})
EXPANSIONS.update({name: functools.partial(_renamed, to) for name, to in _SYNONYMS.items()})
EXPANSIONS.update(finitef=is_finite, isfinited=is_finite, scalbn=ldexp)
for _name, _overloads in FUNCTIONS.items():
    if "_as_" in _name:
        EXPANSIONS[_name] = functools.partial(_bitcast, next(iter(_overloads.values())))


@expansion
def fast_expf(x: UOp) -> UOp:
    return (x * float(1 / LN2)).alu(Op.EXP2)


@expansion
def fast_exp10f(x: UOp) -> UOp:
    return (x * float(LN10 / LN2)).alu(Op.EXP2)


@expansion
def fast_logf(x: UOp) -> UOp:
    return x.alu(Op.LOG2) * float(LN2)


@expansion
def fast_log10f(x: UOp) -> UOp:
    return x.alu(Op.LOG2) * float(LN2 / LN10)


@expansion
def fast_powf(x: UOp, y: UOp) -> UOp:
    return (y * x.alu(Op.LOG2)).alu(Op.EXP2)
