"""The dependences among the wgmmas of one region of thread UOps, and between them and other work.

Here a WGMMA is known by its wait, or in the next iteration by the loop's argument that it becomes.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.traverse import Schedule, outside_combiners, toposort
from blockdsl.ir.uop import Region, UOp

SAME_REGISTERS = (ThreadOp.SHUFFLE_VECTOR, Op.BITCAST, Op.EXPAND)


def _permutations(node: UOp) -> list[UOp]:
    """Return `node`, and what is behind each permutation of registers in turn."""
    path = [node]
    while node.op is ThreadOp.SHUFFLE_VECTOR and len(node.src) == 1:
        if not len(set(node.arg)) == node.numel == node.src[0].numel:
            break
        path.append(node := node.src[0])
    return path


def unpermuted(node: UOp) -> UOp:
    """Return the array whose registers `node` has, in any order."""
    return _permutations(node)[-1]


def _keep_order(*nodes: UOp) -> bool:
    """Return whether the permutations behind `nodes` undo each other, taken one after another."""
    positions = list(range(nodes[0].numel))
    for permutation in (x for node in nodes for x in _permutations(node)[:-1]):
        positions = [permutation.arg[at] for at in positions]
    return positions == sorted(positions)


class DotGraph:
    """`uses` counts the uses of each node in the whole program."""

    def __init__(self, region: Region, schedule: Schedule, uses: Mapping[UOp, int]) -> None:
        self.region, self.schedule, self.uses = region, schedule, uses
        waits = [effect for effect in region.effects if effect.op is ThreadOp.WGMMA_WAIT]
        self.dot_of = {wait: unpermuted(wait.operand("acc")) for wait in waits}
        self.wait_of = {dot: wait for wait, dot in self.dot_of.items()}
        self.nodes = schedule[region] if waits else []
        self.sources = {node: self._own_sources(node) for node in self.nodes}
        # The waits and the arguments that each node takes, itself or through pure nodes.
        self.needs: dict[UOp, frozenset[UOp]] = {arg: frozenset([arg]) for arg in region.args}
        self.derived = set(waits)  # the nodes that depend on a WGMMA of this region
        for node in self.nodes:
            self.needs[node] = frozenset().union(*map(self._behind, self.sources[node]))
            if not self.derived.isdisjoint(self.sources[node]):
                self.derived.add(node)

    def _own_sources(self, node: UOp) -> Sequence[UOp]:
        """Return the values of this region that a node, or any region inside it, takes."""
        region, region_of, depth = self.region, self.schedule.region_of, self.schedule.depth

        def follow(x: UOp) -> Iterable[UOp]:
            inside = isinstance(x, Region) or depth[region_of[x]] > depth[region]
            return outside_combiners(x) if inside else ()

        found = toposort(node.src, follow) if node.op in Group.CONTROL else outside_combiners(node)
        return [x for x in found if region_of.get(x) is region]

    def _behind(self, node: UOp) -> frozenset[UOp]:
        if node.is_effect:
            return frozenset([node] if node in self.dot_of else [])
        return self.needs.get(node, frozenset())

    def sole_source(self, node: UOp) -> UOp | None:
        """Return the value of this region that `node` permutes, if nothing else uses it."""
        path = _permutations(node)
        return path[-1] if path[-1] in self.needs and all(self.uses[x] == 1 for x in path) else None

    def is_staged(self, dot: UOp) -> bool:
        """Return whether the region itself stores one of a WGMMA's operands to shared memory."""
        return any(buffer in self.needs for buffer in self.wait_of[dot].operands("buffers"))

    def adds_to(self, dot: UOp, carried: Mapping[UOp, UOp]) -> UOp | None:
        """Return the wait, or the `carried` argument, whose registers `dot` can accumulate in."""
        acc = dot.operand("acc")
        if (source := self.sole_source(acc)) is None or dot.arg.promote_every:
            return None
        earlier = self.dot_of.get(carried.get(source, source))
        if earlier is None or earlier.arg.n != dot.arg.n:
            return None
        return source if source in carried or _keep_order(acc, source.operand("acc")) else None

    def carriable(self, only_sums: bool) -> dict[UOp, UOp]:
        """Return the arguments of a FOR whose WGMMA may stay in flight, each with its wait.

        With `only_sums`, that is one WGMMA that adds to the argument from shared memory alone.
        """
        found: dict[UOp, UOp] = {}
        for arg, result in zip(self.region.args[1:], self.region.results):
            if (wait := self.sole_source(result)) is None or wait not in self.dot_of:
                continue
            chain = [self.dot_of[wait]]
            while earlier := self.adds_to(chain[-1], {}):
                chain.append(self.dot_of[earlier])
            acc = chain[-1].operand("acc")
            is_sum = len(chain) == 1 and self.sole_source(acc) is arg and chain[0].arg.a
            # Its registers are written again only after a wait for the argument, or in place.
            if arg in self._behind(acc) and (is_sum or not only_sums):
                found |= {arg: wait} if all(map(self._may_outlast, chain)) else {}
        return found

    def _may_outlast(self, dot: UOp) -> bool:
        """Return whether the next iteration leaves a WGMMA's operands alone until it is complete.

        Registers that are computed from a later WGMMA's result are written after that. Even
        invariant ones may be written sooner, since they may be loaded again in each iteration.
        """
        if dot.arg.promote_every or self.is_staged(dot):
            return False
        same = (*SAME_REGISTERS, Op.CAST)
        parts = toposort(dot.operands("a"), lambda x: x.src if x.op in same else ())
        return bool(dot.arg.a) or all(x in self.derived for x in parts if x.op not in same)
