"""Merges the two sides of a run-time branch into one IF and one scope, as SSA's phi nodes do.

Only the variables that differ between the sides need merging:

    if c:                       x = IF(c, {LOAD p}, {0.0})      needs its side's effects
        x, n = load(p), 1       n = WHERE(c, 1, 2)              scalar constants
        t = x * 2               t = Undefined                   an error if anything reads it
    else:
        x, n = 0.0, 2
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple

from blockdsl.errors import Location
from blockdsl.frontend.fingerprints import contents, fingerprint
from blockdsl.frontend.frame import CHOICE, LIVE, RESULT, RUNNING, Scope, Undefined, is_variable
from blockdsl.ir.dtypes import u1
from blockdsl.ir.ops import Op
from blockdsl.ir.uop import VOID, UOp, region, results_of
from blockdsl.language import semantic
from blockdsl.language.builder import emit
from blockdsl.language.composite import leaves, map_leaves, same_structure
from blockdsl.language.tensors import tensor, to_tensor

_ABSENT = object()


class Side(NamedTuple):
    """The scope and the effects at the end of one side of a branch."""

    scope: Scope
    effects: list[UOp]


@dataclasses.dataclass(frozen=True)
class _Phi:
    """A leaf with a different node on each side. It stands in until the IF is emitted."""

    then: UOp
    otherwise: UOp


def zero_like(value: UOp) -> UOp:
    """Return a placeholder for `value`, for a path that never uses it."""
    if value.dtype.is_ptr():
        return semantic.cast(semantic.typed(0), value.dtype).expand(value.shape)
    return value.const_like(0)


def describe(value: Any) -> str:
    """Return a value's type, as an error message names it."""
    return repr(map_leaves(lambda x: to_tensor(x) if isinstance(x, int | float) else x, value))


def same_value(a: Any, b: Any) -> bool:
    """Return whether two leaves are the same node, or constants with the same fingerprint."""
    if isinstance(a, tensor) or isinstance(b, tensor):
        return isinstance(a, tensor) and isinstance(b, tensor) and a.uop is b.uop
    return a is b or fingerprint(a) == fingerprint(b)


def _phi(a: Any, b: Any, *, weak: bool) -> Any:
    """Merge one leaf of both sides, or return _ABSENT if the two cannot be one variable.

    With `weak`, a number takes the other side's type if it can.
    """
    if same_value(a, b):
        return a
    if not all(isinstance(x, tensor | int | float) for x in (a, b)):
        return _ABSENT
    x, y = (side.uop if isinstance(side, tensor) else side for side in (a, b))
    if weak and not (isinstance(x, UOp) and isinstance(y, UOp)):
        return _Phi(*semantic.unify(x, y))
    x, y = semantic.typed(x), semantic.typed(y)
    return _Phi(x, y) if x.type == y.type else _ABSENT


def _holds_tensors(value: Any) -> bool:
    """Return whether there are tensors inside a container, such as a dict."""
    return any(isinstance(part, tensor) or _holds_tensors(part) for part in contents(value) or ())


def _select(condition: UOp, a: UOp, b: UOp) -> UOp:
    if a is b:
        return a
    if a.dtype is u1 and a.op is b.op is Op.CONST:
        return (condition if a.arg else ~condition).expand(a.shape)
    return condition.where(a, b)


class Merge:
    """The merge of one branch. `scope()` emits the IF, and returns the variables after it."""

    def __init__(
        self,
        condition: UOp,
        before: Scope,
        iteration_locals: Collection[str],
        then: Side,
        otherwise: Side,
    ) -> None:
        self.condition, self.then, self.otherwise = condition, then, otherwise
        self.before, self.iteration_locals = before, iteration_locals

    def scope(self, where: Location, assigned_at: dict[str, Location]) -> Scope:
        then, otherwise = self.then.scope, self.otherwise.scope
        merged = then | otherwise
        changed = {
            name: self._variable(name, where, assigned_at.get(name, where))
            for name in merged
            if then.get(name, _ABSENT) is not otherwise.get(name, _ABSENT)
        }
        found = (leaf for value in changed.values() for leaf in leaves(value))
        joined = self._join(list(dict.fromkeys(x for x in found if isinstance(x, _Phi))))
        for name, value in changed.items():
            merged[name] = map_leaves(lambda x: joined[x] if isinstance(x, _Phi) else x, value)
        return merged

    def _join(self, phis: list[_Phi]) -> dict[_Phi, tensor]:
        """Emit the IF. Scalars that need no effect become selects, so a combiner may branch."""
        pure = not self.then.effects and not self.otherwise.effects
        selected = [
            phi
            for phi in phis
            if not phi.then.shape and (pure or phi.then.op is phi.otherwise.op is Op.CONST)
        ]
        joined = {p: tensor(_select(self.condition, p.then, p.otherwise)) for p in selected}
        carried = [phi for phi in phis if phi not in joined]
        if carried or not pure:
            then = region((), self.then.effects, [phi.then for phi in carried])
            otherwise = region((), self.otherwise.effects, [phi.otherwise for phi in carried])
            branch = emit(UOp(Op.IF, VOID, (self.condition, then, otherwise)))
            joined.update(zip(carried, map(tensor, results_of(branch))))
        return joined

    def _variable(self, name: str, where: Location, assigned: Location) -> Any:
        """Merge an entry that differs between the sides, with a `_Phi` for each such leaf."""
        a, b = (side.scope.get(name, _ABSENT) for side in (self.then, self.otherwise))
        if b is not _ABSENT and self._is_dead(self.then, name, a):
            return self._from_one_side(self.otherwise, name, where)
        if a is not _ABSENT and self._is_dead(self.otherwise, name, b):
            return self._from_one_side(self.then, name, where)
        for value in (a, b):
            if isinstance(value, Undefined):
                return value
        if a is _ABSENT or b is _ABSENT:
            cause = f"`{name}` is bound on only one side of the run-time `if` at {where}"
            return Undefined(cause, "Give it a value before the `if`.")
        if same_structure(a, b):
            paired = map_leaves(lambda x, y: _phi(x, y, weak=name in (RESULT, CHOICE)), a, b)
            if not any(leaf is _ABSENT for leaf in leaves(paired)):
                return paired
        subject = {RESULT: "the returned value", CHOICE: "the value"}.get(name, f"`{name}`")
        return Undefined(
            f"{subject} is {describe(a)} on one side of the run-time `if` at {where}, "
            f"and {describe(b)} on the other",
            "Both sides must give it one dtype and shape.",
            assigned,
        )

    def _is_dead(self, side: Side, name: str, value: Any) -> bool:
        """Return whether this side's value of a variable is dead after the branch."""
        if name == RESULT:
            return value is _ABSENT
        if not is_variable(name):
            return False
        if side.scope[RUNNING] is False:
            return True
        return side.scope[LIVE] is False and (value is _ABSENT or name in self.iteration_locals)

    def _from_one_side(self, side: Side, name: str, where: Location) -> Any:
        """Return an entry as `side` leaves it. What its effects may define becomes an IF result."""
        value = side.scope[name]
        if value is self.before.get(name) or not side.effects:
            return value
        if any(_holds_tensors(leaf) for leaf in leaves(value)):
            cause = f"`{name}` cannot take tensors out of the run-time `if` at {where}"
            return Undefined(cause, "Keep them in a tuple or an aggregate.")

        def with_stand_in(leaf: Any) -> Any:
            if not isinstance(leaf, tensor):
                return leaf
            unused = zero_like(leaf.uop)
            return _Phi(leaf.uop, unused) if side is self.then else _Phi(unused, leaf.uop)

        return map_leaves(with_stand_in, value)
