"""Every entry of the chips' tables multiplies rightly, and is an instruction that LLVM has."""

import numpy as np
import pytest

from blockdsl.backends.amd import CHIPS
from tests.backends.amd import kernels

INSTRUCTIONS = [
    pytest.param(target, x, id=f"{target}-{x.name}-{x.operands[0]}-{x.operands[1]}")
    for target in kernels.GENERATIONS
    for x in CHIPS[target].matrix
]


@pytest.mark.parametrize(("target", "instruction"), INSTRUCTIONS)
def test_instruction(target, instruction):
    rng, (m, n, k) = np.random.default_rng(0), (instruction.m, instruction.n, instruction.k)
    # Negative values wrap in uint8, so that a wrong signedness shows.
    a, b = (
        rng.integers(-4, 5, shape).astype(kernels.numpy_type(dtype))
        for shape, dtype in zip([(m, k), (k, n)], instruction.operands)
    )
    out = np.zeros((m, n), kernels.numpy_type(instruction.accumulator))
    precision = "tf32" if instruction.tf32 else "ieee"
    asm = kernels.launch(target, kernels.dot, a, b, out, m, n, k, precision, num_warps=1)
    np.testing.assert_array_equal(out, a.astype("f8") @ b.astype("f8"))
    assert f"@llvm.amdgcn.{instruction.name}" in asm["llir"]
    assert f"v_{instruction.name[:4]}_" in asm["amdgcn"]
