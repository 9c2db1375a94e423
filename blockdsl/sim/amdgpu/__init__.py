"""The AMDGPU LLVM IR instruction set. Importing a module adds its instructions to the decoder."""

from blockdsl.sim.amdgpu import (
    accesses,
    cross_lane,
    dispatch,
    fences,
    float8,
    floating,
    integers,
    matrix,
    vectors,
)

__all__ = [
    "accesses",
    "cross_lane",
    "dispatch",
    "fences",
    "float8",
    "floating",
    "integers",
    "matrix",
    "vectors",
]
