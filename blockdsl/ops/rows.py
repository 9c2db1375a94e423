"""How a kernel walks rows of any width: the plan that softmax, the norms and the loss share.

A row that fits in one block is loaded once, and the loops below vanish. A wider one is read again,
block by block, for each pass.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import blockdsl.language as bl
from blockdsl.ir.shapes import next_power_of_2
from blockdsl.language.composite import Composite
from blockdsl.ops import arrays
from blockdsl.ops.arrays import Array
from blockdsl.ops.views import Axes, Block, Index, View, axes, constant, constexpr, count, view
from blockdsl.runtime.kernel import Kernel, kernel

Term = Callable[[Block], Block]  # from a block of column numbers to the rows' values there

WIDEST_BLOCK = 8192
FEWEST_ELEMENTS = 1024  # in a block: short rows go several to a program
SIDE_BY_SIDE = 64  # the rows in a block, if it is they and not the columns that are adjacent


@dataclass(frozen=True)
class Rows(Composite):
    """A program takes HEIGHT rows, WIDTH columns at a time, and computes in `dtype`."""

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
        return (0,) if self.WHOLE else range(0, self.width, self.WIDTH)

    @kernel
    def columns(self, start: Block) -> Block:
        return start + bl.arange(0, self.WIDTH)[None, :]

    @kernel
    def read(self, x: View) -> Term:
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
        peak = bl.full((self.HEIGHT, 1), -math.inf, self.dtype)
        for start in self.starts():
            column = self.columns(start)
            values = bl.where(column < self.width, term(column), -math.inf)
            peak = bl.maximum(peak, bl.max(values, 1, keep_dims=True))
        return peak


def check_rows(name: str, x: Array) -> None:
    arrays.check_dtype(name, x, arrays.REALS)
    arrays.check_shape(name, x, *x.shape[:-1], "width")


def check_like(name: str, x: Array, model: Array) -> None:
    arrays.check_dtype(name, x, arrays.REALS)
    arrays.check_shape(name, x, *model.shape)


def as_rows(group: Sequence[Array], leading: Sequence[int]) -> list[Array]:
    """Arrays that start with the axes `leading`, with those merged if that copies nothing."""

    def merges(x: Array) -> bool:
        own = [(n, step) for n, step in zip(leading, arrays.strides_of(x)) if n != 1]
        return all(outer == n * inner for (_, outer), (n, inner) in zip(own, own[1:]))

    if len(leading) == 1 or not all(x is None or merges(x) for x in group):
        return list(group)
    rows = math.prod(leading)
    return [None if x is None else x.reshape(rows, *x.shape[len(leading) :]) for x in group]


def launch_rows(function: Kernel, by_row: Sequence[Array], *rest: Any) -> None:
    """`function(rows, *by_row, *rest)`. Each has the shape of the first, or its leading axes."""
    x, *_ = by_row = as_rows(by_row, by_row[0].shape[:-1])
    block = min(WIDEST_BLOCK, next_power_of_2(max(1, x.shape[-1])))
    height = max(1, FEWEST_ELEMENTS // block)
    if side_by_side := arrays.strides_of(x)[-2] == 1 and x.shape[-2] > 1:
        height = max(height, min(SIDE_BY_SIDE, next_power_of_2(x.shape[-2])))
        block = min(block, WIDEST_BLOCK // height)
    leading = axes(*x.shape[:-1], aligned=side_by_side)
    constants = map(constant, (height, block, x.shape[-1] <= block))
    rows = Rows(leading, count(x.shape[-1]), arrays.wide_dtype(x), *constants)
    warps = max(4, height * block // 512)
    function[bl.cdiv(leading.length, height)](rows, *map(view, by_row), *rest, num_warps=warps)
