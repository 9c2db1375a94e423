"""`attention`, forward and backward, against float64."""

import tracemalloc

import numpy as np
import pytest

import blockdsl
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


def test_a_mask_and_a_bias(chip, make):
    mask, bias = make(2, 1, 13, 20) > -0.5, make(2, 13, 20, dtype=np.float16)
    mask[1, 0, 3] = False
    check(make, np.float16, (2, 1), (13, 20), (16, 16), mask=mask, bias=bias)


@pytest.mark.parametrize("shape", [(), (135,), (131, 1), (2, 1, 1, 135), (2, 2, 131, 135)])
def test_a_bias_is_broadcast_and_its_gradient_summed(make, shape):
    bias = np.asarray(make(*shape) + 200)
    q, k, v, grad = (make(2, 2, n, 4, dtype=np.float64) for n in (131, 135, 135, 131))
    with blockdsl.check():
        out, lse = ops.attention(q, k, v, bias=bias, causal=True, return_lse=True)
        results = out, *ops.attention_backward(grad, q, k, v, out, lse, bias=bias, causal=True)
    wanted = reference.attention(grad, q, k, v, bias=bias, causal=True)
    for got, want in zip(results, wanted, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-10, strict=got.itemsize == 8)


def test_a_bias_of_minus_infinity_or_the_lowest_float_is_a_mask(make):
    q, k, v, grad = (make(1, 1, 5, 4) for _ in range(4))
    bias = np.zeros((5, 5), np.float32)
    bias[0], bias[1], bias[2, :3], bias[3, 1:] = -np.inf, *[np.finfo("f").min] * 2, -np.inf
    grad[:, :, 1] = 0
    with blockdsl.use_backend("interpreter"):
        out, lse = ops.attention(q, k, v, bias=bias, return_lse=True)
        results = out, *ops.attention_backward(grad, q, k, v, out, lse, bias=bias)
    for got, want in zip(results, reference.attention(grad, q, k, v, bias=bias), strict=True):
        assert_close(got, want, np.float32)


def check_paged(make, dtypes, page, queries, lengths, causal=True):
    """Pages are shuffled. Slots that are not in use hold NaN, and unused pages are -1."""
    most = -(-max(lengths) // page)
    table = np.random.default_rng(0).permutation(len(lengths) * most).reshape(-1, most)
    q = make(len(lengths), 4, queries, 16, dtype=dtypes[0])
    caches = [np.full((table.size, page, 2, dim), np.nan, dtypes[1]) for dim in (16, 10)]
    wanted = []
    for b, length in enumerate(lengths):
        at, table[b, -(-length // page) :] = np.arange(length), -1
        k, v = (make(length, 2, dim, dtype=dtypes[1]) for dim in (16, 10))
        caches[0][table[b, at // page], at % page], caches[1][table[b, at // page], at % page] = (
            k,
            v,
        )
        mask = np.tri(queries, length, length - queries, bool) | (not causal)
        k, v, grad = k.swapaxes(0, 1)[None], v.swapaxes(0, 1)[None], q[b : b + 1, ..., :10]
        wanted += list(reference.attention(grad, q[b : b + 1], k, v, mask=mask)[0])
    caches = [cache.swapaxes(1, 2) for cache in caches]
    got = ops.paged_attention(q, *caches, table, np.int32(lengths), causal=causal)
    assert_close(got, np.array(wanted), dtypes[0], 4 if got.itemsize == 2 else None)


def test_a_paged_cache_whose_keys_are_split(chip, make):
    check_paged(make, (np.float16, np.float16), 16, 1, [0, 515, 7])


@pytest.mark.parametrize("page, queries, causal", [(5, 3, True), (128, 70, True), (1, 2, False)])
def test_other_pages_several_queries_and_a_narrow_cache(make, page, queries, causal):
    with blockdsl.check():
        check_paged(make, (np.float32, reference.e4m3), page, queries, [140, 2], causal)


@pytest.mark.parametrize("name, page, length", [("page_table", 2, 5), ("lengths", 1, 9)])
def test_a_page_or_a_length_out_of_range_is_a_fault(make, name, page, length):
    q, cache = make(1, 1, 1, 4), make(2, 1, 4, 4)
    with blockdsl.use_backend("interpreter"), pytest.raises(blockdsl.KernelFault, match=name):
        ops.paged_attention(q, cache, cache, np.int32([[0, page]]), np.int32([length]))
