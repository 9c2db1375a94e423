"""Alias analysis: which arguments a pointer derives from, and which accesses may touch one place.

A launch numbers its arrays' allocations (`Param.overlap`), and arrays with different numbers do
not overlap. So two pointers may alias only if their base pointers share a number. Every back end
asks `may_alias`, or keeps a pointer's `Allocations` and asks `may_overlap` later.

There are two ways to find a pointer's bases. `base_pointers` is memoised, and needs the loop facts
to see through a loop. `params_behind` needs no pass to have run, and serves the interpreter and
the runtime.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable, Mapping, Sequence

from blockdsl.analysis.memo import per_graph
from blockdsl.analysis.ranges import choices, loop_facts_of
from blockdsl.ir.declaration import GLOBAL
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.traverse import all_effects, incoming_values, toposort
from blockdsl.ir.uop import Program, UOp

Bases = frozenset[UOp] | None  # PARAMs; None for a pointer that was loaded, or was an integer
Allocations = frozenset[int] | None  # `Param.overlap` numbers; None may be anywhere


@per_graph
def base_pointers(pointer: UOp) -> Generator[UOp, Bases, Bases]:
    """Return the PARAMs that `pointer` may derive from, or None if they are not known."""
    if pointer.op is Op.PARAM:
        return frozenset([pointer])
    sources = choices(pointer) or [source for source in pointer.src if source.dtype.is_ptr()]
    if pointer.op is Op.LOAD or not sources:
        return loop_facts_of(pointer).bases
    bases: frozenset[UOp] = frozenset()
    for source in sources:
        if (found := (yield source)) is None:
            return None
        bases |= found
    return bases


def base_pointer(pointer: UOp) -> UOp | None:
    """Return the PARAM that `pointer` derives from, or None unless there is exactly one."""
    bases = base_pointers(pointer)
    return next(iter(bases)) if bases and len(bases) == 1 else None


def allocations(bases: Iterable[UOp] | None) -> Allocations:
    """Return the allocations that the PARAMs `bases` point into. With no base, it may be any."""
    return frozenset(base.arg.overlap for base in bases or ()) or None


def allocations_of(pointer: UOp) -> Allocations:
    """Return the allocations that `pointer` may point into."""
    return allocations(base_pointers(pointer))


def may_overlap(a: Allocations, b: Allocations) -> bool:
    """Return whether two sets of allocations may share memory."""
    return a is None or b is None or not a.isdisjoint(b)


def may_alias(a: UOp, b: UOp) -> bool:
    """Return whether two pointers may point into one allocation."""
    return may_overlap(allocations_of(a), allocations_of(b))


def must_alias(a: UOp, b: UOp) -> bool:
    """Return whether two scalar pointers add the same offsets to the same address."""
    return _offsets_and_base(a) == _offsets_and_base(b)


def _offsets_and_base(pointer: UOp) -> list[object]:
    parts: list[object] = []
    while pointer.op is Op.INDEX:
        pointer, offset = pointer.src
        parts.append(offset)
    return [*parts, address_key(pointer)]


def address_key(pointer: UOp) -> object:
    """Return a key for `pointer` that is equal for twins: PARAMs that hold the same address."""
    has_twin = pointer.op is Op.PARAM and pointer.arg.twin is not None
    return pointer.arg.twin if has_twin else pointer


def written_through(effect: UOp) -> tuple[UOp, ...]:
    """Return the operands that may be addresses which `effect` writes to.

    Impure inline assembly may write through any of its operands, integers too.
    """
    if GLOBAL not in effect.op.writes or (effect.op is Op.ATOMIC and effect.arg.kind == "load"):
        return ()
    return effect.operands("pointer") if effect.op in Group.MEMORY else effect.src


def params_behind(addresses: Iterable[UOp], incoming: Mapping[UOp, Sequence[UOp]]) -> set[UOp]:
    """Return the pointer PARAMs that `addresses` may derive from, given the `incoming_values`.

    It follows pointers through integers and inline assembly, but not through memory, and needs no
    pass to have run.
    """

    def follow(node: UOp) -> Sequence[UOp]:
        if node.op is Op.INDEX:
            return node.operands("pointer")
        return () if node.op in Group.MEMORY else incoming.get(node, node.src)

    return {n for n in toposort(addresses, follow) if n.op is Op.PARAM and n.dtype.is_ptr()}


def written_params(program: Program) -> frozenset[int]:
    """Return the positions of the arguments that the program may write through."""
    with program.graph.active():
        incoming = incoming_values(program.body)
    addresses = [x for effect in all_effects(program.body) for x in written_through(effect)]
    return frozenset(param.arg.position for param in params_behind(addresses, incoming))
