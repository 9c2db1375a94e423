"""What each ALU op computes, in NumPy: the reference for the interpreter and constant folding.

An array of a dtype is held in its `storage` type. For bf16, fp8 and pointers that is an unsigned
integer of the same width, so their bits survive a move and no extension dtype is needed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blockdsl.ir import dtypes
from blockdsl.ir.declaration import OpKind
from blockdsl.ir.dtypes import DType
from blockdsl.ir.ops import Group, Op, Rounding

Array = NDArray[Any]
Scalar = bool | int | float

_NUMPY_FLOATS = (dtypes.fp16, dtypes.fp32, dtypes.fp64)
_SPLITTER = 2.0**27 + 1  # cuts a float64 into two halves whose products are exact


@functools.cache
def storage(dtype: DType) -> np.dtype[Any]:
    """Return the NumPy dtype that holds elements of `dtype`."""
    if dtype is dtypes.u1:
        return np.dtype(bool)
    letter = "f" if dtype in _NUMPY_FLOATS else "i" if dtype.is_int_signed() else "u"
    return np.dtype(f"{letter}{dtype.itemsize}")


@functools.cache
def _fp8_values(dtype: DType) -> Array:
    """Return the number that each of the 256 codes stands for."""
    form, code = dtype.format, np.arange(128)
    exponent, mantissa = code >> form.mantissa, code & ((1 << form.mantissa) - 1)
    significand = np.where(exponent > 0, mantissa + (1 << form.mantissa), mantissa)
    size = significand * 2.0 ** (np.maximum(exponent, 1) - form.bias - form.mantissa)
    if form.specials == "ieee":
        top = exponent == (1 << form.exponent) - 1
        size[top] = np.where(mantissa[top] == 0, np.inf, np.nan)
    if form.specials == "fn":
        size[127] = np.nan
    values = np.concatenate([size, -size])
    if form.specials == "fnuz":
        values[128] = np.nan
    return values


def decode(stored: Array, dtype: DType) -> Array:
    """Convert stored floats of any type to float64."""
    if dtype is dtypes.bf16:
        stored = np.asarray(stored.astype(np.uint32) << np.uint32(16)).view(np.float32)
    elif dtype.is_fp8():
        return np.asarray(_fp8_values(dtype)[stored])
    return stored.astype(np.float64)


def encode(exact: Array, dtype: DType, rounding: Rounding | None = None) -> Array:
    """Round float64 values once to a float type, and return them as they are stored."""
    if dtype in _NUMPY_FLOATS and rounding is not Rounding.ZERO:
        return np.asarray(exact).astype(storage(dtype))
    form = dtype.format
    step = np.maximum(np.frexp(exact)[1] - 1, 1 - form.bias) - form.mantissa
    to_integer = np.trunc if rounding is Rounding.ZERO else np.rint
    value = np.asarray(np.ldexp(to_integer(np.ldexp(exact, -step)), step))
    limited = np.clip(value, -form.largest, form.largest)
    if dtype.is_fp8():
        return _fp8_code(limited, dtype)
    if rounding is Rounding.ZERO:
        value = np.where(np.isinf(exact), exact, limited)
    if dtype is dtypes.bf16:
        return np.asarray(value.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return value.astype(storage(dtype))


def _fp8_code(value: Array, dtype: DType) -> Array:
    """Return the code of each value, which must be NaN or exact in `dtype`."""
    form, values = dtype.format, _fp8_values(dtype)[:128]
    finite = values[values <= form.largest]
    code = np.searchsorted(finite, np.fmin(np.abs(value), form.largest))
    negative = np.signbit(value) & ~np.isnan(value)
    if form.specials == "fnuz":
        code = np.where(np.isnan(value), 128, code | (negative & (code != 0)) << 7)
    else:
        code = np.where(np.isnan(value) & (form.specials != "none"), 127, code | negative << 7)
    return np.asarray(code, np.uint8)


def _to_odd(nearest: Array, error: Array) -> Array:
    """Re-round `nearest` (off by `error`) to an odd mantissa: then a second rounding is exact."""
    even = np.asarray(nearest).view(np.int64) & 1 == 0
    adjust = even & (error != 0) & np.isfinite(error)
    return np.where(adjust, np.nextafter(nearest, np.copysign(np.inf, error)), nearest)


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """Return the rounded sum, and its error."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _mulacc(a: Array, b: Array, c: Array, dtype: DType) -> Array:
    """Return a * b + c in float64, such that rounding it to `dtype` rounds once."""
    if dtype is not dtypes.fp64:
        return _to_odd(*_two_sum(a * b, c))  # the product of narrower floats is exact
    # Scaled to near 1, Dekker's product and the sum below neither overflow nor underflow.
    (a1, a_power), (b1, b_power), (c1, c_power) = np.frexp(a), np.frexp(b), np.frexp(c)
    gap = c_power - (a_power + b_power)
    c1 = np.ldexp(c1, np.clip(gap, -200, 200))
    a_high, b_high = (x * _SPLITTER - (x * _SPLITTER - x) for x in (a1, b1))
    a_low, b_low, product = a1 - a_high, b1 - b_high, a1 * b1
    tail = a_low * b_low - (((product - a_high * b_high) - a_low * b_high) - a_high * b_low)
    head, error = _two_sum(product, c1)
    total, error = _two_sum(head, _to_odd(*_two_sum(error, tail)))
    power = a_power + b_power
    result = np.ldexp(total, power)
    # A subnormal result rounds again: it goes the way of the error if that meets a tie.
    lost = total - np.ldexp(result, -power)
    tie = (np.abs(lost) == np.ldexp(1.0, -1075 - power)) & (lost * error > 0)
    result = np.where(tie, np.nextafter(result, np.copysign(np.inf, error)), result)
    result = np.where((gap > 200) & (c != 0), c, result)
    finite = np.isfinite(a) & np.isfinite(b)
    special = np.where(finite & ~np.isfinite(c), c, a * b + c)
    return np.where(finite & np.isfinite(c) & (a != 0) & (b != 0), result, special)


def cast(x: Array, source: DType, target: DType, rounding: Rounding | None = None) -> Array:
    """Convert values as `Op.CAST` does."""
    if source.is_floating():
        x = decode(x, source)
    if target is dtypes.u1:
        return np.asarray(x != 0)
    if target.is_floating():
        if source.is_int() and source.bits == 64 and target is not dtypes.fp64:
            low = x & x.dtype.type(0xFFFFFFFF)
            x = _to_odd(*_two_sum((x - low).astype(np.float64), low.astype(np.float64)))
        return encode(x.astype(np.float64), target, rounding)
    if not source.is_floating():
        return x.astype(storage(target))
    over = x >= float(target.max)
    inside = np.where(over | np.isnan(x), 0, np.maximum(x, float(target.min)))
    return np.where(over, storage(target).type(target.max), inside.astype(storage(target)))


def _remainder(a: Array, b: Array) -> Array:
    return np.where(b == 0, a, np.fmod(a, b))


def _quotient(a: Array, b: Array) -> Array:
    return np.asarray((a - _remainder(a, b)) // b)


def _multiply_high(a: Array, b: Array) -> Array:
    bits = a.dtype.itemsize * 8
    return np.asarray(a.astype(object) * b.astype(object) >> bits, a.dtype)


_FUNCTIONS: dict[OpKind, Callable[..., Any]] = {
    Op.NEG: np.negative,
    Op.ABS: np.abs,
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.MULHI: _multiply_high,
    Op.FDIV: np.divide,
    Op.IDIV: _quotient,
    Op.MOD: _remainder,
    Op.MAX: np.fmax,
    Op.MIN: np.fmin,
    Op.SHL: np.left_shift,  # NumPy shifts all bits out for a negative or oversized count
    Op.SHR: np.right_shift,
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
    Op.CMPLT: np.less,
    Op.CMPLE: np.less_equal,
    Op.CMPEQ: np.equal,
    Op.CMPNE: np.not_equal,
    Op.FLOOR: np.floor,
    Op.CEIL: np.ceil,
    Op.TRUNC: np.trunc,
    Op.RINT: np.rint,
    Op.SQRT: np.sqrt,
    Op.RSQRT: lambda x: 1 / np.sqrt(x),
    Op.EXP2: np.exp2,
    Op.LOG2: np.log2,
}


def evaluate(op: OpKind, dtype: DType, operand: DType, values: Sequence[Array], arg: Any) -> Array:
    """Compute one ALU op, whose result has `dtype` and whose last source has the type `operand`.

    Overflow and NaN are ordinary here: call it under `np.errstate(all="ignore")`.
    """
    if op is Op.WHERE:
        return np.where(values[0], values[1], values[2])
    if op is Op.CAST:
        return cast(values[0], operand, dtype, arg)
    if op is Op.BITCAST:
        return values[0].view(storage(dtype))
    if not operand.is_floating():
        return np.asarray(_FUNCTIONS[op](*values))
    # float64 has over twice the bits of any narrower type, so one more rounding changes nothing.
    wide = [decode(value, operand) for value in values]
    if op is Op.MULACC:
        return encode(_mulacc(wide[0], wide[1], wide[2], dtype), dtype)
    result = np.asarray((np.fmod if op is Op.MOD else _FUNCTIONS[op])(*wide))
    return result if op in Group.COMPARISON else encode(result, dtype)


def from_scalar(value: Scalar, dtype: DType) -> Array:
    """Return a constant as a stored array of no dimensions."""
    if dtype.is_floating():
        with np.errstate(all="ignore"):
            if dtype.is_fp8():  # a constant may be a value that casts saturate short of
                codes = np.flatnonzero(_fp8_values(dtype) == value)
                if len(codes) == 1:
                    return np.asarray(codes[0], np.uint8)
            return encode(np.asarray(value, np.float64), dtype)
    return np.asarray(value, storage(dtype))


def to_scalar(stored: Array, dtype: DType) -> Scalar:
    """Return one stored element as a Python number."""
    value: Scalar = (decode(stored, dtype) if dtype.is_floating() else stored).item()
    return value


def bits_of(value: Scalar, dtype: DType) -> int:
    """Return the bit pattern of a constant, as an unsigned integer."""
    return int(from_scalar(value, dtype).view(f"u{dtype.itemsize}"))


def fit(value: Scalar, dtype: DType) -> Scalar:
    """Return the value that `dtype` holds for a Python number: floats round and integers wrap."""
    if dtype is dtypes.fp64:
        return float(value)
    if dtype.is_floating():
        return to_scalar(from_scalar(value, dtype), dtype)
    if dtype is dtypes.u1:
        return bool(value)
    return (int(value) - dtype.min) % (1 << dtype.bits) + dtype.min
