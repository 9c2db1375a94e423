"""The demonstration's kernels. Their sizes are multiples of their blocks, so they need no masks."""

from typing import TYPE_CHECKING, Any

import blockdsl
import blockdsl.language as bl

if TYPE_CHECKING:
    Constant = int  # what such a parameter is inside a kernel
else:
    Constant = bl.constexpr


@blockdsl.kernel
def softmax(x: Any, out: Any, WIDTH: Constant) -> None:
    row = bl.program_id(0) * WIDTH + bl.arange(0, WIDTH)
    scores = bl.load(x + row)
    weights = bl.exp(scores - bl.max(scores))
    bl.store(out + row, weights * (1 / bl.sum(weights)))


@blockdsl.kernel
def matmul(a: Any, b: Any, out: Any, size: int, TILE: Constant, STEP: Constant) -> None:
    rows = bl.program_id(1) * TILE + bl.arange(0, TILE)[:, None]
    columns = bl.program_id(0) * TILE + bl.arange(0, TILE)[None, :]
    total = bl.zeros((TILE, TILE), bl.float32)
    for start in range(0, size, STEP):
        inner = start + bl.arange(0, STEP)
        left = bl.load(a + rows * size + inner[None, :])
        total += left @ bl.load(b + inner[:, None] * size + columns)
    bl.store(out + rows * size + columns, total)


@blockdsl.kernel
def attention(q: Any, k: Any, v: Any, out: Any, length: int, DIM: Constant, TILE: Constant) -> None:
    """The softmax is kept up to date as the keys go by, so the scores never reach memory."""
    tile = (bl.program_id(1) * length + bl.arange(0, TILE)[:, None]) * DIM + bl.arange(0, DIM)
    own = tile + bl.program_id(0) * TILE * DIM
    queries = bl.load(q + own) * DIM**-0.5
    highest = bl.full((TILE, 1), -float("inf"), bl.float32)
    mass, result = bl.zeros((TILE, 1), bl.float32), bl.zeros((TILE, DIM), bl.float32)
    for start in range(0, length, TILE):
        scores = queries @ bl.load(k + tile + start * DIM).T
        before, highest = highest, bl.maximum(highest, bl.max(scores, 1, keep_dims=True))
        weights, kept = bl.exp(scores - highest), bl.exp(before - highest)
        mass = mass * kept + bl.sum(weights, 1, keep_dims=True)
        result = result * kept + weights @ bl.load(v + tile + start * DIM)
    bl.store(out + own, result / mass)
