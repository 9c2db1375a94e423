"""Plans layout conversions: two register layouts in, the cheapest means between them out.

If each thread already has what it wants, a conversion renames registers, with a select for each
thread bit that picks among them. If each warp has, it takes shuffles. Otherwise the block goes
through shared memory, and a large block does so in rounds. lower/convert_layout.py emits the plan.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple

from blockdsl.gpu.chip import Chip
from blockdsl.gpu.layouts.linear import Bases, Layout
from blockdsl.gpu.layouts.shared import SharedLayout, SharedPlan, choose_shared_layout

ROUND_BYTES = 32 << 10  # A larger block moves in several rounds.
EAGER_BYTES = 4 << 10  # So small a buffer may live longer, to share a barrier.
FEW_SHUFFLES = 4  # So many shuffles always beat a round trip through shared memory.
GATHERED = 8  # The most partial results of a reduction that one thread reads from other warps.

DOT_OPERAND = "an operand of a dot"


class Staging(NamedTuple):
    """A round trip through shared memory. The register bases `rounds` count its repetitions."""

    shared: SharedLayout
    store: SharedPlan
    load: SharedPlan
    rounds: Bases
    purpose: str  # in the user's terms
    eager: bool  # whether to store early, so as to share a barrier with an earlier store


@dataclasses.dataclass(frozen=True)
class Conversion:
    """How a block gets to a layout.

    It first moves to `widened(layout, selected)`, and each thread then selects its own registers.
    """

    via: Literal["registers", "shuffles", "shared memory"]
    selected: Bases = ()
    staging: Staging | None = None

    def __repr__(self) -> str:
        parts = [f"via {self.via}"]
        if staging := self.staging:
            parts += [str(staging.shared), f"store {staging.store}", f"load {staging.load}"]
            parts += [f"{1 << len(staging.rounds)} rounds"] * bool(staging.rounds)
        return ", ".join(parts + [f"select {list(self.selected)}"] * bool(self.selected))


def plan_conversion(
    source: Layout, layout: Layout, itemsize: int, chip: Chip, dot_operand: bool = False
) -> Conversion:
    """Return how to get from `source`, which holds every element that `layout` reaches.

    A `dot_operand` is staged whole, behind the same barrier as the dot's other operand.
    """
    # The index bits that threads are to tell apart, and that registers tell apart now.
    selected = tuple(base for base in layout.threads if base and base in source.registers)
    if _stays(source.warps, layout.warps, layout.origin):
        if _stays(source.lanes, layout.lanes, layout.origin):
            return Conversion("registers", selected)
        # Each selected base doubles the shuffles, while a dot operand's barrier is there anyway.
        few = layout.length << len(selected) <= FEW_SHUFFLES
        if few or len(selected) <= (0 if dot_operand else 1):
            return Conversion("shuffles", selected)
    return through_shared_memory(source, layout, itemsize, chip, dot_operand)


def reaches(conversion: Conversion, source: Layout, layout: Layout) -> bool:
    """Return whether `conversion` takes a block from `source` to `layout`."""
    wide = widened(layout, conversion.selected)
    if staging := conversion.staging:
        store, load = (
            plan.layout.with_registers(plan.layout.registers + staging.rounds)
            for plan in (staging.store, staging.load)
        )
        return source.holds(store) and load.holds(wide)
    lanes_stay = _stays(source.lanes, layout.lanes, layout.origin)
    if conversion.via == "registers" and not lanes_stay:
        return False
    at_hand = source.registers + (source.lanes if conversion.via == "shuffles" else ())
    needed = (*wide.registers, *wide.lanes) if conversion.via == "shuffles" else wide.registers
    return _stays(source.warps, layout.warps, layout.origin) and set(needed) <= {0, *at_hand}


def _stays(held: Bases, wanted: Bases, origin: int) -> bool:
    """Return whether each of these thread bits keeps its base, or had only replicas."""
    return all(not have or (have == want and not origin & have) for have, want in zip(held, wanted))


def widened(layout: Layout, selected: Bases) -> Layout:
    """Return `layout` with these of its thread bases as its last register bases."""
    if not selected:
        return layout
    wide = layout.without(selected).with_registers(layout.registers + selected)
    return wide.shifted(layout.origin & sum(selected))


def through_shared_memory(
    source: Layout, layout: Layout, itemsize: int, chip: Chip, dot_operand: bool = False
) -> Conversion:
    """Return a conversion that reads only the first replica, so the others may hold anything."""
    reached = (*layout.registers, *layout.threads)
    needed = [base for base in source.registers if base and base in reached]
    common = [base for base in layout.registers if base in needed]
    size = itemsize << (len(needed) + sum(map(bool, source.threads)))
    rounds: list[int] = []
    while common and not dot_operand and size >> len(rounds) > ROUND_BYTES:
        rounds.append(common.pop())
    too_large = size >> len(rounds) > chip.shared_bytes and not dot_operand
    if too_large and (last := tuple(base for base in layout.threads if base in needed)[-1:]):
        # Every thread reads in every round, and keeps what is its own.
        wide = through_shared_memory(source, widened(layout, last), itemsize, chip)
        return dataclasses.replace(wide, selected=last + wide.selected)
    writer = source.with_registers(base for base in needed if base not in rounds)
    reader = layout.with_registers(base for base in layout.registers if base not in rounds)
    reader = reader.shifted(layout.origin & sum(reader.registers))
    staging = Staging(
        *choose_shared_layout(writer, reader, itemsize, chip),
        rounds=tuple(rounds),
        purpose=DOT_OPERAND if dot_operand else "moving a block between threads",
        eager=dot_operand or size <= EAGER_BYTES,
    )
    return Conversion("shared memory", (), staging)


class WarpExchange(NamedTuple):
    """How a reduction or a scan combines the partial results of several warps.

    The conversions in `gather`, one for each operand, take the partial results to `layout`, in
    which no warp bit lies along the axis. A scan's results return by those in `scatter`.
    """

    layout: Layout
    gather: tuple[Conversion, ...]
    scatter: tuple[Conversion, ...] = ()

    def __repr__(self) -> str:
        return f"across warps {' and '.join(map(repr, self.gather))}"


def plan_reduce_exchange(
    layout: Layout, axis: Bases, itemsizes: Sequence[int], chip: Chip
) -> WarpExchange | None:
    """Return the exchange of a reduction along these index bits, or None if no warp bit is one."""
    across = [base for base in layout.warps if base in axis]
    if not across:
        return None
    partial, result = layout.without(set(axis) - set(across)), layout.without(axis)
    lanes = list(partial.lanes)
    for at, base in enumerate(layout.lanes):
        # The lanes that now hold replicas can share the reading.
        if base in axis and len(across) > 1 and (partial.length << len(across)) > GATHERED:
            lanes[at] = across.pop()
    gathered = Layout((*across, *result.registers), tuple(lanes), result.warps)
    return WarpExchange(gathered, _each_conversion(partial, gathered, itemsizes, chip))


def plan_scan_exchange(
    layout: Layout, axis: Bases, itemsizes: Sequence[int], chip: Chip
) -> WarpExchange | None:
    """Return the exchange of a scan along these index bits, or None if no warp bit is one.

    The partial results are the totals over the bits below the lowest that a warp has.
    """
    across = tuple(bit for bit in axis if bit in layout.warps)
    if not across:
        return None
    partial = layout.without(axis[: axis.index(across[0])])
    gathered = partial.without(across).with_registers(across + partial.registers)
    gather = _each_conversion(partial, gathered, itemsizes, chip)
    return WarpExchange(gathered, gather, _each_conversion(gathered, partial, itemsizes, chip))


def _each_conversion(
    source: Layout, layout: Layout, itemsizes: Sequence[int], chip: Chip
) -> tuple[Conversion, ...]:
    return tuple(plan_conversion(source, layout, itemsize, chip) for itemsize in itemsizes)
