"""The CPU back end: block UOps in, vectorised native code out. docs/cpu.md is the tour.

A kernel from the disk cache needs only binary.py, so the compiler is imported on first use.
"""

from __future__ import annotations

from blockdsl.backends.cpu.runtime.binary import CpuBinary
from blockdsl.backends.options import Options
from blockdsl.ir.uop import Program
from blockdsl.passes.driver import Trace


def compile_program(program: Program, target: str, options: Options, trace: Trace) -> CpuBinary:
    from blockdsl.backends.cpu.compile import compile_for
    from blockdsl.backends.cpu.target import processor

    return compile_for(program, processor(options.cpu), options, trace)
