"""The CPU's pass table: block UOps come in, and a binary for some processor goes out.

The passes rewrite the UOps, `plan_fusion` groups them into loop nests, and `generate` emits the
LLVM IR.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from blockdsl.backends.cpu.codegen.program import generate
from blockdsl.backends.cpu.fusion.fused_program import FusedProgram, plan_fusion
from blockdsl.backends.cpu.ops import CPU, DEMANDED, LEGAL_CPU
from blockdsl.backends.cpu.passes import addressing, merge, rounding
from blockdsl.backends.cpu.passes.demand import find_demanded_elements
from blockdsl.backends.cpu.passes.dot import dot_rules
from blockdsl.backends.cpu.passes.dot_loops import restructure_dot_loops
from blockdsl.backends.cpu.passes.index_division import divide_flat_indices
from blockdsl.backends.cpu.passes.legalize import legalized
from blockdsl.backends.cpu.passes.matrix_vector import sums_to_dots
from blockdsl.backends.cpu.passes.merge_plan import plan_merge
from blockdsl.backends.cpu.passes.prefetch import add_prefetches
from blockdsl.backends.cpu.passes.reductions import merge_reductions
from blockdsl.backends.cpu.passes.unroll import unroll_short_loops
from blockdsl.backends.cpu.runtime.abi import Grouping
from blockdsl.backends.cpu.runtime.binary import CpuBinary
from blockdsl.backends.cpu.target import Cpu, describe
from blockdsl.backends.options import Options
from blockdsl.ir.rewrite import rewrite
from blockdsl.ir.uop import Program
from blockdsl.passes.common import COMMON_PASSES
from blockdsl.passes.contraction import ContractionPolicy, contract_fmas
from blockdsl.passes.division import guard_divisions
from blockdsl.passes.driver import Pass, Trace, run_passes
from blockdsl.passes.scaled_dots import expand_scaled_dots

_CONTRACTION = ContractionPolicy(round_the_rest=True, negated_factor=1)


class Context(NamedTuple):
    cpu: Cpu
    options: Options

    @property
    def contracts(self) -> bool:
        """Return whether a multiply and an add may be contracted into an FMA."""
        return self.options.enable_fp_fusion and self.cpu.has_fma


def find_matrix_vector_dots(program: Program, context: Context) -> Program:
    may_fuse = context.options.enable_fp_fusion and context.options.merge is None
    return sums_to_dots(program) if may_fuse else program


def lower_accesses(program: Program, context: Context) -> Program:
    options, lanes = context.options, context.cpu.lanes()
    gathers = options.merge is not None and options.merge.gathers
    return addressing.lower_accesses(program, options.bounds_check, lanes, transposes=not gathers)


def chunk_dot_loops(program: Program, context: Context) -> Program:
    return restructure_dot_loops(program, context.cpu, context.options.enable_fp_fusion)


def lower_dots(program: Program, context: Context) -> Program:
    return program.with_body(rewrite(program.body, dot_rules, context.cpu))


def legalize(program: Program, context: Context) -> Program:
    return program.with_body(legalized(program.body, context.cpu))


def fuse_multiply_adds(program: Program, context: Context) -> Program:
    return contract_fmas(program, _CONTRACTION) if context.contracts else program


CPU_PASSES: tuple[Pass[Context], ...] = (
    Pass(expand_scaled_dots),
    *COMMON_PASSES,
    Pass(unroll_short_loops),
    Pass(find_matrix_vector_dots),
    Pass(find_demanded_elements, DEMANDED),
    Pass(lower_accesses, CPU),
    Pass(add_prefetches),
    Pass(chunk_dot_loops),  # after the prefetches: it replaces those of the operands
    Pass(lower_dots),
    Pass(merge_reductions),
    Pass(divide_flat_indices),
    Pass(legalize, LEGAL_CPU),  # after the dots: packing their operands adds casts
    Pass(guard_divisions),
    Pass(fuse_multiply_adds),  # the last rewrite: it must see every add
    Pass(plan_fusion),
)


def fix_rounding(program: Program, context: Context) -> Program:
    return rounding.fix_rounding(program, _CONTRACTION if context.contracts else None)


def merge_programs(program: Program, context: Context) -> Program:
    assert context.options.merge
    return merge.merge_programs(program, context.options.merge)


def join_axes(program: Program, context: Context) -> Program:
    assert context.options.merge
    return merge.join_axes(program, context.options.merge)


# The table for the code of a group of programs.
_SIMPLIFIED = CPU_PASSES.index(COMMON_PASSES[-1]) + 1
MERGED_PASSES: tuple[Pass[Context], ...] = (
    Pass(fix_rounding),
    Pass(merge_programs),
    *CPU_PASSES[:_SIMPLIFIED],
    Pass(join_axes),
    *CPU_PASSES[_SIMPLIFIED:],
)


def _simplify_and_plan(
    program: Program, context: Context, trace: Trace
) -> tuple[Program, Grouping | None]:
    """Run the first passes. A kernel that may be merged starts again, to round as a group does."""
    done, first = len(trace.stages), CPU_PASSES[:_SIMPLIFIED]
    simplified = run_passes(program, first, context, trace)
    with program.graph.active():
        grouping = plan_merge(program, simplified, context.options.merge_programs, context.cpu)
    if grouping is not None:
        del trace.stages[done:]
        simplified = run_passes(program, (Pass(fix_rounding), *first), context, trace)
    return simplified, grouping


def compile_for(program: Program, cpu: Cpu, options: Options, trace: Trace) -> CpuBinary:
    context, grouping = Context(cpu, options), None
    if options.merge is not None:
        fused = run_passes(program, MERGED_PASSES, context, trace)
    else:
        simplified, grouping = _simplify_and_plan(program, context, trace)
        fused = run_passes(simplified, CPU_PASSES[_SIMPLIFIED:], context, trace)
    assert isinstance(fused, FusedProgram)
    binary = generate(fused, cpu, context.contracts, False, grouping, options.merge)
    return dataclasses.replace(binary, cooperative=options.launch_cooperative_grid)


def with_line_table(binary: CpuBinary, options: Options, trace: Trace) -> CpuBinary:
    """Emit the same code again from the trace of its passes, with source lines attached."""
    cpu, fused = describe(binary.machine), trace.after("plan_fusion")
    assert isinstance(fused, FusedProgram)
    return generate(fused, cpu, Context(cpu, options).contracts, True, binary.grouping)
