"""PTX's read-only special registers (`%tid`, `%ctaid`, ...), as functions of the thread."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from blockdsl.sim.lanes import Array, Geometry, coordinates

WARP_SIZE = 32
MULTIPROCESSORS = 132  # an H100's


_VECTORS: dict[str, Callable[[Geometry], tuple[Array | int, ...]]] = {
    "%tid": lambda g: coordinates(g.thread, g.shape),
    "%ntid": lambda g: g.shape,
    "%ctaid": lambda g: coordinates(g.program, g.grid),
    "%nctaid": lambda g: g.grid,
    # A cluster is always one block.
    "%clusterid": lambda g: coordinates(g.program, g.grid),
    "%nclusterid": lambda g: g.grid,
    "%cluster_ctaid": lambda g: (0, 0, 0),
    "%cluster_nctaid": lambda g: (1, 1, 1),
}


def _component(name: str, axis: int, geometry: Geometry) -> Array | int:
    return _VECTORS[name](geometry)[axis]


SPECIAL: dict[str, Callable[[Geometry], Array | int]] = {
    **{
        f"{name}.{letter}": partial(_component, name, axis)
        for name in _VECTORS
        for axis, letter in enumerate("xyz")
    },
    "WARP_SZ": lambda g: WARP_SIZE,
    "%laneid": lambda g: g.lane,
    "%warpid": lambda g: g.warp,
    "%nwarpid": lambda g: 64,
    "%smid": lambda g: g.program % MULTIPROCESSORS,
    "%nsmid": lambda g: MULTIPROCESSORS,
    "%cluster_ctarank": lambda g: 0,
    "%cluster_nctarank": lambda g: 1,
    "%lanemask_eq": lambda g: 1 << g.lane,
    "%lanemask_lt": lambda g: (1 << g.lane) - 1,
    "%lanemask_le": lambda g: (2 << g.lane) - 1,
    "%lanemask_ge": lambda g: -(1 << g.lane),
    "%lanemask_gt": lambda g: -(2 << g.lane),
}
