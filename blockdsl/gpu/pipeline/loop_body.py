"""The body of a FOR loop as a dependence graph: what varies, and what each node needs.

The backward slice of a value is the part of the body that computes it, in this iteration or,
through the loop-carried values, in earlier ones.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from blockdsl.gpu.ir.async_ops import AsyncOp
from blockdsl.gpu.layouts.views import VIEWS
from blockdsl.ir import dtypes
from blockdsl.ir.ops import Op
from blockdsl.ir.traverse import all_effects, dependents, outside_combiners, toposort
from blockdsl.ir.uop import UOp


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
        self.effects = list(all_effects(self.region))  # those of inner regions too
        self.async_dots = [effect for effect in self.effects if effect.op is AsyncOp.ASYNC_DOT]
        inner = [
            x for effect in self.effects for each in effect.regions for x in (each, *each.args)
        ]
        own = {*self.region.args, *self.effects, *inner}
        self.varying: dict[UOp, None] = {}  # in topological order

        def follow(node: UOp) -> Iterable[UOp]:
            return () if node.is_effect and node not in own else outside_combiners(node)

        for node in toposort(self.region.src, follow):
            if node in own or any(source in self.varying for source in node.src):
                self.varying[node] = None

    def has_iteration(self, iteration: UOp, distance: int) -> UOp:
        """Return whether `distance` more iterations follow `iteration`, which must exist."""
        return _unsigned(self.trip_count - iteration).gt(distance)

    def is_iteration(self, iteration: UOp) -> UOp:
        """Return whether the loop has an iteration with that number."""
        return _unsigned(iteration).lt(_unsigned(self.trip_count))

    def inputs(self, node: UOp) -> Sequence[UOp]:
        """Return the varying nodes that `node` takes. A loop argument takes its next value."""
        sources = [self.next_values[node]] if node in self.next_values else outside_combiners(node)
        return [source for source in sources if source in self.varying]

    def slice(self, roots: Iterable[UOp], ends: Container[UOp] = ()) -> list[UOp]:
        """Return the backward slice of `roots`. It includes any of `ends`, and stops there."""
        roots = [root for root in roots if root in self.varying]
        return toposort(roots, lambda node: () if node in ends else self.inputs(node))

    def dependents(self, roots: Iterable[UOp], ends: Container[UOp] = ()) -> set[UOp]:
        """Return `roots` and the nodes that depend on them, other than through `ends`."""
        return dependents(roots, {x: self.inputs(x) for x in self.varying if x not in ends})

    def computes(self, operand: UOp) -> bool:
        """Return whether each iteration does arithmetic to make a dot's operand."""
        while operand.op in VIEWS:
            operand = operand.src[0]
        return operand in self.varying and not operand.is_effect and operand.op is not Op.ARG

    def follows_a_dot(self, dot: UOp) -> bool:
        """Return whether the left operand of `dot` needs an async dot of the same iteration."""
        behind = self.slice(dot.operands("a"), ends=self.next_values)
        return any(node.op is AsyncOp.ASYNC_DOT for node in behind)
