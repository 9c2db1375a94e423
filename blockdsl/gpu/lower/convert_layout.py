"""Lowers a layout conversion: registers and a `Conversion` in, the new layout's registers out.

layouts/conversion.py has chosen among selects, shuffles and shared memory.
"""

from __future__ import annotations

from blockdsl.gpu.ir.layout_ops import LocalAlloc
from blockdsl.gpu.ir.registers import (
    Fragment,
    concatenate,
    indices,
    shuffle,
    split,
    thread_bits_are,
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
        value = _shuffled(source, wide)
    else:
        value = source.renamed(wide)
    for base in reversed(conversion.selected):
        low, high = split(value, 2)
        value = thread_bits_are(1 << layout.threads.index(base)).where(low, high)
    return value


def _shuffled(source: Fragment, layout: Layout) -> UOp:
    """Return `source` in a layout that takes from other lanes of the same warp."""
    own = tuple(base for base in layout.registers if base in source.layout.registers)
    foreign = tuple(base for base in layout.registers if base not in own)
    ordered = layout.with_registers(own + foreign)
    lanes = indices(layout.with_registers(foreign).map(selecting(source.layout.lanes)))
    return Fragment(shuffle(source.renamed(ordered), lanes), ordered).renamed(layout)


def _staged(source: Fragment, layout: Layout, staging: Staging) -> UOp:
    """Return `source` in `layout`, after a store and a load of shared memory in each round."""
    shared, store, load, rounds, purpose, eager = staging
    how = LocalAlloc(store, purpose, shared.alignment, eager)
    pieces = []
    for index in span(rounds, load.layout.origin & ~sum(shared.order)):
        start = store_shared(source.renamed(store.layout.shifted(index)), shared, how)
        pieces.append(load_shared(start, shared, source.value.dtype, load))
    whole = load.layout.with_registers(load.layout.registers + rounds)
    return Fragment(concatenate(pieces), whole).renamed(layout)
