"""From a product's shape to its splits and a ranking of the catalogue's tiles, with nothing timed.

The model counts multiply-adds, and prices loads and stores in the same unit. Only speed, and the
order of a sum, depend on it.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from blockdsl.backends.target import Target
from blockdsl.ir.dtypes import DType
from blockdsl.language import cdiv
from blockdsl.ops.catalogue import Tile, tiles

SPLIT_GRAIN = 512  # splits are multiples of this deep, whatever the tile


class _Prices(NamedTuple):
    """For each element, in multiply-adds."""

    load: int  # of an operand
    store: int  # of a sum, at the end of each step


_ON_CPU, _ON_PLAIN_GPU, _ON_MATRIX_CORES = _Prices(12, 4), _Prices(8, 0), _Prices(48, 0)
_GATHER_FACTOR = 4  # a gathered element costs this many contiguous ones
_RUN_START = 512  # the wait for memory with which a contiguous run starts


class Shape(NamedTuple):
    """What the heuristic knows of a batch of products."""

    batch: int
    m: int
    n: int
    k: int
    n_run: int  # a tile that is no wider, or no deeper, than these is not gathered; 0 if none is
    k_run: int
    alignment: int
    along_depth: tuple[bool, bool] = (True, False)  # whether each operand is contiguous along k

    def programs(self, rows: int, columns: int) -> int:
        """How many tiles of that size cover the results."""
        return int(self.batch * cdiv(self.m, rows) * cdiv(self.n, columns))


def default_splits(target: Target, shape: Shape) -> int:
    """Enough to occupy the chip. The order of the sum must not depend on the thread count."""
    if not target.is_gpu:
        wanted, side, least_depth = 16, 256, 4 * SPLIT_GRAIN
    else:
        wanted, side, least_depth = target.workers(), 128, SPLIT_GRAIN
    return max(1, min(wanted // shape.programs(side, side), shape.k // least_depth))


def _step_cost(tile: Tile, target: Target, shape: Shape) -> int:
    """The time of one trip of the main loop. Padding costs as much as data."""
    if not target.is_gpu:
        prices = _ON_CPU
    else:
        prices = _ON_PLAIN_GPU if tile.instruction == "fma" else _ON_MATRIX_CORES
    left_gathered = 0 < shape.k_run < tile.k
    right_gathered = left_gathered or 0 < shape.n_run < tile.n
    left = tile.m * tile.k * (_GATHER_FACTOR if left_gathered else 1)
    right = tile.n * tile.k * (_GATHER_FACTOR if right_gathered else 1)
    cost = tile.m * tile.n * (tile.k + prices.store) + prices.load * (left + right)
    if 1 in (tile.m, tile.n):  # a matrix times a vector is bound by memory
        sides = zip((tile.m, tile.n), shape.along_depth)
        cost += _RUN_START * sum(side if along else tile.k for side, along in sides if side > 1)
    return cost if tile.alignment > 1 else cost + cost // 10  # aligned tiles have deeper pipelines


@functools.lru_cache(maxsize=1024)
def ranked(target: Target, dtype: DType, precision: str, shape: Shape) -> list[Tile]:
    """The tiles that suit `shape`, by the time of the busiest worker."""
    suitable = [x for x in tiles(target.name, dtype, precision) if x.alignment <= shape.alignment]
    units = target.workers()
    if not target.is_gpu:
        # Only a tile of one row or column sums out of order, so threads must not sway that choice.
        vector = shape.m == 1, shape.n == 1 < shape.m
        suitable = [tile for tile in suitable if (tile.m == 1, tile.n == 1) == vector]
        units = 1 if any(vector) else units

    def cost(tile: Tile) -> int:
        waves, steps = cdiv(shape.programs(tile.m, tile.n), units), max(1, cdiv(shape.k, tile.k))
        return int(waves * steps * _step_cost(tile, target, shape))

    return sorted(suitable, key=cost)
