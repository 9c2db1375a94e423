"""A launch of Triton's code in the simulator, which can be run again from the same memory."""

import dataclasses
import math
from typing import Any

import numpy as np
from triton.tools.tensor_descriptor import TensorDescriptor

from benchmarks.triton_build import Built
from blockdsl.sim import TensorMap, run_amdgpu, run_ptx


def _owner(array):
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _aligned_zeros(size):
    padded = np.zeros(size + 128, np.uint8)
    return padded[-padded.ctypes.data % 128 :]


def _descriptor_arguments(described, layout):
    array = described.base.array
    tensor_map = TensorMap(
        array,
        array.dtype.name,
        dims=tuple(described.shape[::-1]),
        strides=tuple(step * array.itemsize for step in described.strides[-2::-1]),
        box=tuple(layout["block_size"][::-1]),
        swizzle=(0, 32, 64, 128)[layout["swizzle"]],
    )
    return [tensor_map, *described.shape, *described.strides]


@dataclasses.dataclass
class Launch:
    built: Built
    target: str
    grid: tuple[int, ...]
    code: str = dataclasses.field(init=False)
    saved: list[Any] = dataclasses.field(init=False)

    def __post_init__(self):
        self.code = self.built.asm["ptx" if self.is_nvidia else "llir"]
        arrays = [x.base.array if isinstance(x, TensorDescriptor) else x for x in self.built.args]
        owners = [_owner(x) for x in arrays if isinstance(x, np.ndarray)]
        self.saved = [(owner, owner.copy()) for owner in owners]

    @property
    def is_nvidia(self):
        return self.target.startswith("sm_")

    @property
    def warp_size(self):
        return self.built.threads // self.built.metadata.num_warps

    def run(self, code=None):
        """Restore the arguments' memory, and run Triton's code, or `code` in its place."""
        for owner, contents in self.saved:
            owner[...] = contents
        built, code = self.built, code or self.code
        shape = {"grid": self.grid, "threads": built.threads, "shared_bytes": built.shared_bytes}
        if not self.is_nvidia:
            args = [*built.args, None, None]
            return run_amdgpu(code, args, target=self.target, races=True, **shape)
        args, layouts = [], iter(built.metadata.tensordesc_meta or ())
        for arg in built.args:
            described = isinstance(arg, TensorDescriptor)
            args += _descriptor_arguments(arg, next(layouts)) if described else [arg]
        scratch = _aligned_zeros(built.metadata.global_scratch_size * math.prod(self.grid))
        return run_ptx(code, [*args, scratch, None], races=True, **shape)
