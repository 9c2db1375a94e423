"""Gives any block in any layout, on demand, as an array of one thread's registers.

A block with a home is computed there once, and converted. One without is computed in the layout
that is asked for, by asking the same of its sources; a view asks for the layout pulled back.
A load that is not volatile is made when it is first asked for, but keeps its place in the order.
"""

from __future__ import annotations

import collections
from collections.abc import Generator, Iterable

from blockdsl.analysis.memo import Memo
from blockdsl.gpu.ir.registers import (
    Fragment,
    array_type,
    concatenate,
    indices,
    restored,
    shuffle_vector,
    storable,
)
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.gpu.layouts.assignment import Homes
from blockdsl.gpu.layouts.coalescing import Plan, plan_access
from blockdsl.gpu.layouts.linear import Layout, axis_bases, span
from blockdsl.gpu.layouts.shared import MemoryDescriptor, plan_walk
from blockdsl.gpu.layouts.views import VIEWS, pulled_back
from blockdsl.gpu.lower.convert_layout import convert
from blockdsl.ir.ops import Group, Op, Rounding
from blockdsl.ir.shapes import log2
from blockdsl.ir.uop import UOp, current_graph

# Yields each block that it needs, with the layout, and is sent the registers.
Recipe = Generator[tuple[UOp, Layout], UOp, UOp]

MOST_LAYOUTS = 24  # that one block is recomputed in: a chain of views could double them each step


def _key(layout: Layout) -> Layout:
    """`layout` without repeated registers, which a renaming can bring back."""
    registers = tuple([base for base in layout.registers if base])
    return Layout(registers, layout.lanes, layout.warps, layout.origin & ~sum(registers))


def _each(needs: Iterable[tuple[UOp, Layout]]) -> Generator[tuple[UOp, Layout], UOp, list[UOp]]:
    """Ask for each of `needs`, and give all the answers."""
    values = []
    for need in needs:
        values.append((yield need))
    return values


def _widens(node: UOp) -> bool:
    """It is cheaper to convert the source of such a cast than its result."""
    return node.op is Op.CAST and node.dtype.bits > node.src[0].dtype.bits


class Values:
    def __init__(self, homes: Homes) -> None:
        self.homes, self.context = homes, homes.context
        self.uniform = homes.default(1)  # the layout of a scalar
        self.resident: dict[UOp, MemoryDescriptor] = {}  # the blocks that lie in shared memory
        self.loads: dict[UOp, list[UOp]] = collections.defaultdict(list)  # made for each LOAD
        self._defined: dict[UOp, Fragment] = {}
        self._made = Memo(self._make)  # a chain of ops may be too long for Python's stack
        self._converted: dict[tuple[UOp, Layout], Fragment] = {}
        self._layouts: collections.Counter[UOp] = collections.Counter()
        self._for_operand = False

    def define(self, node: UOp, value: UOp, layout: Layout) -> None:
        """Give the registers of a block that is not made here."""
        self._defined[node] = Fragment(value, layout).to(layout.compact())

    def scalar(self, node: UOp) -> UOp:
        return self.get(node, self.uniform)

    def at_home(self, node: UOp) -> Fragment:
        return Fragment(self.get(node, self.homes[node]), self.homes[node])

    def addresses(self, pointer: UOp, plan: Plan) -> UOp:
        return plan.addresses(*(self.get(*need) for need in plan.needs(pointer)))

    def get(self, node: UOp, layout: Layout, *, operand: bool = False) -> UOp:
        """The registers of `node` in `layout`. `operand` says that they are for a dot."""
        self._for_operand = operand
        return self._made[node, layout]

    def _make(self, need: tuple[UOp, Layout]) -> Recipe:
        """Make a block's registers once for all the layouts that only rename them."""
        node, layout = need
        if (key := _key(layout)) != layout:
            return Fragment((yield node, key), key).renamed(layout)
        graph = current_graph()
        outer, graph.location = graph.location, node.loc
        registers = yield from self._recipe(node, layout)
        graph.location = outer
        return registers

    def _anchor(self, node: UOp) -> Layout | None:
        """The one layout that `node` is computed in, if it has one."""
        if node.op in VIEWS or not node.src or _widens(node):
            return None
        self._layouts[node] += 1
        if node in self.homes or self._layouts[node] > MOST_LAYOUTS:
            return self.homes[node]
        return None

    def _recipe(self, node: UOp, layout: Layout) -> Recipe:
        if node in self._defined or node in self.resident:
            return self._moved(node, self._defined.get(node), layout)
        anchor = self._anchor(node)
        if anchor is not None and layout != anchor:
            return self._moved(node, Fragment((yield node, anchor), anchor), layout)
        type = array_type(node.dtype, layout.length)
        if node.op in VIEWS:
            return (yield node.src[0], pulled_back(node, layout))
        if node.op in Group.COMPARISON and (fewer := self._distinct(node, layout)) != layout:
            return Fragment((yield node, fewer), fewer).renamed(layout)
        if node.op is Op.IOTA:
            return indices(layout)
        if node.op is Op.STACK:
            return (yield from self._stack(node, layout))
        if node.op is Op.LOAD:
            return (yield from self._load(node, layout))
        assert node.op in Group.ELEMENTWISE or not node.src, f"{node} has not been lowered"
        sources = yield from _each((source, layout) for source in node.src)
        arg = Rounding.NEAREST if self._must_not_fuse(node) else node.arg
        return UOp(node.op, type, tuple(sources), arg)

    def _must_not_fuse(self, node: UOp) -> bool:
        """A float sum with no home has a copy in each layout, and all copies must round alike."""
        is_sum = node.op in (Op.ADD, Op.SUB) and node.dtype.is_floating()
        return is_sum and node.numel > 1 and node not in self.homes

    def _distinct(self, test: UOp, layout: Layout) -> Layout:
        """`layout`, less the registers that are known to repeat others of a mask."""
        if not layout.registers or test in self.homes:
            return layout
        runs = enumerate(self.context.addresses.axis_info(test).constancy)
        same = [bit for axis, run in runs for bit in axis_bases(test.shape, axis)[: log2(run)]]
        return layout.with_registers(base for base in layout.registers if base not in same)

    def _moved(self, node: UOp, source: Fragment | None, layout: Layout) -> UOp:
        """`node` converted from `source`, or with no source read from shared memory."""
        key = node, layout.compact()
        if key not in self._converted:
            chip = self.context.chip
            if source is None:
                block = self.resident[node]
                moved = block.read(plan_walk(layout, block.tile, chip, storing=False))
            else:
                moved = Fragment(convert(source, layout, chip, operand=self._for_operand), layout)
            self._converted[key] = moved
        return self._converted[key].renamed(layout)

    def _stack(self, node: UOp, layout: Layout) -> Recipe:
        halved = layout.map(lambda index: index >> 1)
        first, second = (yield node.src[0], halved), (yield node.src[1], halved)
        sides = layout.map(lambda index: index & 1)
        if 1 in layout.threads:
            return indices(sides).ne(0).where(second, first)
        places = enumerate(span(sides.registers, sides.origin))
        return shuffle_vector(
            concatenate([first, second]), (side * layout.length + at for at, side in places)
        )

    def _load(self, node: UOp, layout: Layout) -> Recipe:
        pointer, mask, other = node.src
        plan = plan_access(node, pointer, self.homes.patterns[node], layout, self.context)
        pointers = plan.addresses(*(yield from _each(plan.needs(pointer))))
        masks = yield mask, plan.masks
        others = storable((yield other, plan.values))
        load = UOp(ThreadOp.LOAD, others.type, (pointers, masks, others), plan.arg)
        self.loads[node].append(load)
        return Fragment(restored(load, node.dtype), plan.values).renamed(layout)
