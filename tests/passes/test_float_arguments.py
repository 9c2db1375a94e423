"""A Python float is an fp32 scalar, but where it meets fp64 it has the caller's value."""

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from blockdsl.ir.dtypes import fp32, fp64

F32 = np.float32


@blockdsl.kernel
def uses(x, narrow, a, b, n):
    lane = bl.arange(0, 2)
    ones, total, chosen = bl.load(x + lane), 0.0, b
    for _ in range(n):
        total += a
    if n > 2:
        bl.store(narrow, a * b)
        chosen = a
    rows = (
        ones * a,
        a,
        bl.load(x + lane, lane > 1, other=a),
        bl.full((2,), b, bl.float64),
        ones * (1 - a * b),
        ones * -(a / n),
        ones * bl.sqrt(a),
        bl.where(lane == 0, a, b),
        total,
        chosen,
        ones * a.to(bl.float32),
        ones * bl.full((2,), a, bl.float32),
        ones * (a * bl.load(narrow + 1)),
        ones * (a * ones.to(bl.float32)),
    )
    for row in bl.static_range(14):
        bl.store(x + 2 + 2 * row + lane, rows[row])


def test_a_float_meets_fp64_unrounded(backend):
    x, narrow, a, b = np.ones((15, 2)), np.ones(2, F32), 0.1, 0.5
    uses[1](x, narrow, a, b, 3)
    exact = [a, a, a, b, 1 - a * b, -(a / 3), a**0.5, (a, b), a + a + a, a]
    expected = [np.broadcast_to(value, 2) for value in (1, *exact, *[F32(a)] * 4)]
    np.testing.assert_array_equal(x, expected)
    assert narrow[0] == F32(a) * F32(b)


@blockdsl.kernel
def scale(x, y, a, b):
    bl.store(x, bl.load(x) * a)
    bl.store(y, bl.load(y) * a * b)


def test_every_launch_passes_all_the_bits(backend):
    for a in (0.1, 1e300, np.float64(1e-300), 0.3, 0.7):
        x, y = np.ones(1), np.ones(1, F32)
        scale[1](x, y, a, 1.0)
        with np.errstate(over="ignore"):
            assert (x[0], y[0]) == (a, F32(a))


@pytest.mark.parametrize(
    ("dtype", "a", "expected"),
    [("float64", 0.1, fp64), ("float32", 0.1, fp32), ("float64", F32(0.1), fp32)],
)
def test_only_a_float_that_meets_fp64_takes_64_bits(dtype, a, expected):
    built = scale.compile(np.ones(1, dtype), np.ones(1, F32), a, 2.0, target="sm_80")
    assert built.binary.param_types[2:] == (expected, fp32)
