"""Views of a plan's operands with other axes, and copies where no view will do."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Generator, Sequence
from functools import partial

import blockdsl.language as bl
from blockdsl.ir.shapes import next_power_of_2
from blockdsl.ops.arrays import empty
from blockdsl.ops.plans import Operand
from blockdsl.ops.views import Axes, View, constexpr, padded, view
from blockdsl.runtime.kernel import kernel

# Yields the steps that make an operand, and then returns it.
Making = Generator[Callable[[], object], None, Operand]

_COPIED_ELEMENTS, _LONGEST_RUN, _WIDEST_TRANSPOSE = 2048, 256, 64  # of a block


def permuted(x: Operand, order: Sequence[int]) -> Operand:
    return x.viewed([x.shape[axis] for axis in order], [x.strides[axis] for axis in order])


def merged(x: Operand, rank: int) -> Operand | None:
    """Return `x` with its first `rank` axes as one, or None if its strides do not allow that."""
    leading = [(n, step) for n, step in zip(x.shape[:rank], x.strides) if n != 1]
    if any(outer != n * inner for (_, outer), (n, inner) in itertools.pairwise(leading)):
        return None
    rows, step = math.prod(x.shape[:rank]), leading[-1][1] if leading else 0
    return x.viewed((rows, *x.shape[rank:]), (step, *x.strides[rank:]))


def split(x: Operand, axis: int, parts: int) -> Operand:
    """Return `x` with a negative `axis` as two, the first of `parts`. A broadcast one stays so."""
    if (at := x.ndim + axis) < 0:
        return x
    size, step = x.shape[at], x.strides[at]
    outer, inner = (1, 1) if size == 1 else (parts, size // parts)
    return x.viewed(
        (*x.shape[:at], outer, inner, *x.shape[at + 1 :]),
        (*x.strides[:at], inner * step, step, *x.strides[at + 1 :]),
    )


@kernel
def _copy_kernel(
    rows: Axes, x: View, out: View, MARGIN: constexpr, HEIGHT: constexpr, WIDTH: constexpr
) -> None:
    down, across = divmod(bl.program_id(0), bl.cdiv(out.sizes[-1], WIDTH))
    row, column = rows.block(down, HEIGHT, 0), across * WIDTH + bl.arange(0, WIDTH)[None, :]
    out.store((*row, column), x.load((*row, column - MARGIN), column >= MARGIN))


def copied(x: Operand, margin: int = 0) -> Making:
    """Make a contiguous copy of `x`, with `margin` zeros at each end of its last axis."""
    out: Operand = empty(x, (*x.shape[:-1], x.shape[-1] + 2 * margin))
    if 0 not in out.shape:
        width = min(_LONGEST_RUN if x.strides[-1] == 1 else _WIDEST_TRANSPOSE, out.shape[-1])
        width = next_power_of_2(width)
        height = min(_COPIED_ELEMENTS // width, next_power_of_2(x.shape[-2]))
        rows = padded(x.shape[:-1], height)
        programs = bl.cdiv(rows.length, height) * bl.cdiv(out.shape[-1], width)
        yield partial(_copy_kernel[programs], rows, view(x), view(out), margin, height, width)
    return out


def with_long_rows(x: Operand) -> Making:
    """Return `x` with its last two axes as one. It is copied if its strides do not allow that."""
    *outer, rows, columns = x.shape
    if x.strides[-2:] != (columns, 1):
        x = yield from copied(x)
    return x.viewed((*outer, rows * columns), (*x.strides[:-2], 1))
