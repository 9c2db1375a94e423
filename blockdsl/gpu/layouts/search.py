"""The search behind layout assignment: computations in, each with its `current` placements out.

The total is the cost of every placement, and of every conversion between them. A greedy pass gives
a first choice. Each *move* then takes one layout, such as that on either side of a conversion, and
spreads it forwards and backwards. A minimum cut finds which of the computations that it reaches
should change to it, or be repeated in it, and so where the conversions go. This is the expansion
move of Boykov, Veksler and Zabih.

    store(load(x).T + load(y))

The sum first takes the layout of x, so y and the sum are both converted. The move that spreads the
store's layout reaches the sum and the load of x. The cut takes the sum, and leaves x coalesced.

A move is made only if it lowers the total. Any choice is correct, so the search may stop anywhere.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterator, Sequence

from blockdsl.gpu.layouts.costs import LIVE_REGISTERS, words
from blockdsl.gpu.layouts.dataflow import Dataflow
from blockdsl.gpu.layouts.linear import Layout
from blockdsl.gpu.layouts.min_cut import NEVER, MinCut
from blockdsl.gpu.layouts.placements import Computation, Need, Placement, Read, Value

ROUNDS = 3
MOVE_SIZE = 200  # the most computations that one move reaches
EFFORT = 16  # Moves stop once they have reached each computation so often, on average.

Move = dict[Computation, Placement]
Seed = Placement | tuple[Value, Layout]


def choose_placements(flow: Dataflow) -> None:
    """Give each computation of `flow` its placements."""
    _place_greedily(flow)
    search = _Search(flow.computations)
    for _ in range(ROUNDS):
        if not search.improve():
            break


def _burden(placement: Placement) -> int:
    """Return the cost of a placement, with that of its operands' conversions."""
    placed = (need for need in placement.needs if need.value.maker.current)
    return placement.cost + sum(need.cost_from(need.provider()) for need in placed)


def _following(reader: Computation, read: Read, layout: Layout, spread: bool) -> Placement | None:
    """Return the reader's placement that suits a value in `layout`.

    It follows a broadcast only with `spread`, and only if the value has enough for every thread.
    """
    if read.view.broadcasts and not (spread and layout.registers and not layout.replicas):
        return None
    return reader.taking(read.position, read.view.pushed_forward(layout))


def _place_greedily(flow: Dataflow) -> None:
    """Let each computation follow its operands, or failing that its readers, or the default."""

    def forwards(computation: Computation) -> Iterator[Placement | None]:
        for read in computation.reads:
            for placement in read.value.maker.current:
                yield _following(computation, read, placement.result, spread=True)
        yield from computation.candidates()

    def backwards(computation: Computation) -> Iterator[Placement | None]:
        for value in computation.values:
            for reader, _ in value.readers:
                for placement in reader.current:
                    for need, layout in placement.needs.items():
                        if need.value is value:
                            yield computation.giving(layout.completed(value.node.numel))
        yield from forwards(computation)

    for computation in flow.computations:
        if choices := list(dict.fromkeys(filter(None, forwards(computation)))):
            computation.current = [min(choices, key=_burden) if choices[1:] else choices[0]]
    for computation in reversed(flow.computations):
        if not computation.current:
            first = next(filter(None, backwards(computation)), None)
            computation.current = [first or computation.at(flow.default(computation.numel))]


class _Search:
    def __init__(self, computations: Sequence[Computation]) -> None:
        self.computations = computations
        self.effort = EFFORT * len(computations) + MOVE_SIZE
        # The seeds that a move has covered since the computation or a neighbour last changed.
        self.tried: dict[Computation, set[Hashable]] = collections.defaultdict(set)

    def improve(self) -> bool:
        """Try the moves of each computation, the dearest first. Return whether any was made."""
        improved = False
        for computation in sorted(self.computations, key=lambda x: -sum(map(_burden, x.current))):
            for seed in self._seeds(computation):
                if self.effort <= 0:
                    return False
                move = self._spread(seed)
                self.effort -= len(move)
                if changed := _Cut(move).apply():
                    improved = True
                    self._forget(changed, move)
        return improved

    def _seeds(self, computation: Computation) -> Iterator[Seed]:
        """Yield its own candidates, and the layouts on both sides of its operands' conversions."""
        for placement in computation.candidates():
            if placement not in computation.current and placement not in self.tried[computation]:
                yield placement
        for placement in computation.current:
            for need, layout in placement.needs.items():
                source = need.provider()
                for each in (layout, source.result) if need.cost_from(source) else ():
                    if (need.value, each.compact()) not in self.tried[need.value.maker]:
                        yield need.value, each

    def _spread(self, seed: Seed) -> Move:
        """Return a placement for each computation that the seed reaches, the nearest first.

        It goes no further than a computation that has that placement already.
        """
        move: Move = {}
        reached: list[tuple[Value, Layout]] = []

        def propose(placement: Placement | None) -> None:
            if placement is None:
                return
            computation = placement.computation
            move[computation] = placement
            self.tried[computation].add(placement)
            if placement not in computation.current and len(move) < MOVE_SIZE:
                reached.extend((value, placement.result) for value in computation.values)
                reached.extend((need.value, layout) for need, layout in placement.needs.items())

        if isinstance(seed, Placement):
            propose(seed)
        else:
            reached.append(seed)
        seen: set[Value] = set()
        for value, wanted in reached:
            if value in seen:
                continue
            self.tried[value.maker].add((value, wanted.compact()))
            layout = wanted.completed(value.node.numel)
            if value.maker not in move:
                propose(value.maker.giving(layout))
            for reader, read in value.readers:
                if reader not in move:
                    propose(_following(reader, read, layout, spread=(value, wanted) == seed))
            seen.add(value)
        return move

    def _forget(self, changed: list[Computation], move: Move) -> None:
        """Let the moves around the changed computations be tried again, and drop unread copies."""
        makers = [read.value.maker for each in changed for read in each.reads]
        for computation in (*changed, *makers):
            self.tried[computation] = {move[computation]} if computation in move else set()
        pending = [*makers, *changed]
        while pending:
            computation = pending.pop()
            if len(computation.current) > 1:
                used = {need.provider() for need in _needs_of(computation)}
                if used and len(used) < len(computation.current):
                    computation.current = [x for x in computation.current if x in used]
                    pending += [read.value.maker for read in computation.reads]


def _needs_of(computation: Computation) -> Iterator[Need]:
    """Yield what the current placements need of the computation's values."""
    for value in computation.values:
        for reader, _ in value.readers:
            for placement in reader.current:
                yield from (need for need in placement.needs if need.value is value)


class _Cut:
    """The graph of one move. To take a vertex is to add a new placement, or to drop an old one.

    Where a cost cannot be drawn as an edge it is overstated, so no cut raises the true total.
    """

    def __init__(self, move: Move) -> None:
        self.move, self.graph = move, MinCut()
        self.added: dict[Placement, None] = {}
        self.dropped: dict[Placement, Hashable] = {}
        for computation, new in move.items():
            self._add_choices(computation, new)
        changing = (*self.added, *self.dropped)
        needs = [need for each in changing for need in each.needs]
        for computation in dict.fromkeys(each.computation for each in changing):
            needs += _needs_of(computation)
        for need in dict.fromkeys(needs):
            staying = [x for x in need.placements if x in x.computation.current]
            self._add_need(need, staying, [x for x in need.placements if x in self.added])

    def apply(self) -> list[Computation]:
        """Make the best part of the move, and return the computations that it changes."""
        taken, changed = self.graph.solve(), []
        for computation, new in self.move.items() if taken else ():
            kept = [x for x in computation.current if self.dropped.get(x) not in taken]
            kept += [new] * (new in self.added and new in taken)
            if kept != computation.current:
                computation.current = kept
                changed.append(computation)
        return changed

    def _add_choices(self, computation: Computation, new: Placement) -> None:
        graph, is_new = self.graph, new not in computation.current
        if is_new:
            self.added[new] = None
            graph.taking(new, new.cost)
        for old in computation.current:
            if old is new:
                continue
            vertex = self.dropped[old] = old if computation.repeatable else new
            graph.taking(vertex, -old.cost)
            if is_new and computation.repeatable:
                graph.taking_without(old, new, NEVER)
                copy = words(new.result, computation.node.dtype.itemsize)  # is live beside the old
                graph.taking_without(new, old, copy * computation.frequency // LIVE_REGISTERS)

    def _add_need(self, need: Need, staying: list[Placement], coming: list[Placement]) -> None:
        """Charge for a need once if any of these old or new placements is there after the move."""
        graph, old = self.graph, need.provider()
        new = self.move.get(need.value.maker, old)
        before, after = need.cost_from(old), need.cost_from(new)
        if any(x not in self.dropped for x in staying):
            if after != before:
                graph.taking(self.dropped[old] if after > before else new, after - before)
            return
        if staying:
            unneeded = self._joined([self.dropped[x] for x in staying], when_all=True)
            graph.taking(unneeded, -before - need.live)
            if after > before:
                graph.taking_without(self.dropped[old], unneeded, after - before)
        if coming:
            needed = self._joined(coming, when_all=False)
            graph.taking(needed, after + need.live)
            if after < before:
                graph.taking_without(needed, new, before - after)

    def _joined(self, vertices: Sequence[Hashable], *, when_all: bool) -> Hashable:
        """Return a vertex that can be taken only if all of these are, or must be if any is."""
        if len(vertices) == 1:
            return vertices[0]
        joined = object()
        for vertex in vertices:
            pair = (joined, vertex) if when_all else (vertex, joined)
            self.graph.taking_without(*pair, NEVER)
        return joined
