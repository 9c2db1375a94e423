"""Lists the layout conversions of a laid-out program, in the user's terms."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from blockdsl.errors import Location
from blockdsl.gpu.ir.layout_ops import LayoutOp
from blockdsl.gpu.layouts.conversion import Conversion, Staging
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import Program, Type, UOp


class Move(NamedTuple):
    location: Location | None  # the line that computes the block
    block: str
    how: str


def _described(conversion: Conversion) -> str | None:
    """Return how a conversion moves data, or None if every element stays in its thread."""
    if (staging := conversion.staging) is None:
        return "by shuffles within each warp" if conversion.via == "shuffles" else None
    return _staged(staging)


def _staged(staging: Staging) -> str:
    rounds = f", in {1 << len(staging.rounds)} rounds" * bool(staging.rounds)
    return f"through {staging.shared.size} bytes of shared memory{rounds}"


def _move(node: UOp, block: UOp, how: str) -> Move:
    return Move(node.loc, str(Type(block.dtype, block.shape)), how)


def conversions(program: Program) -> Iterator[Move]:
    """Yield each place where a block, or a partial result, leaves the threads that hold it."""
    for node in toposort([program.body]):
        if node.op is LayoutOp.CONVERT_LAYOUT and (how := _described(node.arg)):
            yield _move(node, node, how)
        elif node.op is LayoutOp.GATHER:
            how = _staged(node.arg.staging) if node.arg.staging else "within each warp"
            yield _move(node, node.src[0], f"a gather reads it {how}")
        elif node.op is LayoutOp.LOCAL_ALLOC:
            size = node.type.layout.size
            yield _move(node, node, f"to {size} bytes of shared memory, as {node.arg.purpose}")
        elif node.op in Group.REDUCE_SCAN and node.arg.exchange:
            what = "scan" if node.op is Op.SCAN else "reduction"
            for block, gather in zip(node.src, node.arg.exchange.gather):
                yield _move(node, block, f"the partial results of a {what} go {_described(gather)}")
