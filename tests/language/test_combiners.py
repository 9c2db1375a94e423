"""Combiners that assert, loop, load or use values from outside."""

import itertools

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from tests.language.harness import assert_same, offsets, sample

offsets = bl.constexpr_function(offsets)


@blockdsl.kernel
def euclid(a, b):
    while b != 0:
        a, b = b, a % b
    return a


@blockdsl.kernel
def compose(scale, shift, next_scale, next_shift):
    """Affine maps, which do not commute."""
    assert scale != 0, "a map is constant"
    return scale * next_scale, shift * next_scale + next_shift


@blockdsl.kernel
def folds(x, y, table, out, SHAPE: bl.constexpr, AXIS: bl.constexpr):
    at = offsets(SHAPE)
    a, b, size = bl.load(x + at), bl.load(y + at), at.numel
    modulus = bl.max(b) + 7
    rows = (
        bl.reduce(b * 6, AXIS, euclid, keep_dims=True),
        bl.reduce(b, AXIS, lambda p, q: (p + q) % modulus, keep_dims=True),
        bl.reduce(b, AXIS, lambda p, q: bl.load(table + p * 4 + q), keep_dims=True),
        bl.associative_scan((a, b), AXIS, compose)[1],
        bl.associative_scan((a, b), AXIS, compose, reverse=True)[1],
    )
    for row, value in enumerate(rows):
        bl.store(out + row * size + at, value)


@pytest.mark.parametrize(
    "shape, axis", [((64,), 0), ((8, 4), 0), ((2, 4, 2), 1), ((4, 1), 1)], ids=str
)
def test_any_code_may_combine(backend, shape, axis):
    a = np.where(sample(bool, shape), 1, -1).astype(np.int32)
    b = abs(sample(np.int32, shape, 1, limit=3))
    table = np.bitwise_xor.outer(np.arange(4), np.arange(4)).astype(np.int32)
    out = np.zeros((5, *shape), np.int32)
    folds[1](a, b, table, out, shape, axis)

    def scanned(a, b):
        pairs = zip(np.moveaxis(a, axis, 0), np.moveaxis(b, axis, 0))
        maps = itertools.accumulate(pairs, lambda f, g: (f[0] * g[0], f[1] * g[0] + g[1]))
        return np.stack([shift for _, shift in maps], axis)

    wanted = np.broadcast_arrays(
        np.gcd.reduce(b * 6, axis, keepdims=True),
        b.sum(axis, keepdims=True) % (b.max() + 7),
        np.bitwise_xor.reduce(b, axis, keepdims=True),
        scanned(a, b),
        np.flip(scanned(np.flip(a, axis), np.flip(b, axis)), axis),
    )
    assert_same(out, np.array(wanted, np.int32))


def test_a_combiners_assertion_faults_at_its_line(backend):
    a, b = np.array([1, 1, 0, 1], np.int32), np.ones(4, np.int32)
    with pytest.raises(blockdsl.KernelFault, match="a map is constant") as caught:
        folds[1](a, b, np.zeros(16, np.int32), np.zeros(20, np.int32), (4,), 0)
    assert "assert scale != 0" in str(caught.value)


@blockdsl.kernel
def talkative_sum(out):
    def add(a, b):
        print("sum", a + b)
        return a + b

    bl.store(out, bl.reduce(bl.arange(0, 4), 0, add))


def test_a_combiner_may_print(backend, capfd):
    talkative_sum[1](np.zeros(1, np.int32))
    assert sorted(line.split()[-1] for line in capfd.readouterr().out.splitlines()) == [
        "1",
        "5",
        "6",
    ]
