"""The workloads at their GPU sizes, on arrays of zeros that take no memory."""

import mmap
from typing import Any
from unittest import mock

import numpy as np

AMD_STAGES = 2  # three stages of these tiles do not fit in 64 KiB
SIMULATED_DEPTH = 256  # of `matmul`; it specialises as 8192 does


def zeros(shape: Any, dtype: Any) -> np.ndarray:
    """Return an array that is aligned as a GPU's are. Its pages take no memory until touched."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype).reshape(shape)


def hollow_case(module: Any, name: str, target: str) -> Any:
    """Return a case of `module`, which is `cases` or Triton's copy of it."""
    with mock.patch.multiple(module, noise=zeros, poison=zeros):
        case = module.GPU[name]()
    if name == "scatter_add":
        case.args = (*case.args[:2], zeros(case.out.shape, case.out.dtype), case.args[3])
    if name == "matmul":
        case.args = (*case.args[:5], SIMULATED_DEPTH, *case.args[6:])
    if target.startswith("gfx") and "num_stages" in case.meta:
        case.meta["num_stages"] = AMD_STAGES
    return case
