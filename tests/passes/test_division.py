"""Integer division by zero gives, on every back end, the values that the analyses count on."""

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl


@blockdsl.kernel
def divide(x, y, out, zero):
    i = bl.arange(0, 512)
    a, b, small = bl.load(x + i), bl.load(y + i), (i % 64).to(zero.dtype)
    quotient = small // zero
    rows = (
        a // b,
        a % b,
        quotient,
        small % zero,
        bl.where(quotient < 5, quotient, 0) + bl.load(x) // zero,
        bl.minimum(bl.maximum(small % b, 0), 63),
    )
    for row in bl.static_range(6):
        bl.store(out + row * 512 + i, rows[row])


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64"])
def test_the_quotient_is_zero_and_the_dividend_is_left(backend, dtype):
    limits, small = np.iinfo(dtype), np.arange(512, dtype="int64") % 64
    x = np.resize(np.array([limits.min, limits.max, 0, 1, 7], dtype), 512)
    y, out = np.resize(np.array([0, 1], dtype), 512), np.ones((6, 512), dtype)
    divide[1](x, y, out, x.dtype.type(0))
    expected = [x * y, x * (1 - y), small * 0, small, small * 0, small * (y == 0)]
    np.testing.assert_array_equal(out, np.array([row.astype(dtype) for row in expected]))
