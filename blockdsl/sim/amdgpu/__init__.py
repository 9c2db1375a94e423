"""The AMDGPU LLVM IR instruction set. Importing a module adds its instructions to the decoder."""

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
