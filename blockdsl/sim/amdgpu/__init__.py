"""AMDGPU LLVM IR on the simulator's core. Importing a module adds its instructions to a table."""

from blockdsl.sim.amdgpu import (
    accesses,
    fences,
    float8,
    identity,
    integers,
    matrix,
    reals,
    vectors,
    waves,
)

__all__ = [
    "accesses",
    "fences",
    "float8",
    "identity",
    "integers",
    "matrix",
    "reals",
    "vectors",
    "waves",
]
