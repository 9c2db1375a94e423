"""The AMD back end: block UOps to AMDGPU LLVM IR.

A kernel from the disk cache needs only binary.py, so the compiler is imported on first use.
"""

from __future__ import annotations

from blockdsl.backends.amd.chips import CHIPS
from blockdsl.backends.base import Binary
from blockdsl.backends.options import Options
from blockdsl.ir.uop import Program
from blockdsl.passes.driver import Trace

__all__ = ["CHIPS", "compile_program"]


def compile_program(program: Program, target: str, options: Options, trace: Trace) -> Binary:
    from blockdsl.backends.amd.compile import compile_for

    return compile_for(program, CHIPS[target], options, trace)
