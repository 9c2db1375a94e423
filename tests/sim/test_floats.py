"""Float instructions against exact rational arithmetic, and conversions against ml_dtypes."""

import math
import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from tests.sim.handwritten import evaluate

DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
MODES = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}
EXACT = {
    "add": (2, operator.add),
    "sub": (2, operator.sub),
    "mul": (2, operator.mul),
    "div": (2, operator.truediv),
    "fma": (3, lambda a, b, c: a * b + c),
}
NAN, INF = math.nan, math.inf
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def rounded(exact, type, mode):
    limits = ml_dtypes.finfo(DTYPES[type])
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, limits.minexp) - limits.nmant)
    value, sign = MODES[mode](exact / unit) * unit, 1 if exact > 0 else -1
    if abs(value) <= Fraction(float(limits.max)):
        return float(value)
    return sign * (INF if mode in ("rn", "rp" if sign > 0 else "rm") else float(limits.max))


def samples(type, seed, count=150):
    """Return finite nonzero floats: any bits, and numbers near 1 with few bits, which make ties."""
    rng, dtype = np.random.default_rng(seed), np.dtype(DTYPES[type])
    wild = np.frombuffer(rng.bytes(count * dtype.itemsize), dtype)
    small = 2.0 ** -rng.integers(0, ml_dtypes.finfo(dtype).nmant + 2, (2, count))
    values = np.concatenate([wild, (1 + small[0]).astype(dtype), (-small[1]).astype(dtype)])
    values = np.where(np.isfinite(values) & (values != 0), values, dtype.type(3))
    return rng.permutation(values)


def same(got, want):
    """Compare for equality, including the signs of zeros."""
    assert [repr(float(x)) for x in got] == [repr(float(x)) for x in want]


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("type", DTYPES)
def test_arithmetic_rounds_once(type, name):
    count, function = EXACT[name]
    columns = [samples(type, seed) for seed in range(count)]
    exact = [function(*(Fraction(float(x)) for x in row)) for row in zip(*columns)]
    half = type.endswith("16")
    for mode in MODES if not half else ["rn"] * (name != "div"):
        got = evaluate(f"{name}.{mode}.{type}", DTYPES[type], *columns)
        assert got.astype(float).tolist() == [rounded(x, type, mode) for x in exact]
        if half:
            packed = evaluate(f"{name}.rn.{type}x2", "u4", *(c.view("u4") for c in columns))
            assert (packed == got.view("u4")).all()


@pytest.mark.parametrize("type", ["f32", "f64"])
def test_fma_gives_the_error_of_a_product(type):
    a, b = np.random.default_rng(0).standard_normal((2, 200)).astype(DTYPES[type])
    exact = [Fraction(float(x)) * Fraction(float(y)) - Fraction(float(x * y)) for x, y in zip(a, b)]
    assert evaluate(f"fma.rn.{type}", a.dtype, a, b, -(a * b)).tolist() == exact


@pytest.mark.parametrize("type", ["f32", "f64"])
def test_directed_roots_bracket_the_root(type):
    x = np.abs(samples(type, 0, 30))
    down, up = (evaluate(f"sqrt.{mode}.{type}", x.dtype, x) for mode in ("rz", "rp"))
    for value, low, high in zip(*(map(Fraction, a.tolist()) for a in (x, down, up))):
        assert low**2 < value < high**2 or low**2 == value == high**2
    assert (up <= np.nextafter(down, INF, dtype=x.dtype)).all()


@pytest.mark.parametrize("type", ["f32", "f64"])
@pytest.mark.parametrize(
    ("opcode", "operands", "want"),
    [
        ("add.rm", (1, -1), -0.0),
        ("add.rm", (0.0, 0.0), 0.0),
        ("add.rz", (INF, 1), INF),
        ("fma.rn", (-0.0, 1, -0.0), -0.0),
        ("fma.rn", (INF, 0, 1), NAN),
        ("fma.rn", (2, 3, -INF), -INF),
        ("div.rz", (-1, 0), -INF),
        ("sqrt.rp", (-1,), NAN),
        ("min", (0.0, -0.0), -0.0),
        ("max", (-0.0, 0.0), 0.0),
        ("min", (NAN, 2), 2),
        ("max", (2, NAN), 2),
        ("copysign", (-1, 5), -5),
        ("neg", (0.0,), -0.0),
        ("rsqrt.approx", (0.25,), 2),
    ],
)
def test_special_cases(opcode, operands, want, type):
    columns = [np.array([x], DTYPES[type]) for x in operands]
    same(evaluate(f"{opcode}.{type}", DTYPES[type], *columns), [want])


@pytest.mark.parametrize(
    ("opcode", "operands", "want"),
    [
        ("add.ftz", (-1e-40, -1e-40), -0.0),
        ("mul.sat", (3, 2), 1),
        ("mul.sat", (NAN, 2), 0),
        ("max.NaN", (2, NAN), NAN),
        ("min.xorsign.abs", (-3, 2), -2),
        ("div.approx", (1e38, 2e38), 0),
        ("div.full", (2.0**126, 2.0**127), 0.5),
        ("ex2.approx", (-130,), 2.0**-130),
        ("ex2.approx.ftz", (-130,), 0),
        ("lg2.approx.ftz", (1e-40,), -INF),
        ("tanh.approx", (-INF,), -1),
        ("cos.approx", (0,), 1),
        ("cvt.rni.f32", (-0.5,), -0.0),
        ("cvt.rmi.f32", (-0.5,), -1),
        ("cvt.sat.f32", (-2,), 0),
        ("cvt.rna.tf32", (1 + 2**-11,), 1 + 2**-10),
        ("cvt.rn.tf32", (1 + 2**-11,), 1),
    ],
)
def test_special_cases_of_float32(opcode, operands, want):
    same(evaluate(f"{opcode}.f32", "f4", *(np.array([x], "f4") for x in operands)), [want])


@pytest.mark.parametrize(
    ("name", "function", "span", "bound"),
    [
        ("sin", np.sin, (-2 * math.pi, 2 * math.pi), 2**-20.5),
        ("cos", np.cos, (-2 * math.pi, 2 * math.pi), 2**-20.5),
        ("sin", np.sin, (-100 * math.pi, 100 * math.pi), 2**-14.7),
        ("cos", np.cos, (-100 * math.pi, 100 * math.pi), 2**-14.7),
        ("lg2", np.log2, (0.5, 2), 2**-22),
        ("tanh", np.tanh, (0.6, 3), 2**-11 / 2),  # the bound is relative, and these are above 1/2
    ],
)
def test_loose_approximations_use_some_of_their_bound(name, function, span, bound):
    x = np.linspace(*span, 500, dtype="f4")
    error = np.abs(evaluate(f"{name}.approx.f32", "f4", x) - function(x.astype("f8"))).max()
    assert bound / 4 < error <= bound


def test_a_nan_result_is_canonical():
    infinity = np.array([INF], "f4")
    assert evaluate("sub.f32", "u4", infinity, infinity)[0] == 0x7FFFFFFF
    assert evaluate("cvt.rn.bf16.f32", "u2", -np.array([NAN], "f4"))[0] == 0x7FFF
    assert evaluate("rcp.approx.ftz.f64", "u8", np.array([NAN]))[0] == 0x7FFFFFFF << 32


def test_abs_and_neg_do_not_set_the_sign_of_a_nan():
    assert evaluate("neg.f32", "u4", np.array([NAN], "f4"))[0] == 0x7FFFFFFF
    assert evaluate("abs.f64", "u8", -np.array([NAN]))[0] == 0xFFF8 << 48


def test_comparisons_and_classes():
    a, b = np.array([1, 1, 2, NAN], "f4"), np.array([1, 2, 1, 1], "f4")
    wanted = {"eq": "1000", "ne": "0110", "neu": "0111", "lt": "0100", "ltu": "0101", "geu": "1011"}
    for name, want in {**wanted, "equ": "1001", "num": "1110", "nan": "0001"}.items():
        assert evaluate(f"setp.{name}.f32", bool, a, b).tolist() == [c == "1" for c in want]
    halves = (x.astype("f2").view("u4") for x in (a, b))
    assert evaluate("set.ge.f16x2.f16x2", "u4", *halves).view("f2").tolist() == [1, 0, 1, 0]
    x = np.array([0, 1e-40, 1, INF, NAN], "f4")
    for name, want in {"finite": "11100", "normal": "10100", "subnormal": "01000"}.items():
        assert evaluate(f"testp.{name}.f32", bool, x).tolist() == [c == "1" for c in want]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("to", "source"),
    [("f16", "f32"), ("bf16", "f32"), ("f32", "f64"), ("f16", "f64"), ("bf16", "f64")]
    + [(to, source) for to in DTYPES for source in ("s32", "s64", "u64")],
)
def test_narrowing(to, source, mode):
    if source in DTYPES:
        x = samples(source, 0, 60)
    else:
        dtype, rng = (
            np.dtype(source.replace("s", "int").replace("u", "uint")),
            np.random.default_rng(0),
        )
        bits = dtype.type(1) << rng.integers(0, 8 * dtype.itemsize, (3, 150)).astype(dtype)
        x = bits[0] | bits[1] | bits[2]
    got = evaluate(f"cvt.{mode}.{to}.{source}", DTYPES[to], x)
    assert got.astype(float).tolist() == [rounded(Fraction(v), to, mode) for v in x.tolist()]


@pytest.mark.parametrize("dtype", ["i2", "u2", "i4", "u4", "i8", "u8"])
@pytest.mark.parametrize("source", ["f32", "f64"])
def test_float_to_integer_saturates(source, dtype):
    limits = np.iinfo(dtype)
    x = np.array([0.5, 1.5, -1.5, 2**31, -(2**31) - 256, 2**63, 2**64, -1e30, NAN], DTYPES[source])
    from_nan = (limits.min or 2 ** (limits.bits - 1)) * (source == "f64" or limits.bits == 64)
    for mode, whole in MODES.items():
        opcode = f"cvt.{mode}i.{dtype[0].replace('i', 's')}{limits.bits}.{source}"
        want = [min(max(whole(v), limits.min), limits.max) for v in x[:-1].tolist()]
        assert evaluate(opcode, dtype, x).tolist() == [*want, from_nan]


@pytest.mark.parametrize(
    ("name", "dtype"), [("e4m3", ml_dtypes.float8_e4m3fn), ("e5m2", ml_dtypes.float8_e5m2)]
)
def test_float8(name, dtype):
    every = np.arange(256, dtype="u1")
    same(evaluate(f"cvt.rn.f16x2.{name}x2", "u4", every.view("u2")).view("f2"), every.view(dtype))
    halves, largest = (
        np.arange(0, 2**16, 32, dtype="u2").view("f2"),
        float(ml_dtypes.finfo(dtype).max),
    )
    want = np.clip(halves, -largest, largest).astype(dtype)
    same(evaluate(f"cvt.rn.satfinite.{name}x2.f16x2", "u2", halves.view("u4")).view(dtype), want)
    upper, lower = halves[1::2].astype("f4"), halves[::2].astype("f4")
    same(evaluate(f"cvt.rn.satfinite.{name}x2.f32", "u2", upper, lower).view(dtype), want)


def test_packed_conversion_puts_the_first_operand_on_top():
    upper, lower = np.array([1e9], "f4"), np.array([-2], "f4")
    same(evaluate("cvt.rn.f16x2.f32", "u4", upper, lower).view("f2"), [-2, INF])
    same(evaluate("cvt.rn.relu.satfinite.f16x2.f32", "u4", upper, lower).view("f2"), [0, 65504])
