"""Which arguments a pointer may come from, and so which accesses may touch the same memory."""

from __future__ import annotations

from collections.abc import Generator

from blockdsl.ir.ops import Group, Op
from blockdsl.ir.traverse import all_effects, toposort
from blockdsl.ir.uop import Program, UOp, results_of
from blockdsl.passes.control import carried
from blockdsl.passes.memo import per_graph
from blockdsl.passes.ranges import choices, invariant_of

Roots = frozenset[UOp] | None  # PARAMs; None for a pointer that was loaded, or was an integer


@per_graph
def roots_of(pointer: UOp) -> Generator[UOp, Roots, Roots]:
    if pointer.op is Op.PARAM:
        return frozenset([pointer])
    sources = choices(pointer) or [source for source in pointer.src if source.dtype.is_ptr()]
    if pointer.op is Op.LOAD or not sources:
        return invariant_of(pointer).roots
    roots: frozenset[UOp] = frozenset()
    for source in sources:
        if (found := (yield source)) is None:
            return None
        roots |= found
    return roots


def may_alias(a: UOp, b: UOp) -> bool:
    """Whether two pointers may lie in one allocation."""
    first, second = roots_of(a), roots_of(b)
    if first is None or second is None:
        return True
    return any(x.arg.overlap == y.arg.overlap for x in first for y in second)


def written_params(program: Program) -> frozenset[int]:
    """The positions of the arguments that a store or atomic may derive its pointer from.

    It follows pointers through integers, but not through memory, and needs no pass to have run.
    """
    effects = list(all_effects(program.body))
    passed: dict[UOp, tuple[UOp, ...]] = {}
    with program.graph.active():
        for loop in (effect for effect in effects if effect.op in Group.LOOP):
            for result, (initial, arg, following) in zip(results_of(loop), carried(loop)):
                passed[result], passed[arg] = (arg,), (initial, following)

    def follow(node: UOp) -> tuple[UOp, ...]:
        if node.op is Op.INDEX:
            return node.src[:1]
        return () if node.is_effect else passed.get(node) or choices(node) or node.src

    writes = [
        e for e in effects if e.op is Op.STORE or (e.op is Op.ATOMIC and e.arg.kind != "load")
    ]
    reached = toposort([write.src[0] for write in writes], follow)
    return frozenset(n.arg.position for n in reached if n.op is Op.PARAM and n.dtype.is_ptr())
