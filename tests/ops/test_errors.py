"""Bad arguments are refused by name, and `out` is left as it was."""

import subprocess
import sys

import numpy as np
import pytest

from blockdsl import ops


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


A, B, X, W, Q = ones(3, 4), ones(4, 5), ones(1, 5, 5, 2), ones(3, 2, 2, 2), ones(1, 4, 6, 8)
DY, LABELS, CODES = ones(1, 4, 4, 3), ones(3, dtype=np.int64), ones(4, 5, dtype=np.int32)


@pytest.mark.parametrize(
    "name, value",
    [
        ("a", ones(4)),
        ("a", A.tolist()),
        ("a", ones(3, 4, dtype=np.int32)),
        ("a", ones(3, 4, dtype=np.complex64)),
        ("a", ones(3, 4, dtype=">f4")),
        ("a", np.zeros((3, 4), "f4,u1")["f0"]),
        ("b", None),
        ("b", ones(5, 5)),
        ("b", ones(4, 5, dtype=np.float16)),
        ("c", ones(5, 3)),
        ("bias", ones(3)),
        ("bias", 1.0),
        ("residual", ones(2, 3, 5)),
        ("residual", ones(3, 5, dtype=bool)),
        ("a_scale", ones(5)),
        ("b_scale", ones(3)),
        ("alpha", "2"),
        ("beta", 1),
        ("activation", "gleu"),
        ("activation", np.tanh),
        ("final_activation", "tanh"),
        ("residual_op", "subtract"),
        ("residual_op", "multiply"),
        ("out", ones(5, 3)),
        ("out", ones(3, 5, dtype=np.int32)),
        ("out", np.broadcast_to(ones(5), (3, 5))),
        ("out", np.frombuffer(bytes(60), np.float32).reshape(3, 5)),
        ("out_dtype", "int8"),
        ("out_dtype", "float33"),
        ("precision", "fast"),
        ("tile", "large"),
        ("tile", "96x64_32x2"),
        ("tile", 128),
        ("tune", "yes"),
        ("split_k", 0),
        ("group", 3),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_gemm(name, value):
    out = np.full((3, 5), 7, np.float32)
    with pytest.raises((TypeError, ValueError), match=f"`{name}`"):
        ops.gemm(**{"a": A, "b": B, "out": out} | {name: value})
    assert (out == 7).all()


@pytest.mark.parametrize(
    "words, call",
    [
        ("`a`, .* `b`", lambda: ops.gemm(ones(2, 3, 4), ones(3, 4, 5))),
        ("`tile` .* `tune`", lambda: ops.gemm(A, B, tile="16x16_16x2", tune=True)),
        ("Did you mean 'split_k'", lambda: ops.gemm(A, B, splitk=2)),
        ("`x`", lambda: ops.conv2d(X[0], W)),
        ("`w`", lambda: ops.conv2d(X, W[..., :1])),
        ("`w`", lambda: ops.conv2d(X, W.astype(np.float64))),
        ("`w` .* does not fit", lambda: ops.conv2d(X, W, dilation=5)),
        ("`stride`", lambda: ops.conv2d(X, W, stride=0)),
        ("`padding`", lambda: ops.conv2d(X, W, padding="same")),
        ("`dilation`", lambda: ops.conv2d(X, W, dilation=(1, 1, 1))),
        ("`bias`", lambda: ops.conv2d(X, W, bias=ones(2))),
        ("`dy`", lambda: ops.conv2d_dgrad(DY, W, X.shape, stride=2)),
        ("`x_shape`", lambda: ops.conv2d_dgrad(DY, W, (1, 5, 5, 3))),
        ("`x_shape`", lambda: ops.conv2d_dgrad(DY, W, (5, 5))),
        ("`dy`", lambda: ops.conv2d_wgrad(X, DY, (3, 1, 1, 2))),
        ("`w_shape`", lambda: ops.conv2d_wgrad(X, DY, (3, 2, 2, 1))),
        ("`groups`", lambda: ops.conv2d(X, W, groups=0)),
        ("`x` has 2 channels, .* `groups`", lambda: ops.conv2d(X, W[:2], groups=2)),
        ("`groups` .* 3 filters", lambda: ops.conv2d(X, W[..., :1], groups=2)),
        ("`codes`", lambda: ops.quantized_gemm(A, B, B[:1])),
        ("`a`", lambda: ops.quantized_gemm(A, CODES, B[:1])),
        ("`scales` has 3 groups", lambda: ops.quantized_gemm(ones(1, 32), CODES, B[:3])),
        ("`zeros`", lambda: ops.dequantize(CODES, B, B[:2])),
        ("`tile`", lambda: ops.quantized_gemm(ones(1, 32), CODES, B, tile="16x16_4x1")),
        ("`bits`", lambda: ops.quantize(B, 3)),
        ("`w` has 4 rows", lambda: ops.quantize(B)),
        ("`group_size`", lambda: ops.quantize(ones(16, 2), 4, 4)),
        ("`mask`", lambda: ops.attention(Q, Q, Q, mask=ones(6, 6))),
        ("`bias`", lambda: ops.attention(Q, Q, Q, bias=ones(6, 5))),
        ("`k_cache`", lambda: ops.paged_attention(Q, Q[..., :4], Q, CODES[:1], LABELS[:1])),
        ("`page_table`", lambda: ops.paged_attention(Q, Q, Q, CODES, LABELS[:1])),
        ("`lengths`", lambda: ops.paged_attention(Q, Q, Q, CODES[:1], ones(1))),
        ("`q`", lambda: ops.attention(Q[0], Q, Q)),
        ("`k`", lambda: ops.attention(Q, Q[..., :4], Q)),
        ("`k` has 3 heads", lambda: ops.attention(Q, Q[:, :3], Q[:, :3])),
        ("`v`", lambda: ops.attention(Q, Q, Q[:, :, :5])),
        ("`v`", lambda: ops.attention(Q, Q, Q.astype(np.float16))),
        ("`v` .* 256", lambda: ops.attention(Q, Q, ones(1, 4, 6, 257))),
        ("`lse`", lambda: ops.attention_backward(Q, Q, Q, Q, Q, Q)),
        ("`grad`", lambda: ops.attention_backward(A, Q, Q, Q, Q, Q[..., 0])),
        ("`x`", lambda: ops.softmax(LABELS)),
        ("`axis`", lambda: ops.softmax(A, 2)),
        ("`grad`", lambda: ops.softmax_backward(B, A)),
        ("`weight`", lambda: ops.rms_norm(A, ones(3))),
        ("`bias`", lambda: ops.layer_norm(A, ones(4), ones(1, 4))),
        ("`grad`", lambda: ops.layer_norm_backward(B, A)),
        ("`labels`", lambda: ops.cross_entropy(A, ones(3))),
        ("`labels`", lambda: ops.cross_entropy(B, LABELS)),
        ("`reduction`", lambda: ops.cross_entropy(A, LABELS, reduction="max")),
        ("`grad`", lambda: ops.cross_entropy_backward(ones(3), A, LABELS)),
        ("`target`", lambda: ops.tiles("sm_91")),
        ("`schema`", lambda: ops.custom_op("scale(Tensor x) -> Tensor", print, print)),
        ("`schema`", lambda: ops.custom_op("a::b(Tensor x, int n=1) -> Tensor", print, print)),
    ],
)
def test_other_calls(words, call):
    with pytest.raises((TypeError, ValueError), match=words):
        call()


def test_out_must_not_overlap_what_is_still_to_be_read():
    square, other = ones(4, 4), ones(4, 4)
    with pytest.raises(ValueError, match="`out` overlaps `a`"):
        ops.gemm(square, other, out=square)
    with pytest.raises(ValueError, match="`out` overlaps `residual`"):
        ops.gemm(other, other, residual=square.T, out=square)
    assert (square == 1).all()


def test_numpy_users_never_load_pytorch():
    script = """
import sys, numpy, blockdsl
with blockdsl.use_backend("interpreter"):
    blockdsl.ops.gemm(numpy.eye(2), numpy.eye(2))
print({"torch", "ml_dtypes"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
