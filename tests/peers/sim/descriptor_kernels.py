"""Kernels with tensor descriptors, for which Triton emits TMA copies and mbarriers."""

import triton
import triton.language as tl
from triton.tools.ragged_tma import load_ragged, store_ragged


@triton.jit
def matmul(a, b, out, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """Each program makes two tiles, so that the buffer of the first store is used again."""
    m = tl.program_id(0) * BM
    for n in range(0, out.shape[1], BN):
        acc = tl.zeros((BM, BN), tl.float32)
        for k in range(0, K, BK):
            acc = tl.dot(a.load([m, k]), b.load([k, n]), acc)
        out.store([m, n], acc.to(out.dtype))


@triton.jit
def matmul_making_descriptors(
    a, b, out, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr
):
    left = tl.make_tensor_descriptor(a, [M, K], [K, 1], [BM, BK])
    right = tl.make_tensor_descriptor(b, [K, N], [N, 1], [BK, BN])
    result = tl.make_tensor_descriptor(out, [M, N], [N, 1], [BM, BN])
    matmul(left, right, result, K, BM, BN, BK)


@triton.jit
def add_rows(x, out, ROWS: tl.constexpr):
    out.atomic_add([0, 0], x.load([tl.program_id(0) * ROWS, 0]))


@triton.jit
def add_sums(x, out, ends):
    """Triton's ragged descriptors clip loaded lengths, with addresses that wrap at 2^64."""
    first, last = tl.load(ends + tl.program_id(0)), tl.load(ends + tl.program_id(0) + 1)
    rows = load_ragged(x, first, last - first, [0, 0])
    store_ragged(out, first, last - first, [0, 0], rows + tl.sum(rows, 0)[None, :])
