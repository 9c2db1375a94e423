"""Decides whether a kernel's neighbouring programs are merged (merge.py), and along which axis.

Merged programs run in lockstep, which is one of the orders that a GPU may take too. So it is
allowed unless a program may wait for another. But a group that faults is replayed program by
program, to find the first one at fault. That needs one of two things: the writes may be repeated,
or nothing that decides a fault depends on them, so that the replay can leave them out.

Merging pays where a program alone cannot make good use of a vector or a cache line:

    scalars and columns      each program has one lane, so the group's axis goes last
    rows that adjoin         it goes before the last axis, and the two make one long row
    rows that are shuffled   it goes last, so that a scan or a sort moves nothing between lanes
    small ragged rows        it goes last, and gathers take the place of slow masked accesses
    other small blocks       it goes first, and the programs share their checks and scalar work

A float sum must take the same order in a group as alone (rounding.py). So a kernel that sums along
its rows is merged only with the group's axis last.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from blockdsl.analysis.addresses import AddressAnalysis
from blockdsl.analysis.aliasing import may_alias
from blockdsl.analysis.ranges import range_of
from blockdsl.backends.cpu.passes.grid_order import slopes_along
from blockdsl.backends.cpu.passes.merge import MERGEABLE, varying_nodes
from blockdsl.backends.cpu.passes.rounding import depends_on_order
from blockdsl.backends.cpu.runtime.abi import CACHE_LINE, Grouping, Need
from blockdsl.backends.cpu.target import Cpu
from blockdsl.ir.dtypes import pointee
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.shapes import MAX_BLOCK_NUMEL, MAX_RANK, axis_bits, log2
from blockdsl.ir.traverse import all_effects, toposort
from blockdsl.ir.uop import Program, Region, UOp
from blockdsl.passes.dce import dependences
from blockdsl.passes.simplify import Simplifier

_SMALL_BLOCK = 16  # elements
_SHORT_ROW_BYTES = 2 * CACHE_LINE
_ROW_LENGTHS = (16, 64, 256)  # in elements, of the merged rows that a launch chooses among
# A tile with rows of up to so many bytes is too many short streams for the hardware's prefetcher.
_TILE_ROW_BYTES = 512
_STREAMED_ROW = 1024  # elements
_MOST_ELEMENTS = 1 << 16  # of a merged block, so that it stays in the second-level cache
_ROWS_TOGETHER = 16
_MOST_NODES = 2000  # A longer program would take seconds to compile again.
_LOOP_WEIGHT = 16  # An access in a loop counts for so many outside it.


class Refusal(enum.Enum):
    """Why a kernel's programs are not merged, in the words that `explain` shows."""

    TURNED_OFF = "`merge_programs` is 1"
    NO_IDS = "the kernel uses no program id"
    UNSUPPORTED = "the kernel has an op that a group cannot run, such as a `dot` or a print"
    TOO_LONG = "the kernel is too long to compile a second time"
    NOT_REPLAYABLE = (
        "the kernel has a volatile load, uses the result of an atomic, or has an address, a mask "
        "or a branch that depends on an array that it writes"
    )
    COLLIDES = "neighbours may update the same elements with plain loads and stores"
    NO_GAIN = (
        "a group would use vectors and cache lines no better, or its blocks would be too large"
    )
    DIVERGES = "a loop that accesses memory may run much longer in one program than in the next"


class _Access(NamedTuple):
    pointer: UOp
    mask: UOp
    weight: int
    row: int | None  # how many adjacent elements its last axis has; None if it is not evenly spaced


class _Layout(NamedTuple):
    """A way to merge, in the terms of `Grouping`. A program alone has vectors of up to `row`."""

    inner_axes: int
    sizes: list[int]
    row: int
    gathers: bool = False


def plan_merge(source: Program, simplified: Program, size: int | None, cpu: Cpu) -> Grouping | None:
    """Return how to merge a kernel, or None if it is not merged."""
    decision = decide_merge(source, simplified, size, cpu)
    return decision if isinstance(decision, Grouping) else None


def decide_merge(
    source: Program, simplified: Program, size: int | None, cpu: Cpu
) -> Grouping | Refusal:
    """Return how to merge a kernel or why not, given its UOps before and after the common passes.

    `size` is the launch option `merge_programs`.
    """
    body, nodes = simplified.body, toposort([simplified.body])
    axes = sorted({node.arg for node in nodes if node.op is Op.PROGRAM_ID})
    if size == 1 or not axes:
        return Refusal.TURNED_OFF if axes else Refusal.NO_IDS
    if not all(x.op in MERGEABLE for x in toposort([source.body])):
        return Refusal.UNSUPPORTED
    if size is None and len(nodes) > _MOST_NODES:
        return Refusal.TOO_LONG
    if (repeatable := _may_repeat(body, nodes)) is None:
        return Refusal.NOT_REPLAYABLE
    addresses = AddressAnalysis(Simplifier())
    accesses = list(_accesses(body, addresses, 1))
    adjoining = {axis: _adjoining(accesses, axis) for axis in axes}
    axis = max(axes, key=lambda axis: _weight(adjoining[axis][0]))
    if _may_collide(body, axis):
        return Refusal.COLLIDES
    inner_axes, sizes, row, gathers = _layout(nodes, *adjoining[axis], addresses, cpu)
    largest = max(node.numel for node in nodes)
    if size is not None:
        sizes = [size] if size * largest <= MAX_BLOCK_NUMEL else []
    else:
        sizes = [each for each in sizes if each > 1 and each * largest <= _MOST_ELEMENTS]
        if sizes and _diverges(body, axis):  # A group takes as long as its slowest program.
            if not _suits_masks(accesses):
                return Refusal.DIVERGES
            sizes = sizes[:1]
    if not sizes:
        return Refusal.NO_GAIN
    need = Need.FORCED if size is not None else Need.LANES if row < cpu.lanes() else Need.OPTIONAL
    return Grouping(axis, tuple(sizes), inner_axes, repeatable, gathers, need)


def _layout(
    nodes: Sequence[UOp],
    adjoin: Sequence[_Access],
    others: Sequence[_Access],
    addresses: AddressAnalysis,
    cpu: Cpu,
) -> _Layout:
    """Return the layout that suits a program's accesses. It has no sizes if none would pay."""
    lanes, largest, both = cpu.lanes(), max(node.numel for node in nodes), [*adjoin, *others]
    is_even = all(access.row for access in both)
    main = (
        max(adjoin, key=lambda x: x.weight) if _weight(adjoin) >= max(_weight(others), 1) else None
    )
    row = (main and main.row) or largest
    transposes = log2(lanes) * sum(access.pointer.numel for access in both)
    if row > 1 and is_even and _shuffles(nodes, lanes) > transposes:
        return _Layout(0, [lanes], row)
    sums = list(filter(depends_on_order, nodes))
    if main is not None and (row == 1 or all(_suits_order(x, row, lanes) for x in sums)):
        is_short = row * pointee(main.pointer.dtype).itemsize <= _SHORT_ROW_BYTES
        lengths = [*_ROW_LENGTHS] if is_short else []
        if main.pointer.numel > row and not others and _only_streams(nodes):
            lengths.append(_STREAMED_ROW)
        return _Layout(int(row > 1), [length // row for length in lengths], row)
    if largest == 1:
        return _Layout(0, [_ROW_LENGTHS[0]], row)
    if not is_even or largest > _SMALL_BLOCK:
        return _Layout(MAX_RANK, [], row)
    if not cpu.cheap_masks and any(_is_ragged(access, addresses, lanes) for access in both):
        return _Layout(0, [lanes], row, gathers=True)
    return _Layout(MAX_RANK, [] if sums else [_ROWS_TOGETHER], row)


def _suits_order(node: UOp, row: int, lanes: int) -> bool:
    """Return whether a sum over rows loses little by taking them in order."""
    block = node.src[0]
    ends_a_loop = block.op is Op.RESULT and block.operand("whole").op in Group.LOOP
    is_outer = axis_bits(block.shape, node.arg.axis).start > 0
    return is_outer and (row < lanes or node.op is Op.SCAN or ends_a_loop)


def _weight(accesses: Sequence[_Access]) -> int:
    return sum(access.weight for access in accesses)


def _may_repeat(body: Region, nodes: Sequence[UOp]) -> bool | None:
    """Return whether a program's writes may be repeated, or None if it cannot be replayed."""
    effects = list(all_effects(body))
    loads = [effect for effect in effects if effect.op is Op.LOAD]
    writes = [x.operand("pointer") for x in effects if x.op in (Op.STORE, Op.ATOMIC)]
    values = (x for node in nodes for x in (node.results if isinstance(node, Region) else node.src))
    if any(load.arg.fetches_anew for load in loads) or any(x.op is Op.ATOMIC for x in values):
        return None
    changing = {x for x in loads if any(may_alias(x.operand("pointer"), each) for each in writes)}
    if not changing:
        return not any(effect.op is Op.ATOMIC for effect in effects)
    deciding = [x for x in effects if x.op in Group.CONTROL or x.op is Op.ASSERT]
    deciding += [x for e in effects if e.op in Group.MEMORY for x in e.operands("pointer", "mask")]
    needs = dependences(body)
    behind = toposort(deciding, lambda node: needs.get(node, node.src))
    return False if changing.isdisjoint(behind) else None


def _may_collide(body: Region, axis: int) -> bool:
    """Return whether neighbours seem to update the same elements with plain loads and stores.

    That is a race. But it gives the right result on one thread, and would not in lockstep.
    """
    effects, needs = list(all_effects(body)), dependences(body)
    read = [effect.operand("pointer") for effect in effects if effect.op is Op.LOAD]
    for store in (effect for effect in effects if effect.op is Op.STORE):
        if any(may_alias(store.operand("pointer"), pointer) for pointer in read):
            behind = toposort(store.operands("pointer"), lambda node: needs.get(node, node.src))
            has_id = any(node.op is Op.PROGRAM_ID and node.arg == axis for node in behind)
            if not has_id or any(node.op is Op.LOAD for node in behind):
                return True
    return False


def _accesses(body: Region, addresses: AddressAnalysis, repeats: int) -> Iterator[_Access]:
    for effect in body.effects:
        for inner in effect.regions:
            factor = _LOOP_WEIGHT if effect.op in Group.LOOP else 1
            yield from _accesses(inner, addresses, repeats * factor)
        if effect.op in Group.MEMORY:
            pointer, mask = effect.operands("pointer", "mask")
            yield _Access(pointer, mask, pointer.numel * repeats, _row_length(pointer, addresses))


def _row_length(pointer: UOp, addresses: AddressAnalysis) -> int | None:
    if pointer.numel == 1:
        return 1
    if (spacing := addresses.affine(pointer)) is None:
        return None
    runs = (size for size, stride in zip(pointer.shape, spacing.strides) if stride.is_const(1))
    return max(runs, default=1)


def _adjoining(accesses: Sequence[_Access], axis: int) -> tuple[list[_Access], list[_Access]]:
    """Return the accesses whose short rows the next program continues, and those that it does not.

    An access that is the same in both programs is in neither list.
    """
    slopes = slopes_along([access.pointer for access in accesses], axis)
    adjoin, others = [], []
    for access in accesses:
        itemsize, slope = pointee(access.pointer.dtype).itemsize, slopes[access.pointer]
        if access.row and access.row == slope and access.row * itemsize <= _TILE_ROW_BYTES:
            adjoin.append(access)
        elif slope != 0:
            others.append(access)
    return adjoin, others


def _only_streams(nodes: Sequence[UOp]) -> bool:
    """Return whether a program is elementwise, so that larger blocks take no more of the cache."""
    return not any(node.op in Group.REDUCE_SCAN or node.op in Group.LOOP for node in nodes)


def _is_ragged(access: _Access, addresses: AddressAnalysis, lanes: int) -> bool:
    """Return whether a row's mask may end in the middle of a vector."""
    if not access.mask.shape:
        return False
    size, end = access.mask.shape[-1], addresses.guarded_bounds(access.mask)[0].upper[-1]
    return range_of(end).divisor < min(size, lanes)


def _shuffles(nodes: Sequence[UOp], lanes: int) -> int:
    """Estimate the work, over all elements, that is only done because a row lies across lanes."""

    def steps(node: UOp, axis: int) -> int:
        return sum(bit < log2(lanes) for bit in axis_bits(node.src[0].shape, axis))

    total = 0
    for node in nodes:
        if node.op is Op.FLIP:
            total += min(steps(node, node.arg), 1) * node.numel
        elif node.op is Op.SCAN:  # Each step shuffles every block, and combines once more.
            each = len(toposort(node.body.results)) - len(node.body.results)
            total += steps(node, node.arg.axis) * each * node.src[0].numel
    return total


def _diverges(body: Region, axis: int) -> bool:
    """Return whether a loop's length may differ much from one program to the next."""
    varying, needs = varying_nodes(body, axis), dependences(body)
    loops = [x for x in all_effects(body) if x.op in Group.LOOP and x in varying]
    behind = toposort(loops, lambda node: needs.get(node, node.src))
    return any(node.op in (Op.LOAD, Op.WHILE) and node in varying for node in behind)


def _suits_masks(accesses: Sequence[_Access]) -> bool:
    """Return whether no loop accesses memory, which is slow for lanes that go different ways."""
    return all(access.weight == access.pointer.numel for access in accesses)
