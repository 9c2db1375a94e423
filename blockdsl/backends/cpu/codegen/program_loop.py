"""Emits the loop over programs, by which one call of a kernel runs many short ones.

What does not depend on a program's ids is computed before the loop. A long program gains nothing
from that, and needs its registers, so the pool calls it once for each.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from blockdsl.backends.cpu.codegen.vectorize import Codegen
from blockdsl.backends.cpu.fusion.plan import FusionPlan
from blockdsl.backends.cpu.runtime import abi
from blockdsl.backends.llvm.builder import Variable
from blockdsl.ir.declaration import PURE
from blockdsl.ir.ops import Op
from blockdsl.ir.uop import Region, UOp


def launch_invariants(plan: FusionPlan, body: Region) -> list[UOp]:
    """Return the scalars of a program's outermost region that are the same in every program."""
    found: dict[UOp, None] = {}
    for node in plan.schedule[body]:
        is_scalar = node.op.nature is PURE and node.dtype.bits and not node.shape
        if is_scalar and node.op is not Op.PROGRAM_ID and all(x in found for x in node.src):
            found[node] = None
    return list(found)


@contextlib.contextmanager
def each_program(codegen: Codegen, fastest_axis: int, wraps: bool) -> Iterator[None]:
    """Enclose the code of one program. Unless the run `wraps`, it stays in one row of the grid."""
    f = codegen.f
    ids = [f.variable(first) for first in codegen.program_id]
    order = [fastest_axis, *(axis for axis in range(3) if axis != fastest_axis and wraps)]
    with f.for_range(f.params[-1].convert("zext", "i64")) as index:
        abi.put(codegen.thread, abi.Thread.INDEX, index)
        codegen.program_id = [variable.get() for variable in ids]
        yield
        _advance(codegen, ids, order)


def _advance(codegen: Codegen, ids: list[Variable], order: list[int]) -> None:
    """Add 1 to the id on the first axis of `order`, and carry into the others."""
    axis, *slower = order
    ids[axis].set(higher := ids[axis].get() + 1)
    if slower:
        size = abi.get(codegen.thread, abi.Thread.GRID_X + axis).convert("trunc", "i32")
        with codegen.f.if_then(higher.compare("eq", size), likely=False):
            ids[axis].set(higher.like(0))
            _advance(codegen, ids, slower)
