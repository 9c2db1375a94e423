"""Tests the sizes and strides of each map that the kernel encodes: block UOps in and out.

No launch sees a stride or a size that the kernel loads, and a map holds neither a negative stride
nor a size beyond int32. So such a load, or the loop that it is in, gets a version without TMA.
"""

from __future__ import annotations

from blockdsl.gpu.context import Context
from blockdsl.gpu.tma.accesses import needed_test
from blockdsl.gpu.tma.tiles import fills_with_zeros
from blockdsl.gpu.tma.unpipelined import gains_from_tma
from blockdsl.ir.ops import Op
from blockdsl.ir.rewrite import substitute, transform
from blockdsl.ir.traverse import all_effects
from blockdsl.ir.uop import Program, UOp, located
from blockdsl.passes.versioning import cold_copy, versioned


def check_tensor_maps(program: Program, context: Context) -> Program:
    """Version each load whose map may not fit, together with its loop if the map stays the same."""
    if not (context.uses_tma and context.chip.encodes_tensor_maps):
        return program
    effects = list(all_effects(program.body))
    loop_of = {x: loop for loop in effects if loop.op is Op.FOR for x in loop.body.effects}
    tests: dict[UOp, UOp] = {}
    for load in located(x for x in effects if x.op is Op.LOAD and fills_with_zeros(x)):
        loop = loop_of.get(load)
        if loop and (test := needed_test(load, context, loop)):
            tests[loop] = tests[loop] & test if loop in tests else test
        elif gains_from_tma(load, context) and (test := needed_test(load, context, None)):
            tests[load] = test
    now: dict[UOp, UOp] = {}

    def change(old: UOp, new: UOp) -> UOp:
        if old not in tests:
            return now.setdefault(old, new)
        [test] = substitute([tests[old]], now)
        branch = versioned(test, new, cold_copy(new))
        now[old] = branch.src[-1]
        return branch

    return program.with_body(transform(program.body, change)) if tests else program
