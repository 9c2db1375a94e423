"""`run_ptx`: decodes a kernel once, binds a launch's arguments to it, and runs the grid."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from blockdsl.errors import KernelFault
from blockdsl.sim.arguments import Pointer, named_pointer, parameter_bytes, three_axes
from blockdsl.sim.batch import Batch, Kernel
from blockdsl.sim.counters import Counters
from blockdsl.sim.lanes import Array, Triple
from blockdsl.sim.launch import launch
from blockdsl.sim.memory import GlobalMemory
from blockdsl.sim.ptx.builder import SHARED_BASE, Builder
from blockdsl.sim.ptx.datatypes import U64, Type
from blockdsl.sim.ptx.parse import Function, Variable, parse
from blockdsl.sim.ptx.special import SPECIAL, WARP_SIZE
from blockdsl.sim.tensormap import TensorMap

MAX_GRID = (2**31 - 1, 65535, 65535)
ALIGNMENT = 256  # of variables
MAX_THREADS = 1024
MAX_SHARED_BYTES = 227 * 1024


def run_ptx(
    ptx: str,
    args: Sequence[object],
    *,
    grid: int | Sequence[int],
    threads: int | Sequence[int],
    shared_bytes: int = 0,
    checked: bool = True,
    races: bool = False,
    entry: str | None = None,
) -> Counters:
    """Run a kernel on host memory, in place. Anything that a GPU might get wrong is a KernelFault.

    An argument is a NumPy array, a `Pointer`, None (a null pointer), a number, a `TensorMap`, or
    the parameter's bytes. `shared_bytes` is the dynamic shared memory. With `checked=False`, an
    address outside every argument is used as it is. `races=True` also faults on a race in global
    memory, within a block or between two. `entry` names the kernel, if the text has several.
    """
    decoded = _decode(ptx, entry)
    blocks, shape = three_axes(grid, "grid"), three_axes(threads, "threads")
    shared_size = decoded.dynamic_offset + shared_bytes
    _check_launch(decoded.entry, blocks, shape, shared_size)
    bound = _Binding(decoded, args)
    kernel = Kernel(
        decoded.program, decoded.plan, WARP_SIZE, SHARED_BASE, shared_size, decoded.local_bytes
    )

    def prepare(batch: Batch) -> None:
        registers = batch.registers
        for slot, value in bound.values.items():
            registers.values[slot] = value
        registers.origins.update(bound.origins)
        for (name, type), slot in decoded.specials.items():
            registers.values[slot] = np.atleast_1d(SPECIAL[name](batch.geometry)).astype(type.bits)
        for set_up in decoded.at_start:
            set_up(batch)

    return launch(kernel, blocks, shape, GlobalMemory(bound.pointers, checked, races), prepare)


@lru_cache(maxsize=64)
def _decode(ptx: str, name: str | None) -> Builder:
    functions = parse(ptx)
    entries = [function for function in functions if function.is_entry]
    chosen = [function for function in entries if name in (None, function.name)]
    if len(chosen) != 1:
        names = ", ".join(function.name for function in entries) or "none"
        raise KernelFault(f"`entry` must pick one of the PTX's kernels, which are: {names}")
    with np.errstate(all="ignore"):
        return Builder(chosen[0], functions)


def _check_launch(entry: Function, grid: Triple, shape: Triple, shared_size: int) -> None:
    if any(size > limit for size, limit in zip(grid, MAX_GRID)):
        raise ValueError(f"the grid {grid} is larger than a GPU's largest, {MAX_GRID}")
    if not 1 <= math.prod(shape) <= MAX_THREADS:
        raise ValueError(f"a block has 1 to {MAX_THREADS} threads, not {math.prod(shape)}")
    if not 0 <= shared_size <= MAX_SHARED_BYTES:
        raise ValueError(f"a block has up to {MAX_SHARED_BYTES} shared bytes, not {shared_size}")
    for sizes in re.findall(r"\.reqnctapercluster\s+([\d,\s]+)", entry.directives):
        if any(int(size) != 1 for size in sizes.split(",")):
            raise KernelFault(f"`{entry.name}` needs clusters, which the simulator does not have")
    for directive, sizes in re.findall(r"\.(reqntid|maxntid)\s+([\d,\s]+)", entry.directives):
        stated = three_axes([int(size) for size in sizes.split(",")], directive)
        if shape != stated if directive == "reqntid" else math.prod(shape) > math.prod(stated):
            raise ValueError(f"`{entry.name}` has .{directive} {stated}, but threads is {shape}")


class _Binding:
    """The memory of a launch's parameters and variables, and the registers that they fill."""

    def __init__(self, decoded: Builder, args: Sequence[object]) -> None:
        entry = decoded.entry
        if len(args) != len(entry.parameters):
            raise TypeError(
                f"`{entry.name}` takes {len(entry.parameters)} arguments, not {len(args)}"
            )
        self.pointers: list[Pointer] = []
        self.values: dict[int, Array] = {}
        self.origins: dict[int, Pointer] = {}
        self._buffers: list[Array] = []
        self._contents: dict[Variable, bytes] = {}
        passed = {
            variable: self._pass(variable, arg) for variable, arg in zip(entry.parameters, args)
        }
        bank = bytearray(decoded.bank_bytes)
        for variable, offset in decoded.bank_offsets.items():
            contents = self._contents.get(variable, variable.initial)
            bank[offset : offset + len(contents)] = contents
        origin: Pointer | None = self._allocate("parameters and constants", bytes(bank), False)
        self._fill(decoded.bank_start, self.pointers[-1].address, U64, origin)
        for (variable, offset, type, is_address), slot in decoded.inputs.items():
            origin = None
            if variable.space == "shared":
                number = SHARED_BASE + decoded.dynamic_offset + offset
            elif is_address:
                if passed.get(variable) is None:
                    contents = variable.initial.ljust(variable.size, b"\0")
                    passed[variable] = self._allocate(variable.name, contents, True)
                origin = passed[variable]
                assert origin is not None
                number = origin.address + offset
            else:
                origin = passed[variable]
                number = int.from_bytes(self._contents[variable][offset:][: type.size], "little")
            self._fill(slot, number, type, origin)

    def _fill(self, slot: int, number: int, type: Type, origin: Pointer | None) -> None:
        self.values[slot] = np.array([number], np.uint64).astype(type.bits)
        if origin and type.size == 8:
            self.origins[slot] = origin

    def _pass(self, variable: Variable, arg: object) -> Pointer | None:
        """Encode an argument. Return it as a `Pointer` if it is one, and otherwise None."""
        pointer = named_pointer(arg.pointer if isinstance(arg, TensorMap) else arg, variable.name)
        if pointer:
            self.pointers.append(pointer)
        value = arg.encode() if isinstance(arg, TensorMap) else pointer or arg
        is_float = variable.type.format is not None
        what = f"parameter `{variable.name}`"
        self._contents[variable] = parameter_bytes(value, variable.size, is_float, what)
        return value if isinstance(value, Pointer) else None

    def _allocate(self, name: str, contents: bytes, writable: bool) -> Pointer:
        padded = np.zeros(len(contents) + ALIGNMENT, np.uint8)
        skip = -padded.ctypes.data % ALIGNMENT
        padded[skip : skip + len(contents)] = np.frombuffer(contents, np.uint8)
        low = padded.ctypes.data + skip
        self._buffers.append(padded)
        self.pointers.append(Pointer(low, low, low + len(contents), name, 1, writable))
        return self.pointers[-1]
