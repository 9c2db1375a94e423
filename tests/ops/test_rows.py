"""Softmax, the norms and the loss, forward and backward, against float64."""

import numpy as np
import pytest

import blockdsl
from blockdsl import ops
from tests.ops import reference
from tests.ops.reference import assert_close, bf16, wide


@pytest.mark.parametrize(
    "shape, axis, dtype", [((3, 37, 5), 1, np.float16), ((2, 8200), -1, np.float32)]
)
def test_softmax(chip, make, shape, axis, dtype):
    x, grad = make(*shape, dtype=dtype) + dtype(100), make(*shape, dtype=dtype)
    x[0, :2] = -np.inf
    out = ops.softmax(x, axis)
    assert_close(out, reference.softmax(*wide(x), axis), dtype)
    want = reference.softmax_backward(*wide(grad, out), axis)
    assert_close(ops.softmax_backward(grad, out, axis), want, dtype)


def test_layer_norm(chip, make):
    x, grad, weight, bias = make(3, 47, 131) + 3, make(3, 47, 131), make(131), make(262)[::2]
    results = (
        ops.layer_norm(x, weight, bias, eps=0.1),
        *ops.layer_norm_backward(grad, x, weight, bias, eps=0.1),
    )
    for got, want in zip(results, reference.norm(grad, x, weight, bias, 0.1, True), strict=True):
        assert_close(got, want, np.float32)


def test_rms_norm_of_narrow_floats_with_a_wide_weight(chip, make):
    x, grad, weight = make(5, 3, 48, dtype=bf16)[:, :2], make(5, 2, 48, dtype=bf16), make(48)
    results = ops.rms_norm(x, weight), *ops.rms_norm_backward(grad, x, weight)
    wanted = reference.norm(grad, x, weight, 0, 1e-5, False)
    for got, want, dtype in zip(results, wanted, (bf16, bf16, np.float32)):
        assert_close(got, want, dtype)


def test_layer_norm_of_one_long_row_without_weights(make):
    x, grad = make(9001, dtype=np.float64), make(9001, dtype=np.float64)
    dx, dweight, dbias = ops.layer_norm_backward(grad, x)
    assert dweight is dbias is None
    for got, want in zip((ops.layer_norm(x), dx), reference.norm(grad, x, 1, 0, 1e-5, True)):
        assert_close(got, want, np.float64)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy(chip, make, reduction):
    logits, labels = make(3, 7, 45) * 4, make(3, 7, dtype=np.int64) % 45
    labels[1, 2:5] = -7
    options = {"ignore_index": -7, "reduction": reduction}
    grad = make(3, 7) if reduction == "none" else make()
    loss, dlogits = reference.cross_entropy(grad, logits, labels, **options)
    assert_close(ops.cross_entropy(logits, labels, **options), loss, np.float32)
    assert_close(ops.cross_entropy_backward(grad, logits, labels, **options), dlogits, np.float32)


@pytest.mark.parametrize("label", [45, -1])
def test_a_label_that_is_no_class_faults(chip, make, label):
    with pytest.raises(blockdsl.KernelFault, match="`labels` holds a value that is no class"):
        ops.cross_entropy(make(3, 45), np.array([0, label, 1]), ignore_index=-7)


def test_empty_shapes(chip, make):
    none, weight = make(0, 131), make(131)
    assert ops.softmax(none).shape == ops.rms_norm(none).shape == (0, 131)
    assert ops.softmax(none.T).shape == ops.layer_norm(none.T).shape == (131, 0)
    _, dweight, dbias = ops.layer_norm_backward(none, none, weight, weight)
    np.testing.assert_array_equal([dweight, dbias], np.zeros((2, 131)))
    labels = np.zeros(0, np.int64)
    assert ops.cross_entropy(none, labels, reduction="sum") == 0
    assert np.isnan(ops.cross_entropy(none, labels))
