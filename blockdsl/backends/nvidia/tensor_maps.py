"""Completes a tensor map's recipe from a launch's arguments, within the limits of `cuda.h`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from blockdsl.backends.base import Argument, Buffer
from blockdsl.backends.staging import has_known_size
from blockdsl.simt.recipes import ALIGNMENT, LARGEST_SIZE, MapRecipe

LARGEST_STRIDE = 1 << 40  # bytes
L2_PROMOTION = 128  # bytes


class Tensor(NamedTuple):
    """What `cuTensorMapEncodeTiled` takes. Dimensions go innermost first; strides count bytes."""

    address: int
    itemsize: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    reach: int  # the bytes from `address` to the end of its allocation

    @property
    def swizzle(self) -> int:
        return self.box[0] * self.itemsize


def complete(recipe: MapRecipe, args: Sequence[Argument]) -> Tensor | None:
    """None if no valid map describes these arguments as the kernel expects."""
    buffer, itemsize = args[recipe.argument], recipe.itemsize
    assert isinstance(buffer, Buffer)
    address = buffer.address + recipe.offset.at(args) * itemsize
    columns, rows = (size.at(args) for size in recipe.sizes)
    strides = tuple(stride.at(args) * itemsize for stride in recipe.strides)
    aligned = [address, *strides, *(each.at(args) * itemsize for each in recipe.aligned)]
    if not (
        has_known_size(buffer)
        and buffer.low <= address < buffer.high
        and all(0 < stride < LARGEST_STRIDE for stride in strides)
        and columns * itemsize <= strides[0]
        and all(each % ALIGNMENT == 0 for each in aligned)
        and all(each.at(args) >= 0 for each in recipe.not_negative)
    ):
        return None
    reach = buffer.high - address
    batches = [-(-reach // stride) for stride in strides[1:]]
    sizes = (columns, rows, *batches)
    if not all(0 < size < LARGEST_SIZE for size in sizes):
        return None
    return Tensor(address, itemsize, sizes, strides, (*recipe.box, *[1] * len(batches)), reach)
