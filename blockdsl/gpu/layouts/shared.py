"""Blocks in shared memory: where each element lies, and the instructions that get it there.

A tile is a linear map from index bits to byte offsets. Its lowest offset bits make the vectors, the
next pick a bank, and the rest pick a row of banks. The lanes that the hardware serves together, a
*phase*, are free of conflicts if their bases reach independent banks.

Take a 64 x 64 block of halves that one layout writes in rows and `ldmatrix` reads in columns.
Column bits 0 to 2 make the 16-byte vector. The writer's phase counts column bits 3 to 5, so those
become the bank bits. The reader's phase counts row bits 0 to 2, which would all land in one bank;
so each of them also flips one bank bit. That is the 128-byte swizzle, derived and not chosen.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from blockdsl.gpu.chip import Chip
from blockdsl.gpu.ir.registers import (
    INT,
    Fragment,
    array_type,
    concatenate,
    const_vector,
    restored,
    split,
    storable,
    stored_dtype,
    thread_bits_are,
    thread_part,
)
from blockdsl.gpu.ir.thread_ops import Allocation, PureStore, SharedAccess, ThreadOp
from blockdsl.gpu.layouts.linear import Bases, Layout, axis_bases, bits, independent, span
from blockdsl.ir.dtypes import DType
from blockdsl.ir.shapes import log2
from blockdsl.ir.uop import Type, UOp

WORD = 4  # bytes in a bank
MATRIX_ROW = 16  # bytes that one lane of an `ldmatrix` gives the address of
LONGEST_ROW = 128  # bytes, in a standard tile
READ_PIECES = 8  # a read is cut up so that each piece can stand next to its use


class SharedLayout(NamedTuple):
    """The index bit `order[i]` is at the byte offset `images[i]`. Other bits count for nothing."""

    order: Bases
    images: Bases
    itemsize: int

    @classmethod
    def plain(cls, order: Iterable[int], itemsize: int) -> SharedLayout:
        """Unswizzled, with the index bits in that order."""
        order = _distinct(order)
        return cls(order, bits(len(order), itemsize), itemsize)

    @classmethod
    def canonical(cls, inner: Bases, outer: Bases, itemsize: int) -> SharedLayout:
        """What bulk copies and group products know: panels of rows, with a fixed swizzle."""
        row = inner[: log2(LONGEST_ROW // itemsize)]
        plain = cls.plain(row + outer + inner, itemsize)
        chunks = (itemsize << len(row)) - MATRIX_ROW
        # Offset bits 7 to 9, which count rows of 128 bytes, flip those that count a row's chunks.
        return plain._replace(images=tuple(image ^ (image >> 3 & chunks) for image in plain.images))

    @property
    def size(self) -> int:
        return self.itemsize << len(self.order)

    def space(self, purpose: str, standard: bool) -> Allocation:
        """The hardware swizzles addresses, so a standard tile starts where its pattern does."""
        alignment = 8 * LONGEST_ROW if standard else min(max(self.size, MATRIX_ROW), LONGEST_ROW)
        return Allocation(self.size, alignment, purpose)

    def offset(self, index: int) -> int:
        found = 0
        for bit, image in zip(self.order, self.images):
            if index & bit:
                found ^= image
        return found


def canonical_layout(block: Type, inner: int) -> SharedLayout:
    """The standard tile whose rows run along the axis `inner`."""
    row = axis_bases(block.shape, inner)
    others = tuple(bit for bit in bits(log2(math.prod(block.shape))) if bit not in row)
    return SharedLayout.canonical(row, others, block.dtype.itemsize)


def _distinct(bases: Iterable[int]) -> Bases:
    return tuple(base for base in dict.fromkeys(bases) if base)


class Walk(NamedTuple):
    """How a layout's registers go to or from a tile.

    `layout` has the registers in the order of the instructions. `starts` has one register for each
    instruction: the element whose address the thread gives, where `size` bytes begin.
    """

    layout: Layout
    starts: Layout
    size: int
    matrix: Literal["plain", "transposed"] | None = None

    def phase(self, chip: Chip) -> Bases:
        """The bases of the lanes that the banks serve together."""
        return self.starts.lanes[: log2(chip.bank_bytes // max(self.size, WORD))]

    def conflicts(self, tile: SharedLayout, chip: Chip) -> int:
        """How many words of one bank a phase touches."""
        words = [tile.offset(base) // WORD for base in self.phase(chip)]
        banks = [word % (chip.bank_bytes // WORD) for word in words]
        return 1 << (len(independent(words)) - len(independent(banks)))

    def cost(self, tile: SharedLayout, chip: Chip) -> int:
        """Instructions, plus the cycles for which they keep the banks busy."""
        words = max(1, self.layout.length // self.starts.length * tile.itemsize // WORD)
        return self.starts.length * (1 + words * self.conflicts(tile, chip))


def _lies_in_a_row(run: Bases, layout: Layout, tile: SharedLayout) -> bool:
    """Whether `run` counts consecutive elements from an aligned address, in every thread."""
    others = [b for b in (*layout.registers, *layout.threads, layout.origin) if b not in run]
    aligned = not any(tile.offset(base) % (tile.itemsize << len(run)) for base in others)
    return aligned and tuple(map(tile.offset, run)) == bits(len(run), tile.itemsize)


def vector_walk(layout: Layout, run: Bases, itemsize: int) -> Walk:
    rest = tuple(base for base in layout.registers if base not in run)
    starts = layout.with_registers(rest)
    return Walk(layout.with_registers(run + rest), starts, itemsize << len(run))


def _walks(layout: Layout, tile: SharedLayout, chip: Chip, matrix: bool) -> Iterator[Walk]:
    """The widest vectors, and with `matrix` each form of `ldmatrix` that fits."""
    for length in reversed(range(log2(chip.vector_bytes // tile.itemsize) + 1)):
        run = tile.order[:length]
        if set(run) <= set(layout.registers) and _lies_in_a_row(run, layout, tile):
            yield vector_walk(layout, run, tile.itemsize)
            break
    if not matrix or tile.itemsize > WORD or layout.origin & sum(layout.threads):
        return

    def matrix_walk(word: Bases, rows: Bases, kind: Literal["plain", "transposed"]) -> Walk:
        rest = tuple(base for base in layout.registers if base not in word)
        # Of the five lane bits, three pick a row of a matrix and two pick among four matrices.
        starts = Layout(rest[2:], (*rows, *rest[:2], 0, 0)[:5], layout.warps, layout.origin)
        return Walk(layout.with_registers(word + rest), starts, MATRIX_ROW, kind)

    word = tile.order[: log2(WORD // tile.itemsize)]
    if set(word) <= set(layout.registers) and _lies_in_a_row(word + layout.lanes[:2], layout, tile):
        yield matrix_walk(word, layout.lanes[2:], "plain")
    if tile.itemsize == 2 and layout.registers and _lies_in_a_row(layout.lanes[2:], layout, tile):
        pair = layout.registers[:1]
        yield matrix_walk(pair, pair + layout.lanes[:2], "transposed")


def plan_walk(layout: Layout, tile: SharedLayout, chip: Chip, *, storing: bool) -> Walk:
    """The fewest instructions that move `layout`, which has no register base of 0."""
    matrix = (chip.stmatrix and all(layout.lanes)) if storing else chip.ldmatrix
    return min(_walks(layout, tile, chip, matrix), key=lambda walk: walk.starts.length)


def _swizzled(plain: SharedLayout, writer: Walk, reader: Walk, chip: Chip) -> SharedLayout:
    """Keep the vectors of `plain`, give the writer's phase the banks, and twist in the reader's."""
    size = max(writer.size, reader.size, WORD)
    vector = plain.order[: log2(size // plain.itemsize)]
    tile = SharedLayout.plain((*vector, *writer.phase(chip), *plain.order), plain.itemsize)
    first_row = log2(chip.bank_bytes // plain.itemsize)
    banks = range(len(vector), min(first_row, len(tile.order)))
    unused = [tile.images[at] for at in banks if tile.order[at] not in reader.phase(chip)]
    stacked = [base for base in reader.phase(chip) if base in tile.order[first_row:]]
    twists = dict(zip(stacked, unused))
    images = (image ^ twists.get(bit, 0) for bit, image in zip(tile.order, tile.images))
    return tile._replace(images=tuple(images))


@functools.lru_cache(maxsize=1024)
def choose_shared_layout(
    writer: Layout, reader: Layout, itemsize: int, chip: Chip, copied: Bases | None = None
) -> tuple[SharedLayout, Walk, Walk]:
    """The cheapest tile between two layouts, with their walks.

    If the writer is an asynchronous copy, `copied` is its vector, which must stay whole.
    """
    common = tuple(base for base in writer.registers if base in reader.registers)
    # Each candidate is the index bits that come first in the tile, and so make its vectors.
    beginnings = [(*common, *writer.registers), (*common, *reader.registers), copied or ()]
    for layout, matrix in ((reader, chip.ldmatrix), (writer, chip.stmatrix)):
        if matrix and itemsize <= WORD:
            word = _distinct((*common, *layout.registers))[: log2(WORD // itemsize)]
            beginnings += [word + layout.lanes[:2], layout.lanes[2:]]
    if not chip.ldmatrix:  # a narrow store's phase can fill the reader's vectors
        beginnings.append((*common, *(base for base in writer.lanes if base in reader.registers)))
    choices = []
    for beginning in dict.fromkeys(beginnings):
        order = (*(copied or ()), *beginning, *writer.lanes, *writer.registers, *writer.warps)
        plain = SharedLayout.plain(order, itemsize)
        reading = plan_walk(reader, plain, chip, storing=False)
        if copied is None:
            writing = plan_walk(writer, plain, chip, storing=True)
        else:
            writing = vector_walk(writer, copied, itemsize)
        choices.append((_swizzled(plain, writing, reading, chip), writing, reading))
    return min(choices, key=lambda choice: sum(walk.cost(choice[0], chip) for walk in choice[1:]))


def addresses(tile: SharedLayout, starts: Layout) -> tuple[UOp, tuple[int, ...]]:
    """Each register's byte offset, as a computed part and a constant to add to it."""
    mapped = starts.map(tile.offset)
    varying = functools.reduce(operator.or_, mapped.threads)
    fixed = span(mapped.registers, mapped.origin)
    flips = const_vector([offset & varying for offset in fixed])
    own = thread_part(mapped.threads)
    computed = own.expand(flips.shape) if flips.is_const(0) else own ^ flips
    return computed, tuple(offset & ~varying for offset in fixed)


class MemoryDescriptor(NamedTuple):
    """A block that lies in shared memory from the address `start`."""

    start: UOp
    tile: SharedLayout
    dtype: DType

    def read(self, walk: Walk) -> Fragment:
        computed, offsets = addresses(self.tile, walk.starts)
        count = min(READ_PIECES, len(offsets))
        type = array_type(stored_dtype(self.dtype), walk.layout.length // count)
        size = len(offsets) // count
        pieces = []
        for at, piece in enumerate(split(computed, count)):
            access = SharedAccess(offsets[at * size : (at + 1) * size], walk.matrix)
            pieces.append(UOp(ThreadOp.PURE_SHARED_LOAD, type, (self.start, piece), access))
        return Fragment(restored(concatenate(pieces), self.dtype), walk.layout)


def stage(
    source: Fragment,
    tile: SharedLayout,
    walk: Walk,
    purpose: str,
    *,
    eager: bool,
    standard: bool = False,
) -> MemoryDescriptor:
    """Store a block to a new buffer. Of its replicas, the first stores.

    A `standard` buffer is aligned as wgmma and TMA need.
    """
    computed, offsets = addresses(tile, walk.starts)
    first = thread_bits_are(source.layout.replicas)
    values = storable(source.renamed(walk.layout))
    staging = PureStore(
        tile.space(purpose, standard=standard), SharedAccess(offsets, walk.matrix), eager
    )
    start = UOp(ThreadOp.PURE_SHARED_STORE, INT, (computed, first, values), staging)
    return MemoryDescriptor(start, tile, source.value.dtype)
