"""Symbolic indices: which elements of a block some code works on, and how views change that.

Sizes are powers of two, so an element's row-major position is a string of bits, and a view only
moves, drops, fixes or inverts bits. An `Index` says where each bit comes from, lowest first. With 4
lanes, a loop counter `i` over the rows of a (4, 8) block, and the right half of each row:

    x                     lane0 lane1 1 i0 i1
    x = trans(y), so y    i0 i1 lane0 lane1 1
    x = z[:, None], so z  i0 i1
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from blockdsl.analysis.index_bits import BitMap, broadcast_bits, inverted_bits, source_bits
from blockdsl.backends.cpu.ops import CpuOp
from blockdsl.backends.llvm.builder import Value
from blockdsl.ir.ops import Op
from blockdsl.ir.shapes import Shape, log2
from blockdsl.ir.uop import UOp


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """A number that supplies bits. For a loop, it is an int64 `counter` of `width` bits."""

    counter: Value | None = None
    width: int = 0


CONSTANT = Source()  # zero
LANE = Source()  # the lane's number
DOMAIN = Source()  # the position in a loop nest's iteration space, before loops are chosen


class Bit(NamedTuple):
    """The bit at `position` of a source. A CONSTANT one is 1 if it is `inverted`."""

    source: Source
    position: int = 0
    inverted: bool = False

    def xor(self, invert: bool) -> Bit:
        return Bit(self.source, self.position, not self.inverted) if invert else self

    def in_lane(self, lane: int) -> int:
        """Return the value of a LANE bit in the given lane."""
        return ((lane >> self.position) & 1) ^ self.inverted


Index = tuple[Bit, ...]
Use = tuple[UOp, Index]  # some elements of a block


def bits(source: Source, count: int) -> Index:
    return tuple(Bit(source, position) for position in range(count))


def constant(value: int, count: int) -> Index:
    return tuple(Bit(CONSTANT, 0, bool((value >> position) & 1)) for position in range(count))


def counted(counter: Value, size: int) -> Index:
    """Return the index that is given by a counter which stays below `size`."""
    if counter.known is not None:
        return constant(counter.known, log2(size))
    return bits(Source(counter, log2(size)), log2(size))


@functools.cache
def whole(size: int) -> Index:
    """Return the identity index: every element of a block, in its own order."""
    return bits(DOMAIN, log2(size))


def bind(index: Index, domain: Sequence[Bit]) -> Index:
    """Return `index`, with each DOMAIN bit replaced by what `domain` has at its position."""
    return tuple(domain[b.position].xor(b.inverted) if b.source is DOMAIN else b for b in index)


def split(index: Index, shape: Shape) -> list[Index]:
    """Return the part of `index` that belongs to each axis."""
    parts, high = [], len(index)
    for size in shape:
        parts.append(index[high - log2(size) : high])
        high -= log2(size)
    return parts


def operands(node: UOp, index: Index) -> list[Use]:
    """Return the elements of its sources that the elements `index` of a pure node or LOAD need."""
    if node.op is Op.RESHAPE:
        return [(node.operand("x"), index)]
    if node.op is Op.STACK:
        return [(source, index[1:]) for source in node.src]
    if node.op is Op.GATHER:  # The block itself is read at positions that only the run knows.
        return [(node.operand("indices"), index)]
    if node.op is CpuOp.WORDS:  # It reads its source's bytes from scratch memory.
        return []
    if node.op in (Op.PERMUTE, Op.FLIP, Op.SHRINK):
        block = node.operand("x")
        return [(block, _moved(index, block, source_bits(node), inverted_bits(node)))]
    shape = node.shape
    return [
        (x, index if x.shape == shape else _moved(index, x, broadcast_bits(shape, x.shape)))
        for x in node.src
    ]


def _moved(index: Index, block: UOp, places: BitMap, inverted: Sequence[int] = ()) -> Index:
    """Return the index into `block` that has the bits of `index` at `places`, and 0 elsewhere."""
    found = [Bit(CONSTANT)] * log2(block.numel)
    for bit, place in zip(index, places):
        if place is not None:
            found[place] = bit
    for place in inverted:
        found[place] = found[place].xor(True)
    return tuple(found)
