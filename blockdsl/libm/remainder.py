"""Exact remainders of floats, without a loop.

If the quotient fits a mantissa, one MULACC gives the remainder. If not, take the mantissas as
integers, x = X * 2**(e + d) and y = Y * 2**e, and find X * 2**d % Y by repeated squaring.
"""

from __future__ import annotations

from math import nan

from blockdsl.ir.ops import Op
from blockdsl.ir.uop import UOp
from blockdsl.libm.double_word import two_product
from blockdsl.libm.floats import (
    add,
    copysign,
    divide,
    flip_sign,
    is_finite,
    normalize,
    reciprocal,
    rounding_constant,
    scale,
    subtract,
)
from blockdsl.libm.registry import expansion
from blockdsl.libm.unlikely_branch import where_unlikely


def _remainder_by_squaring(dividend: UOp, divisor: UOp) -> UOp:
    """Return the remainder of two positive floats, the first no smaller than the second."""
    dtype = dividend.dtype
    one = 2.0**dtype.format.mantissa
    mantissa, dividend_exponent = normalize(dividend, one)
    modulus, exponent = normalize(divisor, one)
    inverse = reciprocal(modulus)

    def balanced(value: UOp) -> UOp:
        """Return the residue nearest to zero, so that a product of two residues can be exact."""
        quotient = subtract(
            value.mulacc(inverse, rounding_constant(dtype)), rounding_constant(dtype)
        )
        return (-quotient).mulacc(modulus, value)

    def product(a: UOp, b: UOp) -> UOp:
        whole = two_product(a, b)
        return add(balanced(whole.high), whole.low)

    gap = dividend_exponent - exponent
    squarings = dtype.format.exponent - 4  # the rest of the gap is at most 17
    power = scale(modulus.const_like(1), gap >> squarings)
    for bit in reversed(range(squarings)):
        power = product(power, power)
        power = balanced((gap & 1 << bit).ne(0).where(power * 2, power))
    residue = balanced(product(power, balanced(mantissa)))
    residue = scale(residue.lt(0).where(residue + modulus, residue), exponent)
    return (is_finite(dividend) & divisor.gt(0)).where(residue, nan)


@expansion
def fmod(x: UOp, y: UOp) -> UOp:
    dividend, divisor = abs(x), abs(y)
    quotient = divide(dividend, divisor).alu(Op.TRUNC)  # may be one too many
    rest = (-quotient).mulacc(divisor, dividend)
    rest = dividend.lt(divisor).where(dividend, rest.lt(0).where(rest + divisor, rest))
    far = quotient.ge(2.0**x.dtype.format.mantissa)
    return copysign(where_unlikely(far, _remainder_by_squaring(dividend, divisor), rest), x)


@expansion
def remainder(x: UOp, y: UOp) -> UOp:
    divisor = abs(y)
    rest = fmod(abs(x), divisor * 2)  # so the quotient is even, and a tie goes to it
    lower = subtract(rest, divisor)
    lower = (lower * 2).ge(divisor).where(subtract(lower, divisor), lower)
    return flip_sign((rest * 2).gt(divisor).where(lower, rest), x)
