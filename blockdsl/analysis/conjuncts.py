"""Takes a mask apart into the tests that it is the AND of."""

from __future__ import annotations

from collections.abc import Iterable

from blockdsl.ir.ops import Group, Op
from blockdsl.ir.uop import Type, UOp


def conjuncts(mask: UOp) -> list[UOp]:
    """Return blocks whose AND is `mask`. Views of a comparison are moved onto its operands."""
    found: dict[UOp, None] = {}
    pending: list[tuple[UOp, tuple[UOp, ...]]] = [(mask, ())]
    seen = set()
    while pending:
        node, views = item = pending.pop()
        if item in seen:
            continue
        seen.add(item)
        if node.op is Op.AND:
            pending += [(source, views) for source in reversed(node.src)]
        elif node.op in Group.VIEW and node.src[0].shape:
            pending.append((node.src[0], (node, *views)))
        elif node.op is Op.HINT:
            pending.append((node.src[0], views))
        elif node.op in Group.COMPARISON:
            found[node.replace(type=mask.type, src=[_viewed(x, views) for x in node.src])] = None
        else:
            found[_viewed(node, views)] = None
    return list(found)


def _viewed(x: UOp, views: Iterable[UOp]) -> UOp:
    for view in views:
        x = view.replace(type=Type(x.dtype, view.shape), src=[x])
    return x
