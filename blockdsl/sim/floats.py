"""Floating-point formats as bits, and arithmetic that rounds once, in any rounding mode.

A value that has yet to be rounded is a pair: the `nearest` float64, and a `rest` whose sign says on
which side of it the exact value lies. That is enough to round correctly to float64 or anything
narrower.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from blockdsl.forks import cached_property
from blockdsl.sim.lanes import UNSIGNED, Array, some


def _ties_away(x: Array) -> Array:
    rounded: Array = np.copysign(np.floor(np.abs(x) + 0.5), x)
    return rounded


# To the nearest even, towards zero, down, up, and to the nearest with ties away from zero.
ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
    "rna": _ties_away,
}


@dataclass(frozen=True, eq=False)
class Format:
    """A float format: the top `size` bytes of NumPy's float of `carrier` bytes, or else a table."""

    size: int
    fraction_bits: int
    lowest_exponent: int
    largest: float
    carrier: int | None
    has_infinity: bool = True

    @cached_property
    def bits(self) -> np.dtype[Any]:
        return UNSIGNED[self.size]

    @cached_property
    def sign(self) -> Any:
        return self.bits.type(1 << 8 * self.size - 1)

    @cached_property
    def _table(self) -> Array:
        exponent, fraction = np.divmod(np.arange(128), 1 << self.fraction_bits)
        significand = fraction / (1 << self.fraction_bits) + (exponent > 0)
        values = np.ldexp(significand, np.maximum(exponent, 1) - 1 + self.lowest_exponent)
        values[values > self.largest] = np.nan
        return np.concatenate([values, -values])

    def decode(self, bits: Array) -> Array:
        """Return the float64 values that `bits` encode."""
        if self.carrier is None:
            return self._table.take(bits)
        if self.carrier > self.size:
            bits = bits.astype(UNSIGNED[self.carrier]) << 8 * (self.carrier - self.size)
        return bits.view(f"f{self.carrier}").astype(np.float64, copy=False)

    def flush(self, bits: Array) -> Array:
        """Flush subnormals to zeros of the same sign."""
        smallest_normal = self.bits.type(1 << self.fraction_bits)
        return np.where(bits & ~self.sign < smallest_normal, bits & self.sign, bits)

    def canonical(self, values: Array) -> Array:
        """Return the bits of NumPy floats of this format. Below float64, each NaN is 0x7F...F."""
        return self._with_one_nan(values.view(self.bits), values)

    def _with_one_nan(self, bits: Array, values: Array) -> Array:
        nan = values != values
        return np.where(nan, ~self.sign, bits) if self.size < 8 and some(nan) else bits

    def encode(
        self, nearest: Array, rest: Array | None = None, mode: str = "rn", saturate: bool = False
    ) -> Array:
        """Round to this format. With `saturate`, infinity becomes the largest finite value."""
        bits: Array
        if self.size == 8:
            bits = (nearest if rest is None else _direct(nearest, rest, mode)).view(self.bits)
            return bits
        value = nearest if rest is None else _round_to_odd(nearest, rest)
        if self not in (F16, F32) or mode != "rn" or saturate:  # else NumPy's cast rounds
            value = self._round(value, mode, saturate)
        if self.carrier is None:
            positive = self._table[:128]
            code = np.searchsorted(positive[positive <= self.largest], np.abs(value))
            bits = (code + 128 * np.signbit(value)).astype(self.bits)
        elif self.carrier == self.size:
            return self.canonical(value.astype(f"f{self.size}"))
        else:
            carried = value.astype(f"f{self.carrier}").view(UNSIGNED[self.carrier])
            bits = (carried >> 8 * (self.carrier - self.size)).astype(self.bits)
        return self._with_one_nan(bits, value)

    def _round(self, value: Array, mode: str, saturate: bool) -> Array:
        unit = np.maximum(np.frexp(value)[1] - 1, self.lowest_exponent) - self.fraction_bits
        rounded: Array = np.ldexp(ROUNDINGS[mode](np.ldexp(value, -unit)), unit)
        overflow = np.abs(rounded) > self.largest
        if not some(overflow):
            return rounded
        inward = {"rz": True, "rm": value > 0, "rp": value < 0}.get(mode, False)
        stays_finite = (np.isfinite(value) & inward) | saturate
        beyond = np.where(stays_finite, self.largest, np.inf if self.has_infinity else np.nan)
        return np.where(overflow, np.copysign(beyond, value), rounded)


F64 = Format(8, 52, -1022, float(np.finfo("f8").max), 8)
F32 = Format(4, 23, -126, float(np.finfo("f4").max), 4)
TF32 = Format(4, 10, -126, (2 - 2.0**-10) * 2.0**127, 4)
F16 = Format(2, 10, -14, 65504.0, 2)
BF16 = Format(2, 7, -126, (2 - 2.0**-7) * 2.0**127, 4)
E5M2 = Format(1, 2, -14, 57344.0, 2)
E4M3 = Format(1, 3, -6, 448.0, None, has_infinity=False)


def decode_tf32(bits: Array) -> Array:
    """Decode a float32 as a tensor core does, ignoring the bits that tf32 lacks."""
    dropped = F32.fraction_bits - TF32.fraction_bits
    return F32.decode(bits >> dropped << dropped)


def _round_to_odd(nearest: Array, rest: Array) -> Array:
    """Give an inexact value an odd last bit, so that a second rounding is still correct."""
    inexact = np.abs(rest) > 0  # false for the NaN that comes with an infinity
    if not some(inexact):
        return nearest
    too_large = inexact & (np.signbit(rest) != np.signbit(nearest))
    odd: Array = (nearest.view(np.int64) - too_large) | inexact
    return odd.view(np.float64)


def _direct(nearest: Array, rest: Array, mode: str) -> Array:
    """Round to float64 in a directed mode: towards zero, down or up."""
    down = (rest < 0) & ((mode == "rm") | (mode == "rz") & (nearest > 0))
    up = (rest > 0) & ((mode == "rp") | (mode == "rz") & (nearest < 0))
    return np.where(down | up, np.nextafter(nearest, np.where(up, np.inf, -np.inf)), nearest)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """Return a + b exactly, as `nearest` and `rest` (Knuth's TwoSum)."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def from_integer(values: Array) -> tuple[Array, Array | None]:
    """Return integers as `nearest` and `rest`."""
    if values.itemsize < 8:
        return values.astype(np.float64), None
    low = values & values.dtype.type(0xFFFFFFFF)
    return two_sum((values - low).astype(np.float64), low.astype(np.float64))


def to_integer(whole: Array, bits: int, is_signed: bool) -> tuple[Array, Array]:
    """Convert whole float64s to integers that saturate at `bits`, with 0 for NaN.

    Return them in 64 bits, with a mask of those that did not fit.
    """
    low = -(1 << bits - 1) if is_signed else 0
    wide, beyond = np.int64 if is_signed else np.uint64, low + (1 << bits)
    fits = (whole >= float(low)) & (whole < float(beyond))
    limit = np.where(whole > 0, wide(beyond - 1), np.where(whole < 0, wide(low), wide(0)))
    return np.where(fits, whole.astype(wide), limit), ~fits


def exactly(
    function: Callable[..., Fraction], estimate: Array, *operands: Array
) -> tuple[Array, Array]:
    """Return `nearest` and `rest` of a rational function of float64s, a lane at a time.

    `estimate` is the result where an operand is not finite, and gives an exact zero its sign.
    """
    nearest, *columns = (x.copy() for x in np.broadcast_arrays(estimate, *operands))
    rest = np.zeros(len(nearest))
    for lane in np.flatnonzero(np.isfinite(columns).all(axis=0)):
        try:
            exact = function(*(Fraction(float(x[lane])) for x in columns))
        except ZeroDivisionError:
            continue
        try:
            near = float(exact)
            rest[lane] = (exact > near) - (exact < near)
        except OverflowError:
            near = math.inf if exact > 0 else -math.inf
            rest[lane] = -near
        if exact:
            nearest[lane] = near
    return nearest, rest


def fused(a: Array, b: Array, c: Array) -> Array:
    """Return a * b + c in float64, rounded once to nearest (Boldo and Melquiond's FMA)."""
    a, b, c = np.broadcast_arrays(a, b, c)
    product = a * b
    (a_high, a_low), (b_high, b_low) = _split(a), _split(b)
    error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total, rest = two_sum(c, product)
    tail = _round_to_odd(*two_sum(rest, error))
    plain = np.where(np.isinf(c) & np.isfinite(a) & np.isfinite(b), c, total)
    result = np.where(np.abs(tail) > 0, total + tail, plain)
    # The error terms are exact only well away from overflow and underflow.
    size = np.abs(product)
    risky = (size < 2.0**-900) & (a != 0) & (b != 0)
    risky |= np.maximum(np.maximum(np.abs(a), np.abs(b)), np.maximum(size, np.abs(c))) > 2.0**990
    if some(risky):
        result[risky] = exactly(
            lambda x, y, z: x * y + z, plain[risky], a[risky], b[risky], c[risky]
        )[0]
    return result


def _split(x: Array) -> tuple[Array, Array]:
    """Split `x` into two halves of 26 bits, whose products are exact (Veltkamp)."""
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high
