"""Images and physics, as people write them for a GPU."""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

import blockdsl
import blockdsl.language as bl
from benchmarks.corpora.case import F32, Case, idiom, jitted, randn
from blockdsl import cdiv


@blockdsl.kernel
def depthwise_kernel(x, w, y, H, W, C, BLOCK: bl.constexpr):
    plane, i = bl.program_id(1), bl.program_id(0) * BLOCK + bl.arange(0, BLOCK)
    acc = bl.zeros((BLOCK,), bl.float32)
    for dy in range(3):
        for dx in range(3):
            row, col = i // W + dy - 1, i % W + dx - 1
            on = (row >= 0) & (row < H) & (col >= 0) & (col < W)
            acc += bl.load(x + (plane * H + row) * W + col, on, 0.0) * bl.load(
                w + plane % C * 9 + dy * 3 + dx
            )
    bl.store(y + plane * H * W + i, acc, i < H * W)


@idiom()
def depthwise(C: int = 128, S: int = 56) -> Case:
    def ours(x: Tensor, w: Tensor) -> Any:
        depthwise_kernel[cdiv(S * S, 256), len(x) * C](x, w, y := torch.empty_like(x), S, S, C, 256)
        return y

    return Case(
        (randn(2, C, S, S), randn(C, 1, 3, 3)),
        ours,
        {"PyTorch": lambda x, w: functional.conv2d(x, w, None, 1, 1, 1, C)},
    )


@blockdsl.kernel
def stencil_kernel(x, y, n, B: bl.constexpr):
    rows = (bl.program_id(0) * B + bl.arange(0, B))[:, None]
    cols = (bl.program_id(1) * B + bl.arange(0, B))[None, :]
    on, at = (rows < n) & (cols < n), x + (rows + 1) * (n + 2) + cols + 1
    total = (
        bl.load(at - 1, on)
        + bl.load(at + 1, on)
        + bl.load(at - n - 2, on)
        + bl.load(at + n + 2, on)
    )
    bl.store(y + rows * n + cols, total * 0.25, on)


@idiom()
def stencil_fp64(n: int = 1000) -> Case:
    def ours(x: Tensor) -> Any:
        stencil_kernel[cdiv(n, 32), cdiv(n, 32)](x, y := x.new_empty(n, n), n, 32)
        return y

    def peer(x: Tensor) -> Any:
        return (x[1:-1, :-2] + x[1:-1, 2:]).add_(x[:-2, 1:-1]).add_(x[2:, 1:-1]).mul_(0.25)

    def loops(x: np.ndarray) -> np.ndarray:
        y = np.empty((n, n))
        for i in numba.prange(n):
            for j in range(n):
                y[i, j] = (x[i + 1, j] + x[i + 1, j + 2] + x[i, j + 1] + x[i + 2, j + 1]) * 0.25
        return y

    return Case(
        (randn(n + 2, n + 2, dtype=torch.float64),), ours, {"PyTorch": peer, **jitted(loops)}
    )


@blockdsl.kernel
def nbody_kernel(p, out, n, B: bl.constexpr):
    i = bl.program_id(0) * B + bl.arange(0, B)
    x, y, z = bl.load(p + i), bl.load(p + n + i), bl.load(p + 2 * n + i)
    ax, ay, az = bl.zeros_like(x), bl.zeros_like(x), bl.zeros_like(x)
    for start in range(0, n, B):
        j = p + start + bl.arange(0, B)[None, :]
        dx, dy, dz = (
            bl.load(j) - x[:, None],
            bl.load(j + n) - y[:, None],
            bl.load(j + 2 * n) - z[:, None],
        )
        r = bl.rsqrt(dx * dx + dy * dy + dz * dz + 0.01)
        pull = r * r * r
        ax, ay, az = ax + bl.sum(dx * pull, 1), ay + bl.sum(dy * pull, 1), az + bl.sum(dz * pull, 1)
    bl.store(out + i, ax)
    bl.store(out + n + i, ay)
    bl.store(out + 2 * n + i, az)


@idiom(fp64=(torch.float64, np.float64), fp32=(F32, np.float32))
def nbody(dtype: torch.dtype, real: type, n: int = 1024) -> Case:
    def ours(p: Tensor) -> Any:
        nbody_kernel[(n // 64,)](p, out := torch.empty_like(p), n, 64)
        return out

    def peer(p: Tensor) -> Any:
        d = p[:, None] - p[:, :, None]
        return (d * ((d * d).sum(0) + 0.01).rsqrt() ** 3).sum(2)

    def loops(p: np.ndarray) -> np.ndarray:
        out = np.empty_like(p)
        for i in numba.prange(n):
            ax = ay = az = real(0)
            for j in range(n):
                dx, dy, dz = p[0, j] - p[0, i], p[1, j] - p[1, i], p[2, j] - p[2, i]
                r = real(1) / np.sqrt(dx * dx + dy * dy + dz * dz + real(0.01))
                ax, ay, az = ax + dx * r * r * r, ay + dy * r * r * r, az + dz * r * r * r
            out[0, i], out[1, i], out[2, i] = ax, ay, az
        return out

    return Case((randn(3, n, dtype=dtype),), ours, {"PyTorch": peer, **jitted(loops)})
