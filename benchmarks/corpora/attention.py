"""Attention, as people write it for a GPU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import blockdsl
import blockdsl.language as bl
from benchmarks.corpora.case import BF16, F32, Case, idiom, randn
from blockdsl import cdiv


@blockdsl.kernel
def flash_kernel(
    q,
    k,
    v,
    out,
    T,
    scale,
    D: bl.constexpr,
    BM: bl.constexpr,
    BN: bl.constexpr,
    CAUSAL: bl.constexpr,
):
    rows, ds, head = (
        bl.program_id(0) * BM + bl.arange(0, BM),
        bl.arange(0, D),
        bl.program_id(1) * T * D,
    )
    query = bl.load(q + head + rows[:, None] * D + ds[None, :], (rows < T)[:, None], 0.0)
    peak, total = bl.full((BM,), -float("inf"), bl.float32), bl.zeros((BM,), bl.float32)
    acc = bl.zeros((BM, D), bl.float32)
    for start in range(0, (bl.program_id(0) + 1) * BM if CAUSAL else T, BN):
        cols = start + bl.arange(0, BN)
        s = (
            bl.dot(
                query, bl.load(k + head + cols[None, :] * D + ds[:, None], (cols < T)[None, :], 0.0)
            )
            * scale
        )
        s = bl.where(
            rows[:, None] >= cols[None, :] if CAUSAL else (cols < T)[None, :], s, -float("inf")
        )
        higher = bl.maximum(peak, bl.max(s, 1))
        p, shrink = bl.exp2(s - higher[:, None]), bl.exp2(peak - higher)
        values = bl.load(v + head + cols[:, None] * D + ds[None, :], (cols < T)[:, None], 0.0)
        acc = bl.dot(p.to(values.dtype), values, acc * shrink[:, None])
        peak, total = higher, total * shrink + bl.sum(p, 1)
    bl.store(
        out + head + rows[:, None] * D + ds[None, :], acc / total[:, None], (rows < T)[:, None]
    )


@idiom(
    fp32_64x64=(F32, 64, 64, False),
    fp32_128x64_causal=(F32, 128, 128, True),
    bf16_64x64=(BF16, 64, 64, False),
    bf16_128x64_causal=(BF16, 128, 128, True),
)
def flash(dtype: torch.dtype, BM: int, D: int, causal: bool, T: int = 1024) -> Case:
    def ours(q: Tensor, k: Tensor, v: Tensor) -> Any:
        out = torch.empty_like(q)
        flash_kernel[cdiv(T, BM), 4](q, k, v, out, T, D**-0.5 * 1.442695, D, BM, 64, causal)
        return out

    def peer(*inputs: Tensor) -> Any:
        return functional.scaled_dot_product_attention(
            *(x.float() for x in inputs), is_causal=causal
        ).to(dtype)

    return Case(tuple(randn(1, 4, T, D, dtype=dtype) for _ in "qkv"), ours, {"PyTorch": peer})


@blockdsl.kernel
def paged_kernel(
    q,
    k,
    v,
    out,
    table,
    T,
    scale,
    H: bl.constexpr,
    G: bl.constexpr,
    D: bl.constexpr,
    BN: bl.constexpr,
):
    """One token for each sequence. G query heads share each of H heads. A page has 16 tokens."""
    sequence, head, ds = bl.program_id(0), bl.program_id(1), bl.arange(0, D)
    gs = bl.arange(0, 16 if G > 1 else 1)
    place = ((sequence * H + head) * G + gs[:, None]) * D + ds[None, :]
    query = bl.load(q + place, (gs < G)[:, None], 0.0)
    peak, total = bl.full(gs.shape, -float("inf"), bl.float32), bl.zeros(gs.shape, bl.float32)
    acc = bl.zeros(query.shape, bl.float32)
    for start in range(0, T, BN):
        ts = start + bl.arange(0, BN)
        page = bl.load(table + sequence * (T // 16) + ts // 16, ts < T, 0)
        cells = ((page * 16 + ts % 16) * H + head)[:, None] * D + ds[None, :]
        keys, values = (
            bl.load(k + cells, (ts < T)[:, None], 0.0),
            bl.load(v + cells, (ts < T)[:, None], 0.0),
        )
        s = (
            bl.dot(query, bl.trans(keys))
            if G > 1
            else bl.sum(query.to(bl.float32) * keys, 1)[None, :]
        )
        s = bl.where((ts < T)[None, :], s * scale, -float("inf"))
        higher = bl.maximum(peak, bl.max(s, 1))
        p, shrink = bl.exp(s - higher[:, None]), bl.exp(peak - higher)
        new = (
            bl.dot(p.to(values.dtype), values)
            if G > 1
            else bl.sum(bl.trans(p) * values, 0)[None, :]
        )
        acc, peak, total = acc * shrink[:, None] + new, higher, total * shrink + bl.sum(p, 1)
    bl.store(out + place, acc / total[:, None], (gs < G)[:, None])


@idiom(mha_fp32=(F32, 1), mha_bf16=(BF16, 1), gqa_fp32=(F32, 4), gqa_bf16=(BF16, 4))
def paged_decode(
    dtype: torch.dtype, G: int, B: int = 2, T: int = 1024, H: int = 8, D: int = 128
) -> Case:
    table = torch.randperm(B * T // 16).int()

    def ours(q: Tensor, k: Tensor, v: Tensor) -> Any:
        out = torch.empty_like(q)
        paged_kernel[B, H](q, k, v, out, table, T, D**-0.5, H, G, D, 32)
        return out

    def peer(q: Tensor, k: Tensor, v: Tensor) -> Any:
        k, v = (x.index_select(0, table).view(B, T, H, D).transpose(1, 2).float() for x in (k, v))
        return functional.scaled_dot_product_attention(q.float(), k, v).to(dtype)

    cache = (randn(B * T // 16, 16, H, D, dtype=dtype) for _ in "kv")
    return Case((randn(B, H, G, D, dtype=dtype), *cache), ours, {"PyTorch": peer})
