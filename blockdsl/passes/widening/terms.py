"""Expands an integer into terms, to recognise a sum however the kernel orders or broadcasts it.

    (pid + 1) * 1024 + lane[:, None]    has the terms    1024 * pid,  1024  and  lane

Signs are dropped, and a choice has the terms of both its sides.
"""

from __future__ import annotations

import itertools
from collections.abc import Generator, Mapping, Sequence
from typing import NamedTuple

from blockdsl.analysis.memo import Memo
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.uop import UOp

MOST_TERMS = 64  # a value with more terms, or a term with more variables, is one variable
_MERGING = Group.MOVEMENT | {Op.ADD, Op.SUB, Op.NEG, Op.CAST, Op.HINT, Op.MIN, Op.MAX, Op.WHERE}


class Term(NamedTuple):
    factor: int
    variables: tuple[UOp, ...] = ()

    @property
    def is_variable(self) -> bool:
        return self.factor == 1 and len(self.variables) == 1

    def __mul__(self, other: Term) -> Term:  # type: ignore[override]
        variables = sorted(self.variables + other.variables, key=id)
        return Term(self.factor * other.factor % (1 << 64), tuple(variables))


Terms = frozenset[Term]


def find_terms(operands: Mapping[UOp, Sequence[UOp]]) -> Memo[UOp, Terms]:
    """Return the terms of each node. One that has no `operands` is a variable."""

    def solve(node: UOp) -> Generator[UOp, Terms, Terms]:
        if node.op is Op.CONST:
            return frozenset([Term(abs(node.arg))])
        parts, terms = [], set[Term]()
        for source in operands.get(node, ()) if node.op in _MERGING | {Op.MUL} else ():
            parts.append((yield source))
        if node.op is not Op.MUL:
            terms.update(*parts)
        elif parts:
            terms.update(a * b for a, b in itertools.product(*parts))
        sizes = [len(terms), *(len(term.variables) for term in terms)]
        return frozenset(terms if terms and max(sizes) <= MOST_TERMS else [Term(1, (node,))])

    return Memo(solve)
