"""Matrix products, as people write them for a GPU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import blockdsl
import blockdsl.language as bl
from benchmarks.corpora.case import BF16, F16, F32, I8, SPECIAL, Case, Function, Tile, idiom, randn
from blockdsl import cdiv


@blockdsl.kernel
def matmul_kernel(
    a,
    b,
    c,
    M,
    N,
    K,
    sam,
    sak,
    sbk,
    sbn,
    BM: bl.constexpr,
    BN: bl.constexpr,
    BK: bl.constexpr,
    GROUP: bl.constexpr,
    SUMS: bl.constexpr,
):
    pid, per_group = bl.program_id(0), GROUP * bl.cdiv(N, BN)
    top = pid // per_group * GROUP
    height = min(bl.cdiv(M, BM) - top, GROUP)
    rows = (top + pid % per_group % height) * BM + bl.arange(0, BM)
    cols = pid % per_group // height * BN + bl.arange(0, BN)
    ks = bl.arange(0, BK)
    a += (rows % M)[:, None] * sam + ks[None, :] * sak
    b += ks[:, None] * sbk + (cols % N)[None, :] * sbn
    acc = bl.zeros((BM, BN), SUMS)
    for k in range(bl.cdiv(K, BK)):
        left = bl.load(a, ks[None, :] < K - k * BK, 0)
        right = bl.load(b, ks[:, None] < K - k * BK, 0)
        acc = bl.dot(left, right, acc, out_dtype=SUMS)
        a += BK * sak
        b += BK * sbk
    bl.store(c + rows[:, None] * N + cols[None, :], acc, (rows < M)[:, None] & (cols < N)[None, :])


@idiom(
    fp32_128=(F32, (128, 128, 32)),
    fp32_64=(F32, (64, 64, 32)),
    fp32_32=(F32, (32, 32, 32)),
    bf16_128=(BF16, (128, 128, 32)),
    bf16_64=(BF16, (64, 64, 32)),
    bf16_32=(BF16, (32, 32, 32)),
    fp16_128=(F16, (128, 128, 32)),
    fp16_64=(F16, (64, 64, 32)),
    fp16_32=(F16, (32, 32, 32)),
    int8_128=(I8, (128, 128, 32)),
    int8_64=(I8, (64, 64, 32)),
    int8_32=(I8, (32, 32, 32)),
    linear_128=(F32, (128, 128, 32), (256, 1024, 4096), True),
    linear_64=(F32, (64, 64, 32), (256, 1024, 4096), True),
    ragged_128=(F32, (128, 128, 32), (1000, 1000, 1000)),
    one_row_16=(F32, (16, 64, 64), (1, 2048, 4096), True),
    one_row_64=(BF16, (64, 64, 32), (1, 2048, 4096), True),
)
def matmul(
    dtype: torch.dtype, tile: Tile, shape: Tile = (1024, 1024, 1024), transposed: bool = False
) -> Case:
    (M, N, K), result = shape, torch.int32 if dtype is I8 else dtype

    def ours(a: Tensor, b: Tensor) -> Any:
        c, sums = torch.empty(M, N, dtype=result), bl.int32 if dtype is I8 else bl.float32
        matmul_kernel[(cdiv(M, tile[0]) * cdiv(N, tile[1]),)](
            a, b, c, M, N, K, *a.stride(), *b.stride(), *tile, 8, sums
        )
        return c

    def by_numpy(a: Tensor, b: Tensor) -> Any:
        return torch.from_numpy(a.float().numpy() @ b.float().numpy()).to(result)

    peers = {"PyTorch": lambda a, b: (a.float() @ b.float()).to(result), "NumPy": by_numpy}
    if dtype is not F32 and (M == 1 or torch.backends.cpu.get_cpu_capability() == "AVX512"):
        peers[SPECIAL] = torch._int_mm if dtype is I8 else torch.mm  # elsewhere it takes seconds
    a, b = ((9 * randn(*s)).to(dtype) for s in [(M, K), (N, K) if transposed else (K, N)])
    return Case((a, b.T if transposed else b), ours, peers)


@blockdsl.kernel
def gemv_kernel(w, x, y, N, K, BN: bl.constexpr, BK: bl.constexpr):
    rows = bl.program_id(0) * BN + bl.arange(0, BN)
    acc = bl.zeros((BN, BK), bl.float32)
    for start in range(0, K, BK):
        ks = start + bl.arange(0, BK)
        tile = bl.load(
            w + rows[:, None] * K + ks[None, :], (rows < N)[:, None] & (ks < K)[None, :], 0.0
        )
        acc += tile.to(bl.float32) * bl.load(x + ks, ks < K, 0.0).to(bl.float32)[None, :]
    bl.store(y + rows, bl.sum(acc, 1), rows < N)


@idiom(fp32=(F32, 32, 128), bf16=(BF16, 32, 128), bf16_one_row=(BF16, 1, 1024))
def gemv(dtype: torch.dtype, *tile: int) -> Case:
    def ours(w: Tensor, x: Tensor) -> Any:
        y = x.new_empty(len(w))
        gemv_kernel[(cdiv(len(w), tile[0]),)](w, x, y, *w.shape, *tile)
        return y

    peers = {"PyTorch": torch.mv, SPECIAL: lambda w, x: functional.linear(x[None], w)}
    if dtype is F32:
        peers["NumPy"] = lambda w, x: w.numpy() @ x.numpy()
    return Case((randn(2048, 4096, dtype=dtype), randn(4096, dtype=dtype)), ours, peers)


@blockdsl.kernel
def int4_kernel(a, q, scales, c, M, N, K, BM: bl.constexpr, BN: bl.constexpr, BK: bl.constexpr):
    """GPTQ's layout: a word holds eight successive k of one column, and 128 share a scale."""
    rows = bl.program_id(0) * BM + bl.arange(0, BM)
    cols = bl.program_id(1) * BN + bl.arange(0, BN)
    acc = bl.zeros((BM, BN), bl.float32)
    for start in range(0, K, BK):
        ks = start + bl.arange(0, BK)
        left = bl.load(a + rows[:, None] * K + ks[None, :], (rows < M)[:, None], 0.0)
        words = bl.load(q + (ks // 8)[:, None] * N + cols[None, :])
        scale = bl.load(scales + start // 128 * N + cols)
        right = (((words >> (ks % 8 * 4)[:, None]) & 15) - 8).to(scale.dtype) * scale[None, :]
        if BM == 1:
            acc += bl.sum(bl.trans(left).to(bl.float32) * right.to(bl.float32), 0)[None, :]
        else:
            acc = bl.dot(left, right, acc)
    bl.store(c + rows[:, None] * N + cols[None, :], acc, (rows < M)[:, None])


@idiom(gemv_sum=(1, (1, 64, 128)), gemv_dot=(1, (16, 64, 128)), gemm=(64, (64, 64, 32)))
def int4(M: int, tile: Tile, N: int = 2048, K: int = 4096) -> Case:
    codes, scales = torch.randint(16, (K, N), dtype=torch.int32), torch.rand(K // 128, N).to(BF16)
    words = sum(codes[n::8] << 4 * n for n in range(8))
    packed = torch._convert_weight_to_int4pack_for_cpu(codes.T.contiguous(), 1)
    with_zeros = torch.stack([scales, torch.zeros_like(scales)], -1)

    def ours(a: Tensor) -> Any:
        c = a.new_empty(M, N)
        int4_kernel[cdiv(M, tile[0]), N // tile[1]](a, words, scales, c, M, N, K, *tile)
        return c

    def unpacked(a: Tensor) -> Any:
        return a.float() @ ((codes - 8).view(-1, 128, N) * scales[:, None].float()).view(K, N)

    peers = {
        "PyTorch": unpacked,
        SPECIAL: lambda a: torch._weight_int4pack_mm_for_cpu(a, packed, 128, with_zeros),
    }
    return Case((randn(M, K, dtype=BF16),), ours, peers)


@blockdsl.kernel
def moe_kernel(
    a,
    w,
    c,
    slots,
    experts,
    used,
    N,
    K,
    TOP: bl.constexpr,
    BM: bl.constexpr,
    BN: bl.constexpr,
    BK: bl.constexpr,
):
    block, cols = (
        bl.program_id(0) // bl.cdiv(N, BN),
        bl.program_id(0) % bl.cdiv(N, BN) * BN + bl.arange(0, BN),
    )
    slot, ks = bl.load(slots + block * BM + bl.arange(0, BM)), bl.arange(0, BK)
    a += (slot // TOP)[:, None] * K + ks[None, :]
    w += bl.load(experts + block) * N * K + (cols % N)[None, :] * K + ks[:, None]
    acc = bl.zeros((BM, BN), bl.float32)
    for start in range(0, K, BK):
        left = bl.load(a, (slot < used)[:, None] & (ks < K - start)[None, :], 0.0)
        acc += bl.dot(left, bl.load(w, (ks < K - start)[:, None], 0.0))
        a += BK
        w += BK
    bl.store(
        c + slot[:, None] * N + cols[None, :], acc, (slot < used)[:, None] & (cols < N)[None, :]
    )


@idiom(prefill=(256, (64, 64, 32)), decode=(4, (16, 32, 64)))
def moe(tokens: int, tile: Tile, E: int = 8, N: int = 1024, K: int = 1024) -> Case:
    chosen = torch.rand(tokens, E).topk(2).indices.flatten()
    groups = [(chosen == e).nonzero().flatten() for e in range(E)]
    padded = [functional.pad(g, (0, -len(g) % tile[0]), value=len(chosen)) for g in groups]
    slots, experts = (
        torch.cat(padded),
        torch.tensor([e for e in range(E) for _ in padded[e][:: tile[0]]]),
    )

    def ours(a: Tensor, w: Tensor) -> Any:
        c = a.new_empty(len(chosen), N)
        moe_kernel[(len(experts) * N // tile[1],)](
            a, w, c, slots, experts, len(chosen), N, K, 2, *tile
        )
        return c

    def peer(a: Tensor, w: Tensor, product: Function = torch.mm) -> Any:
        c = a.new_empty(len(chosen), N)
        for e, group in enumerate(groups):
            c[group] = product(a[group // 2], w[e].T)
        return c

    def by_numpy(a: Tensor, w: Tensor) -> Any:
        return peer(a, w, lambda x, y: torch.from_numpy(x.numpy() @ y.numpy()))

    return Case((randn(tokens, K), randn(E, N, K)), ours, {"PyTorch": peer, "NumPy": by_numpy})
