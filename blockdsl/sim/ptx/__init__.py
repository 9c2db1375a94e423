"""The PTX instruction set. Importing a module adds its instructions to the decoder."""

from blockdsl.sim.ptx import (
    access,
    atomics,
    bits,
    calls,
    compare,
    control,
    convert,
    copies,
    floating,
    integer,
    maps,
    matrix,
    mbarrier,
    tensor,
    warp,
    wgmma,
)

__all__ = [
    "access",
    "atomics",
    "bits",
    "calls",
    "compare",
    "control",
    "convert",
    "copies",
    "floating",
    "integer",
    "maps",
    "matrix",
    "mbarrier",
    "tensor",
    "warp",
    "wgmma",
]
