"""Finds the loads of a loop that can be issued some iterations early, and their backward slices.

The backward slice of a load is the part of the loop's body that computes its address and mask,
including the loop-carried values that it reads and any loads of indices. The pipeliner clones the
slice, and the clone runs ahead of the loop with its own copy of those loop-carried values.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence

from blockdsl.analysis.aliasing import may_alias
from blockdsl.gpu.ir.async_ops import DOTS, AsyncOp
from blockdsl.gpu.layouts.views import VIEWS
from blockdsl.gpu.tma.ordering import orders_memory
from blockdsl.ir import dtypes
from blockdsl.ir.cloning import Copies, clone_slice
from blockdsl.ir.declaration import GLOBAL
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.rewrite import substitute
from blockdsl.ir.traverse import all_effects, outside_combiners, toposort
from blockdsl.ir.uop import Region, UOp

_CHEAP = Group.ELEMENTWISE | VIEWS | {Op.STACK}


def _unsigned(count: UOp) -> UOp:
    return count.bitcast(dtypes.integer(count.dtype.bits, signed=False))


class LoopBody:
    """A FOR loop, and the nodes that vary from one iteration to the next."""

    def __init__(self, loop: UOp) -> None:
        self.loop, self.region = loop, loop.body
        self.trip_count, *initial = loop.operands("trip_count", "initial")
        self.counter, *self.carried = self.region.args
        self.initial = dict(zip(self.carried, initial))
        self.next_values = dict(zip(self.carried, self.region.results))
        self.effects = list(all_effects(self.region))
        self._own = {*self.region.args, *self.effects}
        self.varying: dict[UOp, None] = {}
        self.include(self.region.src)
        self.async_dots = [effect for effect in self.effects if effect.op is AsyncOp.ASYNC_DOT]
        self.users: dict[UOp, list[UOp]] = collections.defaultdict(list)
        for node in (*self.varying, self.region):
            for source in node.results if isinstance(node, Region) else node.src:
                self.users[source].append(node)

    def include(self, roots: Iterable[UOp]) -> None:
        """Record which nodes under `roots` vary. They may be new nodes built from the body's."""
        own = self._own
        for node in toposort(roots, lambda n: () if n.is_effect and n not in own else n.src):
            if node in own or any(source in self.varying for source in node.src):
                self.varying[node] = None

    def has_iteration(self, iteration: UOp, distance: int) -> UOp:
        """Return whether `distance` more iterations follow `iteration`, which must exist."""
        return _unsigned(self.trip_count - iteration).gt(distance)

    def is_iteration(self, iteration: UOp) -> UOp:
        """Return whether the loop has an iteration with that number."""
        return _unsigned(iteration).lt(_unsigned(self.trip_count))

    def replaced(self, replacements: Mapping[UOp, UOp]) -> Region:
        """Return the body with `replacements` substituted into it."""
        [region] = substitute([self.region], replacements)
        assert isinstance(region, Region)
        return region

    def carrying(self, initial: Sequence[UOp], body: Region) -> UOp:
        """Return the loop with a new body, whose added arguments start as `initial`."""
        return self.loop.with_operands(initial=[*self.initial.values(), *initial], body=body)

    def obstacles(self) -> dict[UOp, str]:
        """Return the loads that are worth pipelining, each with the reason why it cannot be.

        The reason is empty for a load that can be issued early. A load is worth it if it feeds a
        dot, or if the loop has its own `num_stages`.
        """
        operands = [x for node in self.varying if node.op in DOTS for x in node.operands("a", "b")]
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
        """Return why the load with this backward slice cannot start early, or "" if it can."""
        if any(effect.op in Group.LOOP for effect in self.effects):
            return "its loop contains another loop"
        if any(map(orders_memory, self.effects)):
            return (
                "its loop has a barrier, a volatile or `.cv` load, or an atomic that is not relaxed"
            )
        if any(node.op not in _CHEAP and node.op not in (Op.ARG, Op.LOAD) for node in nodes):
            return "its address depends on a branch, a reduction or a dot in the loop"
        read = [node.operand("pointer") for node in nodes if node.op is Op.LOAD]
        written = [each.operand("pointer") for each in self.effects if GLOBAL in each.op.writes]
        if any(may_alias(a, b) for a in read for b in written):
            return "the loop may write what it reads"
        return ""

    def slice(self, roots: Iterable[UOp]) -> list[UOp]:
        """Return, in order, the varying nodes that `roots` need in this or a later iteration."""
        roots = list(roots)
        while True:
            nodes = toposort(roots, lambda n: outside_combiners(n) if n in self.varying else ())
            needed = {self.next_values[node] for node in nodes if node in self.next_values}
            if needed <= set(roots):
                return [node for node in nodes if node in self.varying]
            roots += [result for result in self.region.results if result in needed]


class BackwardSlice:
    """The nodes of a loop that compute `roots`. `state` lists its loop-carried values."""

    def __init__(self, body: LoopBody, roots: Sequence[UOp]) -> None:
        body.include(roots)
        self.body, self.nodes = body, body.slice(roots)
        self.state = [node for node in self.nodes if node in body.next_values]
        self.initial = [body.initial[arg] for arg in self.state]

    def arguments(self) -> list[UOp]:
        """Return new loop arguments for `state`. They take the same values, so keep their facts."""
        return [UOp(Op.ARG, arg.type, (), arg.arg) for arg in self.state]

    def clone(
        self, iteration: UOp, exists: UOp, state: Sequence[UOp]
    ) -> tuple[list[UOp], Copies, list[UOp]]:
        """Clone the slice for `iteration`, with its loads masked off unless that one `exists`.

        Return the cloned loads, the clone of each node, and the state for the next iteration.
        """

        def rebuild(node: UOp, src: tuple[UOp, ...]) -> UOp:
            if node.op is Op.LOAD:
                pointer, mask, other = src
                src = (pointer, mask & exists, other)
            return node.with_src(src)

        loads = [node for node in self.nodes if node.op is Op.LOAD]
        inputs = {self.body.counter: iteration, **dict(zip(self.state, state))}
        copies = clone_slice(self.nodes, inputs, loads, rebuild)
        following = [copies[self.body.next_values[arg]] for arg in self.state]
        return [copies[load] for load in loads], copies, following
