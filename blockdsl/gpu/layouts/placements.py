"""The terms in which layouts are chosen: computations, their placements, and what those need.

A *computation* is an op on blocks of data. A *placement* is a computation in one layout: it has a
cost, needs each operand in some layout, and leaves its result in one. computations.py has a class
for each kind of op, dataflow.py makes and connects them, and search.py chooses their placements.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from blockdsl.gpu.layouts.costs import Costs, op_cost
from blockdsl.gpu.layouts.index_maps import IndexMap
from blockdsl.gpu.layouts.linear import Layout
from blockdsl.gpu.layouts.mma import MmaLayouts
from blockdsl.ir.uop import UOp


@dataclasses.dataclass(eq=False)
class Value:
    """A block that a computation makes, `frequency` times in a program."""

    node: UOp
    maker: Computation
    frequency: int
    readers: list[tuple[Computation, Read]] = dataclasses.field(default_factory=list)
    live_for: int = 0  # the iterations of the loops that read it from outside
    _needs: dict[object, Need] = dataclasses.field(default_factory=dict)

    def need(self, layout: Layout, dot_operand: bool, only_for: Computation | None = None) -> Need:
        """Return the one need for it in a compact layout, or one that `only_for` does not share."""
        if (key := (layout, dot_operand, only_for)) not in self._needs:
            live = self.live_for and self.maker.costs.live(layout, self.node.dtype.itemsize)
            self._needs[key] = Need(self, layout, dot_operand, live * self.live_for)
        return self._needs[key]


class Read(NamedTuple):
    """A value that the operand at `position` is a view of, or is computed from like an address."""

    position: int
    value: Value
    view: IndexMap


@dataclasses.dataclass(eq=False)
class Need:
    """A value in a compact layout. All that have the same need share one conversion."""

    value: Value
    layout: Layout
    dot_operand: bool
    live: int  # the cost of holding it through the loops that read it
    placements: list[Placement] = dataclasses.field(default_factory=list)  # that have this need
    _deliveries: dict[Placement, int] = dataclasses.field(default_factory=dict)

    def cost_from(self, placement: Placement) -> int:
        """Return the cost of meeting it from a placement of the value's maker."""
        if (cost := self._deliveries.get(placement)) is None:
            each = self.value.maker.delivery(placement, self)
            cost = self._deliveries[placement] = each * self.value.frequency
        return cost

    def provider(self) -> Placement:
        """Return the current placement from which it is best met."""
        current = self.value.maker.current
        return min(current, key=self.cost_from) if len(current) > 1 else current[0]


@dataclasses.dataclass(eq=False)
class Placement:
    """A computation in one layout. `needs` gives each need's layout with its registers in order."""

    computation: Computation
    layout: Layout
    cost: int
    needs: dict[Need, Layout]
    result: Layout
    mma: MmaLayouts | None = None


class Computation:
    """An op that reads all its operands in one layout, and leaves its result in that layout."""

    repeatable = False  # whether it may be done in several layouts

    def __init__(self, node: UOp, operands: Sequence[UOp], costs: Costs, frequency: int) -> None:
        self.node, self.operands, self.costs, self.frequency = node, operands, costs, frequency
        self.numel = max(each.numel for each in (node, *operands))
        self.reads: list[Read] = []
        self.values: list[Value] = []
        self.current: list[Placement] = []
        self.fixed: Layout | None = None  # its layout, if it has no choice
        self.per_element = op_cost([node])
        self._placements: dict[object, Placement] = {}

    def in_order(self, layout: Layout) -> Layout:
        """Return `layout` with its registers in the order that decides which share a word."""
        return layout

    def cost(self, layout: Layout) -> int:
        return self.per_element * layout.length

    def operand_layouts(self, layout: Layout) -> Sequence[Layout | None]:
        return [layout] * len(self.operands)

    def result(self, layout: Layout) -> Layout:
        return layout

    def candidates(self) -> list[Placement]:
        """Return the placements that suit it, whatever the layouts of its neighbours."""
        return [self.at(self.fixed)] if self.fixed else []

    def giving(self, layout: Layout) -> Placement | None:
        """Return the placement whose result is in `layout`, if there is one."""
        return self.at(self.fixed or layout)

    def taking(self, position: int, layout: Layout) -> Placement | None:
        """Return the placement that suits an operand in `layout`, if there is one."""
        return self.at(self.fixed or layout)

    def delivery(self, placement: Placement, need: Need) -> int:
        """Return the cost of meeting a need once, from one of this computation's placements."""
        itemsize = need.value.node.dtype.itemsize
        return self.costs.conversion(placement.result, need.layout, itemsize, need.dot_operand)

    def at(self, layout: Layout) -> Placement:
        """Return its one placement in `layout`, whatever the order of the registers."""
        key = sum(layout.registers), layout.lanes, layout.warps
        if key not in self._placements:
            layout = self.in_order(layout)
            wanted, result = self.operand_layouts(layout), self.result(layout)
            self._placements[key] = self._placed(layout, self.cost(layout), wanted, result)
        return self._placements[key]

    def _need(self, position: int, value: Value, layout: Layout) -> Need:
        return value.need(layout, dot_operand=False)

    def _placed(
        self,
        layout: Layout,
        cost: int,
        wanted: Sequence[Layout | None],
        result: Layout,
        mma: MmaLayouts | None = None,
    ) -> Placement:
        needs = {}
        for position, value, view in self.reads:
            if (own := wanted[position]) is not None:
                own = view.pulled_back(own)
                needs[self._need(position, value, own.compact())] = own
        if self.values:
            cost += self.costs.spills(result, self.values[0].node.dtype.itemsize)
        placement = Placement(self, layout, cost * self.frequency, needs, result, mma)
        for need in needs:
            need.placements.append(placement)
        return placement
