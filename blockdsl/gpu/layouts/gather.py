"""Plans a gather: the layouts of its indices and source in, the cheapest means out.

If each warp holds the whole of its rows, a thread fetches with shuffles every register that may
have its element, and selects among them. Otherwise the source goes to shared memory, in rounds if
it is large. lower/gather.py emits the plan.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

from blockdsl.gpu.chip import Chip
from blockdsl.gpu.layouts.conversion import FEW_SHUFFLES, Staging, choose_rounds, plan_conversion
from blockdsl.gpu.layouts.linear import Bases, Layout, axis_bases, bits
from blockdsl.gpu.layouts.shared import SharedLayout, SharedPlan, plan_shared_access
from blockdsl.ir.shapes import Shape, log2
from blockdsl.ir.uop import UOp

# A register's trip to or from shared memory takes about as long as so many shuffles.
SHUFFLES_PER_ACCESS = 2


@dataclasses.dataclass(frozen=True)
class GatherPlan:
    """A gather along `axis` that reads its source in the layout `source`.

    The rounds of its staging are index bits of the source. With no staging, no row leaves its warp.
    """

    axis: int
    source: Layout
    staging: Staging | None = None

    def __repr__(self) -> str:
        if (staging := self.staging) is None:
            return f"axis {self.axis}, within warps"
        rounds = f", {1 << len(staging.rounds)} rounds" * bool(staging.rounds)
        return f"axis {self.axis}, via {staging.shared}, store {staging.store}{rounds}"


def row_start(shape: Shape, other: Shape, axis: int) -> Callable[[int], int]:
    """Return the linear map from an index of `shape` to where its row starts in `other`.

    The two shapes differ only along `axis`, and rows run along that axis.
    """
    step = math.prod(shape[axis + 1 :])
    return lambda index: index % step + index // (step * shape[axis]) * step * other[axis]


def gather_layout(gather: UOp, source: Layout) -> Layout | None:
    """Return the layout for a GATHER's result that keeps each row where `source` has it.

    The result is None if the gather makes its rows longer.
    """
    shape, axis = gather.src[0].shape, gather.arg
    if gather.shape[axis] > shape[axis]:
        return None
    start, along = row_start(shape, gather.shape, axis), sum(axis_bases(gather.shape, axis))
    return source.map(lambda index: start(index) | index & along).compact()


def _in_warps(rows: Layout, along: Bases, held: Layout | None) -> Layout:
    """Return a source layout that has `rows`, with the bits `along` them in lanes or registers."""
    if held is None:
        spare = iter(along)
        lanes = tuple(base or next(spare, 0) for base in rows.lanes)
    else:
        lanes = tuple(base or own * (own in along) for base, own in zip(rows.lanes, held.lanes))
    registers = (*rows.registers, *(bit for bit in along if bit not in lanes))
    return Layout(registers, lanes, rows.warps, rows.origin).compact()


def plan_gather(gather: UOp, layout: Layout, held: Layout, movable: bool, chip: Chip) -> GatherPlan:
    """Return the plan of a GATHER whose indices and result are in `layout`.

    The source is in `held`. If it is `movable`, it can be had in any other layout at no cost.
    """
    block, axis = gather.src[0], gather.arg
    along = axis_bases(block.shape, axis)
    rows = layout.map(row_start(gather.shape, block.shape, axis))
    source = _in_warps(rows, along, None if movable else held)
    candidates = layout.length << sum(bit in source.registers for bit in along)
    if candidates <= SHUFFLES_PER_ACCESS * (layout.length + held.length) + FEW_SHUFFLES and (
        movable or plan_conversion(held, source, block.dtype.itemsize, chip).staging is None
    ):
        return GatherPlan(axis, source)
    return staged_gather(block, layout, gather.shape, axis, held, chip)


def staged_gather(
    block: UOp,
    layout: Layout,
    shape: Shape,
    axis: int,
    held: Layout,
    chip: Chip,
    round_bytes: int | None = None,
) -> GatherPlan:
    """Return the plan that puts `block` in shared memory, in row-major order.

    The result has that `shape` and `layout`. `round_bytes` is as in `choose_rounds`.
    """
    itemsize, index_bits = block.dtype.itemsize, bits(log2(block.numel))
    start = row_start(shape, block.shape, axis)
    own = tuple(filter(None, map(start, layout.registers)))
    size = itemsize * block.numel
    rounds = choose_rounds(held, own, size, chip, round_bytes)
    for bit in reversed(index_bits):  # Every thread then reads in every round, and selects.
        if bit not in rounds and size >> len(rounds) > (round_bytes or chip.shared_bytes):
            rounds += (bit,)
    shared = SharedLayout.plain((bit for bit in index_bits if bit not in rounds), itemsize)
    store = plan_shared_access(held.without(rounds), shared, chip, storing=True)
    reader = layout.with_registers(base for base in layout.registers if start(base) not in rounds)
    load = SharedPlan(reader, reader, itemsize)
    staging = Staging(shared, store, load, rounds, "the source of a gather")
    return GatherPlan(axis, held, staging)
