"""PTX on the simulator's core. Importing a family's module adds its instructions to the decoder."""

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
