"""Tiny blocks and many programs, as people write them for a GPU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import blockdsl
import blockdsl.language as bl
from benchmarks.corpora.case import BF16, F32, I8, Case, idiom, randn
from blockdsl import cdiv


@blockdsl.kernel
def add_kernel(x, y, z, n, BLOCK: bl.constexpr):
    i = bl.program_id(0) * BLOCK + bl.arange(0, BLOCK)
    bl.store(z + i, bl.load(x + i, i < n) + bl.load(y + i, i < n), i < n)


@idiom(block_1=(1,), block_16=(16,), block_64=(64,), block_1024=(1024,))
def add(block: int, n: int = 1 << 20) -> Case:
    def ours(x: Tensor, y: Tensor) -> Any:
        add_kernel[(cdiv(n, block),)](x, y, z := torch.empty_like(x), n, block)
        return z

    return Case((randn(n), randn(n)), ours, {"PyTorch": torch.add})


@blockdsl.kernel
def softmax_kernel(x, y, n, BLOCK: bl.constexpr):
    i = bl.arange(0, BLOCK)
    row = bl.load(x + bl.program_id(0) * n + i, i < n, -float("inf"))
    e = bl.exp(row - bl.max(row))
    bl.store(y + bl.program_id(0) * n + i, e / bl.sum(e), i < n)


@idiom(rows_10=(10,), rows_60=(60,))
def softmax(n: int) -> Case:
    def ours(x: Tensor) -> Any:
        softmax_kernel[(len(x),)](x, y := torch.empty_like(x), n, blockdsl.next_power_of_2(n))
        return y

    return Case((randn((1 << 20) // n, n),), ours, {"PyTorch": lambda x: x.softmax(1)})


@blockdsl.kernel
def spmv_kernel(starts, columns, values, x, y, BLOCK: bl.constexpr):
    row, acc = bl.program_id(0), bl.zeros((BLOCK,), bl.float32)
    end = bl.load(starts + row + 1)
    for start in range(bl.load(starts + row), end, BLOCK):
        i = start + bl.arange(0, BLOCK)
        acc += bl.load(values + i, i < end, 0.0) * bl.load(
            x + bl.load(columns + i, i < end, 0), i < end, 0.0
        )
    bl.store(y + row, bl.sum(acc))


@idiom()
def spmv(n: int = 1 << 16) -> Case:
    starts = functional.pad(torch.randint(4, 28, (n,)).cumsum(0), (1, 0)).int()
    columns, values = (
        torch.randint(n, (int(starts[-1]),), dtype=torch.int32),
        randn(int(starts[-1])),
    )
    matrix = torch.sparse_csr_tensor(starts, columns, values, (n, n), check_invariants=False)

    def ours(x: Tensor) -> Any:
        spmv_kernel[(n,)](starts, columns, values, x, y := torch.empty_like(x), 32)
        return y

    return Case((randn(n),), ours, {"PyTorch": matrix.mv})


@blockdsl.kernel
def transpose_kernel(x, y, M, N, B: bl.constexpr):
    rows, cols = bl.program_id(0) * B + bl.arange(0, B), bl.program_id(1) * B + bl.arange(0, B)
    on = (rows < M)[:, None] & (cols < N)[None, :]
    bl.store(
        y + cols[None, :] * M + rows[:, None],
        bl.load(x + rows[:, None] * N + cols[None, :], on),
        on,
    )


@idiom(fp32=(F32,), bf16=(BF16,))
def transpose(dtype: torch.dtype, M: int = 1024, N: int = 2048) -> Case:
    def ours(x: Tensor) -> Any:
        transpose_kernel[M // 32, N // 32](x, y := x.new_empty(N, M), M, N, 32)
        return y

    return Case((randn(M, N, dtype=dtype),), ours, {"PyTorch": lambda x: x.T.contiguous()})


@blockdsl.kernel
def quantize_kernel(x, q, scales, LARGEST: bl.constexpr):
    i = bl.program_id(0) * 128 + bl.arange(0, 128)
    group = bl.load(x + i).to(bl.float32)
    scale = bl.max(bl.abs(group)) / LARGEST
    bl.store(q + i, group / scale)
    bl.store(scales + bl.program_id(0), scale)


@idiom(int8=(I8, 127.0), fp8=(torch.float8_e4m3fn, 448.0))
def quantize(dtype: torch.dtype, largest: float) -> Case:
    def ours(x: Tensor) -> Any:
        quantize_kernel[(len(x),)](
            x, q := torch.empty_like(x, dtype=dtype), s := torch.empty(len(x)), largest
        )
        return q, s

    def peer(x: Tensor) -> Any:
        s = x.abs().amax(1, keepdim=True).float() / largest
        return (x / s).to(dtype), s

    return Case((randn(8192, 128, dtype=BF16),), ours, {"PyTorch": peer})
