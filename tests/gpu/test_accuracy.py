"""A dot is as exact as it was asked to be: fp8's short sums, and the precision of fp32."""

import ml_dtypes
import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from blockdsl import ops

DEPTH = 1024
UNLIMITED = 2**30


@blockdsl.kernel
def deep(a, b, out, K, N: bl.constexpr, BK: bl.constexpr, LIMIT: bl.constexpr, ADDS: bl.constexpr):
    m, n, acc = bl.arange(0, 64)[:, None], bl.arange(0, N)[None, :], bl.zeros((64, N), bl.float32)
    for start in range(0, K, BK):
        k = start + bl.arange(0, BK)
        x, y = bl.load(a + m * K + k[None, :]), bl.load(b + n * K + k[:, None])
        if ADDS:
            acc += bl.dot(x, y, max_num_imprecise_acc=LIMIT)
        else:
            acc = bl.dot(x, y, acc, max_num_imprecise_acc=LIMIT)
    bl.store(out + m * N + n, acc)


def operands(terms, columns):
    """Each run of `terms` products sums exactly in 14 bits, and the two runs that differ do not."""
    a, b = np.zeros((64, DEPTH)), np.zeros((columns, DEPTH))
    a[:, 0] = b[:, 0] = 256
    a[:, terms:], b[:, terms::32] = 1, (np.arange(columns) % 3 + 1)[:, None]
    return a.astype(ml_dtypes.float8_e4m3fn), b.astype(ml_dtypes.float8_e5m2), a @ b.T


def is_exact(target, terms, limit, depth=64, columns=32, adds=False, **options):
    (a, b, expected), out = operands(terms, columns), np.zeros((64, columns), np.float32)
    with blockdsl.use_backend(f"sim:{target}"):
        deep[1](a, b, out, DEPTH, columns, depth, limit, adds, **options)
    np.testing.assert_allclose(out, expected, 2e-3)
    return (out == expected).all()


@pytest.mark.parametrize(
    "target, options", [("sm_89", {}), ("sm_90a", {}), ("sm_90a", {"wgmma": False})]
)
@pytest.mark.parametrize(
    "terms, limit, depth, adds",
    [
        (128, None, 256, False),
        (64, None, 64, False),
        (64, None, 64, True),
        (64, UNLIMITED, 64, True),
        (64, 96, 128, False),
        (32, 32, 128, True),
        (1, 0, 64, False),
    ],
)
def test_fp8_sums_reach_fp32_in_time(target, options, terms, limit, depth, adds):
    assert is_exact(target, terms, limit, depth, adds=adds, **options)


def test_a_wide_fp8_product_is_promoted_in_parts():
    assert is_exact("sm_90a", 64, 64, depth=128, columns=256)


@pytest.mark.parametrize("target, exact", [("sm_89", False), ("sm_90a", False), ("sm_120", True)])
def test_an_unlimited_sum_stays_in_the_matrix_unit(target, exact):
    assert is_exact(target, 64, UNLIMITED) == exact


@pytest.mark.parametrize("target", ["sm_89", "sm_90a"])
def test_gemm_sums_fp8_in_fp32(target):
    a, b, expected = operands(128, 64)
    with blockdsl.use_backend(f"sim:{target}"):
        np.testing.assert_array_equal(ops.gemm(a, b.T, split_k=1), expected)


def test_a_negative_limit_is_refused():
    with pytest.raises(blockdsl.CompilationError, match="max_num_imprecise_acc.*-1"):
        is_exact("sm_89", 64, -1)


@blockdsl.kernel
def square(a, b, out, PRECISION: bl.constexpr, ALLOW: bl.constexpr):
    at = bl.arange(0, 16)[:, None] * 16 + bl.arange(0, 16)[None, :]
    bl.store(out + at, bl.dot(bl.load(a + at), bl.load(b + at), None, PRECISION, ALLOW))


def halved(value, precision=None, allow_tf32=None):
    a, out = np.zeros((2, 16, 16), np.float32)
    a[:, 0] = value
    with blockdsl.use_backend("sim:sm_80"):
        blockdsl.kernel(square.fn)[1](a, np.full_like(a, 0.5), out, precision, allow_tf32)
    return out[0, 0]


@pytest.mark.parametrize(
    "variable, arguments, exact",
    [
        ("", {}, False),
        ("ieee", {}, True),
        ("TF32x3", {}, True),
        ("ieee", {"allow_tf32": True}, True),
        ("ieee", {"precision": "tf32"}, False),
        ("tf32", {"allow_tf32": False}, True),
    ],
)
def test_the_environment_gives_the_default_precision(monkeypatch, variable, arguments, exact):
    monkeypatch.setenv("TRITON_F32_DEFAULT", variable)
    assert (halved(1 + 2**-15, **arguments) == 0.5 + 2**-16) == exact


def test_an_unknown_default_precision_is_refused(monkeypatch):
    monkeypatch.setenv("TRITON_F32_DEFAULT", "exact")
    with pytest.raises(blockdsl.CompilationError, match="TRITON_F32_DEFAULT.*exact"):
        halved(1)


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, 1e38, 3.3e38, -3.4028234e38])
@pytest.mark.parametrize("precision, error", [("tf32x3", 1e-6), ("bf16x3", 2e-5), ("bf16x6", 1e-6)])
def test_split_operands_keep_extreme_values(value, precision, error):
    np.testing.assert_allclose(halved(value, precision), value / 2, error)
