"""The three convolutions against float64."""

import numpy as np
import pytest

import blockdsl
from blockdsl import ops
from tests.ops.reference import Convolution, assert_close

CASES = {
    "any channels": (
        (2, 9, 8, 3),
        (5, 3, 2, 3),
        np.float32,
        {"stride": (2, 3), "padding": (1, 2), "dilation": (1, 2)},
    ),
    "aligned channels": ((2, 7, 6, 32), (32, 3, 3, 32), np.float16, {"stride": 2, "padding": 1}),
}


def check(make, x_shape, w_shape, dtype=np.float32, order=(0, 1, 2, 3), **geometry):
    """Check all three, each with an epilogue. `order` is that of the axes in memory."""
    exact = Convolution(x_shape, w_shape, **geometry)
    x, w, dy = (
        make(*np.take(shape, order), dtype=dtype).transpose(np.argsort(order))
        for shape in (x_shape, w_shape, exact.y_shape)
    )
    got = ops.conv2d(x, w, bias=(bias := make(len(w))), residual=dy, **geometry)
    assert_close(got, exact.forward(x, w) + bias + dy, dtype)
    got = ops.conv2d_dgrad(dy, w, x_shape, bias=x[:1, :, :1], **geometry)
    assert_close(got, exact.dgrad(dy, w) + x[:1, :, :1], dtype)
    got = ops.conv2d_wgrad(x, dy, w_shape, c=w, beta=2, **geometry)
    assert_close(got, exact.wgrad(x, dy) + 2.0 * w, dtype)


@pytest.mark.parametrize("case", CASES)
def test_forward_and_gradients(chip, make, case):
    x_shape, w_shape, dtype, geometry = CASES[case]
    exact = Convolution(x_shape, w_shape, **geometry)
    x, w, dy = (make(*shape, dtype=dtype) for shape in (x_shape, w_shape, exact.y_shape))
    options = geometry | {"tile": "64x32_32x2" if dtype is np.float16 else "16x16_16x2"}
    got = ops.conv2d(x, w, bias=(bias := make(len(w))), activation="relu", residual=dy, **options)
    assert_close(got, np.maximum(exact.forward(x, w) + bias, 0) + dy, dtype)
    got = ops.conv2d_dgrad(dy, w, x_shape, c=x, beta=2, **options)
    assert_close(got, exact.dgrad(dy, w) + 2.0 * x, dtype)
    assert_close(ops.conv2d_wgrad(x, dy, w_shape, **options), exact.wgrad(x, dy), dtype)


def test_phases_that_no_tap_reaches(chip, make):
    """Vertically, stride and dilation share a factor. Horizontally, the stride skips pixels."""
    geometry = {"stride": (4, 3), "padding": (3, 0), "dilation": (6, 1)}
    exact = Convolution((1, 15, 7, 4), (25, 3, 1, 4), **geometry)
    dy, w = make(*exact.y_shape), make(25, 3, 1, 4)
    got = ops.conv2d_dgrad(dy, w, (1, 15, 7, 4), tile="16x16_16x2", **geometry)
    assert_close(got, exact.dgrad(dy, w), np.float32)


def test_split_integer_weight_gradient_of_a_channels_first_image(chip, make):
    x, dy = make(2, 3, 20, 20, dtype=np.uint8).transpose(0, 2, 3, 1), make(2, 19, 19, 5, dtype="i1")
    got = ops.conv2d_wgrad(x, dy, (5, 2, 2, 3), split_k=2, tile="16x16_32x2")
    np.testing.assert_array_equal(got, Convolution(x.shape, got.shape).wgrad(x, dy))


def test_empty_shapes(chip, make):
    x, w, dy = make(0, 4, 4, 2), make(3, 1, 1, 2), make(0, 4, 4, 3)
    assert ops.conv2d(x, w).shape == dy.shape
    assert ops.conv2d_dgrad(dy, w, x.shape).shape == x.shape
    np.testing.assert_array_equal(ops.conv2d_wgrad(x, dy, w.shape, tile="16x16_16x2"), 0 * w)


def test_random_geometries_with_the_default_tile(make):
    rng = np.random.default_rng(1)
    for trial in range(10):
        stride, padding, dilation, taps = (tuple(rng.integers(1, 5, 2)) for _ in range(4))
        geometry = {"stride": stride, "padding": [n - 1 for n in padding], "dilation": dilation}
        taps = taps if trial % 4 else (1, 1)
        channels, filters = rng.choice([0, 1, 3, 25, 32, 50], 2)
        x, w = make(2, 13, 14, channels), make(filters, *taps, channels)
        exact = Convolution(x.shape, w.shape, **geometry)
        dy = make(*exact.y_shape)
        with blockdsl.check():
            results = (
                ops.conv2d(x, w, **geometry),
                ops.conv2d_dgrad(dy, w, x.shape, **geometry),
                ops.conv2d_wgrad(x, dy, w.shape, **geometry),
            )
        for got, want in zip(
            results, (exact.forward(x, w), exact.dgrad(dy, w), exact.wgrad(x, dy))
        ):
            assert_close(got, want, np.float32)


def test_an_infinite_pixel_reaches_only_the_outputs_over_it(make):
    x, w = make(1, 5, 5, 3), make(2, 2, 2, 3)
    x[0, 2, 2] = np.inf
    spoilt = np.zeros((4, 4), bool)
    spoilt[1:3, 1:3] = True
    np.testing.assert_array_equal(~np.isfinite(ops.conv2d(x, w)).all((0, 3)), spoilt)


def test_depthwise(chip, make):
    check(make, (1, 4, 5, 12), (12, 2, 2, 1), np.float16, groups=12, padding=1, stride=(1, 2))


@pytest.mark.parametrize(
    "x_shape, w_shape, geometry",
    [
        ((2, 6, 5, 6), (9, 3, 2, 2), {"groups": 3, "stride": 2, "padding": 1}),
        ((1, 4, 5, 64), (6, 1, 2, 32), {"groups": 2}),
        ((2, 4, 3, 6), (4, 1, 1, 3), {"groups": 2}),
        ((2, 6, 5, 3), (6, 2, 2, 1), {"groups": 3, "padding": (1, 2), "dilation": (1, 2)}),
        ((1, 7, 6, 5), (5, 4, 4, 1), {"groups": 5, "padding": 2, "stride": (2, 3), "dilation": 2}),
        ((1, 3, 20, 300), (300, 1, 2, 1), {"groups": 300}),
        ((1, 4, 3, 18), (27, 2, 1, 2), {"groups": 9, "padding": 1}),
        ((2, 4, 3, 6), (5, 1, 1, 6), {}),
        ((2, 9, 8, 3), (5, 3, 5, 3), {"stride": 2, "padding": 2, "order": (0, 3, 1, 2)}),
        ((2, 4, 3, 6), (5, 1, 1, 6), {"order": (2, 1, 3, 0)}),
    ],
)
def test_groups_and_the_choices_of_kernel(make, x_shape, w_shape, geometry):
    with blockdsl.check():
        check(make, x_shape, w_shape, **geometry)


def test_an_infinite_channel_stays_in_its_group(make):
    x = make(1, 3, 3, 4)
    x[..., 1] = np.inf
    for channels, spoilt in (1, [0, 1, 0, 0]), (2, [1, 1, 0, 0]):
        with blockdsl.use_backend("interpreter"):
            y = ops.conv2d(x, make(4, 2, 2, channels), groups=4 // channels)
        np.testing.assert_array_equal(~np.isfinite(y), np.broadcast_to(spoilt, y.shape))
