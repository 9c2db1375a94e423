"""Computes values early where that frees registers: laid-out UOps in and out.

A pure node is computed just before the first effect that needs it. That is the worst place for one
that is much smaller than its operands:

    total = sum(h * dh)         # Only the last store needs it, so h and dh stay live to the end.

In a region that is short of registers, this pass stops after each effect and each dot. A minimum
cut finds the work that could be done there and would leave the fewest registers live. An EVALUATE
then stands for that work among the effects.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping

from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.layout_ops import LayoutOp
from blockdsl.gpu.ir.registers import do
from blockdsl.gpu.layouts.costs import words
from blockdsl.gpu.layouts.linear import Layout
from blockdsl.gpu.layouts.min_cut import NEVER, MinCut
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.rewrite import transform
from blockdsl.ir.traverse import Schedule, outside_combiners, toposort
from blockdsl.ir.uop import Program, Region, UOp, region

TIGHT = 0.6  # Registers are short where blocks of data take more than this share of them.
FEWEST_SAVED = 8  # registers
MOST_CUTS = 64  # in one region

Early = dict[UOp, list[UOp]]  # the values to compute before each effect, or at a region's end


def schedule_for_registers(program: Program, context: Context) -> Program:
    """Add an EVALUATE wherever computing some values early would keep registers from spilling."""
    sizes, tight = _sizes(program.body), TIGHT * context.registers
    if sum(sizes.values()) <= tight:
        return program
    graph, early = _Graph(Schedule(program.body), sizes), Early()
    pending = [(program.body, 0)]
    while pending:
        body, outside = pending.pop()
        lazy = _Walk(graph, body, outside)
        for node in graph.schedule[body]:
            if node.op in Group.CONTROL:
                pending += [(inner, lazy.pressure) for inner in node.regions]
            lazy.run(node)
        if lazy.peak > tight:
            early |= _Walk(graph, body, outside).hurried()
    if not early:
        return program
    rebuilt: dict[UOp, UOp] = {}

    def with_evaluations(old: UOp, new: UOp) -> UOp | None:
        rebuilt[old] = new
        if not isinstance(old, Region) or not isinstance(new, Region):
            return None
        effects = []
        for place in (*old.effects, old):
            if values := early.get(place):
                effects.append(do(LayoutOp.EVALUATE, *map(rebuilt.__getitem__, values)))
            effects += [rebuilt[place]] * (place is not old)
        return region(new.args, effects, new.results)

    return program.with_body(transform(program.body, with_evaluations))


def _sizes(body: Region) -> dict[UOp, int]:
    """Return the registers of each block of data. Index arithmetic can be computed again."""
    data: set[UOp] = set()
    sizes = {}
    for node in toposort([body], outside_combiners):
        is_source = node.is_effect or node.op is Op.ARG
        if (node.shape or node.op in Group.REDUCE_SCAN or node.op in Group.CONTROL) and (
            is_source or not data.isdisjoint(node.src)
        ):
            data.add(node)
            if isinstance(layout := node.type.layout, Layout) and node.op not in Group.VIEW:
                sizes[node] = words(layout, node.dtype.itemsize)
    return sizes


class _Graph:
    """The blocks of data that each node reads, through views, and the readers of each block.

    A read from inside a loop or a branch counts as that effect's, and a result as its region's.
    """

    def __init__(self, schedule: Schedule, sizes: Mapping[UOp, int]) -> None:
        self.schedule, self.sizes = schedule, sizes
        self.readers: dict[UOp, set[UOp]] = collections.defaultdict(set)
        self.reads: dict[UOp, list[UOp]] = collections.defaultdict(list)
        self.results: dict[UOp, list[UOp]] = collections.defaultdict(list)
        for body in schedule.depth:
            self._note(body, body, body.results)
            for node in schedule[body]:
                if node.op is Op.RESULT:
                    self.results[node.src[0]].append(node)
                elif node.op not in Group.VIEW:
                    self._note(node, body, node.src)

    def _note(self, node: UOp, body: Region, operands: Iterable[UOp]) -> None:
        schedule = self.schedule
        for block in operands:
            while block.op in Group.VIEW:
                block = block.src[0]
            if block in self.sizes:
                reader, inside = node, body
                while inside is not schedule.region_of[block]:
                    reader, inside = schedule.owner[inside], schedule.parent[inside]
                self.readers[block].add(reader)
                self.reads[reader].append(block)


class _Walk:
    """Goes through one region, and keeps the blocks that are live. `outside` others are too."""

    def __init__(self, graph: _Graph, body: Region, outside: int) -> None:
        self.graph, self.body = graph, body
        self.waiting = dict.fromkeys(graph.schedule[body])
        self.live: dict[UOp, set[UOp]] = {}  # each with the readers that have not run yet
        self.pressure = self.peak = outside
        for arg in body.args:
            self._define(arg)

    def _define(self, node: UOp) -> None:
        if readers := self.graph.readers.get(node):
            self.live[node] = set(readers)
            self.pressure += self.graph.sizes[node]

    def run(self, node: UOp) -> None:
        if self.waiting.pop(node, True):
            return
        for block in self.graph.reads.get(node, ()):
            if block in self.live:
                self.live[block].discard(node)
                if not self.live[block]:
                    del self.live[block]
                    self.pressure -= self.graph.sizes[block]
        self._define(node)
        for result in self.graph.results.get(node, ()):
            self.run(result)
        if self._is_stop(node):
            self.peak = max(self.peak, self.pressure)

    def _is_stop(self, node: UOp) -> bool:
        """Return whether `node` is a dot, or an effect on data that is complete once it has run."""
        on_data = node in self.graph.sizes or node in self.graph.reads
        is_complete = node.is_effect and not node.op.declaration.asynchronous
        return node.op is LayoutOp.DOT or (on_data and is_complete)

    def hurried(self) -> Early:
        """Run the region, with each piece of work that frees registers as early as it can be."""
        nodes, effects = self.graph.schedule[self.body], iter(self.body.effects)
        early, place, cuts = Early(), next(effects, self.body), 0
        for node in nodes:
            if node not in self.waiting:
                continue
            self.run(node)
            place = next(effects, self.body) if node.is_effect else place
            # Loads that follow each other are in flight together, so nothing comes between them.
            between_loads = node.op is place.op is LayoutOp.LOAD
            if self._is_stop(node) and not between_loads and (cuts := cuts + 1) <= MOST_CUTS:
                for each in (chosen := self._freeing()):
                    self.run(each)
                if chosen:
                    last = [node] * (not node.is_effect) + chosen
                    early.setdefault(place, []).extend(filter(self._is_output, last))
        return early

    def _is_output(self, node: UOp) -> bool:
        """Return whether a node that has just run is a live block, or a reduction's scalar."""
        return node in self.live or (node.op is Op.RESULT and not node.shape)

    def _freeing(self) -> list[UOp]:
        """Return the pure nodes to run now so that the fewest registers stay live, if far fewer."""
        graph, cut = self.graph, MinCut()
        ready: dict[UOp, None] = {}
        for node in self.waiting:
            needed = [source for source in node.src if source in self.waiting]
            if not node.is_effect and all(source in ready for source in needed):
                ready[node] = None
                cut.taking(node, graph.sizes.get(node, 0) + _shared_words(node))
                for other in (*needed, *graph.results.get(node, ())):
                    cut.taking_without(node, other, NEVER)
        blocks = {x: graph.readers[x] for x in ready if x in graph.sizes} | self.live
        dying = [block for block, readers in blocks.items() if readers <= ready.keys()]
        for block in dying:
            cut.taking((block,), -graph.sizes[block])
            for reader in blocks[block]:
                cut.taking_without((block,), reader, NEVER)
        taken = cut.solve()
        chosen = [node for node in ready if node in taken]
        freed = sum(graph.sizes[block] for block in dying if (block,) in taken)
        made = sum(graph.sizes.get(node, 0) for node in chosen)
        return chosen if freed - made >= FEWEST_SAVED else []


def _shared_words(node: UOp) -> int:
    """Count a block that is stored to shared memory as if it stayed in its registers."""
    if node.op is not LayoutOp.LOCAL_ALLOC:
        return 0
    return words(node.arg.store.layout, node.dtype.itemsize)
