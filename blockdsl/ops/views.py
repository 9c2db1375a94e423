"""How the ops' kernels address memory: an array is passed as a `View`, and is read by index.

    x.load((image, row, column, channel))

takes one scalar or block for each axis, and gives 0 wherever a block runs past the array's end. So
the kernels contain no strides and no edge masks. The launch specialises on each stride that is 1,
and from that the compiler recovers vectorised accesses and TMA copies.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

import blockdsl.language as bl
from blockdsl.language.composite import Composite
from blockdsl.ops.arrays import Sizes
from blockdsl.ops.plans import Operand
from blockdsl.runtime.kernel import kernel

# A launch acts on these annotations. A type checker must see them as `Any`, because the kernel's
# body uses such a parameter as a plain value.
if TYPE_CHECKING:
    constexpr = Any
    float64 = Any
else:
    constexpr, float64 = bl.constexpr, bl.float64

Block = Any  # a block, a scalar, or a number that is known at compile time
Index = tuple[Block, ...]

_LONGEST_RUN = 512  # the depth of the deepest tile
_PADDED_RUN = 32  # a last axis with other axes outside it is padded to a multiple of this
_INT32_LIMIT = 2**31 - 2**21  # leaves room to round a size up to whole blocks

constant = bl.constexpr  # marks a field's value as known at compile time


def count(n: int) -> Block:
    """Return a size as a kernel argument. A large one is an int64, which widens the indices."""
    return n if n < _INT32_LIMIT else np.int64(n)


@dataclass(frozen=True)
class View(Composite):
    """An array with its sizes and its strides in elements. Both are None on a broadcast axis."""

    data: Any
    sizes: Index
    strides: Index

    @kernel
    def locate(self, index: Index, mask: Block) -> tuple[Block, Block]:
        """Return the pointers at `index`, and `mask` without the elements past the array's end.

        An index that is a scalar is not checked, and must be in range.
        """
        pointers = self.data
        for i, size, stride in zip(index, self.sizes, self.strides):
            if stride is not None:
                pointers += i * stride
                if getattr(i, "shape", ()):
                    mask &= i < size
        return pointers, mask

    @kernel
    def load(self, index: Index, mask: Block = True) -> Block:
        return bl.load(*self.locate(index, mask))

    @kernel
    def store(self, index: Index, value: Block, mask: Block = True) -> None:
        pointers, mask = self.locate(index, mask)
        bl.store(pointers, value.to(self.data.dtype.element_ty), mask)


def view(x: Operand | None, shape: Sizes | None = None) -> Any:
    """Return `x` as a `View` broadcast to `shape`, or None for None. Large offsets are int64."""
    if x is None:
        return None
    shape = shape or x.shape
    steps = [stride if n > 1 else 0 for n, stride in zip(x.shape, x.strides)]
    if x.shape[-1:] == (1,) and 1 not in steps:
        steps[-1] = 1  # any stride is right there, and this one makes the axis contiguous
    reach = sum(n * abs(step) for n, step in zip(x.shape, steps))
    integer = int if reach < _INT32_LIMIT else np.int64
    sides: list[Any] = [(None, None)] * (len(shape) - x.ndim)
    for n, step, wanted in zip(x.shape, steps, shape[len(sides) :]):
        sides.append((count(n), integer(step) or constant(0)) if n == wanted else (None, None))
    return View(x, tuple(size for size, _ in sides), tuple(stride for _, stride in sides))


@kernel
def unravel(flat: Block, sizes: Index) -> Index:
    """Return the row-major index of position `flat`. The first axis is not reduced to its size."""
    index: Index = ()
    for size in sizes[:0:-1]:
        flat, index = flat // size, (flat % size, *index)
    return (flat, *index)[: len(sizes)]


@dataclass(frozen=True)
class Axes(Composite):
    """Several axes of an array, flattened into one that is walked in blocks.

    `run` is a constant power of two that divides the last size. A block of at most `run` elements
    stays on the last axis, so its other indices are scalars and its elements are evenly spaced.
    """

    sizes: Index
    length: Block
    run: Any

    @kernel
    def block(self, number: Block, SIZE: int, axis: int) -> Index:
        """Return the index of block `number` of `SIZE` elements, laid along `axis` of a tile."""
        within = bl.expand_dims(bl.arange(0, SIZE), 1 - axis)
        number = number.to(bl.to_tensor(self.length).dtype)
        if self.run < SIZE:
            return unravel(number * SIZE + within, self.sizes)  # type: ignore[no-any-return]
        *outer, inner = unravel(number, (*self.sizes[:-1], self.sizes[-1] // SIZE))
        return (*outer, inner * SIZE + within)


def padded(sizes: Sizes, multiple: int) -> Axes:
    """Return the `Axes` of these sizes, with the last one rounded up to a `multiple`.

    The padding is past the array's end, so it reads as 0.
    """
    *outer, last = sizes
    pitch = last + -last % multiple
    length = count(max(0, (math.prod(outer) - 1) * pitch + last))
    return Axes(tuple(map(count, (*outer, pitch))), length, constant(math.gcd(pitch, _LONGEST_RUN)))


def axes(*sizes: int, aligned: bool = False) -> Axes:
    """Return the `Axes` of these sizes. With `aligned`, blocks stay on the last axis if they can.

    For that, the last axis is padded if this adds at most a third.
    """
    if not aligned:
        return Axes(tuple(map(count, sizes)), count(math.prod(sizes)), constant(0))
    *outer, last = sizes
    if math.prod(outer) == 1:
        return padded(sizes, _LONGEST_RUN)
    return padded(sizes, _PADDED_RUN if 3 * (-last % _PADDED_RUN) <= last else 1)
