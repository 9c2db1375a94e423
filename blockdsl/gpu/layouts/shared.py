"""Shared layouts and swizzling: where each element of a block lies in shared memory.

A shared layout is a linear map from index bits to byte offsets. Its lowest offset bits make the
vectors, the next pick a bank, and the rest pick a row of banks. The lanes that the hardware serves
together, a *phase*, are free of bank conflicts if their bases reach independent banks.

Take a 64 x 64 block of halves that one layout writes in rows and `ldmatrix` reads in columns.
Column bits 0 to 2 make the 16-byte vector. The writer's phase counts column bits 3 to 5, so those
become the bank bits. The reader's phase counts row bits 0 to 2, which would all land in one bank;
so each of them also flips one bank bit. That is the 128-byte swizzle, derived and not chosen.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from blockdsl.gpu.chip import Chip
from blockdsl.gpu.layouts.linear import Bases, Layout, axis_bases, bits, independent
from blockdsl.ir.shapes import log2
from blockdsl.ir.uop import Type

WORD = 4  # bytes in a bank
MATRIX_ROW = 16  # bytes that one lane of an `ldmatrix` gives the address of
LONGEST_ROW = 128  # bytes, in a canonical layout
CANONICAL_ALIGNMENT = 8 * LONGEST_ROW  # The hardware swizzles addresses, in a pattern of 8 rows.


class SharedLayout(NamedTuple):
    """A block in shared memory, where the index bit `order[i]` is at the byte offset `images[i]`.

    Index bits that are not in `order` do not change the offset.
    """

    order: Bases
    images: Bases
    itemsize: int

    @classmethod
    def plain(cls, order: Iterable[int], itemsize: int) -> SharedLayout:
        """Return the layout with no swizzle that has the index bits in that order."""
        order = _distinct(order)
        return cls(order, bits(len(order), itemsize), itemsize)

    @classmethod
    def canonical(cls, inner: Bases, outer: Bases, itemsize: int) -> SharedLayout:
        """Return the layout that TMA and wgmma know: panels of rows, with a fixed swizzle."""
        row = inner[: log2(LONGEST_ROW // itemsize)]
        plain = cls.plain(row + outer + inner, itemsize)
        chunks = (itemsize << len(row)) - MATRIX_ROW
        # Offset bits 7 to 9, which count rows of 128 bytes, flip those that count a row's chunks.
        return plain._replace(images=tuple(image ^ (image >> 3 & chunks) for image in plain.images))

    def __str__(self) -> str:
        """Show the order, and for each swizzled index bit the offset bits that it also flips."""
        plain = bits(len(self.order), self.itemsize)
        flips = {bit: a ^ b for bit, a, b in zip(self.order, self.images, plain) if a != b}
        return f"shared<order={list(self.order)}{f', swizzle={flips}' * bool(flips)}>"

    @property
    def size(self) -> int:
        return self.itemsize << len(self.order)

    @property
    def alignment(self) -> int:
        """The alignment that a buffer needs, if only the threads' own instructions access it."""
        return min(max(self.size, MATRIX_ROW), LONGEST_ROW)

    def offset(self, index: int) -> int:
        found = 0
        for bit, image in zip(self.order, self.images):
            if index & bit:
                found ^= image
        return found


def canonical_layout(block: Type, inner: int) -> SharedLayout:
    """Return the canonical layout whose rows run along the axis `inner`."""
    row = axis_bases(block.shape, inner)
    others = tuple(bit for bit in bits(log2(math.prod(block.shape))) if bit not in row)
    return SharedLayout.canonical(row, others, block.dtype.itemsize)


def _distinct(bases: Iterable[int]) -> Bases:
    return tuple(filter(None, dict.fromkeys(bases)))


@dataclasses.dataclass(frozen=True)
class SharedPlan:
    """The instructions that move a block between registers and shared memory.

    `layout` has the registers in the order of the instructions. `starts` has one register for each
    instruction: the element whose address the thread gives, where `size` bytes begin. `matrix` is
    the form of `ldmatrix` or `stmatrix`, or None for plain vectors. `moves` estimates the
    instructions that regroup the registers from the order in which the thread has or wants them.
    """

    layout: Layout
    starts: Layout
    size: int
    matrix: Literal["plain", "transposed"] | None = None
    moves: int = dataclasses.field(default=0, compare=False)
    turn: int = 0  # Loads of different turns are not merged.

    def __repr__(self) -> str:
        each = f"{self.matrix} matrices" if self.matrix else f"{self.size} bytes"
        return f"{self.starts.length} x {each}"

    def phase(self, chip: Chip) -> Bases:
        """Return the bases of the lanes that the banks serve together."""
        return self.starts.lanes[: log2(chip.bank_bytes // max(self.size, WORD))]

    def conflicts(self, shared: SharedLayout, chip: Chip) -> int:
        """Return how many words of one bank a phase touches: 1 if it has no bank conflict."""
        words = [shared.offset(base) // WORD for base in self.phase(chip)]
        banks = [word % (chip.bank_bytes // WORD) for word in words]
        return 1 << (len(independent(words)) - len(independent(banks)))

    def cost(self, shared: SharedLayout, chip: Chip) -> int:
        """Return the number of instructions, plus the cycles for which they keep the banks busy."""
        words = max(1, self.layout.length // self.starts.length * shared.itemsize // WORD)
        return self.starts.length * (1 + words * self.conflicts(shared, chip)) + self.moves


def _is_contiguous(vector: Bases, layout: Layout, shared: SharedLayout) -> bool:
    """Return whether these bits count adjacent elements from an aligned address in every thread."""
    others = [b for b in (*layout.registers, *layout.threads, layout.origin) if b not in vector]
    aligned = not any(shared.offset(base) % (shared.itemsize << len(vector)) for base in others)
    return aligned and tuple(map(shared.offset, vector)) == bits(len(vector), shared.itemsize)


def _moves(layout: Layout, vector: Bases, itemsize: int, chip: Chip) -> int:
    """Estimate the instructions that bring these bits together, where `layout` has its first ones.

    To pack a word anew takes a permute for every two bytes. To group whole words anew into an MMA's
    fragment takes a move each, unless the register allocator is free to.
    """
    words, packed = layout.length * itemsize // WORD, log2(max(1, WORD // itemsize))
    same = len(list(itertools.takewhile(bool, map(operator.eq, vector, layout.registers))))
    if same < min(packed, len(layout.registers)):
        return words * packed
    if same == len(vector):
        return 0
    first = chip.matrix[0]
    return words // 2 if itemsize << same < first.a.length * first.operands[0].itemsize else 1


def _vector_plan(layout: Layout, vector: Bases, itemsize: int, chip: Chip) -> SharedPlan:
    rest = tuple(base for base in layout.registers if base not in vector)
    ordered, starts = layout.with_registers(vector + rest), layout.with_registers(rest)
    moves = _moves(layout, vector, itemsize, chip)
    return SharedPlan(ordered, starts, itemsize << len(vector), moves=moves)


def _plans(layout: Layout, shared: SharedLayout, chip: Chip, matrix: bool) -> Iterator[SharedPlan]:
    """Yield the plan with the widest vectors, and with `matrix` each `ldmatrix` form that fits."""
    for length in reversed(range(log2(chip.vector_bytes // shared.itemsize) + 1)):
        vector = shared.order[:length]
        if set(vector) <= set(layout.registers) and _is_contiguous(vector, layout, shared):
            yield _vector_plan(layout, vector, shared.itemsize, chip)
            break
    if not matrix or shared.itemsize > WORD or layout.origin & sum(layout.threads):
        return

    def matrix_plan(word: Bases, rows: Bases, kind: Literal["plain", "transposed"]) -> SharedPlan:
        rest = tuple(base for base in layout.registers if base not in word)
        # Of the five lane bits, three pick a row of a matrix and two pick among four matrices.
        starts = Layout(rest[2:], (*rows, *rest[:2], 0, 0)[:5], layout.warps, layout.origin)
        moves = _moves(layout, word, shared.itemsize, chip)
        return SharedPlan(layout.with_registers(word + rest), starts, MATRIX_ROW, kind, moves)

    word, lanes = shared.order[: log2(WORD // shared.itemsize)], layout.lanes
    if set(word) <= set(layout.registers) and _is_contiguous(word + lanes[:2], layout, shared):
        yield matrix_plan(word, lanes[2:], "plain")
    if shared.itemsize == 2 and layout.registers and _is_contiguous(lanes[2:], layout, shared):
        pair = layout.registers[:1]
        yield matrix_plan(pair, pair + lanes[:2], "transposed")


def plan_shared_access(
    layout: Layout, shared: SharedLayout, chip: Chip, *, storing: bool
) -> SharedPlan:
    """Return the plan with the fewest instructions. `layout` has no register base of 0."""
    matrix = (chip.stmatrix and all(layout.lanes)) if storing else chip.ldmatrix
    return min(_plans(layout, shared, chip, matrix), key=lambda x: x.starts.length + x.moves)


def _swizzled(plain: SharedLayout, store: SharedPlan, load: SharedPlan, chip: Chip) -> SharedLayout:
    """Return a layout with the vectors of `plain`, swizzled against bank conflicts.

    The store's phase gets the bank bits. Each base of the load's phase that would stay in one bank
    also flips a bank bit that the load does not use.
    """
    size = max(store.size, load.size, WORD)
    vector = plain.order[: log2(size // plain.itemsize)]
    shared = SharedLayout.plain((*vector, *store.phase(chip), *plain.order), plain.itemsize)
    first_row = log2(chip.bank_bytes // plain.itemsize)
    banks = range(len(vector), min(first_row, len(shared.order)))
    unused = [shared.images[at] for at in banks if shared.order[at] not in load.phase(chip)]
    stacked = [base for base in load.phase(chip) if base in shared.order[first_row:]]
    flips = dict(zip(stacked, unused))
    images = (image ^ flips.get(bit, 0) for bit, image in zip(shared.order, shared.images))
    return shared._replace(images=tuple(images))


@functools.lru_cache(maxsize=1024)
def choose_shared_layout(
    writer: Layout, reader: Layout, itemsize: int, chip: Chip, copied: Bases | None = None
) -> tuple[SharedLayout, SharedPlan, SharedPlan]:
    """Return the cheapest shared layout between two register layouts, with its store and load.

    If the writer is an async copy, `copied` is its vector, which must stay whole.
    """
    common = tuple(base for base in writer.registers if base in reader.registers)
    # Each candidate is the index bits that come first in shared memory, and so make the vectors.
    readers = (base for base in reader.registers if base in common)
    beginnings = [(*common, *writer.registers), (*readers, *reader.registers), copied or ()]
    for layout, matrix in ((reader, chip.ldmatrix), (writer, chip.stmatrix)):
        if matrix and itemsize <= WORD:
            packed = log2(WORD // itemsize)
            for word in (_distinct((*common, *layout.registers)), layout.registers):
                beginnings.append(word[:packed] + layout.lanes[:2])
            beginnings.append(layout.lanes[2:])
    if not chip.ldmatrix:  # A narrow store's phase can fill the reader's vectors.
        beginnings.append((*common, *(base for base in writer.lanes if base in reader.registers)))
    choices = []
    for beginning in dict.fromkeys(beginnings):
        order = (*(copied or ()), *beginning, *writer.lanes, *writer.registers, *writer.warps)
        plain = SharedLayout.plain(order, itemsize)
        load = plan_shared_access(reader, plain, chip, storing=False)
        if copied is None:
            store = plan_shared_access(writer, plain, chip, storing=True)
        else:
            store = _vector_plan(writer, copied, itemsize, chip)
        choices.append((_swizzled(plain, store, load, chip), store, load))
    return min(choices, key=lambda choice: sum(plan.cost(choice[0], chip) for plan in choice[1:]))
