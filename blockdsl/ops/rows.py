"""Row-wise loads, stores and reductions for rows of any width, shared by softmax, norms and loss.

A row that fits in one block is loaded once, and the loops below vanish. A wider row is read again,
block by block, for each pass over it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import blockdsl.language as bl
from blockdsl.ir.shapes import next_power_of_2
from blockdsl.language.composite import Composite
from blockdsl.ops import arrays
from blockdsl.ops.arrays import Array
from blockdsl.ops.plans import Steps
from blockdsl.ops.reshaping import merged
from blockdsl.ops.views import Axes, Block, Index, View, axes, constant, constexpr, count, view
from blockdsl.runtime.kernel import Kernel, kernel

Term = Callable[[Block], Block]  # maps a block of column numbers to the rows' values there

MAX_BLOCK = 8192
MIN_BLOCK = 1024  # the smallest block: a program takes several short rows
COLUMN_MAJOR_ROWS = 64  # the rows in a block when the rows, not the columns, are adjacent in memory
ELEMENTS_PER_WARP = 512


@dataclass(frozen=True)
class Rows(Composite):
    """A program's rows: it takes HEIGHT of them, WIDTH columns at a time, and computes in `dtype`.

    WHOLE says that a row fits in one block.
    """

    axes: Axes
    width: Block
    dtype: bl.dtype
    HEIGHT: constexpr
    WIDTH: constexpr
    WHOLE: constexpr

    @kernel
    def index(self) -> Index:
        return self.axes.block(bl.program_id(0), self.HEIGHT, 0)  # type: ignore[no-any-return]

    @kernel
    def starts(self) -> Any:
        """Return the first column of each block of a row."""
        return (0,) if self.WHOLE else range(0, self.width, self.WIDTH)

    @kernel
    def columns(self, start: Block) -> Block:
        return start + bl.arange(0, self.WIDTH)[None, :]

    @kernel
    def read(self, x: View) -> Term:
        """Return a reader of this program's rows of `x`.

        Rows that fit in a block are loaded here, once. Wider ones are loaded at each use.
        """
        if not self.WHOLE:
            return lambda column: x.load((*self.index(), column)).to(self.dtype)
        values = x.load((*self.index(), self.columns(0))).to(self.dtype)
        return lambda column: values

    @kernel
    def write(self, x: View, term: Term) -> None:
        for start in self.starts():
            x.store((*self.index(), self.columns(start)), term(self.columns(start)))

    @kernel
    def sum(self, term: Term) -> Block:
        total = bl.zeros((self.HEIGHT, 1), self.dtype)
        for start in self.starts():
            column = self.columns(start)
            total += bl.sum(bl.where(column < self.width, term(column), 0), 1, keep_dims=True)
        return total

    @kernel
    def max(self, term: Term) -> Block:
        row_max = bl.full((self.HEIGHT, 1), -math.inf, self.dtype)
        for start in self.starts():
            column = self.columns(start)
            values = bl.where(column < self.width, term(column), -math.inf)
            row_max = bl.maximum(row_max, bl.max(values, 1, keep_dims=True))
        return row_max


def check_rows(name: str, x: Array) -> None:
    arrays.check_dtype(name, x, arrays.REALS)
    arrays.check_shape(name, x, *x.shape[:-1], "width")


def check_like(name: str, x: Array, model: Array) -> None:
    arrays.check_dtype(name, x, arrays.REALS)
    arrays.check_shape(name, x, *model.shape)


def as_rows(group: Sequence[Any], rank: int) -> list[Any]:
    """Return the operands with their common first `rank` axes merged into one.

    If the strides of any of them do not allow that, all are returned unchanged.
    """
    found = [x and merged(x, rank) for x in group]
    return found if all(new or not old for new, old in zip(found, group)) else list(group)


def launch_rows(function: Kernel, by_row: Sequence[Any], *rest: Any) -> Steps:
    """Yield the launch of `function(rows, *by_row, *rest)`.

    Each operand in `by_row` has the shape of the first, or only its leading axes.
    """
    by_row = as_rows(by_row, by_row[0].ndim - 1)
    x = by_row[0]
    block = min(MAX_BLOCK, next_power_of_2(max(1, x.shape[-1])))
    height = max(1, MIN_BLOCK // block)
    column_major = x.strides[-2] == 1 and x.shape[-2] > 1
    if column_major:
        height = max(height, min(COLUMN_MAJOR_ROWS, next_power_of_2(x.shape[-2])))
        block = min(block, MAX_BLOCK // height)
    leading = axes(*x.shape[:-1], aligned=column_major)
    constants = map(constant, (height, block, x.shape[-1] <= block))
    rows = Rows(leading, count(x.shape[-1]), arrays.wide_dtype(x), *constants)
    launch = function[bl.cdiv(leading.length, height)]
    warps = max(4, height * block // ELEMENTS_PER_WARP)
    yield functools.partial(launch, rows, *map(view, by_row), *rest, num_warps=warps)
