"""The fusion stage: legalized block UOps come in, and go out with their loop nests and buffers."""

from __future__ import annotations

import dataclasses

from blockdsl.backends.cpu.fusion.allocation import Scratch
from blockdsl.backends.cpu.fusion.limits import limit_nests
from blockdsl.backends.cpu.fusion.plan import FusionPlan
from blockdsl.backends.cpu.fusion.printer import FusionPrinter
from blockdsl.ir.printer import Lines, program_lines
from blockdsl.ir.uop import Program


@dataclasses.dataclass(frozen=True, kw_only=True)
class FusedProgram(Program):
    """A program with the decisions that code generation obeys. Its body may no longer change."""

    plan: FusionPlan
    scratch: Scratch


def plan_fusion(program: Program, context: object) -> FusedProgram:
    """Choose the loop nests, and allocate a buffer for each block that they materialize."""
    plan = FusionPlan(program)
    limit_nests(plan)
    return FusedProgram(**vars(program), plan=plan, scratch=Scratch(plan, program.location))


@program_lines.register
def _fused_lines(program: FusedProgram) -> Lines:
    return FusionPrinter(program, program.plan, program.scratch).print()
