"""Moves a block from one layout to another, by the cheapest means that reach.

If each thread already has what it wants, that is a renaming of registers, with a select for each
thread bit that picks among them. If each warp does, it is shuffles. Otherwise the block goes
through shared memory, a large one in rounds.
"""

from __future__ import annotations

from blockdsl.gpu.chip import Chip
from blockdsl.gpu.ir.registers import (
    Fragment,
    concatenate,
    indices,
    shuffle,
    split,
    thread_bits_are,
)
from blockdsl.gpu.layouts.linear import Bases, Layout, selecting, span
from blockdsl.gpu.layouts.shared import choose_shared_layout, stage
from blockdsl.ir.uop import UOp

ROUND_BYTES = 32 << 10  # a larger block moves in several rounds
EAGER_BYTES = 4 << 10  # so small a buffer may live longer, to share a barrier
FEW_SHUFFLES = 4  # so many always beat a trip through shared memory


def convert(source: Fragment, layout: Layout, chip: Chip, *, operand: bool = False) -> UOp:
    """`source`, which holds every element that `layout` reaches, in that layout.

    An `operand` of a dot is staged whole, behind the same barrier as the other.
    """
    held = source.layout
    # The index bits that threads are to tell apart, and that registers do now.
    chosen = tuple(base for base in layout.threads if base and base in held.registers)
    wide = _widened(layout, chosen)
    if _stays(held.warps, layout.warps, layout.origin):
        if _stays(held.lanes, layout.lanes, layout.origin):
            return _selected(source.renamed(wide), chosen, layout)
        # Each chosen base doubles the shuffles, while an operand's barrier is there anyway.
        if len(chosen) <= (0 if operand else 1) or wide.length <= FEW_SHUFFLES:
            return _selected(_shuffled(source, wide), chosen, layout)
    return through_memory(source, layout, chip, operand=operand)


def _stays(held: Bases, wanted: Bases, origin: int) -> bool:
    """Whether each of these thread bits keeps its base, or had only replicas."""
    return all(not have or (have == want and not origin & have) for have, want in zip(held, wanted))


def _widened(layout: Layout, chosen: Bases) -> Layout:
    """`layout`, with these of its thread bases as its last register bases."""
    wide = layout.without(chosen).with_registers(layout.registers + chosen)
    return wide.shifted(layout.origin & sum(chosen))


def _selected(value: UOp, chosen: Bases, layout: Layout) -> UOp:
    """Halve `value` for each of its last register bases, which `layout` has among its threads."""
    for base in reversed(chosen):
        low, high = split(value, 2)
        value = thread_bits_are(1 << layout.threads.index(base)).where(low, high)
    return value


def _shuffled(source: Fragment, layout: Layout) -> UOp:
    """`source` in a layout that takes from other lanes of the same warp."""
    own = tuple(base for base in layout.registers if base in source.layout.registers)
    foreign = tuple(base for base in layout.registers if base not in own)
    ordered = layout.with_registers(own + foreign)
    lanes = indices(layout.with_registers(foreign).map(selecting(source.layout.lanes)))
    return Fragment(shuffle(source.renamed(ordered), lanes), ordered).renamed(layout)


def through_memory(source: Fragment, layout: Layout, chip: Chip, *, operand: bool = False) -> UOp:
    """Only the first replica of `source` is read, so the others may hold anything."""
    itemsize = source.value.dtype.itemsize
    reached = (*layout.registers, *layout.threads)
    needed = [base for base in source.layout.registers if base and base in reached]
    common = [base for base in layout.registers if base in needed]
    size = itemsize << (len(needed) + sum(map(bool, source.layout.threads)))
    rounds: list[int] = []  # the register bases that count them
    while common and not operand and size >> len(rounds) > ROUND_BYTES:
        rounds.append(common.pop())
    if size >> len(rounds) > chip.shared_bytes and not operand:
        # Every thread reads in every round, and keeps what is its own.
        chosen = tuple(base for base in layout.threads if base in needed)[-1:]
        if chosen:
            return _selected(through_memory(source, _widened(layout, chosen), chip), chosen, layout)
    writer = source.layout.with_registers(base for base in needed if base not in rounds)
    reader = layout.with_registers(base for base in layout.registers if base not in rounds)
    flipped = layout.origin & sum(reader.registers)
    reader = reader.shifted(flipped)
    tile, writing, reading = choose_shared_layout(writer, reader, itemsize, chip)
    purpose = "an operand of a dot" if operand else "moving a block between threads"
    outside = reader.origin & ~sum(tile.order)
    pieces = []
    for index in span(rounds, outside):
        piece = Fragment(source.renamed(writer.shifted(index)), writer)
        resident = stage(piece, tile, writing, purpose, eager=operand or size <= EAGER_BYTES)
        pieces.append(resident.read(reading).value)
    whole = reading.layout.with_registers((*reading.layout.registers, *rounds))
    return Fragment(concatenate(pieces), whole).renamed(layout)
