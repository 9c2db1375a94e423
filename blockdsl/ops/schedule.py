"""Launches a `Problem`: settles its tile, its splits and its grid, by heuristic or by search."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import blockdsl.language as bl
from blockdsl.ir.dtypes import DType
from blockdsl.ops import catalogue
from blockdsl.ops.arrays import dtype_of, empty, wide_dtype
from blockdsl.ops.catalogue import SPLIT_GRAIN, Shape, Tile
from blockdsl.ops.epilogue import Epilogue
from blockdsl.ops.mainloop import Problem, product, sum_partials
from blockdsl.ops.plans import Operand, Steps
from blockdsl.ops.views import count, view
from blockdsl.runtime.autotune import Autotuner, Config
from blockdsl.runtime.specialize import ALIGNMENT
from blockdsl.runtime.targets import host_backend

SEARCHED = 8  # the tiles that `tune` times, from the top of the heuristic's ranking
MOST_SPLITS = 1024


class Schedule(NamedTuple):
    """The options that say how a product is computed, and not what it is."""

    precision: str
    tile: str | None
    tune: bool
    split_k: int | None
    group: int
    persistent: bool


def _config(tile: Tile) -> Config:
    return Config({"BM": tile.m, "BN": tile.n, "BK": tile.k}, tile.warps, tile.stages)


@functools.lru_cache(maxsize=1024)
class _Search(Autotuner):
    """The search for one kind of problem. Its winner is kept in memory and on disk."""

    def __init__(self, key: Hashable, tiles: tuple[Tile, ...]) -> None:
        super().__init__(product, product.arg_names, list(map(_config, tiles)), key=())
        self.problem_key = key

    def _key(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Hashable:
        return self.problem_key, host_backend()


def _alignment(x: Operand) -> int:
    """In bytes. Code knows only whether an address, a size or a stride is a multiple of 16."""
    spacing = (n if stride == 1 else stride for n, stride in zip(x.shape, x.strides) if n > 1)
    return ALIGNMENT if x.aligned and math.gcd(*spacing) % ALIGNMENT == 0 else 1


def sum_dtype(a: Any) -> DType:
    return bl.int32 if dtype_of(a).is_int() else wide_dtype(a)


def launch(problem: Problem, epilogue: Epilogue, alpha: float, beta: float, how: Schedule) -> Steps:
    a, b, out = problem.a.data, problem.b.data, epilogue.out.data
    if 0 in out.shape:
        return
    target, dtype = out.target, dtype_of(a)
    sides = problem.batch, problem.rows, problem.columns, problem.depth
    runs = problem.columns.run.value, problem.depth.run.value
    alignment = min(_alignment(a), _alignment(b))
    shape = Shape._make(
        (*(int(side.length) for side in sides), *runs, alignment, problem.along_depth())
    )

    splits = min(how.split_k or catalogue.default_splits(target, shape), MOST_SPLITS)
    split_depth = max(1, bl.cdiv(shape.k, splits * SPLIT_GRAIN)) * SPLIT_GRAIN
    splits = max(1, bl.cdiv(shape.k, split_depth))
    partials = view(empty(out, (splits, *out.shape), sum_dtype(a))) if splits > 1 else None

    def tiles(rows: int, columns: int) -> int:
        return int(shape.batch * bl.cdiv(shape.m, rows) * bl.cdiv(shape.n, columns))

    persistent = how.persistent and target != "cpu"  # the CPU's workers persist as it is

    def grid(named: dict[str, Any]) -> tuple[int, int]:
        programs = tiles(named["BM"], named["BN"])
        return min(programs, catalogue.workers(target)) if persistent else programs, splits

    args = problem, epilogue, alpha, beta, partials, count(split_depth)
    constants = {"GROUP": how.group, "SUM": sum_dtype(a), "PRECISION": how.precision}
    constants["PERSISTENT"] = persistent
    each_split = shape._replace(batch=shape.batch * splits, k=min(shape.k, split_depth))
    if how.tile is None:
        best = catalogue.ranked(target, dtype, how.precision, each_split)[:SEARCHED]
    else:
        best = [catalogue.pinned(how.tile, target, dtype, how.precision)]
    if how.tune:
        layouts = [(dtype_of(x), x.shape, x.strides) for x in (a, b, out)]
        key = type(problem).__name__, *layouts, each_split, how, target
        yield functools.partial(_Search(key, tuple(best))[grid], *args, **constants)
    else:
        chosen = _config(best[0]).all_kwargs()
        yield functools.partial(product[grid(chosen)], *args, **constants, **chosen)
    if partials is not None:
        yield functools.partial(sum_partials[tiles(16, 64)], *args[:-1], BM=16, BN=64)
