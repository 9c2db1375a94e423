"""Which arguments a pointer may come from, and so which accesses may touch the same memory."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Mapping, Sequence

from blockdsl.analysis.memo import per_graph
from blockdsl.analysis.ranges import choices, loop_facts_of
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.traverse import all_effects, incoming_values, toposort
from blockdsl.ir.uop import Program, UOp

Roots = frozenset[UOp] | None  # PARAMs; None for a pointer that was loaded, or was an integer


@per_graph
def base_pointers(pointer: UOp) -> Generator[UOp, Roots, Roots]:
    if pointer.op is Op.PARAM:
        return frozenset([pointer])
    sources = choices(pointer) or [source for source in pointer.src if source.dtype.is_ptr()]
    if pointer.op is Op.LOAD or not sources:
        return loop_facts_of(pointer).roots
    roots: frozenset[UOp] = frozenset()
    for source in sources:
        if (found := (yield source)) is None:
            return None
        roots |= found
    return roots


def base_pointer(pointer: UOp) -> UOp | None:
    """Return the PARAM that `pointer` derives from, or None unless there is exactly one."""
    bases = base_pointers(pointer)
    return next(iter(bases)) if bases and len(bases) == 1 else None


def may_alias(a: UOp, b: UOp) -> bool:
    """Whether two pointers may lie in one allocation."""
    first, second = base_pointers(a), base_pointers(b)
    if first is None or second is None:
        return True
    return any(x.arg.overlap == y.arg.overlap for x in first for y in second)


def written_through(effect: UOp) -> tuple[UOp, ...]:
    """Return the operands that may be addresses which `effect` writes to.

    Impure inline assembly may write through any of its operands, integers too.
    """
    if effect.op is Op.STORE or (effect.op is Op.ATOMIC and effect.arg.kind != "load"):
        return effect.src[:1]
    return effect.src if effect.op is Op.CUSTOM_EFFECT else ()


def params_behind(addresses: Iterable[UOp], incoming: Mapping[UOp, Sequence[UOp]]) -> set[UOp]:
    """Return the pointer PARAMs that `addresses` may derive from, given the `incoming_values`.

    It follows pointers through integers and inline assembly, but not through memory, and needs no
    pass to have run.
    """

    def follow(node: UOp) -> Sequence[UOp]:
        if node.op is Op.INDEX:
            return node.src[:1]
        return () if node.op in Group.MEMORY else incoming.get(node, node.src)

    return {n for n in toposort(addresses, follow) if n.op is Op.PARAM and n.dtype.is_ptr()}


def written_params(program: Program) -> frozenset[int]:
    """Return the positions of the arguments that the program may write through."""
    with program.graph.active():
        incoming = incoming_values(program.body)
    addresses = [x for effect in all_effects(program.body) for x in written_through(effect)]
    return frozenset(param.arg.position for param in params_behind(addresses, incoming))
