"""Sorting, top-k and histograms."""

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from tests.language.harness import bfloat16, check, name, refused, sample


@pytest.mark.parametrize("shape", [(1,), (256,), (8, 1), (4, 16), (2, 4, 2, 4)], ids=name)
def test_every_axis(backend, shape):
    a = sample(np.int32, shape)

    def cases(x):
        for axis, size in enumerate(shape):
            k = max(1, size // 4)
            yield bl.sort(x, axis), np.sort(a, axis)
            yield bl.topk(x, k, axis), np.flip(np.sort(a, axis), axis).take(range(k), axis)

    check(cases, a)


@pytest.mark.parametrize(
    "dtype", [np.bool_, np.uint8, np.uint32, np.int64, bfloat16, np.float64], ids=name
)
def test_every_kind_of_dtype_with_nan_last(backend, dtype):
    a = sample(dtype, 8)
    if a.dtype.kind not in "iub":
        a[:4] = [-np.nan, np.inf, -np.inf, np.nan]
    ordered = a[np.argsort(a if a.dtype.kind in "iub" else a.astype(np.float64))]
    bitonic = np.concatenate([ordered[::2], ordered[::-2]])

    def cases(x, y):
        yield x.sort(descending=True), ordered[::-1]
        wide = dtype if a.itemsize >= 4 else np.float32 if dtype is bfloat16 else np.int32
        yield bl.topk(x, 1, descending=False), ordered[:1].astype(wide)
        yield bl.bitonic_merge(y), ordered

    check(cases, a, bitonic)


def counts(a, bins):
    return np.bincount(a[(a >= 0) & (a < bins)], minlength=bins).astype(np.int32)


@pytest.mark.parametrize(("size", "bins"), [(1, 4), (64, 1), (128, 16), (128, 512)])
def test_histogram_skips_masked_and_outside_values(backend, size, bins):
    a = sample(np.int32, size, limit=bins + 1) | sample(np.int32, size, 1, limit=1) & 1

    def cases(x):
        yield bl.histogram(x, bins), counts(a, bins)
        yield bl.histogram(x, bins, mask=x % 3 != 0), counts(a[a % 3 != 0], bins)

    check(cases, a)


def test_histogram_of_more_pairs_than_a_block_can_hold():
    a = np.minimum(sample(np.int64, 1 << 13, limit=1 << 15), (1 << 14) - 1)

    def cases(x):
        yield x.histogram(1 << 14), counts(a, 1 << 14)
        yield (x * 0).histogram(256), counts(a * 0, 256)
        yield (x + 2**32).histogram(256), np.zeros(256, np.int32)

    with blockdsl.use_backend("interpreter"):
        check(cases, a)


@pytest.mark.parametrize(
    ("message", "function"),
    [
        ("power of two up to 8, not 3", lambda p: bl.topk(bl.arange(0, 8), 3)),
        ("power of two up to 8, not 16", lambda p: bl.topk(bl.arange(0, 8), 16)),
        ("counts integers", lambda p: bl.histogram(bl.arange(0, 8) * 0.5, 4)),
        ("block size 5", lambda p: bl.histogram(bl.arange(0, 8), 5)),
    ],
)
def test_refusals(message, function):
    refused(message, function)
