"""Reductions and scans, over every axis of every shape, and in every dtype."""

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from tests.language.harness import FLOATS, INTS, SHAPES, check, name, refused, sample


def backwards(scan, a, axis):
    return np.flip(scan(np.flip(a, axis), axis, dtype=a.dtype), axis)


@pytest.mark.parametrize("shape", SHAPES, ids=name)
def test_every_axis(backend, shape):
    a = sample(np.float32, shape, limit=4)  # whole numbers: sums are exact, and ties are common

    def cases(x):
        for axis in [None, *range(-1, a.ndim - 1)]:
            yield bl.sum(x, axis), a.sum(axis)
            yield x - bl.max(x, axis, keep_dims=True), a - a.max(axis, keepdims=True)
            yield bl.argmin(x, axis), a.argmin(axis).astype(np.int32)
            if axis is not None:
                yield bl.cumsum(x, axis), a.cumsum(axis)
                yield x.cumsum(axis, reverse=True), backwards(np.cumsum, a, axis)

    check(cases, a)


@pytest.mark.parametrize("dtype", [np.bool_, *INTS, *FLOATS], ids=name)
def test_every_dtype(backend, dtype):
    kind, narrow = np.dtype(dtype).kind, np.dtype(dtype).itemsize < 4
    floating = kind not in "iub"
    a = sample(dtype, (4, 16), limit=2 if floating else None)
    total = dtype if floating or not narrow else np.int32 if kind == "i" else np.uint32
    extreme = dtype if not narrow else np.float32 if floating else np.int32

    def cases(x):
        yield x.sum(1), a.sum(1, dtype=total)
        yield x.cumsum(1), a.cumsum(1, dtype=total)
        yield x.cumprod(), a.cumprod(0, dtype=total)
        yield x.max(1), a.max(1).astype(extreme)
        best, where = x.min(0, return_indices=True)
        yield best, a.min(0)
        yield where, a.argmin(0).astype(np.int32)
        yield x.argmax(1, keep_dims=True), a.argmax(1, keepdims=True).astype(np.int32)
        if not floating:
            yield x.xor_sum(1), np.bitwise_xor.reduce(a, 1)
            yield x.reduce_or(0), np.bitwise_or.reduce(a, 0)
            yield x.sum(dtype=bl.int64), a.astype(np.int64).sum()

    check(cases, a)


def test_nan_infinity_and_rounding(backend):
    nan, inf = np.nan, np.inf
    a = np.array([[nan, 1, 5, 5], [2, nan, -inf, 0], [-inf] * 4, [nan] * 4], np.float32)
    many = np.ones(4096, np.float16)
    soft = np.exp(a[:1, 2:] - 5)

    def cases(x, ones):
        yield x.max(1), np.array([5, 2, -inf, nan], np.float32)
        yield x.min(1), np.array([1, -inf, -inf, nan], np.float32)
        yield x.argmax(1), np.array([2, 0, 0, 0], np.int32)
        yield x.sum(1), a.sum(1)
        yield ones.sum(), np.float16(4096)
        yield bl.softmax(x[:1, 2:], 1), soft / soft.sum(), 1e-6
        yield 1 / bl.sum(-bl.zeros([4], bl.float32)), np.float32(-inf)

    check(cases, a, many)


@blockdsl.kernel
def welford(mean_a, spread_a, count_a, mean_b, spread_b, count_b):
    count = count_a + count_b
    step = mean_b - mean_a
    spread = spread_a + spread_b + step * step * count_a * count_b / count
    return mean_a + step * count_b / count, spread, count


@blockdsl.kernel
def compose(scale_a, shift_a, scale_b, shift_b):
    return scale_a * scale_b, shift_a * scale_b + shift_b


@blockdsl.kernel
def last_nonzero(earlier, later):
    if later != 0:
        return later
    return earlier


@pytest.mark.parametrize(("shape", "num_warps"), [((2, 8), 4), ((4, 128), 1), ((64, 8), 8)])
def test_combiners_of_several_operands_keep_their_order(backend, shape, num_warps):
    a, b = sample(np.int32, shape), sample(np.int64, shape, 1)
    sparse, c = a * (b % 4 == 0), sample(np.float32, shape)

    def recurrence(scales, shifts, axis):
        states = np.moveaxis(shifts.copy(), axis, 0)
        for i, scale in list(enumerate(np.moveaxis(scales, axis, 0)))[1:]:
            states[i] += states[i - 1] * scale
        return np.moveaxis(states, 0, axis)

    def cases(x, y, gaps, z):
        for axis in (0, 1):
            pairs = (x.to(bl.int64), y)
            yield bl.associative_scan(pairs, axis, compose)[1], recurrence(a, b, axis)
            wanted = np.flip(recurrence(np.flip(a, axis), np.flip(b, axis), axis), axis)
            yield bl.associative_scan(pairs, axis, compose, reverse=True)[1], wanted
            ones = bl.full(shape, 1, bl.int32)
            mean, spread, count = bl.reduce((z, bl.zeros_like(z), ones), axis, welford)
            yield mean, c.mean(axis), 1e-5
            yield spread / count, c.var(axis), 1e-5
        filled = recurrence((sparse == 0).astype(np.int32), sparse, 1)
        yield gaps.associative_scan(1, last_nonzero), filled

    check(cases, a, b, sparse, c, num_warps=num_warps)


@pytest.mark.parametrize(
    ("message", "function"),
    [
        ("no axis 1", lambda p: bl.sum(bl.arange(0, 4), 1)),
        ("must return (int32)", lambda p: bl.reduce(bl.arange(0, 4), 0, lambda a, b: a / b)),
        (
            "only work on scalars",
            lambda p: bl.arange(0, 4).reduce(0, lambda a, b: bl.sum(a + bl.arange(0, 2))),
        ),
        ("one shape", lambda p: bl.reduce((bl.arange(0, 4), bl.arange(0, 8)), 0, compose)),
    ],
)
def test_refusals(message, function):
    refused(message, function)
