"""The reference arithmetic, against ml_dtypes and exact rational numbers."""

import math
import operator
import random
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from blockdsl.ir import dtypes, numerics
from blockdsl.ir.dtypes import FLOATS, INTS, bf16, fp16, fp32, fp64, i64, u64
from blockdsl.ir.ops import Op, Rounding

PEERS = {
    bf16: ml_dtypes.bfloat16,
    dtypes.fp8e4nv: ml_dtypes.float8_e4m3fn,
    dtypes.fp8e5: ml_dtypes.float8_e5m2,
    dtypes.fp8e4b8: ml_dtypes.float8_e4m3fnuz,
    dtypes.fp8e5b16: ml_dtypes.float8_e5m2fnuz,
}


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


def rounded(exact, dtype, to_integer=round):
    """A rational number in a float type. Python's `round` goes to the even neighbour."""
    if exact == 0:
        return 0.0
    form, power = dtype.format, exact.numerator.bit_length() - exact.denominator.bit_length()
    power -= abs(exact) < Fraction(2) ** power
    step = Fraction(2) ** (max(power, 1 - form.bias) - form.mantissa)
    value = to_integer(exact / step) * step
    if abs(value) <= form.largest:
        return float(value)
    saturates = dtype.is_fp8() or to_integer is not round
    return (form.largest if saturates else math.inf) * (1 if value > 0 else -1)


def finite_floats(dtype, seed, count=300):
    """Stored values: arbitrary bits, and values near 1 with few bits set, which make ties."""
    rng = np.random.default_rng(seed)
    stored = np.frombuffer(rng.bytes(4 * count * dtype.itemsize), numerics.storage(dtype))
    stored = stored[np.isfinite(numerics.decode(stored, dtype))][:count]
    sparse = 1 + rng.choice([-1, 1], (3, count)) * 2.0 ** -rng.integers(
        1, dtype.format.mantissa + 3, (3, count)
    )
    ties = numerics.encode(sparse.prod(axis=0) * rng.choice([-1, 1, 2.0**-11], count), dtype)
    return np.concatenate([stored, ties])


def fractions(stored, dtype):
    return [Fraction(value) for value in numerics.decode(stored, dtype).tolist()]


@pytest.mark.parametrize("dtype", PEERS, ids=str)
def test_every_code_means_what_it_does_in_ml_dtypes(dtype):
    codes = np.arange(1 << dtype.bits, dtype=numerics.storage(dtype))
    values = codes.view(PEERS[dtype]).astype(np.float64)
    np.testing.assert_array_equal(numerics.decode(codes, dtype), values)
    finite = np.isfinite(values)
    np.testing.assert_array_equal(numerics.encode(values[finite], dtype), codes[finite])
    assert np.isnan(numerics.decode(numerics.encode(np.array([np.nan]), dtype), dtype))


@pytest.mark.parametrize("dtype", PEERS, ids=str)
def test_midpoints_round_as_in_ml_dtypes(dtype):
    values = numerics.decode(np.arange(1 << dtype.bits, dtype=numerics.storage(dtype)), dtype)
    values = np.unique(values[np.isfinite(values)])
    middles = ((values[1:] + values[:-1]) / 2).astype(np.float32)
    near = np.concatenate(
        [middles, *(np.nextafter(middles, np.float32(s * np.inf)) for s in (1, -1))]
    )
    expected = near.astype(PEERS[dtype]).view(numerics.storage(dtype))
    np.testing.assert_array_equal(numerics.cast(near, fp32, dtype), expected)


@pytest.mark.parametrize("target", FLOATS[:3] + FLOATS[4:], ids=str)
def test_narrowing_rounds_once(target):
    source = finite_floats(fp64, 0)
    for rounding, to_integer in ((None, round), (Rounding.ZERO, math.trunc)):
        found = numerics.decode(numerics.cast(source, fp64, target, rounding), target)
        assert found.tolist() == [rounded(x, target, to_integer) for x in fractions(source, fp64)]


@pytest.mark.parametrize("target", (bf16, fp32, fp64), ids=str)
@pytest.mark.parametrize("source", (i64, u64), ids=str)
def test_wide_integers_round_once(source, target):
    ties = [(1 << 62) + (odd << 61 - target.format.mantissa) for odd in (1, 3)]
    values = [x + nudge for x in ties for nudge in (-1, 0, 1)] + [source.min, source.max]
    found = numerics.cast(np.array(values, numerics.storage(source)), source, target)
    assert numerics.decode(found, target).tolist() == [rounded(Fraction(x), target) for x in values]


@pytest.mark.parametrize("target", INTS, ids=str)
def test_floats_truncate_and_saturate_to_integers(target):
    values = [0.9, -0.9, 5.5, -5.5, 1e30, -1e30, float(target.max), float(target.min), 2.0**62]
    found = numerics.cast(np.array([*values, math.nan, math.inf, -math.inf]), fp64, target)
    clamped = [min(max(math.trunc(x), target.min), target.max) for x in values]
    assert found.tolist() == [*clamped, 0, target.max, target.min]


FLOAT_OPS = {
    Op.ADD: lambda a, b, _: a + b,
    Op.MUL: lambda a, b, _: a * b,
    Op.FDIV: lambda a, b, _: a / b,
    Op.MOD: lambda a, b, _: a - b * math.trunc(a / b),
    Op.MULACC: lambda a, b, c: a * b + c,
}


@pytest.mark.parametrize("op", FLOAT_OPS, ids=repr)
@pytest.mark.parametrize("dtype", (fp16, bf16, fp32, fp64), ids=str)
def test_float_arithmetic_is_correctly_rounded(dtype, op):
    operands = [finite_floats(dtype, seed) for seed in range(3)]
    operands = [x[numerics.decode(operands[1], dtype) != 0] for x in operands]
    found = numerics.evaluate(op, dtype, dtype, operands[: 2 + (op is Op.MULACC)], None)
    exact = map(FLOAT_OPS[op], *(fractions(x, dtype) for x in operands))
    assert numerics.decode(found, dtype).tolist() == [rounded(x, dtype) for x in exact]


def test_a_fused_multiply_add_rounds_once_among_subnormals_and_at_the_top():
    a, b = finite_floats(fp64, 1)[300:], finite_floats(fp64, 2)[300:]
    for scale, c in ((2.0**-535, 2.0**-1074), (2.0**-520, -(2.0**-1040)), (2.0**512, -1.7e308)):
        operands = [a * scale, b * scale, np.full(300, c)]
        exact = map(FLOAT_OPS[Op.MULACC], *(fractions(x, fp64) for x in operands))
        found = numerics.evaluate(Op.MULACC, fp64, fp64, operands, None)
        assert found.tolist() == [rounded(x, fp64) for x in exact]


@pytest.mark.parametrize("dtype", INTS, ids=str)
def test_integer_arithmetic_wraps(dtype):
    rng = random.Random(0)
    values = [dtype.min, dtype.max, 1, 3, dtype.bits - 1, dtype.bits, numerics.fit(-1, dtype)]
    values += [rng.randint(dtype.min, dtype.max) for _ in range(8)]
    pairs = [(a, b) for a in values for b in values if b]
    functions = {
        Op.ADD: operator.add,
        Op.SUB: operator.sub,
        Op.MUL: operator.mul,
        Op.IDIV: lambda a, b: math.trunc(Fraction(a, b)),
        Op.MOD: lambda a, b: a - b * math.trunc(Fraction(a, b)),
        Op.SHL: lambda a, b: a << b if 0 <= b < 64 else 0,
        Op.SHR: lambda a, b: a >> (b if 0 <= b < 64 else 64),
    }
    if dtype.is_int_unsigned():
        functions[Op.MULHI] = lambda a, b: a * b >> dtype.bits
    operands = [np.array(column, numerics.storage(dtype)) for column in zip(*pairs)]
    for op, function in functions.items():
        expected = [numerics.fit(function(a, b), dtype) for a, b in pairs]
        assert numerics.evaluate(op, dtype, dtype, operands, None).tolist() == expected, op
