"""The main loop that every GEMM and convolution shares, and the kernel that sums a split-K.

A `Problem` says which element of its arrays stands at row m, column n and depth k of a GEMM. Each
of m, n and k may stand for several axes, so a convolution needs no im2col buffer:

    m = (image, p, q)    n = (filter,)    k = (r, s, channel)
    left = x[image, p + r, q + s, channel]    right = w[filter, r, s, channel]
"""

from __future__ import annotations

from dataclasses import dataclass

import blockdsl.language as bl
from blockdsl.language.composite import Composite
from blockdsl.ops.epilogue import Epilogue
from blockdsl.ops.views import Axes, Block, Index, View, constexpr, float64, unravel
from blockdsl.runtime.kernel import kernel


@dataclass(frozen=True)
class Problem(Composite):
    """A batch of GEMMs, `a[*batch, *m, *k] @ b[*batch, *k, *n]`. Subclasses change the indexing."""

    a: View
    b: View
    batch: Axes
    rows: Axes
    columns: Axes
    depth: Axes

    def along_depth(self) -> tuple[bool, bool]:
        """Return whether `left` and `right` are each contiguous along k, for the heuristic."""
        return self.a.data.strides[-1] == 1, self.b.data.strides[-2] == 1

    @kernel
    def depth_of(self, batch: Index) -> Axes:
        return self.depth

    @kernel
    def left(self, batch: Index, m: Index, k: Index) -> Block:
        return self.a.load((*batch, *m, *k))

    @kernel
    def right(self, batch: Index, k: Index, n: Index) -> Block:
        return self.b.load((*batch, *k, *n))

    @kernel
    def operands(
        self, batch: Index, m: Index, n: Index, depth: Axes, step: Block, BK: int
    ) -> tuple[Block, Block, Block | None]:
        """Return the two tiles that one step multiplies, and any factor of their product."""
        left = self.left(batch, m, depth.block(step, BK, 1))
        return left, self.right(batch, depth.block(step, BK, 0), n), None

    @kernel
    def place(self, batch: Index, m: Index, n: Index) -> Index:
        """Return the index in the output of the GEMM's element (batch, m, n)."""
        return (*batch, *m, *n)


@kernel
def _tile(problem: Problem, number: Block, BM: int, BN: int, GROUP: int) -> tuple[Index, ...]:
    """Return the batch, row and column indices of tile `number`.

    Tiles are numbered in groups of GROUP tile rows, so that neighbours share operands in the cache.
    """
    tiles_m, tiles_n = bl.cdiv(problem.rows.length, BM), bl.cdiv(problem.columns.length, BN)
    batch, tile_m, tile_n = unravel(number, (problem.batch.length, tiles_m, tiles_n))
    tile_m, tile_n = bl.swizzle2d(tile_m, tile_n, tiles_m, tiles_n, GROUP)
    m, n = problem.rows.block(tile_m, BM, 0), problem.columns.block(tile_n, BN, 1)
    return unravel(batch, problem.batch.sizes), m, n


@kernel
def product(
    problem: Problem,
    epilogue: Epilogue,
    alpha: float64,
    beta: float64,
    partials: View | None,
    split_depth: Block,
    BM: constexpr,
    BN: constexpr,
    BK: constexpr,
    GROUP: constexpr,
    SUM: constexpr,
    PRECISION: constexpr,
    PERSISTENT: constexpr,
) -> None:
    """Compute output tiles of a GEMM: the main loop over the depth, and then the epilogue.

    With `partials` this is split-K: axis 1 of the grid splits the depth, and `sum_partials` must
    run afterwards.
    """
    tiles = bl.cdiv(problem.rows.length, BM) * bl.cdiv(problem.columns.length, BN)
    first, split = bl.program_id(0), bl.program_id(1)
    own_tiles = range(first, problem.batch.length * tiles, bl.num_programs(0))
    for number in own_tiles if PERSISTENT else (first,):
        batch, m, n = _tile(problem, number, BM, BN, GROUP)
        depth = problem.depth_of(batch)
        start, stop = 0, bl.cdiv(depth.length, BK)
        if partials is not None:
            start = split * (split_depth // BK)
            stop = min(stop, start + split_depth // BK)
        acc = bl.zeros((BM, BN), SUM)
        for step in range(start, stop):
            left, right, factor = problem.operands(batch, m, n, depth, step, BK)
            if factor is None:
                acc = bl.dot(left, right, acc, input_precision=PRECISION)
            else:
                acc += bl.dot(left, right, input_precision=PRECISION) * factor
        if partials is None:
            epilogue.finish(problem.place(batch, m, n), acc, alpha, beta)
        else:
            partials.store((split, *problem.place(batch, m, n)), acc)


@kernel
def sum_partials(
    problem: Problem,
    epilogue: Epilogue,
    alpha: float64,
    beta: float64,
    partials: View,
    BM: constexpr,
    BN: constexpr,
) -> None:
    """Add the partial sums of a split-K in a fixed order, so that the result is deterministic."""
    index = problem.place(*_tile(problem, bl.program_id(0), BM, BN, 1))
    acc = bl.zeros((BM, BN), partials.data.dtype.element_ty)
    for split in range(partials.sizes[0]):
        acc += partials.load((split, *index))
    epilogue.finish(index, acc, alpha, beta)
