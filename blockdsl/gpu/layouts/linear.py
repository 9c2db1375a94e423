"""Linear layouts: which element of a block each register of each thread holds.

Every size is a power of two, so an element's row-major index is a string of bits. So is the place
that holds it, which has three *input dimensions*: register, lane and warp. A layout gives one
integer, a *base*, for each bit of each input dimension. The element at a place is the XOR of the
bases of its set bits, and of `origin`.

A (4, 8) block has its columns in index bits 1, 2, 4 and its rows in 8, 16. With waves of 4 lanes,

    Layout(registers=(1, 16), lanes=(2, 4), warps=(8, 0))

gives each thread two adjacent columns of rows r and r + 2. Register 3 of lane 1 in warp 1 holds
element (1 ^ 16) ^ 2 ^ 8 = 27, which is row 3, column 3. The base 0 says that warps 2 and 3 hold
replicas of what warps 0 and 1 have.

In registers each base is 0 or a bit of its own, and a layout need not reach every element. Only
the swizzles of shared memory (shared.py) have bases of several bits.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from blockdsl.ir.shapes import Shape, axis_bits, log2

Bases = tuple[int, ...]

INPUT_DIMENSIONS = ("register", "lane", "warp")  # in the order of `Layout`'s fields


@functools.cache
def bits(count: int, first: int = 1) -> Bases:
    """Return `count` successive bits, from `first` up."""
    return tuple(first << position for position in range(count))


@functools.lru_cache(maxsize=1024)
def axis_bases(shape: Shape, axis: int) -> Bases:
    """Return the index bits that count along one axis, lowest first."""
    return tuple(1 << position for position in axis_bits(shape, axis))


def apply(bases: Sequence[int], place: int) -> int:
    """Return the XOR of the bases that the bits of `place` pick."""
    image = 0
    for position, base in enumerate(bases):
        if place >> position & 1:
            image ^= base
    return image


def span(bases: Iterable[int], origin: int = 0) -> list[int]:
    """Return `origin ^ apply(bases, place)` for each place in order."""
    images = [origin]
    for base in bases:
        images += [image ^ base for image in images]
    return images


def independent(vectors: Iterable[int]) -> Bases:
    """Return those of `vectors` that are no XOR of earlier ones."""
    kept, pivots = list[int](), list[int]()
    for vector in vectors:
        remainder = vector
        for pivot in pivots:
            remainder = min(remainder, remainder ^ pivot)
        if remainder:
            kept.append(vector)
            pivots.append(remainder)
    return tuple(kept)


def selecting(chosen: Sequence[int]) -> Callable[[int], int]:
    """Return the linear map that sends the bit `chosen[i]` to bit i, and every other bit to 0."""
    return lambda index: sum([1 << position for position, bit in enumerate(chosen) if index & bit])


class Layout(NamedTuple):
    """A block in registers: the bases of each input dimension, and the element at place 0."""

    registers: Bases
    lanes: Bases
    warps: Bases = ()
    origin: int = 0

    def __str__(self) -> str:
        parts = [f"{name}={list(bases)}" for name, bases in self.dimensions.items()]
        return f"registers<{', '.join(parts + [f'origin={self.origin}'] * bool(self.origin))}>"

    @property
    def dimensions(self) -> dict[str, Bases]:
        """The bases of each input dimension, by its name."""
        return dict(zip(INPUT_DIMENSIONS, self[:-1], strict=True))

    @property
    def threads(self) -> Bases:
        """The base of each bit of a thread's id."""
        return self.lanes + self.warps

    @property
    def length(self) -> int:
        """The number of registers in each thread."""
        return 1 << len(self.registers)

    @property
    def replicas(self) -> int:
        """The bits of a thread's id that do not change what it holds."""
        return sum(1 << position for position, base in enumerate(self.threads) if not base)

    def map(self, function: Callable[[int], int]) -> Layout:
        """Return this layout followed by a linear map of indices."""
        registers, lanes, warps = [tuple(map(function, bases)) for bases in self[:-1]]
        return Layout(registers, lanes, warps, function(self.origin))

    def with_registers(self, registers: Iterable[int]) -> Layout:
        return Layout(tuple(registers), self.lanes, self.warps, self.origin)

    def shifted(self, index: int) -> Layout:
        """Return the layout that holds `element ^ index` wherever this one holds `element`."""
        return Layout(self.registers, self.lanes, self.warps, self.origin ^ index)

    def without(self, dropped: Iterable[int]) -> Layout:
        """Return the layout in which these index bits are 0.

        It has no registers for them, and the threads that they told apart become replicas.
        """
        narrowed = self.map((~sum(dropped)).__and__)
        return narrowed.with_registers(filter(None, narrowed.registers))

    def sliced(self, shape: Shape, axis: int) -> Layout:
        """Return the layout that remains when an axis is reduced away: Triton's slice layout."""
        dropped = axis_bases(shape, axis)
        kept = [bit for bit in bits(log2(math.prod(shape))) if bit not in dropped]
        return self.without(dropped).map(selecting(kept))

    def compact(self) -> Layout:
        """Return the one form of all the layouts that give each thread the same elements."""
        registers = tuple(sorted(filter(None, self.registers)))
        return Layout(registers, self.lanes, self.warps, self.origin & ~sum(registers))

    def without_repeats(self) -> Layout:
        """Return the layout without its repeated registers, which a renaming can bring back."""
        if not self.origin and 0 not in self.registers:
            return self
        registers = tuple(filter(None, self.registers))
        return Layout(registers, self.lanes, self.warps, self.origin & ~sum(registers))

    def completed(self, numel: int) -> Layout:
        """Return a layout of all `numel` elements, with registers for the bits that this lacks."""
        registers = tuple(filter(None, self.registers))
        if missing := numel - 1 - sum(registers) - sum(self.lanes) - sum(self.warps):
            added = tuple(bit for bit in bits(log2(numel)) if bit & missing)
            # The first registers share words, which are most often adjacent elements.
            registers = added + registers if added < registers else registers + added
        return Layout(registers, self.lanes, self.warps)

    def holds(self, other: Layout) -> bool:
        """Return whether each thread has, in some register, all that `other` gives it.

        The block can then be read in `other` by renaming registers, which costs nothing.
        """
        same_threads = self.lanes == other.lanes and self.warps == other.warps
        missing = (sum(other.registers) | self.origin ^ other.origin) & ~sum(self.registers)
        return same_threads and not missing

    def element(self, register: int, thread: int) -> int:
        """Return the row-major index of what that register of that thread holds."""
        return self.origin ^ apply(self.registers, register) ^ apply(self.threads, thread)


@functools.lru_cache(maxsize=1024)
def blocked_layout(order: Bases, vector: int, lane_bits: int, warp_bits: int) -> Layout:
    """Return the layout that hands out the index bits of `order` in turn.

    The first `vector` bits go to registers, the next to lanes and warps, and the rest to registers.
    """
    threads = (*order[vector:], *[0] * (lane_bits + warp_bits))[: lane_bits + warp_bits]
    registers = (*order[:vector], *order[vector + len(threads) :])
    return Layout(registers, threads[:lane_bits], threads[lane_bits:]).compact()
