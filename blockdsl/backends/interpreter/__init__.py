"""The oracle: runs the front end's UOps with NumPy, unoptimised, one program after another."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from blockdsl.backends.base import Argument, Binary, Device, Grid
from blockdsl.backends.interpreter.machine import Machine
from blockdsl.backends.interpreter.plan import Plan
from blockdsl.backends.interpreter.values import REFERENCE_FUNCTIONS
from blockdsl.backends.options import Options
from blockdsl.errors import CompilationError
from blockdsl.ir.ops import Op
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.rewrite import rewrite
from blockdsl.ir.uop import Program, UOp
from blockdsl.passes.driver import Pass, Trace, run_passes

_lacking = Rules[UOp]()


@_lacking.rule(Pat(Op.MATH))
def _expand(call: UOp) -> UOp | None:
    if call.arg in REFERENCE_FUNCTIONS:
        return None
    from blockdsl.libm import math_rules  # most kernels never need it

    return math_rules.apply(call)


@_lacking.rule(Pat((Op.CUSTOM, Op.CUSTOM_EFFECT)))
def _refuse(assembly: UOp) -> None:
    raise CompilationError(
        "`inline_asm_elementwise` is PTX, which the interpreter cannot run",
        "Run on an NVIDIA GPU, or in its simulator with `use_backend('sim:sm_80')`.",
        assembly.loc,
    )


def expand_rare_functions(program: Program, options: Options) -> Program:
    """NumPy evaluates the common functions, independently of what the other back ends run."""
    return program.with_body(rewrite(program.body, _lacking))


class Interpreted(Binary):
    """Unlike any other binary, it is UOps, and is never kept on disk."""

    def __init__(self, program: Program) -> None:
        self.program, self.plan = program, Plan(program)

    def listings(self) -> dict[str, Callable[[], str | bytes]]:
        return {}

    def launch(self, grid: Grid, args: Sequence[Argument], device: Device) -> None:
        Machine(self.program, self.plan, grid, args).run()


def compile_program(program: Program, target: str, options: Options, trace: Trace) -> Interpreted:
    return Interpreted(run_passes(program, [Pass(expand_rare_functions)], options, trace))
