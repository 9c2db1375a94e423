"""Takes an fp32 or fp64 value apart into sign, exponent and mantissa, for the exact functions.

It also has what every approximation is made of: polynomials, and constants split into several
floats.
"""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from math import inf

from blockdsl.ir import dtypes
from blockdsl.ir.dtypes import DType, fp64, i32, i64, u32
from blockdsl.ir.numerics import bits_of, fit
from blockdsl.ir.ops import Op, Rounding
from blockdsl.ir.uop import Operand, UOp
from blockdsl.libm.coefficients import POLYNOMIALS
from blockdsl.libm.registry import expansion


def add(a: UOp, b: Operand) -> UOp:
    """Return a sum that is never contracted to an FMA.

    This and the next four functions round to nearest, and so give the same on every target.
    """
    return a.alu(Op.ADD, b, arg=Rounding.NEAREST)


def subtract(a: UOp, b: Operand) -> UOp:
    return a.alu(Op.SUB, b, arg=Rounding.NEAREST)


def multiply(a: UOp, b: Operand) -> UOp:
    return a.alu(Op.MUL, b, arg=Rounding.NEAREST)


def divide(a: UOp, b: Operand) -> UOp:
    return a.alu(Op.FDIV, b, arg=Rounding.NEAREST)


def square_root(x: UOp) -> UOp:
    return x.alu(Op.SQRT, arg=Rounding.NEAREST)


def reciprocal(x: UOp) -> UOp:
    return divide(x.const_like(1), x)


def horner(x: UOp, terms: Sequence[float]) -> UOp:
    total = x.const_like(terms[-1])
    for term in reversed(terms[:-1]):
        total = total.mulacc(x, term)
    return total


def polynomial(name: str, x: UOp) -> UOp:
    """Evaluate the polynomial of that name in coefficients.py."""
    center, terms = POLYNOMIALS[name, x.dtype.bits]
    return horner(x - center if center else x, terms)


def odd_series(name: str, x: UOp) -> UOp:
    """Return x + x**3 * P(x**2), where P is the polynomial of that name."""
    square = x * x
    return (square * polynomial(name, square)).mulacc(x, x)


def split_constant(value: Fraction, dtype: DType, count: int = 2) -> list[float]:
    """Return `count` floats whose sum is nearest to `value`, largest first."""
    found: list[float] = []
    for _ in range(count):
        found.append(fit(float(value), dtype))
        value -= Fraction(found[-1])
    return found


def times(x: UOp, factor: Fraction) -> UOp:
    """Return x * factor, without the error of rounding the factor."""
    high, low = split_constant(factor, x.dtype)
    return x.mulacc(high, x * low)


def rounding_constant(dtype: DType) -> float:
    """Return the constant whose addition rounds to an integer, left in the mantissa's low bits."""
    return 1.5 * 2.0**dtype.format.mantissa


def smallest_normal(dtype: DType) -> float:
    return 2.0 ** (1 - dtype.format.bias)


def bits(x: UOp) -> UOp:
    return x.bitcast(dtypes.integer(x.dtype.bits, signed=True))


def unsigned_bits(x: UOp) -> UOp:
    return x.bitcast(dtypes.integer(x.dtype.bits, signed=False))


def at_most(x: UOp, limit: float) -> UOp:
    """Clamp x from above. Unlike MIN, this keeps a NaN."""
    return x.gt(limit).where(limit, x)


def at_least(x: UOp, limit: float) -> UOp:
    return x.lt(limit).where(limit, x)


def is_negative(x: UOp) -> UOp:
    """Return whether the sign bit is set."""
    return bits(x).lt(0)


def is_finite(x: UOp) -> UOp:
    return abs(x).lt(inf)


def is_finite_nonzero(x: UOp) -> UOp:
    """Return whether x is finite and not zero."""
    return is_finite(x) & x.ne(0)


def flip_sign(x: UOp, source: UOp) -> UOp:
    """Negate x where the top bit of `source`, a float or an integer of x's width, is set."""
    return (bits(x) ^ (bits(source) & (1 << x.dtype.bits - 1))).bitcast(x.dtype)


@expansion
def copysign(x: UOp, source: UOp) -> UOp:
    return flip_sign(abs(x), source)


def normalize(magnitude: UOp, low: float = 1.0) -> tuple[UOp, UOp]:
    """Return m in [low, 2 * low) and the int32 e such that m * 2**e is `magnitude`.

    `magnitude` is positive and finite.
    """
    width = magnitude.dtype.format.mantissa
    subnormal = magnitude.lt(smallest_normal(magnitude.dtype))
    word = bits(subnormal.where(magnitude * 2.0**width, magnitude))
    exponent = (word - bits_of(low, magnitude.dtype)) >> width
    mantissa = (word - (exponent << width)).bitcast(magnitude.dtype)
    exponent = exponent.cast(i32)
    return mantissa, subnormal.where(exponent - width, exponent)


def scale_biased(x: UOp, field: UOp) -> UOp:
    """Return x * 2**(field - 2 * bias) for x near 1, in two steps of which only one rounds.

    `field` is unsigned and of x's width. Only its low bits, up to 4 * bias, are read.
    """
    half, width = field >> 1, x.dtype.format.mantissa
    return x * (half << width).bitcast(x.dtype) * ((field - half) << width).bitcast(x.dtype)


def scale(x: UOp, exponent: UOp) -> UOp:
    """Return x * 2**exponent, for x near 1 and any int32 exponent."""
    limit = 2 * x.dtype.format.bias
    field = exponent.maximum(-limit).minimum(limit) + limit
    return scale_biased(x, field.cast(unsigned_bits(x).dtype))


@expansion
def ldexp(x: UOp, n: UOp) -> UOp:
    mantissa, exponent = normalize(abs(x))
    magnitude = scale(mantissa, exponent + n.maximum(-(2**16)).minimum(2**16))
    return is_finite_nonzero(x).where(flip_sign(magnitude, x), x)


@expansion
def ilogb(x: UOp) -> UOp:
    exponent = is_finite_nonzero(x).where(normalize(abs(x))[1], i32.min)
    return isinf(x).where(i32.max, exponent)


@expansion
def logb(x: UOp) -> UOp:
    exponent = normalize(abs(x))[1].cast(x.dtype)
    return x.eq(0).where(-inf, is_finite(x).where(exponent, abs(x)))


@expansion
def isnan(x: UOp) -> UOp:
    return x.ne(x)


@expansion
def isinf(x: UOp) -> UOp:
    return abs(x).eq(inf)


@expansion
def signbit(x: UOp) -> UOp:
    return is_negative(x).cast(i32)


@expansion
def nextafter(x: UOp, toward: UOp) -> UOp:
    word = bits(x)
    moved = (x.lt(toward) ^ is_negative(x)).where(word + 1, word - 1).bitcast(x.dtype)
    least = word.const_like(1).bitcast(x.dtype)
    moved = x.eq(0).where(flip_sign(least, toward), moved)
    return isnan(x).where(x, (x.eq(toward) | isnan(toward)).where(toward, moved))


@expansion
def fdim(x: UOp, y: UOp) -> UOp:
    return x.le(y).where(0.0, subtract(x, y))


@expansion
def saturatef(x: UOp) -> UOp:
    return x.gt(0).where(x.minimum(1), 0.0)


@expansion
def double2hiint(x: UOp) -> UOp:
    return (bits(x) >> 32).cast(i32)


@expansion
def double2loint(x: UOp) -> UOp:
    return bits(x).cast(i32)


@expansion
def hiloint2double(high: UOp, low: UOp) -> UOp:
    return (high.cast(i64) << 32 | low.cast(u32).cast(i64)).bitcast(fp64)


@expansion
def rcp64h(x: UOp) -> UOp:
    """Return a reciprocal that reads and gives only the high 32 bits."""
    high = -1 << 32
    return (bits(reciprocal((bits(x) & high).bitcast(fp64))) & high).bitcast(fp64)
