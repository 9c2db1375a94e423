"""The things that layout assignment chooses a layout for, and what each choice costs and needs.

A *computation* is an op on blocks of data. A *placement* is a computation in one layout: it has a
cost, needs each operand in some layout, and leaves its result in one. Each kind of op has a class
here. dataflow.py makes and connects the computations, and search.py chooses their placements.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from blockdsl.gpu.layouts.coalescing import AccessPattern, byte_strides, storing_layouts
from blockdsl.gpu.layouts.costs import MULTIPLY_ADDS, Costs, op_cost
from blockdsl.gpu.layouts.gather import gather_layout, plan_gather
from blockdsl.gpu.layouts.index_maps import IndexMap
from blockdsl.gpu.layouts.linear import Layout, axis_bases
from blockdsl.gpu.layouts.mma import MmaLayouts, mma_choices
from blockdsl.gpu.layouts.shared import SharedLayout
from blockdsl.gpu.layouts.splits import Splits
from blockdsl.gpu.layouts.views import pulled_back, pushed_forward, stacked, unstacked
from blockdsl.ir.ops import Op
from blockdsl.ir.traverse import toposort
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
        return Placement(self, layout, cost * self.frequency, needs, result, mma)


class Elementwise(Computation):
    repeatable = True


class Stack(Elementwise):
    def cost(self, layout: Layout) -> int:
        return layout.length * (self.per_element + (1 in layout.threads))

    def operand_layouts(self, layout: Layout) -> Sequence[Layout | None]:
        return [unstacked(layout)] * 2

    def taking(self, position: int, layout: Layout) -> Placement | None:
        return self.at(stacked(layout))


class Split(Elementwise):
    """One part of a split. It reads the whole source, so that all the parts share a conversion."""

    def __init__(self, node: UOp, costs: Costs, frequency: int, splits: Splits) -> None:
        super().__init__(node, node.src, costs, frequency)
        self.numel, self.splits = node.numel, splits

    def operand_layouts(self, layout: Layout) -> Sequence[Layout | None]:
        return [pulled_back(self.node, layout).completed(self.node.src[0].numel)]

    def taking(self, position: int, layout: Layout) -> Placement | None:
        return self.at(pushed_forward(self.node, self.splits.source_layout(self.node, layout)))


class Carried(Computation):
    """A block that a loop carries, or that a branch gives. Its operands flow into it."""

    def cost(self, layout: Layout) -> int:
        return self.costs.live(layout, self.node.dtype.itemsize)


class Access(Computation):
    """A load, store, atomic or async copy. `coalesced` is the layout that suits it."""

    def __init__(
        self, node: UOp, costs: Costs, frequency: int, pattern: AccessPattern, coalesced: Layout
    ) -> None:
        first = node.op.positions["pointer"]
        assert isinstance(first, int)
        super().__init__(node, node.src[first:], costs, frequency)
        self.pattern, self.coalesced = pattern, coalesced
        self.repeatable = node.op is Op.LOAD and not node.arg.fetches_anew
        self._strides = byte_strides(node.operand("pointer"), pattern, costs.context)

    def in_order(self, layout: Layout) -> Layout:
        vector = self.pattern.vector_in(layout)
        return layout.with_registers(dict.fromkeys((*vector, *layout.compact().registers)))

    def cost(self, layout: Layout) -> int:
        storing = bool(self.node.op.writes)
        return self.costs.global_access(self.pattern, self._strides, layout, storing=storing)

    def operand_layouts(self, layout: Layout) -> Sequence[Layout | None]:
        vector = self.pattern.vector_in(layout)
        starts = layout.with_registers(base for base in layout.registers if base not in vector)
        return [starts, starts, *[layout] * (len(self.operands) - 2)]

    def candidates(self) -> list[Placement]:
        return [self.at(self.coalesced)]


class Tile(Computation):
    """A block in a multibuffer, which each reader loads in its own layout.

    If it `swizzles`, its shared layout will be chosen to suit the readers. `fixed` is the layout
    that reads it along its rows.
    """

    def __init__(
        self, node: UOp, costs: Costs, frequency: int, shared: SharedLayout, *, swizzles: bool
    ) -> None:
        super().__init__(node, (), costs, frequency)
        self.shared, self.swizzles = shared, swizzles

    def in_order(self, layout: Layout) -> Layout:
        return layout.with_registers(base for base in self.shared.order if base in layout.registers)

    def delivery(self, placement: Placement, need: Need) -> int:
        costs, layout, itemsize = self.costs, self.in_order(need.layout), self.shared.itemsize
        load = costs.shared_access(layout, self.shared, storing=False, swizzles=self.swizzles)
        if need.dot_operand:
            return load - costs.overlapped(layout, itemsize)
        return load + costs.spills(layout, itemsize)


class SharedStore(Computation):
    """The store of a block for wgmma or TMA, in the cheapest of the layouts that they can read."""

    def __init__(
        self, block: UOp, costs: Costs, frequency: int, choices: Iterable[SharedLayout]
    ) -> None:
        super().__init__(block, [block], costs, frequency)
        self.choices, self.per_element = list(choices), 0

    def cost(self, layout: Layout) -> int:
        stores = (self.costs.shared_access(layout, x, storing=True) for x in self.choices)
        return min(stores) + self.per_element * layout.length

    def _need(self, position: int, value: Value, layout: Layout) -> Need:
        """It never stores from another's conversion, since that one can read what this stores."""
        return value.need(layout, dot_operand=False, only_for=self)

    def candidates(self) -> list[Placement]:
        """If it stores slowly, as when it transposes, return layouts that go along the rows."""
        costs, shared = self.costs, self.choices[0]
        ideal = costs.shared_access_at_best(self.numel, shared.itemsize) * self.frequency
        if not self.current or self.current[0].cost <= 2 * ideal:
            return []
        return [self.at(each) for each in storing_layouts(shared, costs.context)]


class ReduceScan(Computation):
    def __init__(self, node: UOp, costs: Costs, frequency: int) -> None:
        super().__init__(node, node.src[:-1], costs, frequency)
        self.axis = axis_bases(node.src[0].shape, node.arg.axis)
        self.combiner = max(1, op_cost(toposort(node.body.results)))

    def in_order(self, layout: Layout) -> Layout:
        return layout.compact()

    def cost(self, layout: Layout) -> int:
        """A scan takes its bits in order, and then goes back down. A reduce starts in registers."""
        scans = self.node.op is Op.SCAN
        axis = self.axis if scans else sorted(self.axis, key=lambda x: x not in layout.registers)
        combining = self.costs.combining(
            layout, tuple(axis), self.combiner << scans, len(self.operands)
        )
        return combining + self.per_element * layout.length

    def result(self, layout: Layout) -> Layout:
        if self.node.op is Op.SCAN:
            return layout
        return layout.sliced(self.node.src[0].shape, self.node.arg.axis).compact()

    def giving(self, layout: Layout) -> Placement | None:
        return self.at(layout) if self.node.op is Op.SCAN else None

    def candidates(self) -> list[Placement]:
        """If warps divide the axis, return the layout in which they divide the other axes."""
        layout = self.current[0].layout if self.current else Layout((), ())
        across = [bit for bit in layout.warps if bit in self.axis]
        others = sorted(set(layout.registers + layout.lanes) - {0, *self.axis})[-len(across) :]
        if not across or len(others) < len(across):
            return []
        swaps = dict(zip(across + others, others + across))
        return [self.at(layout.map(lambda bit: swaps.get(bit, bit)))]


class Gather(Computation):
    """A gather, in the layout of its indices. `default` is a layout for its source."""

    def __init__(self, node: UOp, costs: Costs, frequency: int, default: Layout) -> None:
        super().__init__(node, node.src, costs, frequency)
        self.numel, self.default = node.numel, default

    def _source(self, layout: Layout) -> Layout | None:
        """Return the layout in which it reads its source within warps, if it does."""
        alike = self.node.src[0].shape == self.node.shape
        held = layout if alike else self.default
        plan = plan_gather(self.node, layout, held, not alike, self.costs.chip)
        return None if plan.staging else plan.source

    def cost(self, layout: Layout) -> int:
        along = axis_bases(self.node.src[0].shape, self.node.arg)
        if (source := self._source(layout)) is None:
            return self.costs.staged_gather(self.default, layout, self.node.dtype.itemsize)
        return (self.costs.shuffle + 1) * layout.length << sum(x in source.registers for x in along)

    def operand_layouts(self, layout: Layout) -> Sequence[Layout | None]:
        return [self._source(layout), layout]

    def taking(self, position: int, layout: Layout) -> Placement | None:
        own = layout if position else gather_layout(self.node, layout)
        return own and self.at(own)


class Dot(Computation):
    """A dot in one of its MMA layouts. It reads the operands at `in_registers` in theirs."""

    def __init__(
        self,
        node: UOp,
        costs: Costs,
        frequency: int,
        choices: Sequence[MmaLayouts],
        in_registers: Sequence[int] = (0, 1, 2),
    ) -> None:
        super().__init__(node, node.src, costs, frequency)
        self.choices, self.in_registers = choices, in_registers
        self._by_operands: dict[tuple[Layout, ...], Placement] = {}

    def _need(self, position: int, value: Value, layout: Layout) -> Need:
        rereads = position < 2 and self.costs.is_reread(layout, value.node.dtype.itemsize)
        alone = rereads and value.frequency == self.frequency
        return value.need(layout, position < 2, self if alone else None)

    def _of(self, mma: MmaLayouts) -> Placement:
        key = mma.a, mma.b, mma.c
        if key not in self._by_operands:
            wanted = [each if at in self.in_registers else None for at, each in enumerate(key)]
            result = mma.c.compact()
            self._by_operands[key] = self._placed(
                result, mma.multiply_adds // MULTIPLY_ADDS, wanted, result, mma
            )
        return self._by_operands[key]

    def candidates(self) -> list[Placement]:
        return list(map(self._of, self.choices))

    def giving(self, layout: Layout) -> Placement | None:
        layout = layout.compact()
        return next((x for x in (*self.current, *self.candidates()) if x.result == layout), None)

    def taking(self, position: int, layout: Layout) -> Placement | None:
        """Return the choice that keeps the operand in its warps, and moves it least in them."""
        if position == 2 or position not in self.in_registers:
            return self.giving(layout) if position == 2 else None
        layout, itemsize = layout.compact(), self.operands[position].dtype.itemsize

        def near(choices: Iterable[MmaLayouts]) -> list[MmaLayouts]:
            return [x for x in choices if (x.b if position else x.a).warps == layout.warps]

        def moving(mma: MmaLayouts) -> int:
            wanted = (mma.b if position else mma.a).compact()
            return self.costs.conversion(layout, wanted, itemsize, True)

        choices = near([*(x.mma for x in self.current if x.mma), *self.choices])
        if choices and position == 0 and self.node.op is Op.DOT and all(map(moving, choices)):
            choices += near(mma_choices(self.node, self.costs.context, layout))
        return self._of(min(choices, key=moving)) if choices else None
