"""Layouts: which element of a block each register of each thread holds.

Every size is a power of two, so an element's row-major index is a string of bits, and so is the
place that holds it: (register, lane, warp). A layout gives one integer, a *base*, for each bit of
the place. The element at a place is the XOR of the bases of its set bits, and of `origin`.

A (4, 8) block has its columns in index bits 1, 2, 4 and its rows in 8, 16. With waves of 4 lanes,

    Layout(registers=(1, 16), lanes=(2, 4), warps=(8, 0))

gives each thread two adjacent columns of rows r and r + 2. Register 3 of lane 1 in warp 1 holds
element (1 ^ 16) ^ 2 ^ 8 = 27, which is row 3, column 3. The base 0 says that warps 2 and 3 hold
replicas of what warps 0 and 1 have.

In registers each base is 0 or a bit of its own, and a layout need not reach every element. Only
the swizzles of shared memory have bases of several bits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from blockdsl.ir.shapes import Shape, axis_bits

Bases = tuple[int, ...]


def bits(count: int, first: int = 1) -> Bases:
    """`count` successive bits, from `first` up."""
    return tuple(first << position for position in range(count))


def axis_bases(shape: Shape, axis: int) -> Bases:
    """The index bits that count along one axis, lowest first."""
    return tuple(1 << position for position in axis_bits(shape, axis))


def apply(bases: Sequence[int], place: int) -> int:
    """The XOR of the bases that the bits of `place` pick."""
    image = 0
    for position, base in enumerate(bases):
        if place >> position & 1:
            image ^= base
    return image


def span(bases: Iterable[int], origin: int = 0) -> list[int]:
    """`origin ^ apply(bases, place)` for each place in order."""
    images = [origin]
    for base in bases:
        images += [image ^ base for image in images]
    return images


def independent(vectors: Iterable[int]) -> Bases:
    """Those of `vectors` that no XOR of earlier ones makes."""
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
    """The map that sends the bit `chosen[i]` to bit i, and every other bit to 0."""
    return lambda index: sum(1 << position for position, bit in enumerate(chosen) if index & bit)


class Layout(NamedTuple):
    """The base of each bit of a register's number, of a lane's and of a warp's."""

    registers: Bases
    lanes: Bases
    warps: Bases = ()
    origin: int = 0

    @property
    def threads(self) -> Bases:
        """The base of each bit of a thread's index."""
        return self.lanes + self.warps

    @property
    def length(self) -> int:
        """The count of registers in each thread."""
        return 1 << len(self.registers)

    @property
    def replicas(self) -> int:
        """The bits of a thread's index that do not change what it holds."""
        return sum(1 << position for position, base in enumerate(self.threads) if not base)

    def map(self, function: Callable[[int], int]) -> Layout:
        """This layout, followed by a linear map of indices."""
        registers, lanes, warps = (tuple(map(function, part)) for part in self[:3])
        return Layout(registers, lanes, warps, function(self.origin))

    def with_registers(self, registers: Iterable[int]) -> Layout:
        return Layout(tuple(registers), self.lanes, self.warps, self.origin)

    def shifted(self, index: int) -> Layout:
        """The layout that holds `element ^ index` wherever this one holds `element`."""
        return Layout(self.registers, self.lanes, self.warps, self.origin ^ index)

    def without(self, dropped: Iterable[int]) -> Layout:
        """The layout in which these index bits are 0: no registers for them, and replicas."""
        kept = ~sum(dropped)
        narrowed = self.map(lambda index: index & kept)
        return narrowed.with_registers(base for base in narrowed.registers if base)

    def compact(self) -> Layout:
        """The one form of all layouts that give each thread the same elements."""
        registers = tuple(sorted(base for base in self.registers if base))
        return Layout(registers, self.lanes, self.warps, self.origin & ~sum(registers))

    def element(self, register: int, thread: int) -> int:
        """The row-major index of what that register of that thread holds."""
        return self.origin ^ apply(self.registers, register) ^ apply(self.threads, thread)


def blocked_layout(order: Sequence[int], run: int, lane_bits: int, warp_bits: int) -> Layout:
    """Deal out index bits: the first `run` to registers, then lanes, warps and registers again."""
    threads = (*order[run:], *[0] * (lane_bits + warp_bits))[: lane_bits + warp_bits]
    registers = (*order[:run], *order[run + len(threads) :])
    return Layout(registers, threads[:lane_bits], threads[lane_bits:]).compact()
