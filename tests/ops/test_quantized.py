"""Products with int4 and int8 weights, against float64."""

import numpy as np
import pytest

import blockdsl
from blockdsl import ops
from tests.ops.reference import assert_close, bf16, wide


def weights(make, bits, depth, columns, groups, with_zeros):
    """Return random codes, scales and zeros, and the matrix that they stand for."""
    if bits == 4:
        codes = make(depth // 8, columns, dtype=np.int32)
        values = (codes[:, None] >> 4 * np.arange(8)[:, None] & 15).reshape(depth, columns)
    else:
        values = codes = make(depth, columns, dtype=np.int8)
    scales = make(groups, columns, dtype=np.float16)
    zeros = make(groups, columns, dtype=np.uint8) % 16 if with_zeros else None
    zero = zeros if with_zeros else np.full(scales.shape, 8 * (bits == 4))
    scale, zero = (x.repeat(depth // groups, 0) for x in wide(scales, zero))
    return codes, scales, zeros, (values - zero) * scale


@pytest.mark.parametrize("bits, rows", [(4, 1), (8, 20)])
def test_a_product_with_an_epilogue(chip, make, bits, rows):
    *stored, exact = weights(make, bits, 128, 40, 2, with_zeros=bits == 8)
    a, bias = make(rows, 128, dtype=np.float16), make(40)
    got = ops.quantized_gemm(a, *stored, bias=bias, activation="relu")
    assert_close(got, np.maximum(wide(a)[0] @ exact + bias, 0), np.float16, 4)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    "rows, depth, groups, options",
    [(1, 96, 4, {}), (3, 1040, 1, {"split_k": 2}), (9, 192, 6, {"tile": "16x16_64x1"})],
)
def test_any_groups_and_strides(make, order, bits, rows, depth, groups, options):
    codes, *rest, exact = weights(make, bits, depth, 19, groups, with_zeros=rows > 1)
    a, codes = make(2, rows, depth), np.asarray(codes, order=order)
    with blockdsl.check():
        assert_close(ops.quantized_gemm(a, codes, *rest, **options), a @ exact, np.float32)
        np.testing.assert_array_equal(ops.dequantize(codes, *rest), exact.astype(np.float16))


@pytest.mark.parametrize("bits, group_size", [(4, 40), (8, 5), (8, None)])
def test_quantize_rounds_to_the_nearest_code(make, bits, group_size):
    w = make(70, 80).T
    w[:, 3] = 0
    with blockdsl.check():
        codes, scales = ops.quantize(w, bits, group_size)
        error = np.abs(ops.dequantize(codes, scales) - w).reshape(len(scales), -1, 70)
    peaks = np.abs(w).reshape(error.shape).max(1)
    np.testing.assert_allclose(scales, peaks / (2 ** (bits - 1) - 1), rtol=1e-6)
    assert (error <= 0.5001 * scales[:, None]).all()


def test_a_weight_that_is_not_finite_spoils_its_group_and_no_other(chip, make):
    w = make(16, 3, dtype=bf16)
    w[1, 0], w[9, 2] = np.nan, np.inf
    got = ops.dequantize(*ops.quantize(w, group_size=8)).astype(np.float32)
    np.testing.assert_array_equal(np.isnan(got), np.repeat([[1, 0, 0], [0, 0, 1]], 8, 0))
    assert np.nanmax(np.abs(got - w)) < 0.3
