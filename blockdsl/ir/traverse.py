"""Walks a graph, and gives each of its nodes a place. Nothing recurses along a chain of ops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping

from blockdsl.ir.ops import Group, Op
from blockdsl.ir.uop import Region, UOp, results_of


def sources(node: UOp) -> Iterable[UOp]:
    return node.src


def outside_combiners(node: UOp) -> Iterable[UOp]:
    """Return a node's sources, without the combiner of a REDUCE or SCAN."""
    return node.src[:-1] if node.op in Group.REDUCE_SCAN else node.src


def toposort(roots: Iterable[UOp], follow: Callable[[UOp], Iterable[UOp]] = sources) -> list[UOp]:
    """Return every node that `follow` reaches from `roots`, each after those that it leads to.

    From a region, that puts its effects in their order.
    """
    match roots:
        case [Region() as body] if follow in (sources, outside_combiners):
            return list(_order_of(body, follow))
    return _sorted(roots, follow)


@functools.lru_cache(maxsize=4)
def _order_of(root: UOp, follow: Callable[[UOp], Iterable[UOp]]) -> list[UOp]:
    """Remember the last few orders, since most passes leave a program as they found it."""
    return _sorted([root], follow)


def _sorted(roots: Iterable[UOp], follow: Callable[[UOp], Iterable[UOp]]) -> list[UOp]:
    order: list[UOp] = []
    seen: set[UOp] = set()
    path: list[UOp] = []
    pending = [iter(roots)]
    while pending:
        for node in pending[-1]:
            if node not in seen:
                seen.add(node)
                path.append(node)
                pending.append(iter(follow(node)))
                break
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order


def users(order: Iterable[UOp]) -> dict[UOp, list[UOp]]:
    """Return, for each node of a topological order, the nodes that have it as a source."""
    found: dict[UOp, list[UOp]] = {}
    for node in order:
        found[node] = []
        for source in node.src:
            if source in found:
                found[source].append(node)
    return found


def dependents(roots: Iterable[UOp], operands: Mapping[UOp, Iterable[UOp]]) -> set[UOp]:
    """Return `roots`, and each key of `operands` that depends on one of them, even in a cycle."""
    readers: dict[UOp, list[UOp]] = {}
    for node, own in operands.items():
        for operand in own:
            readers.setdefault(operand, []).append(node)
    return set(toposort(roots, lambda node: readers.get(node, ())))


def all_effects(region: Region) -> Iterator[UOp]:
    """Yield the effects of a region and of the regions inside it, in program order."""
    pending = list(reversed(region.effects))
    while pending:
        effect = pending.pop()
        yield effect
        for inner in reversed(effect.regions):
            pending.extend(reversed(inner.effects))


def depends_on_loop(loop: UOp) -> Callable[[UOp], bool]:
    """Return a test of whether a value may change from one iteration of `loop` to the next."""
    effects = list(all_effects(loop.body))
    own = {
        *loop.body.args,
        *effects,
        *(x for each in effects for r in each.regions for x in r.args),
    }
    return lambda value: (
        not own.isdisjoint(toposort([value], lambda n: () if n.is_effect else n.src))
    )


def incoming_values(body: Region) -> dict[UOp, tuple[UOp, ...]]:
    """Return the values that flow into each carried argument and each result of a loop or branch.

    These are the operands of SSA's phi nodes. Call it with the graph active.
    """
    incoming: dict[UOp, tuple[UOp, ...]] = {}
    for effect in all_effects(body):
        if effect.op is Op.IF:
            incoming.update(zip(results_of(effect), zip(*(x.results for x in effect.regions))))
        elif effect.op in Group.LOOP:
            first = effect.op is Op.FOR
            args = effect.body.args[first:]
            incoming.update(zip(results_of(effect), zip(args)))
            incoming.update(zip(args, zip(effect.src[first:], effect.body.results)))
    return incoming


class Schedule:
    """A place for every node under `body`; `schedule[region]` lists a region's nodes in order.

    A pure node leaves every loop that its inputs let it leave, which is loop-invariant code motion
    (LICM). Otherwise it stays as near its users as it can, so work that one branch needs is done in
    that branch. Region arguments are only in `region_of`. Combiners are left out: evaluate
    `toposort(combiner.results)`.
    """

    def __init__(self, body: Region) -> None:
        self.region_of: dict[UOp, Region] = {}
        self.parent: dict[Region, Region] = {}
        self.owner: dict[Region, UOp] = {}
        self.depth = {body: 0}
        self._loops = {body: 0}
        self._map_regions(body)
        order = toposort(body.src, outside_combiners)
        self._place(body, order)
        self._nodes: dict[Region, list[UOp]] = {region: [] for region in self.depth}
        for node in order:
            if node.op is not Op.ARG and node.op is not Op.REGION:
                self._nodes[self.region_of[node]].append(node)

    def __getitem__(self, region: Region) -> list[UOp]:
        return self._nodes[region]

    def encloses(self, outer: Region, inner: Region) -> bool:
        """Return whether `inner` is `outer` or lies inside it."""
        while self.depth[inner] > self.depth[outer]:
            inner = self.parent[inner]
        return inner is outer

    def _map_regions(self, body: Region) -> None:
        pending = [body]
        while pending:
            region = pending.pop()
            self.region_of.update(dict.fromkeys(region.args + region.effects, region))
            for effect in region.effects:
                for inner in effect.regions:
                    self.parent[inner], self.owner[inner] = region, effect
                    self.depth[inner] = self.depth[region] + 1
                    self._loops[inner] = self._loops[region] + (effect.op in Group.LOOP)
                    pending.append(inner)

    def _place(self, body: Region, order: list[UOp]) -> None:
        region_of, depth = self.region_of, self.depth
        shallowest: dict[UOp, int] = {}
        for node in order:
            if node in region_of:
                shallowest[node] = depth[region_of[node]]
            elif node.op is not Op.REGION:
                shallowest[node] = max(
                    map(shallowest.__getitem__, outside_combiners(node)), default=0
                )
        needed_in = dict.fromkeys(body.src, body)
        for node in reversed(order):
            if isinstance(node, Region):
                place = node
            elif node in region_of:
                place = region_of[node]
            else:
                place = outer = needed_in[node]
                while depth[outer] > shallowest[node]:
                    outer = self.parent[outer]
                    if self._loops[outer] < self._loops[place]:
                        place = outer
                region_of[node] = place
            for source in node.src:
                other = needed_in.setdefault(source, place)
                if other is not place:
                    needed_in[source] = self._common(other, place)

    def _common(self, a: Region, b: Region) -> Region:
        while a is not b:
            if self.depth[a] < self.depth[b]:
                a, b = b, a
            a = self.parent[a]
        return a
