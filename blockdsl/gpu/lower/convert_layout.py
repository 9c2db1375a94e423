"""Lowers a layout conversion: registers and a `Conversion` in, the new layout's registers out.

layouts/conversion.py has chosen among selects, shuffles and shared memory.
"""

from __future__ import annotations

from blockdsl.gpu.ir.layout_ops import LocalAlloc
from blockdsl.gpu.ir.registers import (
    Fragment,
    concatenate,
    const_vector,
    shfl_bfly,
    shuffle,
    shuffle_vector,
    split,
    thread_bits_are,
    thread_part,
)
from blockdsl.gpu.layouts.conversion import Conversion, Staging, widened
from blockdsl.gpu.layouts.linear import Layout, selecting, span
from blockdsl.gpu.lower.shared_memory import load_shared, store_shared
from blockdsl.ir.uop import UOp


def convert_layout(source: Fragment, layout: Layout, conversion: Conversion) -> UOp:
    """Return the registers of `source` in `layout`."""
    wide = widened(layout, conversion.selected)
    if conversion.staging:
        value = _staged(source, wide, conversion.staging)
    elif conversion.via == "shuffles":
        value = _shuffled(source, wide, dict(conversion.swapped))
    else:
        value = source.renamed(wide)
    for base in reversed(conversion.selected):
        low, high = split(value, 2)
        value = thread_bits_are(1 << layout.threads.index(base)).where(low, high)
    return value


def _shuffled(source: Fragment, layout: Layout, swaps: dict[int, int]) -> UOp:
    """Return `source` in a layout that takes from other lanes of the same warp.

    Say that the register base r swaps with the lane base l. Each lane puts the element with
    r = j ^ l in its register j, and fetches register j from the lane with l = j ^ r.
    """
    held, lane_of = source.layout, selecting(source.layout.lanes)
    own = tuple(base for base in layout.registers if base in held.registers)
    foreign = tuple(base for base in layout.registers if base not in own)
    ordered = layout.with_registers(own + foreign).shifted(layout.origin & sum(swaps.values()))
    sent = {lane: register for register, lane in swaps.items()}
    sending = ordered.with_registers(sent.get(base, base) for base in ordered.registers)
    value = source.renamed(sending.shifted(layout.origin & sum(swaps)))
    for lane in sent:
        value = _swapped(value, ordered.registers.index(lane), thread_bits_are(lane_of(lane)))

    def sender(index: int) -> int:
        return lane_of(index ^ sum(lane for register, lane in swaps.items() if index & register))

    value = _fetched(value, ordered.with_registers(foreign).map(sender), held)
    for register, lane in swaps.items():
        bit = 1 << layout.lanes.index(register)
        keeps = thread_bits_are(bit, bit if layout.origin & register else 0)
        value = _swapped(value, ordered.registers.index(lane), keeps)
    return Fragment(value, ordered).renamed(layout)


def _swapped(value: UOp, position: int, keeps: UOp) -> UOp:
    """Swap the registers whose numbers differ in that bit, in threads where `keeps` is false."""
    partners = (at ^ 1 << position for at in range(value.numel))
    return keeps.where(value, shuffle_vector(value, partners))


def _fetched(value: UOp, lanes: Layout, held: Layout) -> UOp:
    """Shuffle each part of `value` from the lane that one register of `lanes` gives."""
    masks = span(lanes.registers, lanes.origin)
    itself = tuple(1 << at if base else 0 for at, base in enumerate(held.lanes))
    if lanes.lanes == itself and not any(lanes.warps):
        parts = zip(split(value, len(masks)), masks)
        return concatenate(shfl_bfly(part, mask) if mask else part for part, mask in parts)
    fixed = const_vector(masks)
    return shuffle(value, thread_part(lanes.threads) ^ fixed if any(lanes.threads) else fixed)


def store_round(source: Fragment, staging: Staging, first: int, after: tuple[UOp, ...]) -> UOp:
    """Return the address of a buffer with the round of `source` that starts at the index `first`.

    The store follows the values in `after`, so that it can reuse the buffer that they came from.
    """
    shared, store, _, _, purpose = staging
    how = LocalAlloc(store, purpose, shared.alignment)
    writers = selecting(source.layout.threads)(first)
    return store_shared(source.renamed(store.layout.shifted(first)), shared, how, writers, after)


def _staged(source: Fragment, layout: Layout, staging: Staging) -> UOp:
    """Return `source` in `layout`, after a store and a load of shared memory in each round."""
    shared, load, pieces = staging.shared, staging.load, list[UOp]()
    for first in span(staging.rounds, load.layout.origin & ~sum(shared.order)):
        start = store_round(source, staging, first, tuple(pieces[-1:]))
        pieces.append(load_shared(start, shared, source.value.dtype, load))
    whole = load.layout.with_registers(load.layout.registers + staging.rounds)
    return Fragment(concatenate(pieces), whole).renamed(layout)
