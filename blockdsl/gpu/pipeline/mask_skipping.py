"""Skips the masking of a dot's result in the iterations whose mask is true everywhere.

In causal attention, only the tiles on the diagonal and the last tile have a false element. A scalar
test recognises the other tiles, and a branch then saves a comparison and a select per register.
"""

from __future__ import annotations

from blockdsl.gpu.context import Context
from blockdsl.gpu.pipeline.effect_scheduling import schedule_as_effects
from blockdsl.ir.ops import Op
from blockdsl.ir.traverse import outside_combiners, toposort
from blockdsl.ir.uop import VOID, Program, UOp, region

FEWEST_REGISTERS = 16  # per thread; a smaller block is not worth a branch


def skip_full_masks(program: Program, context: Context) -> Program:
    """Put each large `where` on a dot's result under a branch that a full mask skips."""
    from_dot: set[UOp] = set()
    masked: set[UOp] = set()
    for node in toposort([program.body], outside_combiners):
        if node.op is Op.DOT or (not node.is_effect and not from_dot.isdisjoint(node.src)):
            from_dot.add(node)
            large = node.numel >= FEWEST_REGISTERS * context.threads
            if node.op is Op.WHERE and large and node.operand("condition") not in from_dot:
                masked.add(node)

    def branched(old: UOp, src: tuple[UOp, ...]) -> tuple[list[UOp], UOp]:
        where, (mask, unmasked, _) = old.with_src(src), src
        full = context.addresses.all_true(mask)
        if full is None or full.op is Op.CONST:
            return [], where
        branch = UOp(Op.IF, VOID, (full, region([], [], [unmasked]), region([], [], [where])))
        return [branch], branch.result(0, where.type)

    return schedule_as_effects(program, masked.__contains__, branched) if masked else program
