"""A cost model that picks a GEMM's split-K count and ranks the catalogue's tiles, without timing.

The model counts multiply-adds, and prices loads and stores in the same unit. It affects only speed
and the order of summation.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from blockdsl.backends.target import Target
from blockdsl.ir.dtypes import DType
from blockdsl.language import cdiv
from blockdsl.ops.catalogue import Tile, tiles

SPLIT_GRAIN = 512  # the depth of a split is a multiple of this, whatever the tile


class _Costs(NamedTuple):
    """The costs of moving one element, in multiply-adds."""

    load: int  # loading an operand
    store: int  # storing the accumulator, at the end of each iteration


_ON_CPU, _ON_PLAIN_GPU, _ON_MATRIX_CORES = _Costs(12, 4), _Costs(8, 0), _Costs(48, 0)
_FEW_ROWS = 8  # Up to this many, the CPU streams the other operand.
_GATHER_FACTOR = 4  # a gathered element costs this many contiguous ones
_RUN_LATENCY = 512  # the memory latency paid at the start of each contiguous run


class Shape(NamedTuple):
    """The sizes and memory layout of a batch of GEMMs, as far as the heuristic needs them."""

    batch: int
    m: int
    n: int
    k: int
    # The contiguous runs along n and k. A tile that is wider or deeper than the run has to gather
    # its elements. 0 means that no tile has to.
    n_run: int
    k_run: int
    alignment: int
    along_depth: tuple[bool, bool] = (True, False)  # whether each operand is contiguous along k

    def programs(self, rows: int, columns: int) -> int:
        """Return how many tiles of `rows` by `columns` cover the output."""
        return int(self.batch * cdiv(self.m, rows) * cdiv(self.n, columns))


def default_splits(target: Target, shape: Shape) -> int:
    """Return a split-K count that occupies the chip.

    On the CPU it ignores the thread count, on which the order of summation must not depend.
    """
    if not target.is_gpu:
        wanted, side, least_depth = 16, 256, 4 * SPLIT_GRAIN
    else:
        wanted, side, least_depth = target.workers(), 128, SPLIT_GRAIN
    return max(1, min(wanted // shape.programs(side, side), shape.k // least_depth))


def _iteration_cost(tile: Tile, target: Target, shape: Shape) -> int:
    """Estimate the time of one iteration of the main loop. Padding costs as much as data."""
    if not target.is_gpu:
        costs = _ON_CPU
    else:
        costs = _ON_PLAIN_GPU if tile.instruction == "fma" else _ON_MATRIX_CORES
    left_gathered = 0 < shape.k_run < tile.k
    right_gathered = left_gathered or 0 < shape.n_run < tile.n
    left = tile.m * tile.k * (_GATHER_FACTOR if left_gathered else 1)
    right = tile.n * tile.k * (_GATHER_FACTOR if right_gathered else 1)
    cost = tile.m * tile.n * (tile.k + costs.store) + costs.load * (left + right)
    if 1 in (tile.m, tile.n):  # a matrix-vector product is memory-bound
        sides = zip((tile.m, tile.n), shape.along_depth)
        cost += _RUN_LATENCY * sum(side if along else tile.k for side, along in sides if side > 1)
    return cost if tile.alignment > 1 else cost + cost // 10  # aligned tiles have deeper pipelines


@functools.lru_cache(maxsize=1024)
def ranked(target: Target, dtype: DType, precision: str, shape: Shape) -> list[Tile]:
    """Return the tiles that suit `shape`, fastest first by the time of the busiest worker."""
    suitable = [x for x in tiles(target.name, dtype, precision) if x.alignment <= shape.alignment]
    units = target.workers()
    if not target.is_gpu:
        # Only a product of a few rows or of one column reorders the sum. So the thread count must
        # not influence the choice of a tile for it.
        vector = shape.m == 1, shape.n == 1 < shape.m
        suitable = [tile for tile in suitable if (tile.m == 1, tile.n == 1) == vector]
        suitable = [
            tile for tile in suitable if tile.m > _FEW_ROWS or shape.m <= _FEW_ROWS or vector[1]
        ]
        units = 1 if any(vector) or shape.m <= _FEW_ROWS else units

    def cost(tile: Tile) -> int:
        waves, steps = cdiv(shape.programs(tile.m, tile.n), units), max(1, cdiv(shape.k, tile.k))
        return int(waves * steps * _iteration_cost(tile, target, shape))

    return sorted(suitable, key=cost)
