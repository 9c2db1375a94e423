"""The addresses of a block in a strided array, for tensor descriptors and block pointers.

Neither of those reaches the IR. An access becomes `base + sum(index * stride)`, masked by a lower
and an upper bound on each axis. In that form the back ends recognise TMA copies, and interior
blocks that need no mask.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Sequence
from typing import Any

from blockdsl.errors import CompilationError
from blockdsl.ir.dtypes import i32, i64
from blockdsl.ir.shapes import Shape, with_size
from blockdsl.language import memory
from blockdsl.language.creation import arange
from blockdsl.language.tensors import tensor, to_tensor


def scalar_pointer(base: tensor) -> tensor:
    """Check that `base` is a single pointer, and return it as a scalar."""
    if memory.pointer_node(base).numel != 1:
        raise CompilationError(f"`base` must be one pointer, not {base!r}")
    return base.item()


def axis_scalars(values: Any, rank: int, what: str) -> tuple[tensor, ...]:
    """Check that `values` has one integer for each axis, and return them as int32 or int64."""
    given = [to_tensor(x) for x in (values if isinstance(values, Sequence) else [values])]
    if len(given) != rank or any(x.numel != 1 or not x.dtype.is_int() for x in given):
        raise CompilationError(
            f"`{what}` needs {rank} integer scalars, one for each axis, not {tuple(given)}"
        )
    return tuple(x.item().to(i32 if x.dtype.max <= i32.max else i64) for x in given)


def block_indices(offsets: Any, block_shape: Shape) -> list[tensor]:
    """Return, for each axis, the indices that the block at `offsets` covers."""
    starts = axis_scalars(offsets, len(block_shape), "offsets")
    return [start + arange(0, size) for start, size in zip(starts, block_shape)]


def strided_pointers(
    base: tensor,
    shape: Sequence[tensor],
    strides: Sequence[tensor],
    indices: Sequence[tensor],
    checked: Collection[int],
) -> tuple[tensor, tensor | None]:
    """Return the pointers of the grid of 1-D `indices`, and a mask for the `checked` axes."""
    bounds = []
    for axis, line in enumerate(indices):
        index = line.reshape(with_size((1,) * len(indices), axis, line.numel))
        base = base + index.to(i64) * strides[axis].to(i64)
        if axis in checked:
            bounds += [index >= 0, index < shape[axis]]
    return base, functools.reduce(operator.and_, bounds) if bounds else None
