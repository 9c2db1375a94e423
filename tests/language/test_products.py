"""`dot` and `dot_scaled`. Operands are small whole numbers, so that every sum is exact."""

import ml_dtypes
import numpy as np
import pytest

import blockdsl.language as bl
from tests.language.harness import FLOATS, bfloat16, check, name, refused, sample

E4M3, E5M2 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def product(a, b, dtype=np.float32):
    return (a.astype(np.float64) @ b.astype(np.float64)).astype(dtype)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, E4M3, E5M2, *FLOATS], ids=name)
def test_every_dtype(backend, dtype):
    integers = np.dtype(dtype).kind in "iu"
    result = np.int32 if integers else np.float64 if dtype is np.float64 else np.float32
    a = sample(dtype, (32, 32), limit=None if integers else 4)
    b = sample(dtype, (32, 16), 1, limit=None if integers else 4)
    c = sample(result, (32, 16), 2, limit=100)

    def cases(x, y, z):
        yield bl.dot(x, y, z), product(a, b, result) + c
        yield y.T @ x.T, product(a, b, result).T
        if dtype is np.float16:
            yield bl.dot(x, y, out_dtype=bl.float16), product(a, b, np.float16)
        if dtype is E4M3:
            yield bl.dot(x, y.to(bl.float32).to(E5M2)), product(a, b)
        if dtype is np.int8:
            yield bl.dot(x, y.to(bl.uint8)), product(a, b.view(np.uint8), result)

    check(cases, a, b, c)


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1), (1, 64, 8), (16, 2, 1), (4, 4, 128), (4, 16, 16, 8), (2, 2, 8, 4, 2)],
    ids=name,
)
def test_small_and_batched_shapes(backend, shape):
    *batch, m, k, n = shape
    a, b = sample(np.float16, (*batch, m, k), limit=4), sample(np.float16, (*batch, k, n), 1, 4)

    def cases(x, y):
        yield bl.dot(x, y), product(a, b)
        yield bl.dot(x.to(bl.float32), y.to(bl.float32), allow_tf32=False), product(a, b)

    check(cases, a, b)


def test_precisions_and_a_product_that_feeds_another(backend):
    a, b = sample(np.float32, (16, 16)), sample(np.float32, (16, 16), 1)
    c = sample(bfloat16, (16, 16), limit=3)

    def cases(x, y, z):
        for precision, tolerance in [("ieee", 3e-5), ("tf32x3", 1e-4), ("tf32", 0.1)]:
            yield bl.dot(x, y, input_precision=precision), product(a, b), tolerance
        square = bl.dot(z, z)
        yield bl.dot(square.to(bl.bfloat16), z.T), product(product(c, c), c.T)
        yield bl.max(square, 1) + bl.sum(square, 0), product(c, c).max(1) + product(c, c).sum(0)

    check(cases, a, b, c)


def encode(values, format, axis):
    """Return the stored form of values that are exact in e2m1, packed along `axis`."""
    if format != "e2m1":
        holder = {"e4m3": E4M3, "e5m2": E5M2, "bf16": bfloat16, "fp16": np.float16}[format]
        return values.astype(holder).view(np.uint8 if format == "e5m2" else holder)
    codes = np.moveaxis(values.astype(ml_dtypes.float4_e2m1fn).view(np.uint8), axis, 0)
    return np.moveaxis(codes[::2] | codes[1::2] << 4, 0, axis)


@pytest.mark.parametrize(
    ("left", "right", "k_pack"),
    [
        ("e2m1", "e2m1", False),
        ("e2m1", "e4m3", True),
        ("e5m2", "bf16", True),
        ("fp16", "e2m1", True),
    ],
)
def test_dot_scaled(backend, left, right, k_pack):
    a, b = (
        sample(np.uint8, shape, limit=15).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
        for shape in [(16, 64), (64, 8)]
    )
    a_scale, b_scale = sample(np.uint8, (16, 2), 1, 3) + 146, sample(np.uint8, (8, 2), 2, 3) + 106
    a_scale[3, 1] = 255
    a_factor, b_factor = (
        scale.view(ml_dtypes.float8_e8m0fnu).astype(np.float32).repeat(32, 1)
        for scale in (a_scale, b_scale)
    )

    def cases(x, x_scale, y, y_scale):
        packing = {"lhs_k_pack": k_pack, "rhs_k_pack": k_pack}
        acc = bl.full((16, 8), 1, bl.float32)
        scaled = bl.dot_scaled(x, x_scale, left, y, y_scale, right, acc, **packing)
        yield scaled, product(a * a_factor, b * b_factor.T) + 1

    check(cases, encode(a, left, int(k_pack)), a_scale, encode(b, right, 1 - k_pack), b_scale)


@pytest.mark.parametrize("format, dtype", [("e2m1", None), ("e4m3", E4M3), ("e5m2", E5M2)])
def test_dot_scaled_decodes_every_code_under_extreme_scales(backend, format, dtype):
    """Row i holds code i among zeros, and column 0 picks it out."""
    codes, b = np.zeros((256, 32 if dtype else 16), np.uint8), np.zeros((32, 8), bfloat16)
    codes[:, 0], b[:2, 0] = np.arange(256), (1, 16)
    if dtype:
        values = codes[:, 0].view(dtype).astype(np.float64)
    else:
        low, high = (x.view(ml_dtypes.float4_e2m1fn) for x in (codes[:, 0] & 15, codes[:, 0] >> 4))
        values = low.astype(np.float64) + 16 * high.astype(np.float64)
    smallest = {"e2m1": 0, "e4m3": 3, "e5m2": 10}[format]  # under which no subnormal loses a bit
    scale = np.resize(np.uint8([127, smallest, 200, 255, 130]), (256, 1))
    wanted = values * scale[:, 0].view(ml_dtypes.float8_e8m0fnu).astype(np.float64)

    def cases(x, x_scale, y):
        first = bl.arange(0, 8)[None, :] == 0
        for scales, expected in [(x_scale, wanted), (None, values)]:
            result = bl.dot_scaled(x, scales, format, y, None, "bf16")
            yield bl.sum(bl.where(first, result, 0), 1), expected.astype(np.float32)

    check(cases, codes, scale, b)


def test_dot_scaled_with_fp8_scales_and_without_scales(backend):
    a, b = sample(np.float32, (2, 4, 32), limit=4), sample(np.float32, (2, 32, 4), 1, limit=4)
    scale = (sample(np.float32, (2, 4, 2), limit=7) / 4).astype(E4M3)

    def cases(x, x_scale, y):
        wanted = product(a * scale.astype(np.float32).repeat(16, 2), b)
        yield bl.dot_scaled(x, x_scale, "e2m1", y, None, "e4m3"), wanted

    check(cases, encode(a, "e2m1", 2), scale, encode(b, "e4m3", 1))


def block(*shape, dtype=bl.float16):
    return bl.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("message", "function"),
    [
        ("cannot multiply shapes", lambda p: block(4, 8) @ block(4, 8)),
        ("cannot multiply fp16 by fp32", lambda p: block(4, 4) @ block(4, 4, dtype=bl.float32)),
        ("but `acc` is", lambda p: bl.dot(block(4, 4), block(4, 4), block(4, 8))),
        (
            "cannot hold",
            lambda p: bl.dot_scaled(block(4, 4), None, "e4m3", block(4, 4), None, "fp16"),
        ),
        (
            "`lhs_scale` cannot be",
            lambda p: bl.dot_scaled(block(4, 32), block(4, 4), "fp16", block(32, 4), None, "fp16"),
        ),
    ],
)
def test_refusals(message, function):
    refused(message, function)
