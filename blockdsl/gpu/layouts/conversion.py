"""Plans layout conversions: two register layouts in, the cheapest means between them out.

If each thread already has what it wants, a conversion renames registers, with a select for each
thread bit that picks among them. If each warp has, it takes shuffles. Otherwise the block goes
through shared memory, and a large block does so in rounds. lower/convert_layout.py emits the plan.

All lanes of a shuffle send the same register. So where a register bit and a lane bit trade places,
each lane first swaps its registers if its own bit is 1, and does so again after the shuffles.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple

from blockdsl.gpu.chip import Chip
from blockdsl.gpu.layouts.linear import Bases, Layout
from blockdsl.gpu.layouts.reductions import reduce_scattered
from blockdsl.gpu.layouts.shared import WORD, SharedLayout, SharedPlan, choose_shared_layout

ROUND_BYTES = 32 << 10  # A larger block moves in several rounds.
FEW_SHUFFLES = 4  # So many shuffles always beat a round trip through shared memory.
GATHERED = 8  # The most partial results of a reduction that one thread reads from other warps.

DOT_OPERAND = "an operand of a dot"


class Staging(NamedTuple):
    """A round trip through shared memory, which the index bits `rounds` count repetitions of.

    The reader has those bits in registers. Where the writer has one in threads, they take turns,
    and are replicas in the layout of `store`.
    """

    shared: SharedLayout
    store: SharedPlan
    load: SharedPlan
    rounds: Bases
    purpose: str  # in the user's terms


class Cost(NamedTuple):
    """What a conversion takes in each thread."""

    instructions: int = 0
    shuffles: int = 0  # and cycles of shared memory, whose banks they go through too
    barriers: int = 0


@dataclasses.dataclass(frozen=True)
class Conversion:
    """How a block gets to a layout.

    It first moves to `widened(layout, selected)`, and each thread then selects its own registers.
    `swapped` pairs each other base that goes from registers to lanes with one that comes back.
    """

    via: Literal["registers", "shuffles", "shared memory"]
    selected: Bases = ()
    staging: Staging | None = None
    swapped: tuple[tuple[int, int], ...] = ()
    cost: Cost = dataclasses.field(default=Cost(), compare=False)

    def __repr__(self) -> str:
        parts = [f"via {self.via}"]
        if staging := self.staging:
            parts += [str(staging.shared), f"store {staging.store}", f"load {staging.load}"]
            parts += [f"{1 << len(staging.rounds)} rounds"] * bool(staging.rounds)
        parts += [f"swap {register} with {lane}" for register, lane in self.swapped]
        return ", ".join(parts + [f"select {list(self.selected)}"] * bool(self.selected))


@functools.lru_cache(maxsize=4096)
def plan_conversion(
    source: Layout, layout: Layout, itemsize: int, chip: Chip, dot_operand: bool = False
) -> Conversion:
    """Return how to get from `source`, which holds every element that `layout` reaches.

    A `dot_operand` is staged whole, behind the same barrier as the dot's other operand.
    """
    near = plan_within_warps(source, layout, itemsize, dot_operand)
    return near or through_shared_memory(source, layout, itemsize, chip, dot_operand)


def plan_within_warps(
    source: Layout, layout: Layout, itemsize: int, dot_operand: bool
) -> Conversion | None:
    """Return the conversion by selects or shuffles, or None if it should take shared memory."""
    # The index bits that threads are to tell apart, and that registers tell apart now.
    selected = tuple(base for base in layout.threads if base and base in source.registers)
    if _stays(source.warps, layout.warps, layout.origin):
        if _stays(source.lanes, layout.lanes, layout.origin):
            selects = (layout.length << len(selected)) - layout.length
            return Conversion("registers", selected, cost=Cost(selects))
        shuffles = _by_shuffles(source, layout, selected, itemsize)
        # Each such base costs selects for every register, while a dot's barrier is there anyway.
        few = layout.length << len(shuffles.selected) <= FEW_SHUFFLES
        if few or len(selected) <= (0 if dot_operand else 1):
            return shuffles
    return None


def _by_shuffles(source: Layout, layout: Layout, selected: Bases, itemsize: int) -> Conversion:
    """Return the conversion within warps. A base swaps with the one in its own lane, if it can."""
    foreign = [base for base in layout.registers if base and base in source.lanes]
    places = [(new, old) for new, old in zip(layout.lanes, source.lanes) if new != old]
    swaps = {new: old for new, old in places if new in selected and old in foreign}
    in_place = len(swaps) == len(places)
    unpaired = (base for base in layout.lanes if base in selected and base not in swaps)
    swaps |= dict(zip(unpaired, [base for base in foreign if base not in swaps.values()]))
    selected = tuple(base for base in selected if base not in swaps)
    length = layout.length << len(selected)
    # If the other lanes keep their bases, a part of the registers stays in its thread.
    shuffles = max(1, (length >> len(foreign)) * itemsize // WORD) * (2 ** len(foreign) - in_place)
    cost = Cost(shuffles + length * (1 + 2 * len(swaps)) - layout.length, shuffles)
    return Conversion("shuffles", selected, None, tuple(swaps.items()), cost)


def reaches(conversion: Conversion, source: Layout, layout: Layout) -> bool:
    """Return whether `conversion` takes a block from `source` to `layout`."""
    wide = widened(layout, conversion.selected)
    if staging := conversion.staging:
        load = staging.load.layout.with_registers(staging.load.layout.registers + staging.rounds)
        return stores(staging, source) and load.holds(wide)
    lanes_stay = _stays(source.lanes, layout.lanes, layout.origin)
    if conversion.via == "registers" and not lanes_stay:
        return False
    lanes = source.lanes if conversion.via == "shuffles" else ()
    return (
        _stays(source.warps, layout.warps, layout.origin)
        and set(wide.registers) <= {0, *source.registers, *lanes}
        and (not lanes or set(wide.lanes) <= {0, *lanes, *dict(conversion.swapped)})
    )


def stores(staging: Staging, source: Layout) -> bool:
    """Return whether the rounds of `staging` can store a block that is in `source`."""
    has_rounds = set(staging.rounds) <= {*source.registers, *source.threads}
    return has_rounds and source.without(staging.rounds).holds(staging.store.layout)


def _stays(held: Bases, wanted: Bases, origin: int) -> bool:
    """Return whether each of these thread bits keeps its base, or had only replicas."""
    return all(not have or (have == want and not origin & have) for have, want in zip(held, wanted))


def widened(layout: Layout, selected: Bases) -> Layout:
    """Return `layout` with these of its thread bases as its last register bases."""
    if not selected:
        return layout
    wide = layout.without(selected).with_registers(layout.registers + selected)
    return wide.shifted(layout.origin & sum(selected))


def choose_rounds(
    source: Layout, wanted: Bases, size: int, chip: Chip, round_bytes: int | None
) -> Bases:
    """Return those of a reader's register bases that cut a block of `size` bytes into rounds.

    A round has at most `round_bytes`, or else what the chip has, if there are enough bases. The
    writer's register bases cost only barriers, so those also cut it down to `ROUND_BYTES`. With one
    of its thread bases, every round issues the stores again, for other threads.
    """
    rounds: list[int] = []
    most = round_bytes or chip.shared_bytes
    limits = (source.registers, min(most, ROUND_BYTES)), (source.warps, most), (source.lanes, most)
    for held, limit in limits:
        for base in reversed(wanted):
            if base and base in held and size >> len(rounds) > limit:
                rounds.append(base)
    return tuple(rounds)


def through_shared_memory(
    source: Layout,
    layout: Layout,
    itemsize: int,
    chip: Chip,
    dot_operand: bool = False,
    round_bytes: int | None = None,
) -> Conversion:
    """Return a conversion that reads only the first replica, so the others may hold anything.

    `round_bytes` is as in `choose_rounds`. Without it, a `dot_operand` takes one round.
    """
    reached = (*layout.registers, *layout.threads)
    source = source.with_registers(base for base in source.registers if base and base in reached)
    size = itemsize << (len(source.registers) + sum(map(bool, source.threads)))
    is_whole = dot_operand and round_bytes is None
    rounds = () if is_whole else choose_rounds(source, layout.registers, size, chip, round_bytes)
    reader = layout.with_registers(base for base in layout.registers if base not in rounds)
    reader = reader.shifted(layout.origin & sum(reader.registers))
    shared, *plans = choose_shared_layout(source.without(rounds), reader, itemsize, chip)
    purpose = DOT_OPERAND if dot_operand else "moving a block between threads"
    instructions = sum(plan.starts.length for plan in plans) << len(rounds)
    cycles = (sum(plan.cost(shared, chip) for plan in plans) << len(rounds)) - instructions
    staging = Staging(shared, plans[0], plans[1], rounds, purpose)
    cost = Cost(instructions, cycles, barriers=(2 << len(rounds)) - 1)
    return Conversion("shared memory", (), staging, cost=cost)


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
    partial, result = reduce_scattered(layout, axis, chip), layout.without(axis)
    lanes = list(result.lanes)
    for at, base in enumerate(layout.lanes):
        # The lanes that now hold replicas can share the reading.
        if base in axis and len(across) > 1 and (result.length << len(across)) > GATHERED:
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
