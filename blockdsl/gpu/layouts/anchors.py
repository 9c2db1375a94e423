"""The chosen layouts: block UOps in, the anchors of each block out.

A block's *anchor* is a layout in which it is computed. It is converted from there to any other. A
block that is cheaper to compute again than to convert has several anchors. Views, index arithmetic
and addresses have none: they are rematerialized in whichever layout a user wants.

dataflow.py finds what needs a layout, and search.py chooses by the costs in costs.py. Any choice
is correct, because `assign_layouts` converts wherever a layout does not fit.
"""

from __future__ import annotations

from blockdsl.gpu.context import Context
from blockdsl.gpu.layouts.computations import Tile
from blockdsl.gpu.layouts.dataflow import Dataflow
from blockdsl.gpu.layouts.linear import Layout
from blockdsl.gpu.layouts.search import choose_placements
from blockdsl.ir.uop import Program, UOp


class Anchors:
    """The anchors of each block, the pattern of each access, and the MMA layouts of each dot."""

    def __init__(self, program: Program, context: Context) -> None:
        self._flow = flow = Dataflow(program, context)
        choose_placements(flow)
        self.context, self.order, self.schedule = context, flow.order, flow.schedule
        self.patterns, self.async_copies = flow.patterns, flow.async_copies
        chosen = ((node, each.current[0].mma) for node, each in flow.by_node.items())
        self.mma_layouts = {node: mma for node, mma in chosen if mma}

    def __contains__(self, node: UOp) -> bool:
        return node in self._flow.values

    def __getitem__(self, node: UOp) -> Layout:
        """Return a layout in which the node can be had without a conversion, if any.

        For a block that wgmma or TMA reads, it is the best to store it to shared memory from.
        """
        flow = self._flow
        value, store = flow.values.get(node), flow.shared_stores.get(node)
        if store and (not value or value.maker.repeatable or isinstance(value.maker, Tile)):
            return store.current[0].result
        for value, view in flow.sources.get(node, ()):
            if not view.broadcasts:
                return view.pushed_forward(value.maker.current[0].result)
        return flow.default(node.numel)

    def count(self, node: UOp) -> int:
        """Return how many anchors the node has."""
        value = self._flow.values.get(node)
        return len(value.maker.current) if value else 0

    def nearest(self, node: UOp, layout: Layout, dot_operand: bool) -> Layout:
        """Return the anchor of an elementwise op or a load from which `layout` costs least."""
        value = self._flow.values[node]
        return value.need(layout.compact(), dot_operand).provider().layout

    def access_layout(self, node: UOp) -> Layout:
        """Return the layout in which an access, a reduce or a like op reads its operands."""
        computation = self._flow.by_node.get(node)
        return computation.current[0].layout.compact() if computation else self.default(1)

    def default(self, numel: int) -> Layout:
        """Return the layout for a block of that size when nothing asks for another."""
        return self._flow.default(numel)
