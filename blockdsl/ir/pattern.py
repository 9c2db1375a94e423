"""The pattern matcher that simplifies, legalises and renders.

    algebra = Rules[UOp]()

    @algebra.rule(Pat(Op.ADD, "x", Pat(Op.CONST, arg=0), dtype=INTS))
    def add_zero(add: UOp, x: UOp) -> UOp:
        return x

A rule is called with any context that the caller passes, then the matched node, then the named
sub-patterns. It may decline by returning None, and the next rule for that op is tried.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, Generic, TypeVar

from blockdsl.ir.declaration import OpKind
from blockdsl.ir.dtypes import DType
from blockdsl.ir.ops import Group
from blockdsl.ir.uop import UOp

Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])
Captures = dict[str, UOp]

_ANY: Any = object()


class Pat:
    """Matches a node by op, sources, dtype and arg; whatever is left out matches anything.

    A string among the sources captures that source, and a name used twice must be one node.
    The sources of a commutative op match in either order.
    """

    def __init__(
        self,
        op: OpKind | Collection[OpKind] | None = None,
        *src: Pat | str,
        name: str | None = None,
        dtype: DType | Collection[DType] | None = None,
        arg: Any = _ANY,
    ) -> None:
        self.ops = None if op is None else frozenset([op] if isinstance(op, OpKind) else op)
        self.src: tuple[Pat, ...] = tuple(Pat(name=s) if isinstance(s, str) else s for s in src)
        self.dtypes = (dtype,) if isinstance(dtype, DType) else dtype
        self.name, self.arg = name, arg

    def matches(self, node: UOp, captures: Captures) -> list[Captures]:
        """Return each way to match `node`, extending `captures`."""
        if (
            (self.ops is not None and node.op not in self.ops)
            or (self.dtypes is not None and node.dtype not in self.dtypes)
            or (self.arg is not _ANY and node.arg != self.arg)
        ):
            return []
        if self.name is not None:
            if captures.get(self.name, node) is not node:
                return []
            captures = {**captures, self.name: node}
        if not self.src:
            return [captures]
        if len(self.src) != len(node.src):
            return []
        found = self._match_sources(node.src, captures)
        if node.op in Group.COMMUTATIVE:
            found += self._match_sources(node.src[::-1], captures)
        return found

    def _match_sources(self, src: tuple[UOp, ...], captures: Captures) -> list[Captures]:
        for pattern, source in zip(self.src, src):
            if pattern.ops is not None and source.op not in pattern.ops:
                return []
        ways = [captures]
        for pattern, source in zip(self.src, src):
            ways = [more for way in ways for more in pattern.matches(source, way)]
        return ways


Rule = tuple[Pat, Callable[..., Any]]


class Rules(Generic[Result]):
    """An ordered set of rules. `Rules(a, b)` starts with those that `a` and `b` have by then."""

    def __init__(self, *parts: Rules[Result]) -> None:
        self.rules: list[Rule] = [rule for part in parts for rule in part.rules]
        self._by_op: dict[OpKind, list[Rule]] = {}

    def rule(self, *patterns: Pat) -> Callable[[Function], Function]:
        """Decorate a function to call on nodes that match any of `patterns`."""

        def register(function: Function) -> Function:
            self.rules += [(pattern, function) for pattern in patterns]
            self._by_op.clear()
            return function

        return register

    def apply(self, node: UOp, *context: Any) -> Result | None:
        """Return the result of the first rule that matches and does not decline."""
        rules = self._by_op.get(node.op)
        if rules is None:
            rules = [rule for rule in self.rules if rule[0].ops is None or node.op in rule[0].ops]
            self._by_op[node.op] = rules
        for pattern, function in rules:
            for captures in pattern.matches(node, {}):
                result: Result | None = function(*context, node, **captures)
                if result is not None:
                    return result
        return None
