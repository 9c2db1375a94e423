"""Depthwise convolution and its gradients: the problems of implicit_gemm.py, without a `dot`.

A group of one channel, or of a few, is too small for a matrix product. So here a block has a run of
pixels by a run of *groups*, and each tap is an elementwise multiply-add.
"""

from __future__ import annotations

import dataclasses
import math
from functools import partial
from typing import Any

import blockdsl.language as bl
from blockdsl.ir.shapes import next_power_of_2
from blockdsl.ops.arrays import Sizes, empty, sum_dtype
from blockdsl.ops.epilogue import Epilogue
from blockdsl.ops.mainloop import Problem
from blockdsl.ops.output import Output
from blockdsl.ops.plans import Operand, Steps
from blockdsl.ops.reshaping import Making, copied, permuted
from blockdsl.ops.views import Axes, Block, Index, View, constexpr, float64, padded, unravel, view
from blockdsl.runtime.kernel import kernel

_CPU_BLOCK, _GPU_BLOCK = (4096, 256), (1024, 64)  # the most elements, and the most groups
_UNROLLED_TAPS = 12
_FEW_CHANNELS = 8  # On the CPU, groups of up to so many count too, if there are as many groups.
_MOST_SPLITS, _LEAST_STEPS = 64, 8  # of the weight gradient's sum, and the blocks in each


@kernel
def _checked(index: Index) -> Any:
    """Return `index` with each scalar as a block, which a `View` compares with its size."""
    return [i if getattr(i, "shape", ()) else bl.to_tensor(i)[None, None] for i in index]


@kernel
def _groups(number: Block, WIDTH: int) -> Block:
    return number * WIDTH + bl.arange(0, WIDTH)[None, :]


@kernel
def _taps(size: Block, UNROLLED: int | None) -> Any:
    return range(size) if UNROLLED is None else bl.static_range(UNROLLED)


@kernel
def _pixels_kernel(
    problem: Problem,
    epilogue: Epilogue,
    alpha: float64,
    beta: float64,
    HEIGHT: constexpr,
    WIDTH: constexpr,
    UNROLLED: constexpr,
    SUM: constexpr,
) -> None:
    """Compute the convolution or its data gradient. UNROLLED has the depth's sizes, or None's."""
    *phases, groups = problem.batch.sizes
    blocks = bl.cdiv(problem.rows.length, HEIGHT), bl.cdiv(groups, WIDTH)
    *phase, down, across, n = unravel(bl.program_id(0), (*phases, *blocks, problem.columns.length))
    batch, m = (*phase, _groups(across, WIDTH)), _checked(problem.rows.block(down, HEIGHT, 0))
    sizes, acc = problem.depth_of(batch).sizes, bl.zeros((HEIGHT, WIDTH), SUM)
    for r in _taps(sizes[0], UNROLLED[0]):
        for s in _taps(sizes[1], UNROLLED[1]):
            for k in _taps(sizes[2], UNROLLED[2]):
                left, right = (
                    problem.left(batch, m, (r, s, k)),
                    problem.right(batch, (r, s, k), (n,)),
                )
                acc += left.to(SUM) * right.to(SUM)
    epilogue.finish(problem.place(batch, m, (n,)), acc, alpha, beta)


@kernel
def _weight_gradient_kernel(
    problem: Problem, partials: View, HEIGHT: constexpr, WIDTH: constexpr
) -> None:
    """Sum one tap's products over one of the splits of the pixels."""
    (splits, filters, *taps, groups), SUM = partials.sizes, partials.data.dtype.element_ty
    sizes = splits, bl.cdiv(groups, WIDTH), filters, *taps
    split, across, m, *n = unravel(bl.program_id(0), sizes)
    batch, steps = (_groups(across, WIDTH),), bl.cdiv(problem.depth.length, HEIGHT)
    each, acc = bl.cdiv(steps, splits), bl.zeros((HEIGHT, WIDTH), SUM)
    for step in range(split * each, min(steps, (split + 1) * each)):
        k = _checked(problem.depth.block(step, HEIGHT, 0))
        left, right = problem.left(batch, (m,), k), problem.right(batch, k, n)
        acc += bl.where(k[2] < problem.a.sizes[2], left.to(SUM) * right.to(SUM), 0)
    partials.store((split, m, *n, *batch), bl.sum(acc, 0, keep_dims=True))


@kernel
def _sum_kernel(
    partials: View, epilogue: Epilogue, alpha: float64, beta: float64, WIDTH: constexpr
) -> None:
    splits, *sizes, groups = partials.sizes
    *tap, across = unravel(bl.program_id(0), (*sizes, bl.cdiv(groups, WIDTH)))
    group, acc = _groups(across, WIDTH), bl.zeros((1, WIDTH), partials.data.dtype.element_ty)
    for split in range(splits):
        acc += partials.load((split, *tap, group))
    epilogue.finish((group, *tap), acc, alpha, beta)


def suits(output: Output, groups: int, channels: int) -> bool:
    """Return whether to use these kernels for groups with so many input channels each."""
    is_few = channels <= _FEW_CHANNELS <= groups and not output.arrays["out"].target.is_gpu
    return groups > 1 and (channels == 1 or is_few) and channels > 0 and not output.is_pinned


def with_adjacent_groups(x: Operand, axis: int) -> Making:
    """Return `x`, or a copy in which successive groups, on `axis`, are adjacent in memory."""
    if x.strides[axis] == 1:
        return x
    order = [*range(axis), *range(axis + 1, x.ndim), axis]
    copy = yield from copied(permuted(x, order))
    return permuted(copy, sorted(order, key=order.__getitem__))


def _block(problem: Problem, pixels: Axes) -> tuple[Axes, int, int]:
    """Return the pixels with each image row padded to whole blocks, and a block's shape."""
    elements, widest = _GPU_BLOCK if problem.a.data.target.is_gpu else _CPU_BLOCK
    width = min(widest, next_power_of_2(int(problem.batch.sizes[-1])))
    height = min(elements // width, next_power_of_2(max(1, int(pixels.sizes[-1]))))
    return padded(tuple(map(int, pixels.sizes)), height), height, width


def launch(problem: Problem, output: Output, depth: Sizes, is_fixed: bool) -> Steps:
    """Yield the launch of a `Forward` or a `DataGradient`. If `is_fixed`, all have `depth`."""
    rows, height, width = _block(problem, problem.rows)
    unrolled = [
        size if is_fixed and math.prod(depth[axis:]) <= _UNROLLED_TAPS else None
        for axis, size in enumerate(depth)
    ]
    *phases, groups = map(int, problem.batch.sizes)
    blocks = bl.cdiv(rows.length, height) * bl.cdiv(groups, width)
    yield partial(
        _pixels_kernel[math.prod(phases) * problem.columns.length * blocks],
        dataclasses.replace(problem, rows=rows),
        *output.arguments(),
        height,
        width,
        tuple(unrolled),
        sum_dtype(problem.a.data),
    )


def launch_wgrad(problem: Problem, output: Output) -> Steps:
    """Yield the launches of a `WeightGradient`. The partial sums are added in a fixed order."""
    depth, height, width = _block(problem, problem.depth)
    groups, *taps = output.shape
    splits = max(1, min(_MOST_SPLITS, int(depth.length) // (height * _LEAST_STEPS)))
    dy, programs = problem.a.data, math.prod(taps) * bl.cdiv(groups, width)
    partials = view(empty(dy, (splits, *taps, groups), sum_dtype(dy)))
    problem = dataclasses.replace(problem, depth=depth)
    yield partial(_weight_gradient_kernel[splits * programs], problem, partials, height, width)
    yield partial(_sum_kernel[programs], partials, *output.arguments(), width)
