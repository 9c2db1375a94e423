"""Shape operations, indexing and gathers."""

import itertools

import numpy as np
import pytest

import blockdsl.language as bl
from tests.language.harness import SHAPES, bfloat16, check, name, refused, sample


@pytest.mark.parametrize("shape", SHAPES, ids=name)
def test_every_axis(backend, shape):
    a, b = sample(np.int32, shape), sample(np.int32, shape, 1)

    def cases(x, y):
        yield x.ravel(), a.ravel()
        yield x.reshape(shape[::-1]), a.reshape(shape[::-1])
        yield bl.permute(x, tuple(range(a.ndim))[::-1]), a.T
        yield bl.join(x, y), np.stack([a, b], -1)
        yield bl.join(x, y).split()[1], b
        yield bl.interleave(x, y), np.stack([a, b], -1).reshape(*shape[:-1], -1)
        yield x.broadcast_to(2, *shape), np.broadcast_to(a, (2, *shape))
        for axis, size in enumerate(shape):
            yield bl.flip(x, axis), np.flip(a, axis)
            yield bl.cat(x, y, dim=axis), np.concatenate([a, b], axis)
            yield bl.gather(x, y & (size - 1), axis), np.take_along_axis(a, b & (size - 1), axis)
            yield x[(slice(None),) * axis + (-1,)], a.take(-1, axis)

    check(cases, a, b)


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, bfloat16, np.float32, np.int64], ids=name)
def test_every_width(backend, dtype):
    a, index = sample(dtype, (16, 32)), sample(np.uint8, (4, 32), limit=15)

    def cases(x, at):
        yield x.T, a.T
        yield x.flip(), a[:, ::-1]
        yield x.gather(at, 0), np.take_along_axis(a, index, 0)
        yield bl.cat(x[3], x[:, 0:2].ravel()), np.concatenate([a[3], a[:, :2].ravel()])
        low, high = x.view(16, 16, 2).split()
        yield bl.interleave(high, low), a.reshape(16, 16, 2)[..., ::-1].reshape(16, 32)

    check(cases, a, index)


def test_permutations_and_new_axes(backend):
    a = sample(np.float32, (2, 8, 4))

    def cases(x):
        for order in itertools.permutations(range(3)):
            yield bl.trans(x, *order).reshape(-1) + 1, a.transpose(order).ravel() + 1
        yield bl.trans(x), a.swapaxes(1, 2)
        yield bl.expand_dims(x, (0, -1)), a[None, ..., None]
        yield bl.squeeze(bl.unsqueeze(x, 2), 2), a
        yield bl.broadcast(x[:, :1], x[0])[0], np.broadcast_to(a[:, :1], a.shape)
        yield x[:1, :1, :1].item(), a[0, 0, 0]

    check(cases, a)


def test_slices_run_time_indices_and_padding(backend):
    a, rows = sample(np.float32, (8, 32)), np.array([5, 0, 5, 7], np.int32)
    cuts = np.s_[0, -1, 2:6, ::2, 1::4, ::-1, 6:2:-1, 1:5:2]

    def cases(x, at):
        for cut in cuts:
            yield x[cut], a[cut]
            yield x[..., cut], a[..., cut]
        yield x[-1, 16:], a[-1, 16:]
        yield x[None, 3, ::8, None], a[None, 3, ::8, None]
        yield x[at[0]], a[5]
        yield x[at[3], at[0]], a[7, 5]
        yield x[at], a[rows]
        yield x[:, at], a[:, rows]
        yield bl.pad(at, (1, 3), 9), np.pad(rows, (1, 3), constant_values=9)
        yield x.pad(((8, 0), (16, 16))), np.pad(a, ((8, 0), (16, 16)))

    check(cases, a, rows)


def test_swizzle2d_walks_bands_by_columns(backend):
    cells = [(i, j) for top in (0, 3, 6) for j in range(4) for i in range(top, min(8, top + 3))]
    wanted = np.array(cells, np.int32).reshape(8, 4, 2)

    def cases():
        yield bl.join(*bl.swizzle2d(bl.arange(0, 8)[:, None], bl.arange(0, 4), 8, 4, 3)), wanted

    check(cases)


@pytest.mark.parametrize(
    ("message", "function"),
    [
        ("cannot reshape", lambda p: bl.arange(0, 8).reshape(2, 2)),
        ("3 elements", lambda p: bl.arange(0, 8)[1:4]),
        ("index 8 is out of range", lambda p: bl.arange(0, 8)[8]),
        ("last axis of size 2", lambda p: bl.arange(0, 8).split()),
        ("not an order", lambda p: bl.zeros((2, 2), bl.int8).permute(0, 0)),
        ("block size 9", lambda p: bl.pad(bl.arange(0, 8), (0, 1))),
        ("needs two axes", lambda p: bl.arange(0, 8).T),
    ],
)
def test_refusals(message, function):
    refused(message, function)
