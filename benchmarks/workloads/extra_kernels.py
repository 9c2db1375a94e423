"""Further workloads of the same kinds, to show that speed does not depend on the ten kernels."""

import blockdsl
import blockdsl.language as bl


@blockdsl.kernel
def stencil(x, out, rows, cols, BR: bl.constexpr, BC: bl.constexpr):
    """The five-point Laplacian of the interior of `x`, which is two larger than `out` each way."""
    r = bl.program_id(1) * BR + bl.arange(0, BR)[:, None]
    c = bl.program_id(0) * BC + bl.arange(0, BC)[None, :]
    inside = (r < rows) & (c < cols)
    pitch = cols + 2
    centre = x + (r + 1) * pitch + c + 1
    around = bl.load(centre - pitch, mask=inside) + bl.load(centre + pitch, mask=inside)
    around += bl.load(centre - 1, mask=inside) + bl.load(centre + 1, mask=inside)
    bl.store(out + r * cols + c, around - 4 * bl.load(centre, mask=inside), mask=inside)


@blockdsl.kernel
def column_sum(x, out, rows, cols, BR: bl.constexpr, BC: bl.constexpr):
    c = bl.program_id(0) * BC + bl.arange(0, BC)
    total = bl.zeros((BC,), bl.float32)
    for start in range(0, rows, BR):
        r = start + bl.arange(0, BR)[:, None]
        inside = (r < rows) & (c[None, :] < cols)
        total += bl.sum(bl.load(x + r * cols + c[None, :], mask=inside, other=0.0), axis=0)
    bl.store(out + c, total, mask=c < cols)


@blockdsl.kernel
def argmax(x, out, cols, BLOCK: bl.constexpr):
    row = bl.program_id(0)
    col = bl.arange(0, BLOCK)
    v = bl.load(x + row * cols + col, mask=col < cols, other=-float("inf"))
    bl.store(out + row, bl.argmax(v, axis=0))


@blockdsl.kernel
def swiglu(x, out, cols, BLOCK: bl.constexpr):
    """A row of `x` holds the gates, then the values. The index is flat, so it takes // and %."""
    at = bl.program_id(0) * BLOCK + bl.arange(0, BLOCK)
    gates = x + at // cols * 2 * cols + at % cols
    gate = bl.load(gates).to(bl.float32)
    bl.store(out + at, gate * bl.sigmoid(gate) * bl.load(gates + cols))


@blockdsl.kernel
def linear(x, weight, bias, out, M, N, K, BM: bl.constexpr, BN: bl.constexpr, BK: bl.constexpr):
    """`weight` is N by K, as PyTorch keeps it."""
    m = bl.program_id(0) * BM + bl.arange(0, BM)[:, None]
    n = bl.program_id(1) * BN + bl.arange(0, BN)
    acc = bl.zeros((BM, BN), bl.float32)
    for start in range(0, K, BK):
        k = start + bl.arange(0, BK)[None, :]
        left = bl.load(x + m * K + k, mask=(m < M) & (k < K), other=0.0)
        right = bl.load(weight + n[:, None] * K + k, mask=(n[:, None] < N) & (k < K), other=0.0)
        acc += bl.dot(left, bl.trans(right))
    acc += bl.load(bias + n, mask=n < N)[None, :]
    bl.store(out + m * N + n[None, :], acc, mask=(m < M) & (n[None, :] < N))
