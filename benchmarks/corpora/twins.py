"""Forms of kernel that are easy to compile badly for a CPU, each beside twins that suit one."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import blockdsl
import blockdsl.language as bl

_random = np.random.default_rng(0)


class Twins(NamedTuple):
    """Each of `forms` fills `out`. The first may take `allowed` times as long as the best other."""

    out: np.ndarray
    wanted: np.ndarray
    forms: dict[str, Callable[[], object]]
    allowed: float = 1.5


def normal(*shape: int) -> np.ndarray:
    return _random.standard_normal(shape, np.float32)


@blockdsl.kernel
def gemv(w, x, y, K, BN: bl.constexpr, BK: bl.constexpr):
    rows, acc = bl.program_id(0) * BN + bl.arange(0, BN), bl.zeros((BN, BK), bl.float32)
    for start in range(0, K, BK):
        ks = start + bl.arange(0, BK)[None, :]
        acc += bl.load(w + rows[:, None] * K + ks) * bl.load(x + ks)
    bl.store(y + rows, bl.sum(acc, 1))


def carried_tile() -> Twins:
    """A loop whose only work is `acc += tile` walks 32 rows, 512 bytes at a time."""
    w, x, y = normal(2048, 4096), normal(4096), normal(2048)
    return Twins(
        y,
        w @ x,
        {
            "32 x 128": lambda: gemv[(64,)](w, x, y, 4096, 32, 128),
            "1 x 128: the loops exchanged": lambda: gemv[(2048,)](w, x, y, 4096, 1, 128),
        },
        allowed=1.25,
    )


@blockdsl.kernel
def running_sums(x, y, N, ROWS: bl.constexpr, COLUMNS: bl.constexpr):
    at = (
        bl.arange(0, ROWS)[:, None] * N
        + bl.program_id(0) * COLUMNS
        + bl.arange(0, COLUMNS)[None, :]
    )
    bl.store(y + at, bl.cumsum(bl.load(x + at), 0))


def column_programs() -> Twins:
    """A program for each column uses 4 bytes of each cache line that it touches."""
    x, y = normal(1024, 2048), normal(1024, 2048)
    return Twins(
        y,
        x.cumsum(0),
        {
            **{
                f"{n} columns a program": lambda n=n: running_sums[(2048 // n,)](
                    x, y, 2048, 1024, n
                )
                for n in (1, 16, 64, 256)
            },
        },
    )


@blockdsl.kernel
def pad(x, y, size, total, INDEX: bl.constexpr):
    i = bl.program_id(0).to(INDEX) * 256 + bl.arange(0, 256)
    plane, row, col = (
        i // (size + 2) // (size + 2),
        i // (size + 2) % (size + 2) - 1,
        i % (size + 2) - 1,
    )
    inside = (i < total) & (row >= 0) & (row < size) & (col >= 0) & (col < size)
    bl.store(y + i, bl.load(x + (plane * size + row) * size + col, inside, 0.0), i < total)


@blockdsl.kernel
def pad_planes(x, y, size):
    plane, row, col = bl.program_id(0), bl.arange(0, 64)[:, None], bl.arange(0, 64)[None, :]
    inside = (row >= 1) & (row <= size) & (col >= 1) & (col <= size)
    value = bl.load(x + (plane * size + row - 1) * size + col - 1, inside, 0.0)
    bl.store(
        y + (plane * (size + 2) + row) * (size + 2) + col,
        value,
        (row < size + 2) & (col < size + 2),
    )


def divide_int64() -> Twins:
    """A flat int64 index is taken apart by `//` and `%`."""
    x, widths = normal(256, 56, 56), ((0, 0), (1, 1), (1, 1))
    y = np.empty((256, 58, 58), np.float32)
    flat = pad[(blockdsl.cdiv(y.size, 256),)]
    return Twins(
        y,
        np.pad(x, widths),
        {
            "flat, int64": lambda: flat(x, y, 56, y.size, bl.int64),
            "flat, int32": lambda: flat(x, y, 56, y.size, bl.int32),
            "flat, int32, no bounds checks": lambda: flat(
                x, y, 56, y.size, bl.int32, bounds_check=False
            ),
            "rows and columns": lambda: pad_planes[(256,)](x, y, 56),
        },
    )


@blockdsl.kernel
def blur(x, y, size, FLAT: bl.constexpr):
    if FLAT:
        i = bl.program_id(0) * 256 + bl.arange(0, 256)
        row, col = i // size, i % size
    else:
        row, col = bl.program_id(0) * 4 + bl.arange(0, 4)[:, None], bl.arange(0, 64)[None, :]
    x += bl.program_id(1) * size * size
    y += bl.program_id(1) * size * size
    total = bl.zeros((row + col).shape, bl.float32)
    for down in range(-1, 2):
        for right in range(-1, 2):
            inside = (
                (row + down >= 0) & (row + down < size) & (col + right >= 0) & (col + right < size)
            )
            total += bl.load(x + (row + down) * size + col + right, inside, 0.0)
    bl.store(y + row * size + col, total, (row < size) & (col < size))


def flat_halo() -> Twins:
    """A 3 x 3 window over a flat index has masks that are made of `//` and `%`."""
    x = normal(256, 56, 56)
    y, padded = np.empty_like(x), np.pad(x, ((0, 0), (1, 1), (1, 1)))
    return Twins(
        y,
        sum(padded[:, i : i + 56, j : j + 56] for i in range(3) for j in range(3)),
        {
            "flat": lambda: blur[13, 256](x, y, 56, True),
            "flat, no bounds checks": lambda: blur[13, 256](x, y, 56, True, bounds_check=False),
            "rows and columns": lambda: blur[14, 256](x, y, 56, False),
        },
    )


@blockdsl.kernel
def matmul(a, b, c, n, BM: bl.constexpr, BN: bl.constexpr, BK: bl.constexpr):
    rows, cols = bl.program_id(0) * BM + bl.arange(0, BM), bl.program_id(1) * BN + bl.arange(0, BN)
    acc = bl.zeros((BM, BN), bl.float32)
    for start in range(0, n, BK):
        ks = start + bl.arange(0, BK)
        acc = bl.dot(
            bl.load(a + rows[:, None] * n + ks[None, :]),
            bl.load(b + ks[:, None] * n + cols[None, :]),
            acc,
        )
    bl.store(c + rows[:, None] * n + cols[None, :], acc)


def gpu_tile_matmul() -> Twins:
    """A GPU's tile takes short steps along k, and shares its operands with other programs."""
    a, b, c = (normal(1024, 1024) for _ in "abc")
    tiles = {
        (64, 64, 32): "",
        (64, 64, 256): "trips fused",
        (512, 64, 32): "programs merged",
        (512, 256, 256): "both",
    }
    return Twins(
        c,
        a @ b,
        {
            **{
                f"{t} {what}": lambda t=t: matmul[1024 // t[0], 1024 // t[1]](a, b, c, 1024, *t)
                for t, what in tiles.items()
            },
        },
        allowed=1.1,
    )


@blockdsl.kernel
def count(x, counts, HOW: bl.constexpr):
    first = x + bl.program_id(0) * 1024
    if HOW == "histogram":
        bl.atomic_add(
            counts + bl.arange(0, 256), bl.histogram(bl.load(first + bl.arange(0, 1024)), 256)
        )
    elif HOW == "atomics":
        bl.atomic_add(counts + bl.load(first + bl.arange(0, 1024)), 1)
    else:  # right only on one thread
        for i in range(1024):
            cell = counts + bl.load(first + i)
            bl.store(cell, bl.load(cell) + 1)


def histogram() -> Twins:
    """Values are counted by `histogram`, and by integer atomics."""
    x, counts = (normal(1 << 20).view(np.int32) & 255), np.zeros(256, np.int32)
    return Twins(
        counts,
        np.bincount(x),
        {
            **{
                how: lambda how=how: count[(1024,)](x, counts, how)
                for how in ("histogram", "atomics", "plain increments")
            },
        },
    )


@blockdsl.kernel
def int4_gemv(a, words, scales, c, N, K, VIA: bl.constexpr, PRODUCT: bl.constexpr):
    cols, acc = bl.program_id(0) * 64 + bl.arange(0, 64), bl.zeros((64,), bl.float32)
    scale = bl.load(scales + cols).to(PRODUCT)
    for start in range(0, K, 128):
        ks = start + bl.arange(0, 128)[:, None]
        codes = ((bl.load(words + ks // 8 * N + cols[None, :]) >> ks % 8 * 4) & 15) - 8
        weights = codes.to(VIA).to(PRODUCT) * scale[None, :]
        acc += bl.sum(bl.load(a + ks) * weights.to(bl.float32), 0)
    bl.store(c + cols, acc)


def int_to_bf16() -> Twins:
    """The codes of int4 weights are cast to bf16."""
    codes = np.random.default_rng(1).integers(16, size=(4096, 2048), dtype=np.int32)
    words = sum(codes[n::8] << 4 * n for n in range(8))
    a, c, scales = (
        normal(4096),
        normal(2048),
        2 ** normal(2048).round(),
    )  # so the products are exact
    run = int4_gemv[(32,)]
    return Twins(
        c,
        a @ (codes - 8) * scales,
        {
            "int32 to bf16": lambda: run(a, words, scales, c, 2048, 4096, bl.int32, bl.bfloat16),
            "by way of fp32": lambda: run(a, words, scales, c, 2048, 4096, bl.float32, bl.bfloat16),
            "no bf16 rounding": lambda: run(
                a, words, scales, c, 2048, 4096, bl.float32, bl.float32
            ),
        },
    )


@blockdsl.kernel
def take(x, picks, y, MASKED: bl.constexpr):
    i = bl.program_id(0) * 512 + bl.arange(0, 512)
    pick = bl.load(picks + i)
    if MASKED:
        bl.store(y + i, bl.load(x + pick, pick >= 0, 0.0))
    else:
        bl.store(y + i, bl.where(pick >= 0, bl.load(x + bl.maximum(pick, 0)), 0.0))


def masked_gather() -> Twins:
    """A gather has a mask that depends on the data."""
    x, y = normal(4096), normal(1 << 20)
    picks = np.random.default_rng(1).integers(-2048, 4096, y.size, np.int32)
    run = take[(y.size // 512,)]
    return Twins(
        y,
        np.where(picks >= 0, x[picks], 0),
        {
            "masked": lambda: run(x, picks, y, True),
            "clamped, then where": lambda: run(x, picks, y, False),
            "the same, no bounds checks": lambda: run(x, picks, y, False, bounds_check=False),
        },
    )


@blockdsl.kernel
def linear(a, w, c, M, N, K, BM: bl.constexpr, BN: bl.constexpr, BK: bl.constexpr):
    rows, cols = bl.arange(0, BM), bl.program_id(0) * BN + bl.arange(0, BN)
    acc = bl.zeros((BM, BN), bl.float32)
    for start in range(0, K, BK):
        ks = start + bl.arange(0, BK)
        left = bl.load(a + rows[:, None] * K + ks[None, :], (rows < M)[:, None], 0.0)
        acc = bl.dot(left, bl.load(w + cols[None, :] * K + ks[:, None]), acc)
    bl.store(c + rows[:, None] * N + cols[None, :], acc, (rows < M)[:, None])


def padded_dot() -> Twins:
    """One token goes through a matmul kernel, whose store masks off all the other rows."""
    a, w, c = normal(1, 4096), normal(2048, 4096), normal(1, 2048)
    return Twins(
        c,
        a @ w.T,
        {
            "64 x 64 x 64": lambda: linear[(32,)](a, w, c, 1, 2048, 4096, 64, 64, 64),
            "16 x 64 x 64": lambda: linear[(32,)](a, w, c, 1, 2048, 4096, 16, 64, 64),
            "1 x 64 x 64: the padding skipped": lambda: linear[(32,)](
                a, w, c, 1, 2048, 4096, 1, 64, 64
            ),
            "1 x 4 x 4096: and the loop fused": lambda: linear[(512,)](
                a, w, c, 1, 2048, 4096, 1, 4, 4096
            ),
        },
    )


@blockdsl.kernel
def add(x, y, z, n, BLOCK: bl.constexpr):
    i = bl.program_id(0) * BLOCK + bl.arange(0, BLOCK)
    bl.store(z + i, bl.load(x + i, i < n) + bl.load(y + i, i < n), i < n)


@blockdsl.kernel
def add_in_loop(x, y, z, n, BLOCK: bl.constexpr):
    for start in range(bl.program_id(0) * BLOCK, n, bl.num_programs(0) * BLOCK):
        i = start + bl.arange(0, BLOCK)
        bl.store(z + i, bl.load(x + i, i < n) + bl.load(y + i, i < n), i < n)


def tiny_programs() -> Twins:
    """Each program does a few additions, in a loop of one trip."""
    n = 1 << 20
    x, y, z = normal(n), normal(n), normal(n)
    return Twins(
        z,
        x + y,
        {
            "16, in a loop of one trip": lambda: add_in_loop[(n // 16,)](x, y, z, n, 16),
            **{
                str(block): lambda block=block: add[(n // block,)](x, y, z, n, block)
                for block in (1, 16, 1024)
            },
        },
    )


@blockdsl.kernel
def softmax(x, out, N: bl.constexpr):
    i = bl.program_id(0) * N + bl.arange(0, N)
    row = bl.load(x + i)
    weights = bl.exp(row - bl.max(row))
    bl.store(out + i, weights / bl.sum(weights))


CAUSES = {
    build.__name__: build
    for build in (
        carried_tile,
        column_programs,
        divide_int64,
        flat_halo,
        gpu_tile_matmul,
        histogram,
        int_to_bf16,
        masked_gather,
        padded_dot,
        tiny_programs,
    )
}
