"""The PTX instruction set. Importing a module adds its instructions to the decoder."""

from blockdsl.sim.ptx import (
    atomics,
    bits,
    calls,
    compare,
    control,
    convert,
    cp_async,
    floating,
    integer,
    load_store,
    mbarrier,
    mma,
    tensormap,
    tma,
    warp,
    wgmma,
)

__all__ = [
    "atomics",
    "bits",
    "calls",
    "compare",
    "control",
    "convert",
    "cp_async",
    "floating",
    "integer",
    "load_store",
    "mbarrier",
    "mma",
    "tensormap",
    "tma",
    "warp",
    "wgmma",
]
