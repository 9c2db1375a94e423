"""Chooses the axis of the grid that varies fastest as a thread goes from one program to the next.

Kernels for GPUs often give the row to axis 0 and a piece of it to axis 1. In grid order each
program would then start a new stream, which no prefetcher follows. Where programs cannot tell in
which order they run, the pool takes the axis on which one program's data continues another's.
"""

from __future__ import annotations

from collections.abc import Sequence

from blockdsl.backends.cpu.ops import CpuOp
from blockdsl.ir.declaration import PURE
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.traverse import all_effects, toposort
from blockdsl.ir.uop import Program, UOp

Slope = int | None  # how much a value grows from one program to the next; None if not constant


def fastest_axis(program: Program) -> int:
    """Return 1 if more of the data is contiguous from program to program along axis 1, else 0."""
    effects = list(all_effects(program.body))
    if any(effect.op in (*Group.LOOP, Op.ATOMIC, Op.PRINT) for effect in effects):
        return 0
    blocks = [
        pointer
        for effect in effects
        if effect.op in Group.MEMORY and (pointer := effect.operand("pointer")).op is CpuOp.STRIDED
    ]
    origins = [block.operand("origin") for block in blocks]

    def continued(axis: int) -> int:
        slopes = slopes_along(origins, axis)
        return sum(x.numel for x, origin in zip(blocks, origins) if slopes[origin] == x.shape[-1])

    return max((0, 1), key=continued)


def slopes_along(roots: Sequence[UOp], axis: int) -> dict[UOp, Slope]:
    """Return the slope of each of `roots`, going by the ids alone and not by what is loaded."""
    slopes: dict[UOp, Slope] = {}
    for node in toposort(roots, lambda node: node.src if node.op.nature is PURE else ()):
        slopes[node] = _slope(node, axis, [slopes.get(source) for source in node.src])
    return slopes


def _slope(node: UOp, axis: int, slopes: list[Slope]) -> Slope:
    if node.op is Op.PROGRAM_ID:
        return int(node.arg == axis)
    if node.is_effect or all(slope == 0 for slope in slopes):
        return 0
    known = [slope for slope in slopes if slope is not None]
    if len(known) < len(slopes):
        return None
    if node.op in (Op.ADD, Op.INDEX, Op.CAST, Op.HINT) or node.op in Group.VIEW:
        return sum(known)
    if node.op is Op.SUB:
        return known[0] - known[1]
    if node.op in (Op.MOD, Op.MIN):  # Nearly every program is short of the bound.
        return sum(known) if 0 in known else None
    factors = [source.arg for source in node.src if source.op is Op.CONST]
    return sum(known) * factors[0] if node.op is Op.MUL and factors else None
