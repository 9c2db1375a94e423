"""`run_amdgpu`: decodes a kernel's LLVM IR, binds a launch's arguments, and runs the grid."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from blockdsl.sim.amdgpu.chips import CHIPS, Chip
from blockdsl.sim.amdgpu.control import KernelDecoder
from blockdsl.sim.amdgpu.syntax import Module
from blockdsl.sim.arguments import Pointer, named_pointer, parameter_bytes, three_axes
from blockdsl.sim.batch import Batch, Kernel
from blockdsl.sim.counters import Counters
from blockdsl.sim.lanes import Array, Triple
from blockdsl.sim.launch import launch
from blockdsl.sim.memory import GlobalMemory

MAX_THREADS = 1024


def run_amdgpu(
    llir: str,
    args: Sequence[object],
    *,
    target: str,
    grid: int | Sequence[int],
    threads: int | Sequence[int],
    shared_bytes: int = 0,
    checked: bool = True,
    races: bool = False,
) -> Counters:
    """Run a kernel on host memory, in place. Anything that a GPU might get wrong is a KernelFault.

    `target` is a chip, such as "gfx942". An argument is a NumPy array, a `Pointer`, None (a null
    pointer), a number, or the parameter's bytes. `shared_bytes` is the dynamic LDS. With
    `checked=False`, an address outside every argument is used as it is. `races=True` also faults on
    a race in global memory, within a work-group or between two.
    """
    if target not in CHIPS:
        raise ValueError(f"{target!r} is no AMD chip; the simulator has {', '.join(CHIPS)}")
    chip = CHIPS[target]
    decoded = _decode(llir, chip)
    blocks, shape = three_axes(grid, "grid"), three_axes(threads, "threads")
    lds_bytes = decoded.static_bytes + shared_bytes
    _check_launch(decoded, blocks, shape, lds_bytes)
    values, origins = _bind(decoded, args)
    memory = GlobalMemory(list(origins.values()), checked, races)
    kernel = Kernel(decoded.program, decoded.plan, chip.wave_size, 0, lds_bytes, 0)

    def prepare(batch: Batch) -> None:
        registers = batch.registers
        inputs = {slot: compute(batch.geometry) for slot, compute in decoded.inputs.items()}
        for slot, value in (values | inputs).items():
            registers.values[slot] = value.astype(registers.values[slot].dtype)
            registers.undefined[slot] = None
        registers.origins.update(origins)

    return launch(kernel, blocks, shape, memory, prepare)


@lru_cache(maxsize=64)
def _decode(llir: str, chip: Chip) -> KernelDecoder:
    return KernelDecoder(Module(llir), chip)


def _check_launch(decoded: KernelDecoder, grid: Triple, shape: Triple, lds_bytes: int) -> None:
    chip, threads = decoded.chip, math.prod(shape)
    stated = re.search(r'"amdgpu-flat-work-group-size"="(\d+),(\d+)"', decoded.attributes)
    fewest, most = map(int, stated.groups()) if stated else (1, MAX_THREADS)
    most = min(most, MAX_THREADS)
    if not fewest <= threads <= most:
        raise ValueError(
            f"this kernel's work-groups have {fewest} to {most} threads, not {threads}"
        )
    if any(groups * size >> 32 for groups, size in zip(grid, shape)):
        raise ValueError(f"the grid {grid} has 2**32 threads or more along an axis")
    if not decoded.static_bytes <= lds_bytes <= chip.lds_bytes:
        raise ValueError(f"{chip.name} has up to {chip.lds_bytes} bytes of LDS, not {lds_bytes}")


def _bind(
    decoded: KernelDecoder, args: Sequence[object]
) -> tuple[dict[int, Array], dict[int, Pointer]]:
    """Return the value of each parameter's register, and the origins of the pointers."""
    if len(args) != len(decoded.params):
        raise TypeError(f"the kernel takes {len(decoded.params)} arguments, not {len(args)}")
    values, origins = {}, {}
    for (name, param), arg in zip(decoded.params.items(), args):
        (scalar,), (slot,) = param
        if pointer := named_pointer(arg, name):
            origins[slot] = arg = pointer
        size, is_float = scalar.dtype.itemsize, scalar.kind == "float"
        data = parameter_bytes(arg, size, is_float, f"parameter {name}")
        values[slot] = np.frombuffer(data, f"u{size}")
    return values, origins
