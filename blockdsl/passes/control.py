"""Simplifies control flow: removes branches, loops and accesses, and values that they carry.

It includes if-conversion, which turns a cheap branch into a select.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from blockdsl.ir.declaration import PURE
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.rewrite import inline, sequence
from blockdsl.ir.uop import UOp, region, results_of
from blockdsl.passes.arithmetic import same_but_for_hints

control = Rules[UOp]()

# What both sides of a branch may cost together, to be computed and then selected between.
_SPECULATION_BUDGET = 48
_SCALAR_COST, _BLOCK_COST = 1, 6
_CHEAP = Group.ALU | Group.VIEW | {Op.INDEX, Op.HINT}


def carried(loop: UOp) -> list[tuple[UOp, UOp, UOp]]:
    """Return the initial value, the argument and the next value of each loop-carried value."""
    first = loop.op is Op.FOR
    return list(zip(loop.operands("initial"), loop.body.args[first:], loop.body.results))


def remake_loop(loop: UOp, kept: Sequence[tuple[UOp, UOp, UOp]], values: Mapping[UOp, UOp]) -> UOp:
    """Return a copy of `loop` that carries only `kept`, with arguments replaced by `values`."""
    body = loop.body
    again = body.results[-1:] if loop.op is Op.WHILE else ()
    following = region(body.args, body.effects, [*(last for _, _, last in kept), *again])
    effects, results = inline(following, [values.get(arg, arg) for arg in body.args])
    counters = body.args[:1] if loop.op is Op.FOR else ()
    body = region([*counters, *(arg for _, arg, _ in kept)], effects, results)
    return loop.with_operands(body=body, initial=[initial for initial, _, _ in kept])


@control.rule(Pat(Group.MEMORY))
def remove_masked_off_access(access: UOp) -> UOp | None:
    """Remove an access whose mask is false. An atomic stays, since it orders others."""
    if access.op is Op.ATOMIC or not access.operand("mask").is_const(False):
        return None
    return sequence([], access.operand("other") if access.op is Op.LOAD else ())


@control.rule(Pat(Op.LOAD, "pointer", Pat(Op.CONST, arg=True), "other"))
def drop_unused_other(load: UOp, pointer: UOp, other: UOp) -> UOp | None:
    return None if other.op is Op.CONST else load.with_operands(other=other.const_like(0))


@control.rule(Pat(Op.ASSERT, Pat(Op.CONST, arg=True)), Pat(Op.ASSUME))
def remove_true_assertion(node: UOp) -> UOp:
    return sequence([])


@control.rule(Pat(Op.FOR))
def inline_short_loop(loop: UOp) -> UOp | None:
    trip_count, *initial = loop.operands("trip_count", "initial")
    if trip_count.is_const(0):
        return sequence([], initial)
    if trip_count.is_const(1):
        return sequence(*inline(loop.body, [trip_count.const_like(0), *initial]))
    return None


@control.rule(Pat(Op.WHILE))
def inline_single_iteration(loop: UOp) -> UOp | None:
    if not loop.body.results[-1].is_const(False):
        return None
    effects, results = inline(loop.body, loop.operands("initial"))
    return sequence(effects, results[:-1])


@control.rule(Pat(Group.LOOP))
def remove_invariant_carried_values(loop: UOp) -> UOp | None:
    values = carried(loop)
    fixed = {arg: first for first, arg, last in values if last is arg or last is first}
    if not fixed:
        return None
    new = remake_loop(loop, [value for value in values if value[1] not in fixed], fixed)
    results = iter(results_of(new))
    return sequence([new], [fixed.get(arg) or next(results) for _, arg, _ in values])


@control.rule(Pat(Op.IF))
def fold_constant_branch(branch: UOp) -> UOp | None:
    if branch.operand("condition").op is not Op.CONST:
        return None
    taken = branch.regions[not branch.operand("condition").arg]
    return sequence(taken.effects, taken.results)


@control.rule(Pat(Op.RESULT, Pat(Op.IF, name="branch")))
def fold_branch_result(result: UOp, branch: UOp) -> UOp | None:
    a, b = (side.results[result.arg] for side in branch.regions)
    if a.op is Op.CONST and b.op is Op.CONST:
        return branch.operand("condition").where(a, b)
    return same_but_for_hints(a, b)


@control.rule(Pat(Op.IF))
def if_convert(branch: UOp) -> UOp | None:
    """Compute both sides of a cheap branch that has no effects, and select between them."""
    then, otherwise = branch.regions
    if then.effects or otherwise.effects:
        return None
    near = [_nearest(side.results, set()) for side in branch.regions]
    shared = set(near[0]).intersection(near[1])
    own = _nearest(then.results + otherwise.results, shared)
    if sum(map(_cost, own)) > _SPECULATION_BUDGET:
        return None
    return sequence(
        [],
        [branch.operand("condition").where(a, b) for a, b in zip(then.results, otherwise.results)],
    )


def _nearest(roots: Iterable[UOp], known: set[UOp]) -> list[UOp]:
    """Return the pure ops behind `roots`, breadth first, up to the speculation budget."""
    found: list[UOp] = []
    pending, seen = list(roots), set(known)
    for node in pending:
        if len(found) > _SPECULATION_BUDGET:
            break
        if node not in seen and node.op.nature is PURE and node.src:
            seen.add(node)
            found.append(node)
            pending += node.src
    return found


def _cost(node: UOp) -> int:
    if node.op is Op.RESULT or node.op in Group.VIEW:
        return _SCALAR_COST
    if node.op in _CHEAP:
        return _BLOCK_COST if node.shape else _SCALAR_COST
    return _SPECULATION_BUDGET + 1
