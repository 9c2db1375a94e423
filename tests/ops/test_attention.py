"""`attention`, forward and backward, against float64."""

import tracemalloc

import numpy as np
import pytest

from blockdsl import ops
from blockdsl.backends.target import Target
from blockdsl.ops.plans import plan_for
from tests.ops import reference
from tests.ops.reference import assert_close, bf16


def check(make, dtype, heads, lengths, dims, **options):
    """`heads` and `lengths` are those of q and k, and `dims` those of k and v."""
    q = make(2, lengths[0], heads[0], dims[0], dtype=dtype).swapaxes(1, 2)
    k, v = (make(2, heads[1], lengths[1], dim, dtype=dtype) for dim in dims)
    grad = make(*q.shape[:3], dims[1], dtype=dtype)
    out, lse = ops.attention(q, k, v, return_lse=True, **options)
    results = out, *ops.attention_backward(grad, q, k, v, out, lse, **options)
    for got, want in zip(results, reference.attention(grad, q, k, v, **options), strict=True):
        assert_close(got, want, dtype, 4 if got.itemsize == 2 else None)


def test_causal_with_grouped_heads_and_several_blocks(chip, make):
    check(make, np.float16, (2, 1), (150, 131), (16, 16), causal=True)


def test_odd_sizes_and_a_scale(chip, make):
    check(make, np.float32, (3, 3), (13, 11), (10, 7), scale=0.7)


def test_no_queries_or_no_keys(chip, make):
    check(make, np.float32, (3, 3), (0, 11), (10, 7))
    check(make, np.float32, (3, 3), (13, 0), (10, 7))


def test_the_largest_heads(chip, make):
    q, k, v = (make(1, 1, length, 256, dtype=bf16) for length in (1, 16, 16))
    assert_close(ops.attention(q, k, v), reference.attention(q, q, k, v)[0], bf16, 4)


@pytest.mark.parametrize("cores", [1, 64], ids=["one pass", "two passes"])
def test_both_backward_forms_on_the_cpu(make, monkeypatch, cores):
    monkeypatch.setattr(Target, "workers", lambda target: cores)
    plan_for.cache_clear()
    check(make, np.float64, (4, 2), (290, 530), (16, 16), causal=True)


def test_scores_far_from_zero(make):
    q, k, v = np.full((2, 3, 13, 10), 9, "f"), make(2, 3, 11, 10) / 8 - 9, make(2, 3, 11, 7)
    grad = make(2, 3, 13, 7)
    out, lse = ops.attention(q, k, v, return_lse=True)
    results = out, *ops.attention_backward(grad, q, k, v, out, lse)
    for got, want in zip(results, reference.attention(grad, q, k, v)):
        np.testing.assert_allclose(got, want, atol=1e-3)  # a score of -256 is known to 3e-5


def test_scores_of_minus_infinity_are_masks(chip, make):
    """The first head sees nothing in a whole block of keys, and the second nothing at all."""
    q, k, v = (make(1, 2, length, 16, dtype=np.float16) for length in (2, 150, 150))
    q[..., 0], k[0, 0, :140, 0], k[0, 1, :, 0] = 1, -np.inf, -np.inf
    out = ops.attention(q, k, v)
    want = reference.attention(q[:, :1], q[:, :1], k[:, :1, 140:], v[:, :1, 140:])[0]
    assert_close(out[:, :1], want, np.float16, 4)
    assert (out[:, 1] == 0).all()


def test_memory_is_linear_in_the_length(make):
    grad, q, k, v = (make(2, heads, 1030, 16, dtype=np.float64) for heads in (4, 4, 2, 2))

    def both():
        out, lse = ops.attention(q, k, v, causal=True, return_lse=True)
        ops.attention_backward(grad, q, k, v, out, lse, causal=True)

    both(), both()
    tracemalloc.start()
    both()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 3 * q.nbytes < peak < 4 * q.nbytes  # the scores would be 64 times q
