"""Double-word (double-double) arithmetic: twice a float's precision, as the sum of two floats.

In fp32, `two_sum(1.0, 1e-10)` is `DoubleWord(1.0, 1e-10)`: the rounded result, and its error.
"""

from __future__ import annotations

import dataclasses
from fractions import Fraction

from blockdsl.ir.uop import Operand, UOp
from blockdsl.libm.floats import add, multiply, split_constant, subtract


@dataclasses.dataclass(frozen=True)
class DoubleWord:
    """The number high + low. low is within a few ulp of high, or junk if high is not finite."""

    high: UOp
    low: UOp

    @classmethod
    def of(cls, x: UOp) -> DoubleWord:
        return cls(x, x.const_like(0))

    @classmethod
    def constant(cls, value: Fraction, like: UOp) -> DoubleWord:
        return cls(*map(like.const_like, split_constant(value, like.dtype)))

    def __neg__(self) -> DoubleWord:
        return DoubleWord(-self.high, -self.low)

    def __add__(self, other: DoubleWord) -> DoubleWord:
        total = two_sum(self.high, other.high)
        return fast_two_sum(total.high, total.low + (self.low + other.low))

    def __mul__(self, other: DoubleWord | UOp) -> DoubleWord:
        high = other.high if isinstance(other, DoubleWord) else other
        product = two_product(self.high, high)
        low = self.low.mulacc(high, product.low)
        if isinstance(other, DoubleWord):
            low = self.high.mulacc(other.low, low)
        return DoubleWord(product.high, low)

    def where(self, condition: UOp, otherwise: DoubleWord) -> DoubleWord:
        return DoubleWord(
            condition.where(self.high, otherwise.high), condition.where(self.low, otherwise.low)
        )

    def rounded(self) -> UOp:
        return add(self.high, self.low)


def two_sum(a: UOp, b: Operand) -> DoubleWord:
    """Return the rounded sum and its exact error (the 2Sum algorithm)."""
    total = add(a, b)
    from_b = subtract(total, a)
    return DoubleWord(total, add(subtract(a, subtract(total, from_b)), add(-from_b, b)))


def fast_two_sum(larger: UOp, smaller: UOp) -> DoubleWord:
    """Return `two_sum` in half the ops, if `larger` is 0 or has at least the other's exponent."""
    total = add(larger, smaller)
    return DoubleWord(total, subtract(smaller, subtract(total, larger)))


def two_product(a: UOp, b: Operand) -> DoubleWord:
    """Return the rounded product and its exact error, which an FMA gives."""
    product = multiply(a, b)
    return DoubleWord(product, a.mulacc(b, -product))
