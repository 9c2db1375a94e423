"""Plans how lanes share a reduction of several rows: a layout in, that of the partial results out.

A butterfly shuffles every register at every step, and leaves each result in all the lanes. With a
reduce-scatter, two lanes send each other half of their registers, so each step has half the work
of the one before. For 8 registers and 32 lanes that takes 9 shuffles in place of 40, and 8 more if
every lane needs every result.
"""

from __future__ import annotations

import functools

from blockdsl.gpu.chip import Chip
from blockdsl.gpu.layouts.linear import Bases, Layout


def reduce_scattered(layout: Layout, axis: Bases, chip: Chip) -> Layout:
    """Return the layout of a reduction's partial results, once each warp has combined its own.

    A lane bit along the axis either holds replicas, or has taken the place of a register bit.
    """
    along = [at for at, base in enumerate(layout.lanes) if base in axis][::-1]
    partial = layout.without(set(axis) - set(layout.warps))
    # What goes on to other warps is read from any lane. Otherwise each result is shuffled to all.
    broadcast = 0 if set(axis) & set(layout.warps) else partial.length
    shuffles = tuple(1 << at >= chip.dpp_lanes for at in along)
    count = _steps_to_scatter(len(partial.registers), shuffles, broadcast)
    registers, lanes = list(partial.registers), list(partial.lanes)
    for at in along[:count]:
        lanes[at] = registers.pop()
    return Layout(tuple(registers), tuple(lanes), partial.warps, partial.origin)


@functools.cache
def _steps_to_scatter(register_bits: int, shuffles: tuple[bool, ...], broadcast: int) -> int:
    """Return how many steps should scatter. `shuffles` says which take an instruction to move."""

    def instructions(count: int) -> int:
        total, length = broadcast if count else 0, 1 << register_bits
        for step, shuffle in enumerate(shuffles):
            if step < count:  # A select for each register picks what to send, and what to keep.
                total, length = total + length, length // 2
            total += length * (1 + shuffle)
        return total

    return min(range(min(register_bits, len(shuffles)) + 1), key=instructions)
