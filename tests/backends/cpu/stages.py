"""Compiles a kernel for the CPU, and gives the UOps after any of its passes."""

import numpy as np

import blockdsl
from blockdsl.backends.cpu.compile import CPU_PASSES, Context
from blockdsl.backends.cpu.target import CPUS
from blockdsl.backends.options import Options
from blockdsl.ir.traverse import toposort
from blockdsl.passes.driver import Trace, run_passes


def arrays(count, dtype="float32"):
    return [np.zeros(1 << 16, dtype) for _ in range(count)]


def after(name, kernel, *args, cpu=CPUS["avx2"], **options):
    """Return the program as the pass `name` leaves it."""
    with blockdsl.use_backend("interpreter"):
        program = kernel.compile(*args).program
    passes = CPU_PASSES[: [step.name for step in CPU_PASSES].index(name) + 1]
    return run_passes(program, passes, Context(cpu, Options(**options)), Trace(verify=True))


def nodes(program, op):
    return [node for node in toposort([program.body]) if node.op is op]
