"""Floating-point arithmetic and conversions, with the 8-bit formats of each chip.

Results are correctly rounded, also where the hardware may be off by an ulp. What the bare
instructions (`llvm.amdgcn.exp2`, `rcp`, ...) do to subnormals is kept: they flush them.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from blockdsl.sim import floats
from blockdsl.sim.amdgpu.chips import Chip
from blockdsl.sim.amdgpu.decoder import Call, Decoder, Value, instruction, intrinsic
from blockdsl.sim.amdgpu.integers import cast_operands, signed, two_operands, wrapped
from blockdsl.sim.amdgpu.syntax import BOOL, I8, I32, Cursor, Scalar
from blockdsl.sim.amdgpu.vectors import reinterpret
from blockdsl.sim.floats import F32, Format
from blockdsl.sim.lanes import Array

Function = Callable[..., Any]


def _median(a: Array, b: Array, c: Array) -> Array:
    """With a NaN among its operands, `v_med3` gives the least of the others."""
    middle = np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
    return np.where(middle != middle, np.fmin(np.fmin(a, b), c), middle)


# Of NumPy floats of any width. Going through float64 and rounding again is exact for all of these.
_EXACT: dict[str, Function] = {
    "fadd": operator.add,
    "fsub": operator.sub,
    "fmul": operator.mul,
    "fdiv": operator.truediv,
    "frem": np.fmod,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "rint": np.rint,
    "nearbyint": np.rint,
    "roundeven": np.rint,
    "maxnum": np.fmax,
    "minnum": np.fmin,
    "maximumnum": np.fmax,
    "minimumnum": np.fmin,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "canonicalize": np.positive,
    "amdgcn.fmed3": _median,
}
_OF_FLOAT64: dict[str, Function] = {
    "exp": np.exp,
    "exp2": np.exp2,
    "log": np.log,
    "log2": np.log2,
    "amdgcn.exp2": np.exp2,
    "amdgcn.log": np.log2,
    "amdgcn.rcp": np.reciprocal,
    "amdgcn.sqrt": np.sqrt,
    "amdgcn.rsq": lambda x: 1 / np.sqrt(x),
}
_ORDERED: dict[str, Function] = {
    **{name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")},
    "ne": lambda a, b: (a < b) | (a > b),
}


def _format(scalar: Scalar) -> Format:
    if scalar.format is None:
        raise ValueError("an operand is no float")
    return scalar.format


def _reader(scalar: Scalar) -> Callable[[Array], Array]:
    """From bits to NumPy floats of the same values."""
    format = _format(scalar)
    native = np.dtype(f"f{format.size}")
    return (lambda bits: bits.view(native)) if format.size > 2 else format.decode


def float_function(name: str, scalar: Scalar) -> Function:
    """An op of the table, from bits to bits."""
    format, function, read = _format(scalar), _EXACT[name], _reader(scalar)
    if format.size == 2:
        return lambda *bits: format.encode(function(*map(read, bits)))
    return lambda *bits: function(*map(read, bits)).view(format.bits)


@instruction("fadd", "fsub", "fmul", "fdiv", "frem")
def arithmetic(decoder: Decoder, opcode: str, cursor: Cursor) -> Value:
    cursor.flags()
    a, b = two_operands(decoder, cursor)
    return decoder.elementwise(a.type, float_function(opcode, a.type[0]), a, b)


@intrinsic(*(name for name in _EXACT if name not in ("fadd", "fsub", "fmul", "fdiv", "frem")))
def exact_intrinsic(decoder: Decoder, call: Call) -> Value:
    function = float_function(call.name.rpartition(".")[0], call.type[0])
    return decoder.elementwise(call.type, function, *call.args)


@intrinsic(*_OF_FLOAT64)
def transcendental(decoder: Decoder, call: Call) -> Value:
    format, function = _format(call.type[0]), _OF_FLOAT64[call.name.rpartition(".")[0]]
    flush = format.flush if call.name.startswith("amdgcn") and format is F32 else np.asarray
    return decoder.elementwise(
        call.type, lambda x: flush(format.encode(function(format.decode(flush(x))))), *call.args
    )


@intrinsic("fma", "fmuladd")
def multiply_add(decoder: Decoder, call: Call) -> Value:
    format = _format(call.type[0])

    def fused(*bits: Array) -> Array:
        a, b, c = map(format.decode, bits)
        if format.size == 8:
            return format.encode(floats.fused(a, b, c))
        return format.encode(*floats.two_sum(a * b, c))

    return decoder.elementwise(call.type, fused, *call.args)


@intrinsic("ldexp")
def scale(decoder: Decoder, call: Call) -> Value:
    format, bits = _format(call.type[0]), call.args[1].type[0].bits
    return decoder.elementwise(
        call.type,
        lambda x, n: format.encode(np.ldexp(format.decode(x), signed(n, bits))),
        *call.args,
    )


@instruction("fneg")
def negate(decoder: Decoder, opcode: str, cursor: Cursor) -> Value:
    cursor.flags()
    value = decoder.typed(cursor)
    sign = _format(value.type[0]).sign
    return decoder.elementwise(value.type, lambda x: x ^ sign, value)


@intrinsic("fabs", "copysign")
def set_sign(decoder: Decoder, call: Call) -> Value:
    sign = _format(call.type[0]).sign
    return decoder.elementwise(call.type, lambda x, of=0: x & ~sign | of & sign, *call.args)


@instruction("fcmp")
def compare(decoder: Decoder, opcode: str, cursor: Cursor) -> Value:
    predicate = cursor.flags()[-1]
    a, b = two_operands(decoder, cursor)
    read = _reader(a.type[0])

    def holds(*bits: Array) -> Any:
        x, y = map(read, bits)
        if predicate in ("ord", "uno"):
            return ((x != x) | (y != y)) == (predicate == "uno")
        ordered = _ORDERED[predicate[1:]](x, y)
        return ordered if predicate[0] == "o" else ordered | (x != x) | (y != y)

    return decoder.elementwise((BOOL,) * len(a.type), holds, a, b)


@intrinsic("is.fpclass", "amdgcn.class")
def classify(decoder: Decoder, call: Call) -> Value:
    """The mask's bits: two NaNs, then -inf, -normal, -subnormal, -0, and the same mirrored."""
    format, mask = _format(call.args[0].type[0]), decoder.immediate(call.args[1])

    def belongs(bits: Array) -> Any:
        x = np.abs(format.decode(bits))
        size = (x > 0).astype(int) + (x >= 2.0**format.lowest_exponent) + np.isinf(x)
        quiet = (bits >> format.fraction_bits - 1 & 1).astype(int)
        kind = np.where(x != x, quiet, np.where(bits & format.sign, 5 - size, 6 + size))
        return mask >> kind & 1 != 0

    return decoder.elementwise(call.type, belongs, call.args[0])


@instruction("fpext", "fptrunc")
def convert_float(decoder: Decoder, opcode: str, cursor: Cursor) -> Value:
    _, value, type = cast_operands(decoder, cursor)
    source, target = _format(value.type[0]), _format(type[0])
    return decoder.elementwise(type, lambda x: target.encode(source.decode(x)), value)


@instruction("sitofp", "uitofp")
def convert_integer(decoder: Decoder, opcode: str, cursor: Cursor) -> Value:
    _, value, type = cast_operands(decoder, cursor)
    bits, target = value.type[0].bits, _format(type[0])

    def convert(x: Array) -> Array:
        return target.encode(*floats.from_integer(signed(x, bits) if opcode == "sitofp" else x))

    return decoder.elementwise(type, convert, value)


def _to_integer(
    bits: Array, source: Format, target: Scalar, is_signed: bool
) -> tuple[Array, Array]:
    """The saturated result, and where the value did not fit."""
    x = np.trunc(source.decode(bits))
    low = -(1 << target.bits - 1) if is_signed else 0
    wide, beyond = np.int64 if is_signed else np.uint64, low + (1 << target.bits)
    fits = (x >= float(low)) & (x < float(beyond))
    limit = np.where(x > 0, wide(beyond - 1), np.where(x < 0, wide(low), wide(0)))
    return wrapped(np.where(fits, x.astype(wide), limit), target), ~fits


@instruction("fptosi", "fptoui")
def truncate(decoder: Decoder, opcode: str, cursor: Cursor) -> Value:
    _, value, type = cast_operands(decoder, cursor)
    convert = functools.partial(
        _to_integer, source=_format(value.type[0]), target=type[0], is_signed=opcode == "fptosi"
    )
    return decoder.elementwise(type, lambda x: convert(x)[0], value, poison=lambda x: convert(x)[1])


@intrinsic("fptosi.sat", "fptoui.sat")
def saturate(decoder: Decoder, call: Call) -> Value:
    source, is_signed = _format(call.args[0].type[0]), call.name.startswith("fptosi")
    return decoder.elementwise(
        call.type, lambda x: _to_integer(x, source, call.type[0], is_signed)[0], *call.args
    )


class Float8(NamedTuple):
    """An OCP format, or a FNUZ one: its bias is one higher, and the code of -0 is its NaN."""

    format: Format
    fnuz: bool = False

    def decode(self, bits: Array) -> Array:
        values = self.format.decode(bits)
        return np.where(bits == 0x80, np.nan, values) if self.fnuz else values

    def encode(self, values: Array) -> Array:
        """As the hardware does by default: too large a value becomes NaN, or infinity."""
        bits = self.format.encode(values, saturate=self.fnuz)
        if not self.fnuz:
            return bits
        largest = self.format.largest
        overflow = (largest + 2 ** np.ceil(np.log2(largest))) / 2
        return np.where(np.abs(values) < overflow, bits * (bits != 0x80), np.uint8(0x80))


_OCP = {"fp8": Float8(floats.E4M3), "bf8": Float8(floats.E5M2)}
_FNUZ = {
    "fp8": Float8(Format(1, 3, -7, 240.0, None, has_infinity=False), fnuz=True),
    "bf8": Float8(Format(1, 2, -15, 57344.0, None, has_infinity=False), fnuz=True),
}
HAVE_FLOAT8 = "cdna3 cdna4 rdna4"


def float8(name: str, chip: Chip) -> Float8:
    """What "fp8" or "bf8" in an instruction's name means on a chip."""
    return (_FNUZ if chip.generation == "cdna3" else _OCP)[name]


@intrinsic("amdgcn.s.setreg")
def set_mode(decoder: Decoder, call: Call) -> None:
    """Only the mode's FP16_OVFL bit, which is taken to hold for the rest of the text."""
    if decoder.immediate(call.args[0]) != 23 << 6 | 1:
        raise ValueError("the simulator does not have this hardware register")
    decoder.clamps_overflow = bool(decoder.immediate(call.args[1]))


@intrinsic("amdgcn.cvt.pk.fp8.f32", "amdgcn.cvt.pk.bf8.f32", chips=HAVE_FLOAT8)
def pack_float8(decoder: Decoder, call: Call) -> Value:
    """Two floats replace the low or the high half of a word."""
    a, b, old, high = call.args
    kind, at = float8(call.name.split(".")[3], decoder.chip), 2 * decoder.immediate(high)
    pair = Value(a.type * 2, a.slots + b.slots)
    limit = kind.format.largest if decoder.clamps_overflow else np.inf

    def encode(bits: Array) -> Array:
        x = F32.decode(bits)
        return kind.encode(np.where(np.isinf(x), x, np.clip(x, -limit, limit)))

    codes = decoder.elementwise((I8, I8), encode, pair).slots
    kept = reinterpret(decoder, old, (I8,) * 4).slots
    return reinterpret(decoder, Value((I8,) * 4, kept[:at] + codes + kept[at + 2 :]), (I32,))


@intrinsic("amdgcn.cvt.f32.fp8", "amdgcn.cvt.f32.bf8", chips=HAVE_FLOAT8)
@intrinsic("amdgcn.cvt.pk.f32.fp8", "amdgcn.cvt.pk.f32.bf8", chips=HAVE_FLOAT8)
def unpack_float8(decoder: Decoder, call: Call) -> Value:
    """One byte of a word, or one half."""
    kind, count = float8(call.name[-3:], decoder.chip), len(call.type)
    at = count * decoder.immediate(call.args[1])
    codes = reinterpret(decoder, call.args[0], (I8,) * 4).slots[at : at + count]
    return decoder.elementwise(
        call.type, lambda x: F32.encode(kind.decode(x)), Value((I8,) * count, codes)
    )
