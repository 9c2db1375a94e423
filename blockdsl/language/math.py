"""Elementwise arithmetic and math."""

from __future__ import annotations

import enum
import operator
from typing import Any

from blockdsl.errors import CompilationError
from blockdsl.ir import dtypes
from blockdsl.ir.dtypes import DType, fp32, fp64
from blockdsl.ir.functions import FUNCTIONS
from blockdsl.ir.ops import Op, Rounding
from blockdsl.ir.uop import Operand, Type, UOp
from blockdsl.language import semantic
from blockdsl.language.constants import one_of
from blockdsl.language.overflow import check_overflow
from blockdsl.language.tensors import Value, node, operand, tensor

_OPERATORS = {Op.ADD: operator.add, Op.SUB: operator.sub, Op.MUL: operator.mul}


class PropagateNan(enum.Enum):
    """Whether `minimum`, `maximum` and `clamp` ignore a NaN operand (NONE) or return NaN (ALL)."""

    NONE = 0
    ALL = 0xFFFF


def _takes(types: tuple[DType, ...], operands: list[Operand]) -> bool:
    """Return whether the tensors have exactly these types, and the numbers adapt to them."""
    return len(types) == len(operands) and all(
        x.dtype is dtype if isinstance(x, UOp) else semantic.adapts(x, dtype)
        for x, dtype in zip(operands, types)
    )


def call_function(name: str, *arguments: Value) -> tensor:
    """Call the function `name` of ir/functions.py, in the overload that takes these types.

    Failing an exact match, Python numbers adapt, and operands of mixed types are promoted.
    """
    operands, overloads = [operand(x) for x in arguments], FUNCTIONS[name]
    given = tuple(map(semantic.dtype_of, operands))
    candidates = (types for types in overloads if _takes(types, operands))
    types = given if given in overloads else next(candidates, None)
    if types is None and len(operands) > 1:
        types = tuple(x.dtype for x in semantic.unify(*operands))
    if types is None or types not in overloads:
        accepted = " or ".join(f"({', '.join(map(str, types))})" for types in overloads)
        raise CompilationError(
            f"`{name}` takes {accepted}, not ({', '.join(map(str, given))})",
            "Cast first, as in `x.to(bl.float32)`.",
        )
    src = semantic.broadcast(*map(semantic.convert, operands, types))
    return tensor(UOp(Op.MATH, Type(overloads[types], src[0].shape), tuple(src), name))


def _floats(name: str, *arguments: Value) -> list[UOp]:
    """Return the promoted operands of a function that exists only for fp32 and fp64."""
    operands = [operand(x) for x in arguments]
    if not any(isinstance(x, UOp) for x in operands):
        operands = [semantic.typed(float(x)) for x in operands if not isinstance(x, UOp)]
    unified = semantic.unify(*operands)
    if unified[0].dtype not in (fp32, fp64):
        raise CompilationError(
            f"`{name}` takes fp32 or fp64, not {unified[0].dtype}",
            "Cast first, as in `x.to(bl.float32)`.",
        )
    return unified


def _unary(name: str, op: Op, x: Value, arg: Any = None) -> tensor:
    return tensor(_floats(name, x)[0].alu(op, arg=arg))


def _binary(op: Op, x: Value, y: Value, sanitize_overflow: bool) -> tensor:
    result = tensor(semantic.binary(op, operand(x), operand(y)))
    if sanitize_overflow:
        check_overflow(_OPERATORS[op], x, y, result)
    return result


def add(x: Value, y: Value, sanitize_overflow: bool = True) -> tensor:
    """Return `x + y`. Integers wrap on overflow.

    A launch with the option `sanitize_overflow` faults instead, unless it is turned off here.
    """
    return _binary(Op.ADD, x, y, sanitize_overflow)


def sub(x: Value, y: Value, sanitize_overflow: bool = True) -> tensor:
    """Return `x - y`. See `add` for `sanitize_overflow`."""
    return _binary(Op.SUB, x, y, sanitize_overflow)


def mul(x: Value, y: Value, sanitize_overflow: bool = True) -> tensor:
    """Return `x * y`. See `add` for `sanitize_overflow`."""
    return _binary(Op.MUL, x, y, sanitize_overflow)


def where(condition: Value, x: Value, y: Value) -> tensor:
    """Return `x` where `condition` is true, and `y` elsewhere. The three broadcast together.

    Both sides are always computed, loads included. To skip a load, give it a mask.
    """
    return tensor(semantic.where(operand(condition), operand(x), operand(y)))


def _min_or_max(op: Op, x: Value, y: Value, propagate_nan: PropagateNan) -> tensor:
    a, b = semantic.unify(operand(x), operand(y))
    result = semantic.binary(op, a, b)
    one_of(propagate_nan, "propagate_nan", *PropagateNan)
    if propagate_nan is PropagateNan.ALL and a.dtype.is_floating():
        result = a.ne(a).where(a, b.ne(b).where(b, result))
    return tensor(result)


def minimum(x: Value, y: Value, propagate_nan: PropagateNan = PropagateNan.NONE) -> tensor:
    """Return the elementwise minimum. A NaN operand is ignored, unless `propagate_nan` is ALL."""
    return _min_or_max(Op.MIN, x, y, propagate_nan)


def maximum(x: Value, y: Value, propagate_nan: PropagateNan = PropagateNan.NONE) -> tensor:
    """Return the elementwise maximum. A NaN operand is ignored, unless `propagate_nan` is ALL."""
    return _min_or_max(Op.MAX, x, y, propagate_nan)


def clamp(
    x: Value, min: Value, max: Value, propagate_nan: PropagateNan = PropagateNan.NONE
) -> tensor:
    """Return `x` limited to [`min`, `max`]. A NaN gives `min`, unless `propagate_nan` is ALL."""
    value, low, high = map(tensor, semantic.unify(operand(x), operand(min), operand(max)))
    return minimum(maximum(value, low, propagate_nan), high, propagate_nan)


def cdiv(x: Any, div: Any) -> Any:
    """Return `x / div` rounded up, for integers `x >= 0`. It is a constant if both are."""
    return (x + (div - 1)) // div


def abs(x: Value) -> tensor:
    """Return the absolute value of each element."""
    return tensor(semantic.absolute(node(x)))


def fma(x: Value, y: Value, z: Value) -> tensor:
    """Return `x * y + z` as a fused multiply-add, which rounds once."""
    a, b, c = semantic.unify(operand(x), operand(y), operand(z))
    return tensor(a.mulacc(b, c)) if a.dtype.is_floating() else tensor(a) * tensor(b) + tensor(c)


def fdiv(x: Value, y: Value, ieee_rounding: bool = False, approx: bool = False) -> tensor:
    """Return `x / y` for floats: within 2 ulp, or correctly rounded with `ieee_rounding`."""
    a, b = semantic.unify(operand(x), operand(y), division=True)
    if not a.dtype.is_floating():
        raise CompilationError(f"`fdiv` takes floats, not {a.dtype}")
    return tensor(a.alu(Op.FDIV, b, arg=Rounding.NEAREST if ieee_rounding else None))


def div_rn(x: Value, y: Value) -> tensor:
    """Return `x / y`, correctly rounded."""
    a, b = _floats("div_rn", x, y)
    return tensor(a.alu(Op.FDIV, b, arg=Rounding.NEAREST))


def umulhi(x: Value, y: Value) -> tensor:
    """Return the high half of the product of 32- or 64-bit integers, read as unsigned."""
    a, b = semantic.unify(operand(x), operand(y))
    if not a.dtype.is_int() or a.dtype.bits < 32:
        raise CompilationError(f"`umulhi` takes 32- or 64-bit integers, not {a.dtype}")
    unsigned = dtypes.integer(a.dtype.bits, signed=False)
    return tensor(a.bitcast(unsigned).alu(Op.MULHI, b.bitcast(unsigned)).bitcast(a.dtype))


def floor(x: Value) -> tensor:
    """Round each element down to a whole number, which stays a float."""
    return _unary("floor", Op.FLOOR, x)


def ceil(x: Value) -> tensor:
    """Round each element up to a whole number, which stays a float."""
    return _unary("ceil", Op.CEIL, x)


def sqrt(x: Value) -> tensor:
    """Return the square root, within 2 ulp."""
    return _unary("sqrt", Op.SQRT, x)


def sqrt_rn(x: Value) -> tensor:
    """Return the square root, correctly rounded."""
    return _unary("sqrt_rn", Op.SQRT, x, Rounding.NEAREST)


def rsqrt(x: Value) -> tensor:
    """Return `1 / sqrt(x)`."""
    return _unary("rsqrt", Op.RSQRT, x)


def exp2(x: Value) -> tensor:
    """Return 2 to the power `x`."""
    return _unary("exp2", Op.EXP2, x)


def log2(x: Value) -> tensor:
    """Return the logarithm to base 2."""
    return _unary("log2", Op.LOG2, x)


def exp(x: Value) -> tensor:
    """Return e to the power `x`."""
    return _unary("exp", Op.MATH, x, "exp")


def log(x: Value) -> tensor:
    """Return the natural logarithm."""
    return _unary("log", Op.MATH, x, "log")


def sin(x: Value) -> tensor:
    """Return the sine of `x` radians."""
    return _unary("sin", Op.MATH, x, "sin")


def cos(x: Value) -> tensor:
    """Return the cosine of `x` radians."""
    return _unary("cos", Op.MATH, x, "cos")


def erf(x: Value) -> tensor:
    """Return the error function."""
    return _unary("erf", Op.MATH, x, "erf")


def sigmoid(x: Value) -> tensor:
    """Return `1 / (1 + exp(-x))`."""
    return 1 / (1 + exp(-tensor(_floats("sigmoid", x)[0])))
