"""Floating-point arithmetic and conversions, from 16 bits up.

Results are correctly rounded, even where the hardware may be off by an ulp. The raw hardware
instructions (`llvm.amdgcn.exp2`, `rcp`, ...) flush subnormals, here as on a GPU.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from blockdsl.sim import floats
from blockdsl.sim.amdgpu.decoder import Call, Decoder, Value, instruction, intrinsic
from blockdsl.sim.amdgpu.integers import cast_operands, signed, two_operands, wrapped
from blockdsl.sim.amdgpu.syntax import BOOL, Cursor, Scalar
from blockdsl.sim.floats import F32, Format
from blockdsl.sim.lanes import Array

Function = Callable[..., Any]


def _median(a: Array, b: Array, c: Array) -> Array:
    """Return the median as `v_med3` does: with a NaN operand, the least of the others."""
    middle = np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
    return np.where(middle != middle, np.fmin(np.fmin(a, b), c), middle)


# These work on NumPy floats of any width. For all of them, computing in float64 and rounding again
# gives the correctly rounded result.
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
    """Return a function from bits to NumPy floats of the same values."""
    format = _format(scalar)
    native = np.dtype(f"f{format.size}")
    return (lambda bits: bits.view(native)) if format.size > 2 else format.decode


def float_function(name: str, scalar: Scalar) -> Function:
    """Return an op of `_EXACT` as a function from bits to bits."""
    format, function, read = _format(scalar), _EXACT[name], _reader(scalar)
    if format.size == 2:
        return lambda *bits: format.encode(function(*map(read, bits)))
    return lambda *bits: function(*map(read, bits)).view(format.bits)


@instruction("fadd", "fsub", "fmul", "fdiv", "frem")
def arithmetic(decoder: Decoder, opcode: str, cursor: Cursor) -> Value:
    cursor.flags()
    a, b = two_operands(decoder, cursor)
    return decoder.elementwise(a.type, float_function(opcode, a.type[0]), a, b)


@intrinsic("vector.reduce.fadd")
def sum_of_elements(decoder: Decoder, call: Call) -> Value:
    """Decode a sum that adds a vector's elements to the first operand, in their order."""
    (total, vector), add = call.args, float_function("fadd", call.type[0])
    for slot in vector.slots:
        total = decoder.elementwise(call.type, add, total, Value(call.type, (slot,)))
    return total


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
    """Test floats against a mask of classes.

    Its bits are: two kinds of NaN, then -inf, -normal, -subnormal and -0, then those mirrored.
    """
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
    """Return the saturated result, and a mask of the values that did not fit."""
    wide, misfits = floats.to_integer(np.trunc(source.decode(bits)), target.bits, is_signed)
    return wrapped(wide, target), misfits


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
