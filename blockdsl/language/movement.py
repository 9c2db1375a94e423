"""Functions that change a block's shape or the order of its elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from blockdsl.errors import CompilationError
from blockdsl.ir.ops import Op
from blockdsl.ir.shapes import with_size, without_axis
from blockdsl.ir.uop import Type, UOp, iota
from blockdsl.language import indexing, semantic
from blockdsl.language.constants import constant_int
from blockdsl.language.semantic import axis_of, block_shape
from blockdsl.language.tensors import Value, node, operand, tensor


def _as_tuple(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return sizes or axes as a tuple, whether given one by one or as one sequence."""
    return tuple(values[0]) if len(values) == 1 and isinstance(values[0], Sequence) else values


def reshape(input: Value, *shape: int | Sequence[int], can_reorder: bool = False) -> tensor:
    """Return the elements of `input`, in row-major order, in a new shape. One size may be -1.

    The order is always kept, so `can_reorder` has no effect.
    """
    x = node(input)
    sizes = [constant_int(size, "a block size") for size in _as_tuple(shape)]
    if sizes.count(-1) == 1 and all(sizes):
        sizes[sizes.index(-1)] = max(1, x.numel // -math.prod(sizes))
    if math.prod(block_shape(sizes)) != x.numel:
        raise CompilationError(f"cannot reshape a block of shape {x.shape} to {tuple(sizes)}")
    return tensor(x.reshape(tuple(sizes)))


def view(input: Value, *shape: int | Sequence[int]) -> tensor:
    """Return `input` in a new shape, as `reshape` does."""
    return reshape(input, _as_tuple(shape))


def ravel(x: Value, can_reorder: bool = False) -> tensor:
    """Return `x` flattened to one axis, in row-major order."""
    return reshape(x, node(x).numel)


def expand_dims(input: Value, axis: int | Sequence[int]) -> tensor:
    """Insert axes of size 1. `axis` gives their positions in the result."""
    x, axes = node(input), _as_tuple((axis,))
    positions = {axis_of(one, len(x.shape) + len(axes)) for one in axes}
    if len(positions) < len(axes):
        raise CompilationError(f"the axes {axes} name one position twice")
    shape = list(x.shape)
    for position in sorted(positions):
        shape.insert(position, 1)
    return reshape(input, shape)


def unsqueeze(x: Value, dim: int) -> tensor:
    """Insert one axis of size 1 at position `dim`."""
    return expand_dims(x, dim)


def squeeze(x: Value, dim: int) -> tensor:
    """Remove axis `dim`, which must have size 1."""
    shape = node(x).shape
    axis = axis_of(dim, len(shape))
    if shape[axis] != 1:
        raise CompilationError(f"cannot squeeze axis {axis} of shape {shape}: its size is not 1")
    return reshape(x, without_axis(shape, axis))


def broadcast(input: Value, other: Value) -> tuple[tensor, tensor]:
    """Return both values, broadcast to their common shape."""
    a, b = semantic.broadcast(node(input), node(other))
    return tensor(a), tensor(b)


def broadcast_to(input: Value, *shape: int | Sequence[int]) -> tensor:
    """Return `input` broadcast to `shape`: repeated along its size-1 and missing leading axes."""
    return tensor(semantic.broadcast_to(node(input), block_shape(_as_tuple(shape))))


def permute(input: Value, *dims: int | Sequence[int]) -> tensor:
    """Reorder the axes: axis `i` of the result is axis `dims[i]` of `input`."""
    x = node(input)
    order = [axis_of(axis, len(x.shape)) for axis in _as_tuple(dims)]
    if sorted(order) != list(range(len(x.shape))):
        raise CompilationError(f"{_as_tuple(dims)} is not an order of the axes of shape {x.shape}")
    return tensor(x.permute(order))


def trans(input: Value, *dims: int | Sequence[int]) -> tensor:
    """Transpose the last two axes. With `dims`, reorder the axes as `permute` does."""
    if _as_tuple(dims):
        return permute(input, _as_tuple(dims))
    shape = node(input).shape
    if len(shape) < 2:
        raise CompilationError(f"a transpose needs two axes, but the shape is {shape}")
    return permute(input, *range(len(shape) - 2), -1, -2)


def flip(x: Value, dim: int | None = None) -> tensor:
    """Reverse the order of the elements along `dim`, which is the last axis by default."""
    block = node(x)
    return tensor(indexing.flip(block, axis_of(-1 if dim is None else dim, len(block.shape))))


def join(a: Value, b: Value) -> tensor:
    """Stack `a` and `b` along a new last axis of size 2. `split` is the inverse."""
    left, right = semantic.unify(operand(a), operand(b))
    return tensor(UOp(Op.STACK, Type(left.dtype, block_shape((*left.shape, 2))), (left, right)))


def split(a: tensor) -> tuple[tensor, tensor]:
    """Return `a[..., 0]` and `a[..., 1]`, for a last axis of size 2. `join` is the inverse."""
    x = node(a)
    if x.shape[-1:] != (2,):
        raise CompilationError(f"`split` needs a last axis of size 2, but the shape is {x.shape}")
    last = len(x.shape) - 1
    return tensor(indexing.pick(x, last, 0)), tensor(indexing.pick(x, last, 1))


def interleave(a: Value, b: Value) -> tensor:
    """Interleave `a` and `b` along the last axis: `a[0], b[0], a[1], b[1], ...`."""
    pairs = join(a, b)
    return reshape(pairs, *pairs.shape[:-2], -1)


def cat(input: tensor, other: tensor, can_reorder: bool = False, dim: int = 0) -> tensor:
    """Concatenate `input` and `other`, which have the same shape, along `dim`."""
    shape = node(input).shape
    if node(other).shape != shape:
        raise CompilationError(f"`cat` needs equal shapes, not {shape} and {node(other).shape}")
    rank = len(shape)
    axis = axis_of(dim, rank)
    halves = permute(join(input, other), *range(axis), rank, *range(axis, rank))
    return reshape(halves, with_size(shape, axis, 2 * shape[axis]))


def gather(src: tensor, index: tensor, axis: int) -> tensor:
    """Return the elements of `src` at `index` along `axis`, like `numpy.take_along_axis`.

    `src` and `index` have the same sizes on the other axes. An index outside the axis wraps around.
    """
    x, at = node(src), node(index)
    if not at.dtype.is_int():
        raise CompilationError(f"`gather` needs integer indices, not {at.dtype}")
    axis = axis_of(axis, len(x.shape))
    if len(at.shape) != len(x.shape) or without_axis(at.shape, axis) != without_axis(x.shape, axis):
        raise CompilationError(
            f"`gather` needs shapes that differ only on axis {axis}, not {x.shape} and {at.shape}"
        )
    return tensor(indexing.gather(x, at, axis))


def pad(input: tensor, pad_width: Any, value: Value = 0) -> tensor:
    """Pad a block with elements equal to `value`. The new sizes must be powers of two.

    As in NumPy, `pad_width` is a (before, after) pair for each axis, or one pair or number for all.
    """
    x = node(input)
    widths = pad_width if isinstance(pad_width, Sequence) else (pad_width, pad_width)
    if not all(isinstance(pair, Sequence) for pair in widths):
        widths = [widths] * len(x.shape)
    if len(widths) != len(x.shape) or any(len(pair) != 2 for pair in widths):
        raise CompilationError(f"`pad` needs a (before, after) pair for each axis of {x.shape}")
    fill = semantic.convert(operand(value), x.dtype)
    for axis, pair in enumerate(widths):
        before, after = (constant_int(width, "a pad width") for width in pair)
        if before < 0 or after < 0:
            raise CompilationError("a pad width cannot be negative", "Slice to shrink a block.")
        if before or after:
            size = x.shape[axis]
            (padded,) = block_shape([before + size + after])
            source = indexing.along(iota(padded) - before, axis, x.shape)
            inside = source.ge(0) & source.lt(size)
            x = semantic.where(inside, indexing.gather(x, source, axis), fill)
    return tensor(x)
