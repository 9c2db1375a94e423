"""Questions about the backward slices of a loop's values, for dot_loops.py.

An operand of a dot can be packed once for several programs if it is a function of the loop's
counter, of memory that nothing writes, and of a few scalars. Those scalars are its *key*. In a
GEMM, the key of the left operand is what the tile's row gives: an origin, a guard and a limit.
"""

from __future__ import annotations

from collections.abc import Iterable

from blockdsl.analysis.aliasing import Allocations, allocations_of, may_overlap
from blockdsl.backends.cpu.ops import CpuOp
from blockdsl.ir.cloning import clone_slice
from blockdsl.ir.declaration import GLOBAL
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.traverse import all_effects, outside_combiners, toposort
from blockdsl.ir.uop import Program, UOp

_LONGEST_KEY = 12


def changeable_memory(program: Program) -> list[Allocations]:
    """Return the memory that may change during a launch: all of it, if a program may wait."""
    effects = list(all_effects(program.body))
    used = {x for node in toposort(effects, lambda n: () if n.regions else n.src) for x in node.src}
    used.update(x for effect in effects for inner in effect.regions for x in inner.results)
    for effect in effects:
        if (
            effect.arg.fetches_anew
            if effect.op is Op.LOAD
            else effect.op is Op.ATOMIC and effect in used
        ):
            return [None]
    return [allocations_of(e.operand("pointer")) for e in effects if GLOBAL in e.op.writes]


def _pure_sources(node: UOp) -> Iterable[UOp]:
    return () if node.is_effect else outside_combiners(node)


def _through_loads(node: UOp) -> Iterable[UOp]:
    return node.src if node.op is Op.LOAD else _pure_sources(node)


class LoopSlices:
    """Answers questions about the values in the body of a FOR."""

    def __init__(self, loop: UOp, changeable: list[Allocations]) -> None:
        self.body, self.changeable = loop.body, changeable
        self.counter = loop.body.args[0]
        self._own = {*loop.body.args, *loop.body.effects}

    def _is_constant(self, node: UOp) -> bool:
        if node.op is not Op.LOAD:
            return False
        read = allocations_of(node.operand("pointer"))
        return not any(may_overlap(read, written) for written in self.changeable)

    def loads(self, value: UOp) -> list[UOp] | None:
        """Return the loop's loads that `value` needs, if they give the same at any other time.

        Return None if it needs anything else of the loop but its counter.
        """
        nodes = toposort([value], lambda n: n.src if n in self._own else _pure_sources(n))
        inputs = [node for node in nodes if node in self._own and node is not self.counter]
        return inputs if all(map(self._is_constant, inputs)) else None

    def key(self, *values: UOp) -> list[UOp] | None:
        """Return scalars from before the loop that decide `values` in every iteration, or None."""
        inside, varying = set(self._own), set()
        for node in toposort(values, _through_loads):
            if any(source in inside for source in _through_loads(node)):
                inside.add(node)
            is_input = node.is_effect or node.op in (Op.ARG, Op.PROGRAM_ID)
            if is_input or any(source in varying for source in node.src):
                varying.add(node)

        def is_known(node: UOp) -> bool:
            return not node.shape and bool(node.dtype.bits) and node not in inside

        nodes = toposort(values, lambda node: () if is_known(node) else _through_loads(node))
        others = (node for node in nodes if not is_known(node) and node is not self.counter)
        if any(x.op is Op.ARG or (x.is_effect and not self._is_constant(x)) for x in others):
            return None
        key = [node for node in nodes if is_known(node) and node in varying]
        return key if len(key) <= _LONGEST_KEY else None

    def only_loads(self, loads: Iterable[UOp]) -> bool:
        """Return whether the loop's only effects are `loads`, their checks and prefetches."""
        allowed = set(loads)
        return all(
            effect in allowed
            or effect.op in (Op.IF, CpuOp.PREFETCH)
            or (effect.op is CpuOp.FAULT and effect.arg.kind == "load")
            for effect in all_effects(self.body)
        )

    def at(self, value: UOp, counter: UOp) -> UOp | None:
        """Return `value` in another iteration, or None if it needs an effect of the loop."""
        nodes = toposort([value], _pure_sources)
        if any(node in self._own and node is not self.counter for node in nodes):
            return None
        pure = [node for node in nodes if not node.is_effect and node.op not in Group.REDUCE_SCAN]
        return clone_slice(pure, {self.counter: counter})[value]
