"""Unlikely branches: selects whose true side is costly and almost never taken, as in `sin(1e30)`.

Such a WHERE has the arg `UNLIKELY`, and means what any WHERE means. A back end may put the work
that only its true operand needs under a branch, which is taken if the condition holds in any lane:

    for node in toposort(roots, likely_sources):
        if node.arg is UNLIKELY:
            # if any(node.src[0]): emit what node.src[1] needs and is not there yet, then select
"""

from __future__ import annotations

from collections.abc import Iterable

from blockdsl.ir.ops import Likelihood, Op
from blockdsl.ir.uop import UOp

UNLIKELY = Likelihood.UNLIKELY


def where_unlikely(condition: UOp, if_true: UOp, if_false: UOp) -> UOp:
    """Return a WHERE whose `condition` is expected to be false."""
    return UOp(Op.WHERE, if_true.type, (condition, if_true, if_false), UNLIKELY)


def likely_sources(node: UOp) -> Iterable[UOp]:
    """Return the sources of `node`, without the true operand of an unlikely WHERE."""
    return node.src[::2] if node.arg is UNLIKELY else node.src
