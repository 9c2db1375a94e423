"""Which loads of a loop can be issued some trips early, and the code that computes their addresses.

That code is a slice of the loop's body: what the addresses need, with the carried values that it
reads and the loads of indices that it makes. A copy of the slice runs ahead on state of its own.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence

from blockdsl.analysis.aliasing import may_alias
from blockdsl.gpu.ir.async_ops import DOTS, AsyncOp
from blockdsl.gpu.layouts.views import VIEWS
from blockdsl.gpu.tma.transfers import orders_memory
from blockdsl.ir import dtypes
from blockdsl.ir.cloning import Copies, clone_slice
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.rewrite import substitute
from blockdsl.ir.traverse import all_effects, outside_combiners, toposort
from blockdsl.ir.uop import Region, UOp

_CHEAP = Group.ELEMENTWISE | VIEWS | {Op.STACK}


def _unsigned(count: UOp) -> UOp:
    return count.bitcast(dtypes.integer(count.dtype.bits, signed=False))


class LoopBody:
    """A FOR loop, and the nodes that change from one of its trips to the next."""

    def __init__(self, loop: UOp) -> None:
        self.loop, self.region = loop, loop.body
        self.trips, *initial = loop.src[:-1]
        self.counter, *self.carried = self.region.args
        self.initial = dict(zip(self.carried, initial))
        self.following = dict(zip(self.carried, self.region.results))
        self.effects = list(all_effects(self.region))
        self._own = {*self.region.args, *self.effects}
        self.varying: dict[UOp, None] = {}
        self.include(self.region.src)
        self.products = [effect for effect in self.effects if effect.op is AsyncOp.ASYNC_DOT]
        self.users: dict[UOp, list[UOp]] = collections.defaultdict(list)
        for node in (*self.varying, self.region):
            for source in node.results if isinstance(node, Region) else node.src:
                self.users[source].append(node)

    def include(self, roots: Iterable[UOp]) -> None:
        """Take note of more nodes, which are built from the body's."""
        own = self._own
        for node in toposort(roots, lambda n: () if n.is_effect and n not in own else n.src):
            if node in own or any(source in self.varying for source in node.src):
                self.varying[node] = None

    def has_iteration(self, trip: UOp, distance: int) -> UOp:
        """Whether the loop goes on for `distance` trips after `trip`, which it has."""
        return _unsigned(self.trips - trip).gt(distance)

    def is_trip(self, trip: UOp) -> UOp:
        """Whether the loop has a trip of that number."""
        return _unsigned(trip).lt(_unsigned(self.trips))

    def replaced(self, replacements: Mapping[UOp, UOp]) -> Region:
        """The body, with other nodes for some of its own."""
        [region] = substitute([self.region], replacements)
        assert isinstance(region, Region)
        return region

    def obstacles(self) -> dict[UOp, str]:
        """The loads that feed a dot, or all if the loop asks for stages, with why each must stay.

        The reason is empty for a load that can be issued early.
        """
        operands = [source for node in self.varying if node.op in DOTS for source in node.src[:2]]
        feeding = set(toposort(operands, lambda node: node.src if node.op in _CHEAP else ()))
        wanted = [
            load
            for load in self.region.effects
            if load.op is Op.LOAD and (load in feeding or self.loop.arg.num_stages is not None)
        ]
        slices = {load: self.slice(load.src) for load in wanted}
        reasons = {load: self._obstacle([load, *slices[load]]) for load in wanted}
        indices = {node for load in wanted if not reasons[load] for node in slices[load]}
        return {load: reason for load, reason in reasons.items() if load not in indices}

    def _obstacle(self, nodes: list[UOp]) -> str:
        loads = [node for node in nodes if node.op is Op.LOAD]
        writes = [effect for effect in self.effects if effect.op in (Op.STORE, Op.ATOMIC)]
        if any(effect.op in Group.LOOP for effect in self.effects):
            return "its loop holds another"
        if any(map(orders_memory, self.effects)):
            return (
                "its loop has a barrier, a volatile or `.cv` load, or an atomic that is not relaxed"
            )
        if any(node.op not in _CHEAP and node.op not in (Op.ARG, Op.LOAD) for node in nodes):
            return "its address depends on a branch, a reduction or a dot in the loop"
        if any(may_alias(load.src[0], write.src[0]) for load in loads for write in writes):
            return "the loop may write what it reads"
        return ""

    def slice(self, roots: Iterable[UOp]) -> list[UOp]:
        """The varying nodes that `roots` need in this trip and in later ones, in order."""
        roots = list(roots)
        while True:
            nodes = toposort(roots, lambda n: outside_combiners(n) if n in self.varying else ())
            needed = {self.following[node] for node in nodes if node in self.following}
            if needed <= set(roots):
                return [node for node in nodes if node in self.varying]
            roots += [result for result in self.region.results if result in needed]


class Runner:
    """Makes copies of the slice that computes `roots`."""

    def __init__(self, body: LoopBody, roots: Sequence[UOp]) -> None:
        body.include(roots)
        self.body, self.nodes = body, body.slice(roots)
        self.state = [node for node in self.nodes if node in body.following]
        self.initial = [body.initial[arg] for arg in self.state]

    def arguments(self) -> list[UOp]:
        """For a loop that carries the state: its values are the old ones, and so are its facts."""
        return [UOp(Op.ARG, arg.type, (), arg.arg) for arg in self.state]

    def run(
        self, trip: UOp, exists: UOp, state: Sequence[UOp]
    ) -> tuple[list[UOp], Copies, list[UOp]]:
        """The loads of that trip's slice, each node's copy, and the state for the trip after."""

        def rebuild(node: UOp, src: tuple[UOp, ...]) -> UOp:
            if node.op is Op.LOAD:
                src = (src[0], src[1] & exists, src[2])
            return node.with_src(src)

        loads = [node for node in self.nodes if node.op is Op.LOAD]
        inputs = {self.body.counter: trip, **dict(zip(self.state, state))}
        copies = clone_slice(self.nodes, inputs, loads, rebuild)
        following = [copies[self.body.following[arg]] for arg in self.state]
        return [copies[load] for load in loads], copies, following
