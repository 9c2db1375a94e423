"""Lowers `x[...]` on a block to movement ops. Items are ints, slices, None, `...` and UOps."""

from __future__ import annotations

from typing import Any

from blockdsl.errors import CompilationError
from blockdsl.ir.dtypes import i32, u1
from blockdsl.ir.ops import Op, Pick
from blockdsl.ir.shapes import with_size, without_axis
from blockdsl.ir.uop import Type, UOp, iota
from blockdsl.language.constants import constant_int, is_power_of_2
from blockdsl.language.semantic import block_shape


def pick(x: UOp, axis: int, at: int) -> UOp:
    """Return the slice of `x` at the constant index `at` of `axis`, without that axis."""
    kept = UOp(Op.SHRINK, Type(x.dtype, with_size(x.shape, axis, 1)), (x,), Pick(axis, at))
    return kept.reshape(without_axis(x.shape, axis))


def flip(x: UOp, axis: int) -> UOp:
    return x if x.shape[axis] == 1 else UOp(Op.FLIP, x.type, (x,), axis)


def along(line: UOp, axis: int, shape: tuple[int, ...]) -> UOp:
    """Lay a scalar or 1-D block along `axis`, and broadcast it over the other axes of `shape`."""
    shape = block_shape(with_size(shape, axis, line.numel))
    return line.reshape(with_size((1,) * len(shape), axis, line.numel)).expand(shape)


def gather(x: UOp, index: UOp, axis: int) -> UOp:
    """Return the elements at `index` along `axis`. The other axes of both have equal sizes."""
    return UOp(Op.GATHER, Type(x.dtype, index.shape), (x, index.cast(i32)), axis)


def _slice(x: UOp, axis: int, cut: slice) -> UOp:
    """Slice one axis. An aligned run, or every n-th element, is a view; the rest are gathers."""
    size = x.shape[axis]
    given = (cut.start, cut.stop, cut.step)
    ends = [None if end is None else constant_int(end, "a slice bound") for end in given]
    wanted = range(size)[slice(*ends)]
    count = len(wanted)
    if not is_power_of_2(count):
        raise CompilationError(
            f"this slice has {count} elements, which is not a power of two",
            "Every block size is a power of two, so a slice's must be too.",
        )
    if wanted.step < 0:
        return flip(_slice(x, axis, slice(wanted[-1], wanted[0] + 1, -wanted.step)), axis)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    if count == size:
        return x
    if wanted.step == 1 and wanted.start % count == 0:
        return pick(x.reshape((*before, size // count, count, *after)), axis, wanted.start // count)
    if wanted.step * count == size:
        return pick(x.reshape((*before, count, wanted.step, *after)), axis + 1, wanted.start)
    return gather(x, along(iota(count) * wanted.step + wanted.start, axis, x.shape), axis)


def _select(x: UOp, axis: int, index: UOp) -> UOp:
    """Index one axis at run time. A scalar index drops the axis, and a 1-D block replaces it."""
    if not index.dtype.is_int() or index.dtype is u1 or len(index.shape) > 1:
        raise CompilationError(
            f"a block cannot be indexed by a value of type {index.type}",
            "An index is an integer scalar or a 1-D block of integers. See `bl.where` for masks.",
        )
    taken = gather(x, along(index, axis, x.shape), axis)
    return taken if index.shape else taken.reshape(without_axis(x.shape, axis))


def subscript(x: UOp, items: tuple[Any, ...]) -> UOp:
    """Return `x[items]`."""
    if all(item is None or item == slice(None) for item in items):
        shape = list(x.shape)  # a `:` with no axis left is ignored, as in older Triton
        for position, item in enumerate(items):
            if item is None:
                shape.insert(position, 1)
        return x.reshape(block_shape(shape))
    spare = len(x.shape) - sum(item is not None and item is not ... for item in items)
    if spare < 0 or items.count(...) > 1:
        raise CompilationError(f"too many indices for a block of shape {x.shape}")
    if sum(isinstance(item, UOp) and item.shape != () for item in items) > 1:
        raise CompilationError("only one index can be a block", "Use `bl.gather` for more.")
    axis = 0
    for item in items:
        rank = len(x.shape)
        if item is ...:
            axis += spare
            continue
        if item is None:
            x = x.reshape(block_shape((*x.shape[:axis], 1, *x.shape[axis:])))
        elif isinstance(item, slice):
            x = _slice(x, axis, item)
        elif isinstance(item, UOp):
            x = _select(x, axis, item)
        else:
            at, size = constant_int(item, "an index"), x.shape[axis]
            if not -size <= at < size:
                raise CompilationError(f"index {at} is out of range for an axis of size {size}")
            x = pick(x, axis, at % size)
        if len(x.shape) >= rank:  # otherwise the axis was dropped, and the next one took its place
            axis += 1
    return x
