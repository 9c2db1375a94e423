"""Block pointers: the position of a block in a strided array, which `load` and `store` accept."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

from blockdsl.errors import CompilationError
from blockdsl.ir.dtypes import DType, pointee
from blockdsl.language import memory, semantic
from blockdsl.language.strided import axis_scalars, block_indices, scalar_pointer, strided_pointers
from blockdsl.language.tensors import Value, block_type, tensor


class BlockPointer(memory.BlockPointerBase):
    """A block's position in an array. `make_block_ptr` makes one; `load` and `store` accept it."""

    def __init__(self, base: tensor, shape: Any, strides: Any, offsets: Any, block: Any) -> None:
        self.base = base
        self.block_type = block_type(pointee(memory.pointer_node(base).dtype), block)
        rank = len(self.block_type.shape)
        self.shape = axis_scalars(shape, rank, "shape")
        self.strides = axis_scalars(strides, rank, "strides")
        self.offsets = axis_scalars(offsets, rank, "offsets")

    def __repr__(self) -> str:
        return f"a block pointer to {self.block_type}"

    @property
    def dtype(self) -> DType:
        return self.base.dtype

    type = dtype

    def pointers_and_mask(self, boundary_check: Sequence[int]) -> tuple[tensor, tensor | None]:
        axes = boundary_check if isinstance(boundary_check, Sequence) else [boundary_check]
        checked = {semantic.axis_of(axis, len(self.shape)) for axis in axes if axis is not None}
        indices = block_indices(self.offsets, self.block_type.shape)
        return strided_pointers(self.base, self.shape, self.strides, indices, checked)

    def advance(self, offsets: Sequence[Value]) -> BlockPointer:
        """Return a new block pointer, moved by `offsets` elements along each axis."""
        steps = axis_scalars(offsets, len(self.offsets), "offsets")
        moved = copy.copy(self)
        moved.offsets = tuple(at + step.to(at.dtype) for at, step in zip(self.offsets, steps))
        return moved

    load = memory.load
    store = memory.store


def make_block_ptr(
    base: tensor,
    shape: Sequence[Value],
    strides: Sequence[Value],
    offsets: Sequence[Value],
    block_shape: Sequence[int],
    order: Sequence[int],
) -> BlockPointer:
    """Return a pointer to the block of `block_shape` at `offsets` in a strided array.

    The array starts at `base`, and has the given `shape` and `strides`, in elements. Pass the
    result to `load` or `store`, with `boundary_check` naming the axes on which the block may run
    outside the array. `order` is accepted for compatibility with Triton, and has no effect.
    """
    sizes = block_shape if isinstance(block_shape, Sequence) else (block_shape,)
    return BlockPointer(scalar_pointer(base), shape, strides, offsets, sizes)


def advance(base: BlockPointer, offsets: Sequence[Value]) -> BlockPointer:
    """Return the block pointer `base`, moved by `offsets` elements along each axis."""
    if not isinstance(base, BlockPointer):
        raise CompilationError(f"`advance` takes a block pointer, not {base!r}")
    return base.advance(offsets)
