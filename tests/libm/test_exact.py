"""The functions that have one right answer, against NumPy, fractions and Python's integers."""

import math
import operator
from fractions import Fraction

import numpy as np
import pytest

from blockdsl.ir.dtypes import to_dtype
from blockdsl.ir.functions import CONVERSIONS, FUNCTIONS, MODES
from blockdsl.ir.numerics import storage
from tests.libm.evaluation import (
    SOFTWARE,
    any_bits,
    assert_same,
    call,
    combinations,
    edges,
    evaluate,
)

each_float = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@pytest.fixture(autouse=True)
def _quiet():
    with np.errstate(all="ignore"):
        yield


def floats(dtype, arity, count=2000):
    """Every combination of edges, then any bits, then numbers of like size."""
    grids = combinations(*[edges(dtype)[:: 1 if arity < 3 else 2]] * arity)
    everyday = np.random.default_rng(0).uniform(-40, 40, (arity, count)).astype(dtype)
    return [
        np.concatenate([grids[k], any_bits(dtype, count, seed=k), everyday[k]])
        for k in range(arity)
    ]


def c_remainder(x, y):
    return math.nan if math.isinf(x) or y == 0 else math.remainder(x, y)


def c_round(x):
    whole = np.trunc(x)
    return np.copysign(np.abs(whole) + (np.abs(x - whole) >= 0.5), x)


def c_ilogb(x):
    regular = np.where(np.isnan(x) | (x == 0), -(2**31), np.frexp(x)[1] - 1)
    return np.where(np.isinf(x), 2**31 - 1, regular)


REFERENCES = {
    "copysign": np.copysign,
    "fdim": lambda x, y: np.where(x <= y, 0, x - y),
    "finitef": np.isfinite,
    "fmod": np.fmod,
    "ilogb": c_ilogb,
    "isinf": np.isinf,
    "isnan": np.isnan,
    "logb": lambda x: np.where(np.isfinite(x) & (x != 0), c_ilogb(x), np.log(np.abs(x))),
    "nextafter": lambda x, y: np.where(x == y, y, np.nextafter(x, y)),
    "remainder": np.vectorize(c_remainder),
    "round": c_round,
    "signbit": np.signbit,
}


@each_float
@pytest.mark.parametrize("name", REFERENCES)
def test_against_c(name, dtype):
    arrays = floats(dtype, len(next(iter(FUNCTIONS[name]))))
    assert_same(call(name, *arrays), REFERENCES[name](*arrays), *arrays)


@each_float
def test_round_next_to_a_half(dtype):
    halves = np.array([0.5, 1.5, 2.5, 0.5 / np.finfo(dtype).eps + 0.5], dtype)
    x = np.concatenate([np.nextafter(halves, 0), halves, np.nextafter(halves, np.inf)])
    assert_same(call("round", x), c_round(x), x)
    assert_same(call("llround", -x), -c_round(x), x)
    assert_same(call("llrint", x), np.rint(x), x)


@each_float
def test_mod_with_the_largest_residues_at_every_distance(dtype):
    """Mantissas at the ends of their range leave the modular products no spare bit."""
    info = np.finfo(dtype)
    mantissas = np.array([1, 1 + info.eps, 2 - 3 * info.eps, 2 - 2 * info.eps, 2 - info.eps], dtype)
    gaps = np.arange(0, 2 * info.maxexp - 2, 1 if dtype is np.float32 else 3)
    x, y, gap = combinations(mantissas, mantissas, gaps)
    x, y = np.ldexp(x, info.minexp + gap), np.ldexp(y, info.minexp)
    got = evaluate(operator.mod, [to_dtype(dtype)] * 2, [x, y], SOFTWARE)
    assert_same(got, np.fmod(x, y), x, y)


@each_float
def test_ldexp_rounds_once(dtype):
    powers = np.array([*range(-2200, 2200, 37), *range(-160, 160, 7), -(2**31), 2**31 - 1], "i4")
    x, n = combinations(floats(dtype, 1, count=100)[0], powers)
    assert_same(call("ldexp", x, n), np.ldexp(x, n), x, n)


def rounded(exact, dtype, mode):
    """A fraction that is not zero, as a float."""
    info, size = np.finfo(dtype), abs(exact)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    ulp = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    outward = mode == ("ru" if exact > 0 else "rd")
    size = (round if mode == "rn" else math.ceil if outward else math.floor)(size / ulp) * ulp
    if size > Fraction(float(info.max)):
        size = math.inf if outward or mode == "rn" else info.max
    return float(size) if exact > 0 else -float(size)


def root(x):
    """A fraction that rounds as the square root does."""
    if not isinstance(x, Fraction):
        return np.sqrt(x)
    scaled = int(x * 4**1200)
    whole = math.isqrt(scaled)
    return Fraction(2 * whole + (whole * whole != scaled), 2**1201)


ARITHMETIC = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "rcp": lambda x: 1 / x,
    "sqrt": root,
    "fma": lambda a, b, c: a * b + c,
}


@each_float
@pytest.mark.parametrize("name", ARITHMETIC)
def test_directed_arithmetic(name, dtype):
    operation = ARITHMETIC[name]
    arrays = floats(dtype, len(next(iter(FUNCTIONS[f"{name}_rn"]))), count=300)
    plain = call("fma", *arrays) if name == "fma" else operation(*arrays)
    inexact = np.isfinite(arrays).all(0) & ~np.isnan(plain)
    if name in ("div", "rcp"):
        inexact &= arrays[-1] != 0
    exact = {
        i: operation(*(Fraction(float(x[i])) for x in arrays)) for i in np.flatnonzero(inexact)
    }
    for mode in MODES:
        wanted = plain.copy()
        if mode == "rd" and name in ("add", "sub"):  # an exact sum of zero is then -0.0
            wanted = -operation(*(-x for x in arrays))
        if mode == "rd" and name == "fma":
            wanted = -call("fma", -arrays[0], arrays[1], -arrays[2])
        for i, value in exact.items():
            wanted[i] = rounded(value, dtype, mode) if value else wanted[i]
        assert_same(call(f"{name}_{mode}", *arrays), wanted, *arrays)


def numbers(dtype):
    if dtype.is_floating():
        limits = [2.0**k + d for k in (31, 32, 63, 64) for d in (-0.5, 0)]
        return np.concatenate([floats(storage(dtype), 1, 100)[0], np.array(limits, storage(dtype))])
    ends = np.array([dtype.min, dtype.min + 1, 0, 1, dtype.max - 1, dtype.max], storage(dtype))
    words = any_bits(storage(dtype), 128)
    return np.concatenate([ends, words, words >> (np.arange(128) % dtype.bits).astype(words.dtype)])


@pytest.mark.parametrize("name", CONVERSIONS)
def test_directed_conversions(name):
    source, target = CONVERSIONS[name]
    x = numbers(source)
    for mode, to_whole in zip(MODES, (np.rint, np.trunc, np.floor, np.ceil)):
        got = call(f"{name}_{mode}", x).view(storage(target))
        if target.is_floating():
            wanted = [
                rounded(Fraction(v), got.dtype, mode) if v and math.isfinite(v) else v
                for v in x.tolist()
            ]
        else:
            wholes = to_whole(x).tolist()
            wanted = [0 if v != v else int(max(min(v, target.max), target.min)) for v in wholes]
        assert_same(got, wanted, x)


def test_rsqrt_rn():
    x = np.random.default_rng(0).uniform(1, 4, 500).astype(np.float32)
    wanted = [rounded(1 / root(Fraction(v)), np.float32, "rn") for v in x.tolist()]
    assert_same(call("rsqrt_rn", x), wanted, x)


def low_24(value, dtype):
    return value % 2**24 - (2**24 if dtype.is_int_signed() and value & 2**23 else 0)


def byte_perm(dtype, a, b, selector):
    pool = (a % 2**32 + (b % 2**32 << 32)).to_bytes(8, "little")
    return int.from_bytes(bytes(pool[selector >> 4 * k & 7] for k in range(4)), "little")


INTEGERS = {
    "clz": lambda t, a: t.bits - (a % 2**t.bits).bit_length(),
    "popc": lambda t, a: (a % 2**t.bits).bit_count(),
    "ffs": lambda t, a: (a & -a).bit_length(),
    "brev": lambda t, a: int(f"{a % 2**t.bits:0{t.bits}b}"[::-1], 2),
    "byte_perm": byte_perm,
    "mulhi": lambda t, a, b: a * b >> t.bits,
    "mul24": lambda t, a, b: low_24(a, t) * low_24(b, t),
    "sad": lambda t, a, b, c: abs(a - b) + c,
    "hadd": lambda t, a, b: a + b >> 1,
    "rhadd": lambda t, a, b: a + b + 1 >> 1,
}


@pytest.mark.parametrize("name", INTEGERS)
def test_integer_functions(name):
    for operands, result in FUNCTIONS[name].items():
        arrays = [np.roll(numbers(dtype), 5 * k) for k, dtype in enumerate(operands)]
        values = [INTEGERS[name](operands[0], *row) for row in zip(*(x.tolist() for x in arrays))]
        wanted = [(value - result.min) % 2**result.bits + result.min for value in values]
        assert_same(call(name, *arrays), wanted, *arrays)


def test_the_halves_of_a_double():
    x = any_bits(np.float64, 100)
    low, high = x.view(np.int32).reshape(-1, 2).T
    assert_same(call("double2loint", x), low)
    assert_same(call("double2hiint", x), high)
    assert_same(call("hiloint2double", high, low), x)
    assert_same(call("rcp64h", np.array([3 + 2**-30])), [float.fromhex("0x1.55555p-2")])


def test_saturatef():
    x = np.array([-np.inf, -0.0, 0.25, 1, 7, np.nan], np.float32)
    assert_same(call("saturatef", x), [0, 0, 0.25, 1, 1, 0])
