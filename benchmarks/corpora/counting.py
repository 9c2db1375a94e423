"""Random numbers, sorting, counting and scans, as people write them for a GPU."""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import blockdsl
import blockdsl.language as bl
from benchmarks.corpora.case import Case, idiom, jitted, randn
from blockdsl import cdiv


@blockdsl.kernel
def dropout_kernel(x, y, n, p, seed, BLOCK: bl.constexpr):
    i = bl.program_id(0) * BLOCK + bl.arange(0, BLOCK)
    bl.store(y + i, bl.where(bl.rand(seed, i) > p, bl.load(x + i, i < n) / (1 - p), 0.0), i < n)


@idiom()
def dropout(n: int = 1 << 20) -> Case:
    def ours(x: Tensor) -> Any:
        dropout_kernel[(cdiv(n, 1024),)](x, y := torch.empty_like(x), n, 0.25, 7, 1024)
        return y

    random = np.random.default_rng()

    def by_numpy(x: Tensor) -> Any:
        return x.numpy() * (random.random(n, np.float32) > 0.25) * np.float32(4 / 3)

    peers = {"PyTorch": lambda x: functional.dropout(x, 0.25), "NumPy": by_numpy}
    return Case((torch.ones(n),), ours, peers, compared=lambda y: (y * y).mean(), tolerance=1e-2)


@blockdsl.kernel
def sort_kernel(x, y, N: bl.constexpr):
    i = bl.program_id(0) * N + bl.arange(0, N)
    bl.store(y + i, bl.sort(bl.load(x + i)))


@idiom(rows_64=(64,), rows_1024=(1024,))
def sort(N: int) -> Case:
    def ours(x: Tensor) -> Any:
        sort_kernel[(len(x),)](x, y := torch.empty_like(x), N)
        return y

    peers = {"PyTorch": lambda x: x.sort()[0], "NumPy": lambda x: np.sort(x.numpy())}
    return Case((randn((1 << 18) // N, N),), ours, peers)


@blockdsl.kernel
def histogram_kernel(
    x, counts, n, BINS: bl.constexpr, BLOCK: bl.constexpr, BY_ATOMICS: bl.constexpr
):
    i = bl.program_id(0) * BLOCK + bl.arange(0, BLOCK)
    values = bl.load(x + i, i < n, 0)
    if BY_ATOMICS:
        bl.atomic_add(counts + values, 1, i < n)
    else:
        bl.atomic_add(counts + bl.arange(0, BINS), bl.histogram(values, BINS, mask=i < n))


@idiom(builtin=(False,), atomics=(True,))
def histogram(by_atomics: bool, n: int = 1 << 20) -> Case:
    def ours(x: Tensor) -> Any:
        histogram_kernel[(cdiv(n, 1024),)](x, counts := x.new_zeros(256), n, 256, 1024, by_atomics)
        return counts

    peers = {"PyTorch": torch.bincount, "NumPy": lambda x: np.bincount(x.numpy())}
    return Case((torch.randint(256, (n,), dtype=torch.int32),), ours, peers)


@blockdsl.kernel
def then(a1, b1, a2, b2):
    return a1 * a2, b1 * a2 + b2


@blockdsl.kernel
def recurrence_kernel(a, b, h, T: bl.constexpr):
    i = bl.program_id(0) * T + bl.arange(0, T)
    bl.store(h + i, bl.associative_scan((bl.load(a + i), bl.load(b + i)), 0, then)[1])


@idiom()
def recurrence(T: int = 1024) -> Case:
    def ours(a: Tensor, b: Tensor) -> Any:
        recurrence_kernel[(len(a),)](a, b, h := torch.empty_like(a), T)
        return h

    def peer(a: Tensor, b: Tensor) -> Any:
        a, h = a.T.contiguous(), b.T.contiguous()
        for t in range(1, T):
            h[t].addcmul_(h[t - 1], a[t])
        return h.T

    def loops(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        h = np.empty_like(b)
        for row in numba.prange(len(a)):
            state = np.float32(0)
            for t in range(T):
                h[row, t] = state = state * a[row, t] + b[row, t]
        return h

    return Case((torch.rand(1024, T), randn(1024, T)), ours, {"PyTorch": peer, **jitted(loops)})
