"""The CPU back end: block UOps come in, and vectorised native code goes out.

compile.py runs passes/, then fusion/, then codegen/. Each of them imports only the earlier ones and
runtime/. A kernel from the disk cache needs only runtime/, so the compiler is imported on first
use. docs/internals/cpu.md describes each file.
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
