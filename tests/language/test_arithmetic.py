"""Operators, promotion and elementwise math."""

import math
import operator

import numpy as np
import pytest

import blockdsl.language as bl
from tests.language.harness import FLOATS, INTS, SHAPES, bfloat16, check, name, refused, sample

COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize("dtype", INTS, ids=name)
def test_integers_wrap_truncate_and_shift(backend, dtype):
    info = np.iinfo(dtype)
    a, b = sample(dtype, 64), sample(dtype, 64, 1) >> sample(np.uint8, 64, 2, info.bits - 1)
    a[:4], b[:6] = [info.min, info.max, 0, 1], [3, 1, info.max, 1, a[4], a[5]]
    b = np.where(b == 0, 1, b).astype(dtype)
    counts = (np.arange(64) % info.bits).astype(dtype)

    def cases(x, y, count):
        for op in [operator.add, operator.sub, operator.mul, *COMPARISONS]:
            yield op(x, y), op(a, b)
        yield (x & y) ^ (~x | 5), (a & b) ^ (~a | 5)
        for divisor, d in [(y, b), (1, 1), (7, 7), (8, 8)]:
            yield x % divisor, np.fmod(a, d)
            yield x // divisor, (a - np.fmod(a, d)) // d
        yield x << count, a << counts
        yield x >> count, a >> counts
        yield x << (count + info.bits), a * 0
        yield x >> (count + info.bits), a >> (info.bits - 1) >> 1
        yield -x, -a
        yield bl.abs(x), np.abs(a)
        yield bl.minimum(x, y), np.minimum(a, b)
        yield bl.maximum(x, 3), np.maximum(a, 3)
        yield bl.clamp(x, 2, 100), np.clip(a, 2, 100)
        yield x**3, a * a * a
        yield bl.add(bl.mul(x, y), bl.sub(x, 1)), a * b + (a - 1)
        yield bl.cdiv(x & 63, 5), ((a & 63) + 4) // 5
        yield x / y, a.astype(np.float32) / b.astype(np.float32), 3e-7
        yield x + 1 > x, a != info.max
        if info.bits >= 32:
            u, v = (z.view(f"u{a.itemsize}").astype(object) for z in (a, b))
            yield bl.umulhi(x, y), (u * v >> info.bits).astype(f"u{a.itemsize}").view(dtype)

    check(cases, a, b, counts)


def test_numbers_are_rounded_once_to_the_type_that_all_operands_give(backend):
    a, b = np.array([0, 1], np.float16), np.array([0, 3], np.int8)

    def cases(x, y):
        yield bl.clamp(x, 0.1, (x + 1).to(bl.float32)), np.array([0.1, 1], np.float32)
        yield bl.fma(y, 0.5, x), np.array([0, 2.5], np.float16)
        yield bl.where(x > 0, 0.1, 1e-50), np.array([1e-50, 0.1])

    check(cases, a, b)
    refused("-1 does not fit in uint32", lambda p: bl.where(True, -1, 2**31))


def test_bools_are_one_bit_integers(backend):
    a, b = np.array([0, 0, 1, 1], bool), np.array([0, 1, 0, 1], bool)

    def cases(x, y):
        for op in [operator.and_, operator.or_, operator.xor, *COMPARISONS]:
            yield op(x, y), op(a, b)
        yield x + y, a ^ b
        yield x * y, a & b
        yield ~x, ~a
        yield x + 1, a + np.int32(1)
        yield x * 2.5, a * np.float32(2.5)
        yield x.logical_or(y.to(bl.int32) * 256), a | b
        yield x.logical_and(y), a & b
        yield bl.where(x, y, ~y), a == b

    check(cases, a, b)


@pytest.mark.parametrize("dtype", FLOATS, ids=name)
def test_floats_round_to_their_type_and_handle_nan(backend, dtype):
    a, b = sample(dtype, 64), sample(dtype, 64, 1)
    a[:6], b[:6] = [NAN, 1, NAN, INF, -INF, 0], [1, NAN, NAN, 2, 3, 4]
    wide = np.float64 if dtype is np.float64 else np.float32
    wide_a, wide_b = a.astype(wide), b.astype(wide)

    def cases(x, y):
        for op in [operator.add, operator.sub, operator.mul, *COMPARISONS]:
            yield op(x, y), op(a, b)
        yield x * 0.1, a * dtype(0.1)
        yield x / y, wide_a / wide_b, 3e-7
        yield bl.fdiv(x, y, ieee_rounding=True), wide_a / wide_b
        yield x % y, np.fmod(wide_a, wide_b)
        yield 1 / (-x).to(wide), 1 / -wide_a, 3e-7
        yield bl.abs(x), np.abs(a)
        yield bl.minimum(x, y), np.fmin(a, b)
        yield bl.maximum(x, y), np.fmax(a, b)
        yield bl.minimum(x, y, bl.PropagateNan.ALL), np.minimum(a, b)
        yield bl.maximum(x, y, propagate_nan=bl.PropagateNan.ALL), np.maximum(a, b)
        yield bl.clamp(x, -1, 1), np.fmin(np.fmax(wide_a, -1), 1).astype(dtype)
        yield bl.clamp(x, -1, 1, bl.PropagateNan.ALL), np.clip(wide_a, -1, 1).astype(dtype)
        yield bl.where(x > y, x, 0), np.where(a > b, a, dtype(0))
        yield x**2, a * a
        yield x * 0, a * dtype(0)
        yield x - x, a - a
        yield x == x, a == a
        yield x.to(bl.int1), a != 0

    check(cases, a, b)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float64, 1e-14)])
def test_math_functions(backend, dtype, tolerance):
    a = sample(dtype, 32)
    b = np.abs(sample(dtype, 32, 1))

    def cases(x, y):
        for function in ["exp", "exp2", "sin", "cos"]:
            yield getattr(bl, function)(x), getattr(np, function)(a), tolerance
        for function in ["log", "log2", "sqrt"]:
            yield getattr(y, function)(), getattr(np, function)(b), tolerance
        yield bl.floor(x), np.floor(a)
        yield bl.ceil(x), np.ceil(a)
        yield bl.sqrt_rn(y), np.sqrt(b)
        yield bl.div_rn(x, y), a / b
        yield bl.rsqrt(y), 1 / np.sqrt(b), tolerance
        yield bl.erf(x), np.array([math.erf(v) for v in a], dtype), tolerance
        yield bl.sigmoid(x), 1 / (1 + np.exp(-a)), tolerance
        yield y**x, b**a, tolerance * 4
        yield bl.fma(x, y, x), a * b + a, tolerance
        yield bl.expect_zero(x, x > 100), a

    check(cases, a, b)


def test_only_fma_skips_a_rounding(backend):
    a = np.float32(1) + np.arange(1, 9, dtype=np.float32) * np.float32(2**-13)
    exact = a.astype(np.float64) ** 2 - 1

    def cases(x):
        yield bl.fma(x, x, -1.0), exact.astype(np.float32)
        yield x * x - 1, a * a - 1
        yield (x.to(bl.bfloat16) + 2**-8) - 1, np.zeros(8, bfloat16)

    check(cases, a, enable_fp_fusion=False)


def test_promotion(backend):
    rules = [
        (np.int8, np.uint8, np.uint8),
        (np.int8, np.int64, np.int64),
        (np.uint32, np.int32, np.uint32),
        (np.uint16, np.int32, np.int32),
        (np.int64, np.float16, np.float16),
        (bfloat16, np.float16, np.float16),
        (bfloat16, np.int8, np.float32),
        (np.float32, np.float64, np.float64),
        (np.bool_, np.int16, np.int16),
    ]
    a = sample(np.int32, 16, limit=9)

    def cases(x):
        for left, right, result in rules:
            wanted = a.astype(left).astype(result) + a.astype(right).astype(result)
            yield x.to(left) + x.to(right), wanted
            yield x.to(right) + x.to(left), wanted
        yield x.to(bl.int8) * 0.5, a.astype(np.float32) / 2
        yield x.to(bl.float64) * 0.1, a * 0.1
        yield x.to(bl.float16) * bl.to_tensor(0.5), a.astype(np.float32) / 2
        yield bl.to_tensor(2**31), np.uint32(2**31)
        yield bl.to_tensor(1e-300), np.float64(1e-300)
        yield x.to(bl.int8) >> bl.full((), 1, bl.uint8), (a.astype(np.int8) >> 1).view(np.uint8)

    check(cases, a)


def test_every_shape_broadcasts_against_scalars_and_rows(backend):
    arrays = [sample(np.float32, shape, limit=50) for shape in SHAPES]

    def cases(*blocks):
        for x, a in zip(blocks, arrays):
            row = np.arange(a.shape[-1], dtype=np.float32)
            yield x * 2 + bl.arange(0, a.shape[-1]) - bl.program_id(0), a * 2 + row
            yield bl.zeros_like(x) + bl.full(a.shape, 3, bl.int8), a * 0 + 3
        yield blocks[3] + blocks[4], arrays[3] + arrays[4]
        yield bl.where(blocks[1] > 0, blocks[6], 1), np.where(arrays[1] > 0, arrays[6], 1)

    check(cases, *arrays)


@pytest.mark.parametrize(
    ("message", "function"),
    [
        ("300 does not fit in uint8", lambda p: bl.load(p).to(bl.uint8) < 300),
        ("one is signed", lambda p: bl.arange(0, 2) // bl.arange(0, 2).to(bl.uint32)),
        ("`//` needs integers", lambda p: bl.load(p) // 2),
        ("takes fp32 or fp64, not fp16", lambda p: bl.exp(bl.load(p).to(bl.float16))),
        ("do not broadcast", lambda p: bl.arange(0, 2) + bl.arange(0, 4)),
        ("over the limit", lambda p: bl.arange(0, 2048)[:, None] + bl.arange(0, 1024)),
        ("not a power of two", lambda p: bl.arange(0, 12)),
        ("must be a compile-time constant", lambda p: bl.arange(0, bl.program_id(0))),
        ("cannot bitcast", lambda p: bl.load(p).to(bl.int16, bitcast=True)),
        ("moves by an integer", lambda p: p + 0.5),
        ("static assertion failed: why", lambda p: bl.static_assert(p.dtype.is_int(), "why")),
    ],
)
def test_refusals(message, function):
    refused(message, function)
