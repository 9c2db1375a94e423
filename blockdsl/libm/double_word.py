"""Numbers of twice a float's precision, held as the sum of two floats.

In fp32, `exact_sum(1.0, 1e-10)` is `Pair(1.0, 1e-10)`: the rounded result, and what rounding lost.
"""

from __future__ import annotations

import dataclasses
from fractions import Fraction

from blockdsl.ir.uop import Operand, UOp
from blockdsl.libm.floats import add, multiply, parts, subtract


@dataclasses.dataclass(frozen=True)
class Pair:
    """high + low, where low is within a few ulp of high. If high is not finite, low is junk."""

    high: UOp
    low: UOp

    @classmethod
    def of(cls, x: UOp) -> Pair:
        return cls(x, x.const_like(0))

    @classmethod
    def constant(cls, value: Fraction, like: UOp) -> Pair:
        return cls(*map(like.const_like, parts(value, like.dtype)))

    def __neg__(self) -> Pair:
        return Pair(-self.high, -self.low)

    def __add__(self, other: Pair) -> Pair:
        total = exact_sum(self.high, other.high)
        return ordered_sum(total.high, total.low + (self.low + other.low))

    def __mul__(self, other: Pair | UOp) -> Pair:
        high = other.high if isinstance(other, Pair) else other
        product = exact_product(self.high, high)
        low = self.low.mulacc(high, product.low)
        if isinstance(other, Pair):
            low = self.high.mulacc(other.low, low)
        return Pair(product.high, low)

    def where(self, condition: UOp, otherwise: Pair) -> Pair:
        return Pair(
            condition.where(self.high, otherwise.high), condition.where(self.low, otherwise.low)
        )

    def rounded(self) -> UOp:
        return add(self.high, self.low)


def exact_sum(a: UOp, b: Operand) -> Pair:
    total = add(a, b)
    from_b = subtract(total, a)
    return Pair(total, add(subtract(a, subtract(total, from_b)), add(-from_b, b)))


def ordered_sum(larger: UOp, smaller: UOp) -> Pair:
    """`exact_sum` in half the ops, if `larger` is zero or has at least the other's exponent."""
    total = add(larger, smaller)
    return Pair(total, subtract(smaller, subtract(total, larger)))


def exact_product(a: UOp, b: Operand) -> Pair:
    product = multiply(a, b)
    return Pair(product, a.mulacc(b, -product))
