"""Checking a launch's grid and its options."""

from __future__ import annotations

import dataclasses
import functools
import numbers
import operator
import os
from typing import Any

from blockdsl.backends.base import Grid
from blockdsl.backends.options import Options
from blockdsl.ir.shapes import MAX_GRID_SIZE
from blockdsl.language.constants import unwrap

# Triton's options that tune what blockdsl does not have, and cannot change a result.
_IGNORED = (
    "num_ctas",
    "sanitize_overflow",
    "launch_pdl",
    "enable_reflect_ftz",
    "waves_per_eu",
    "matrix_instr_nonkdim",
    "kpack",
    "schedule_hint",
    "ptx_version",
    "ptx_options",
    "sched4reg",
    "min_shared_mem",
    "wgp_cu_mode",
    "extern_libs",  # where libdevice is; ours is built in
)
_FIELDS = tuple(field.name for field in dataclasses.fields(Options) if field.name != "cpu")
OPTION_NAMES = frozenset((*_FIELDS, *_IGNORED))


def to_options(given: dict[str, Any]) -> Options:
    """The options among a launch's keyword arguments. None leaves one at its default."""
    values = {name: unwrap(given[name]) for name in _FIELDS if given.get(name) is not None}
    values.setdefault("bounds_check", os.environ.get("BLOCKDSL_BOUNDS_CHECK") != "0")
    return _checked(**values, cpu=os.environ.get("BLOCKDSL_CPU") or None)


@functools.lru_cache(maxsize=256, typed=True)
def _checked(**values: Any) -> Options:
    for name in ("num_warps", "num_stages", "maxnreg"):
        if name in values:
            if not isinstance(values[name], numbers.Integral) or values[name] < 0:
                raise ValueError(f"{name} must be a whole number, not {values[name]!r}")
            values[name] = int(values[name])
    options = Options(**values)
    if options.num_warps not in (1, 2, 4, 8, 16, 32):
        raise ValueError(f"num_warps must be a power of two up to 32, not {options.num_warps}")
    return options


def resolve_grid(grid: Any, named: dict[str, Any]) -> Grid:
    """The sizes of a launch's grid, which may be a function of its arguments by name."""
    return to_grid(grid(named) if callable(grid) else grid)


def to_grid(grid: Any) -> Grid:
    """An int or up to three ints, as three."""
    sizes = tuple(grid) if isinstance(grid, tuple | list) else (grid,)
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"a grid has 1 to 3 sizes, but {grid!r} has {len(sizes)}")
    try:
        x, y, z = (*map(operator.index, sizes), 1, 1)[:3]
    except TypeError:
        raise TypeError(f"the sizes of a grid must be integers, but it is {grid!r}") from None
    if min(x, y, z) < 0 or max(x, y, z) > MAX_GRID_SIZE or x * y * z >= 2**62:
        raise ValueError(
            f"the sizes of a grid run from 0 to {MAX_GRID_SIZE}, with a product under 2**62, "
            f"but it is {grid!r}"
        )
    return x, y, z
