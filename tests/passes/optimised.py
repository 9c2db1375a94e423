"""Runs the common passes on a kernel, for the tests of passes and of analyses."""

import contextlib
import types
from collections import Counter

import numpy as np

import blockdsl
import blockdsl.language as bl
from blockdsl.analysis.addresses import AddressAnalysis
from blockdsl.backends.options import Options
from blockdsl.ir.ops import Group
from blockdsl.ir.traverse import all_effects, toposort
from blockdsl.passes.common import COMMON_PASSES
from blockdsl.passes.control import carried
from blockdsl.passes.driver import Trace, run_passes
from blockdsl.passes.simplify import Simplifier

LAUNCH = types.SimpleNamespace(options=Options())


def floats(count=4096):
    """Aligned to 16 bytes, as allocations are."""
    return np.arange(count, dtype=np.float32)


class Optimised:
    def __init__(self, program):
        self.program, self.addresses = program, AddressAnalysis(Simplifier())
        self.ops = Counter(node.op for node in toposort([program.body]))
        self.params = {param.arg.name: param for param in program.params}

    def effects(self, *ops):
        return [effect for effect in all_effects(self.program.body) if effect.op in ops]

    def carried_types(self):
        loops = self.effects(*Group.LOOP)
        return [(arg.dtype, arg.shape) for loop in loops for _, arg, _ in carried(loop)]


@contextlib.contextmanager
def optimised(kernel, *args, passes=COMMON_PASSES):
    with blockdsl.use_backend("interpreter"):
        program = kernel.prepare(*args).program
    program = run_passes(program, passes, LAUNCH, Trace(verify=True))
    with program.graph.active():
        yield Optimised(program)


@blockdsl.kernel
def tile_loop(a, b, out, M, N, K, stride):
    pid = bl.program_id(0)
    across = bl.cdiv(N, 32)
    m = (pid // across * 32 + bl.arange(0, 32)) % M
    n = (pid % across // (M // 32) * 32 + bl.arange(0, 32)) % N
    k = bl.arange(0, 16)
    a += m[:, None] * stride + k[None, :]
    b += k[:, None] * stride + n[None, :]
    acc = bl.zeros((32, 32), bl.float32)
    for done in range(0, K, 16):
        acc += bl.dot(bl.load(a, k[None, :] < K - done), bl.load(b, k[:, None] < K - done))
        a += 16
        b += 16 * stride
    bl.store(out + m[:, None] * N + bl.arange(0, 32)[None, :], acc)


TILE_ARGS = (floats(), floats(), floats(), 32, 32, 48, 64)
