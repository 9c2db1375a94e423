"""Selections of which one side is costly and almost never wanted, such as `sin` of 1e30.

Such a WHERE has the arg `RARE`, and means what any WHERE means. A back end is free to put the work
that only its true operand needs under a branch, taken if the condition holds in any lane:

    for node in toposort(roots, common_sources):
        if node.arg is RARE:
            # if any(node.src[0]): emit what node.src[1] needs and is not there yet, then select
"""

from __future__ import annotations

import enum
from collections.abc import Iterable

from blockdsl.ir.ops import Op
from blockdsl.ir.uop import UOp


class Likelihood(enum.Enum):
    RARE = "rare"

    def __repr__(self) -> str:
        return self.value


RARE = Likelihood.RARE


def rarely(condition: UOp, if_true: UOp, if_false: UOp) -> UOp:
    return UOp(Op.WHERE, if_true.type, (condition, if_true, if_false), RARE)


def common_sources(node: UOp) -> Iterable[UOp]:
    """A node's sources, less the true operand of a rare WHERE."""
    return node.src[::2] if node.arg is RARE else node.src
