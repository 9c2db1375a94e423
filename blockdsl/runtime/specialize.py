"""From a launch's arguments to what the code is specialised on, and the values left to pass.

Code depends on each argument's type, on whether an integer is 1, on whether an integer or an
address is a multiple of 16, and on which arrays overlap. None of that changes what a kernel means.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from blockdsl.backends.base import HOST, Argument, Buffer, Device
from blockdsl.errors import DeviceError
from blockdsl.frontend.fingerprints import fingerprint
from blockdsl.frontend.function import Function
from blockdsl.ir import dtypes
from blockdsl.ir.dtypes import DType, PointerType, to_dtype
from blockdsl.ir.ops import Op, Param
from blockdsl.ir.rewrite import substitute
from blockdsl.ir.uop import Program, Type, UOp
from blockdsl.language.composite import members, with_members
from blockdsl.language.constants import constexpr, constexpr_function, unwrap
from blockdsl.language.tensors import tensor
from blockdsl.runtime.arrays import to_buffer
from blockdsl.runtime.buffers import ANYWHERE, UNBOUNDED
from blockdsl.runtime.targets import DRIVERS, gpu_driver

ALIGNMENT = 16
LARGE_ELEMENTS = 1 << 30  # an allocation of so many gets code with 64-bit offsets
_CONSTANT_TYPES = constexpr, str, DType, Function, FunctionType, constexpr_function
_GIB = 1 << 30
_WINDOW_MARGIN = 64  # bytes: a buffer instruction's range ends just short of 2 GiB


class Parameter(NamedTuple):
    """One parameter of a kernel's `def`."""

    num: int
    name: str
    default: Any  # `inspect.Parameter.empty` if it has none
    is_constexpr: bool
    dtype: DType | None  # what an annotation makes of a number or an array
    do_not_specialize: bool
    do_not_specialize_on_alignment: bool


def parameters(
    function: Function, plain: Collection[int | str], unaligned: Collection[int | str]
) -> list[Parameter]:
    """`plain` and `unaligned` hold the names or positions not to specialise, or not on 16."""
    found = []
    for num, (name, declared) in enumerate(function.signature.parameters.items()):
        annotation = declared.annotation
        if isinstance(annotation, str):
            last = annotation.strip("'\"").rpartition(".")[2]
            annotation = function.fn.__globals__.get(annotation, last)
        constant = "constexpr" in str(annotation) or "constexpr" in str(declared.annotation)
        try:  # `int` promises no width, so such a parameter is typed by its value
            dtype = None if annotation in (int, "int") else to_dtype(annotation)
        except (TypeError, ValueError):
            dtype = None
        flags = (num in chosen or name in chosen for chosen in (plain, unaligned))
        found.append(Parameter(num, name, declared.default, constant, dtype, *flags))
    return found


class Slot(NamedTuple):
    """What the code knows of one run-time value."""

    dtype: DType
    divisor: int = 1
    is_one: bool = False
    is_double: bool = False


def _scalar_dtype(value: Any) -> DType:
    if isinstance(value, np.generic) and not isinstance(value, float):
        return to_dtype(value.dtype)
    if isinstance(value, bool | float):
        return dtypes.u1 if isinstance(value, bool) else dtypes.fp32
    fitting = (t for t in (dtypes.i32, dtypes.i64) if t.min <= value <= t.max)
    return next(fitting, dtypes.u64)


def _overlaps(buffers: dict[int, Buffer]) -> dict[int, int]:
    """For each position, the first one among the buffers that it overlaps, even through others.

    Shared mappings may be one memory under two addresses, so they all count as overlapping.
    """
    runs: list[list[int]] = []
    end = -1
    for position in sorted(buffers, key=lambda position: buffers[position].low):
        if buffers[position].low >= end:
            runs.append([])
        runs[-1].append(position)
        end = max(end, buffers[position].high)
    shared = [run for run in runs if any(buffers[position].shared for position in run)]
    runs = [run for run in runs if run not in shared] + [sum(shared, [])]
    return {position: min(run) for run in runs for position in run}


def _member_names(name: str, value: Any) -> list[str]:
    """What errors call the members of the tuple or record `name`."""
    if fields := getattr(value, "_fields", None) or getattr(value, "__dict__", None):
        return [f"{name}.{field}" for field in fields]
    return [f"{name}[{position}]" for position in range(len(members(value) or ()))]


def window(buffer: Buffer, target: str) -> int | None:
    """`Param.window`. Only AMD's buffer instructions, with their 32-bit offsets, gain from it."""
    if not target.startswith("gfx"):
        return None
    if buffer.address == buffer.low and buffer.high - buffer.low < 2 * _GIB - _WINDOW_MARGIN:
        return 0
    before, after = buffer.address - buffer.low, buffer.high - buffer.address
    return _GIB if before <= _GIB and after < _GIB - _WINDOW_MARGIN else None


def is_large(buffer: Buffer) -> bool:
    """`Param.large`. An allocation of unknown size counts as large."""
    return buffer.high - buffer.low >= LARGE_ELEMENTS * buffer.dtype.itemsize


def extent_bounds(buffer: Buffer, target: str) -> list[tuple[int, int, int, int]]:
    """Return the conditions under which another array may take this one's `large` and `window`.

    Each is (a, b, low, high): member a of (address, low, high), less member b, is in that range.
    """
    large, most = LARGE_ELEMENTS * buffer.dtype.itemsize, UNBOUNDED[1]
    bounds = [(2, 1, large, most) if is_large(buffer) else (2, 1, 0, large - 1)]
    if (before := window(buffer, target)) is not None:
        bounds += [(0, 1, 0, before), (2, 0, 0, 2 * _GIB - before - _WINDOW_MARGIN - 1)]
    elif target.startswith("gfx"):
        bounds.append((2, 1, _GIB - _WINDOW_MARGIN, most))
    return bounds


class Call:
    """One launch's arguments. `values` are what is passed at run time, in the order of PARAMs."""

    def __init__(self, function: Function, params: Sequence[Parameter], given: Sequence[Any]):
        self.function, self.params = function, params
        self.values: list[Argument] = []
        self.names: list[str] = []
        self.slots: list[Slot] = []
        self._shape: list[object] = []  # the constants, and how the values nest
        self.templates = [self._parameter(param, value) for param, value in zip(params, given)]
        self.buffers = {at: x for at, x in enumerate(self.values) if isinstance(x, Buffer)}

    def _parameter(self, param: Parameter, value: Any) -> Any:
        if param.is_constexpr and hasattr(value, "shape") and not isinstance(value, np.generic):
            raise self._error(TypeError, param.name, "is a constexpr, so it cannot be an array")
        if param.is_constexpr:
            return self._constant(value)
        return self._flatten(param, param.name, value)

    def _error(self, kind: type[Exception], name: str, problem: str) -> Exception:
        return kind(f"{self.function.__name__}: argument `{name}` {problem}")

    def _constant(self, value: Any) -> constexpr:
        self._shape.append(fingerprint(unwrap(value)))
        return constexpr(value)

    def _flatten(self, param: Parameter, name: str, value: Any) -> Any:
        """`value` with a position in place of each run-time leaf, and constants wrapped."""
        if isinstance(value, int | float | np.generic):
            return self._add(name, *self._scalar(param, name, value))
        if value is None or isinstance(value, _CONSTANT_TYPES):
            return self._constant(value)
        if hasattr(type(value), "kernel_argument"):  # an object may name what stands in for it
            value = value.kernel_argument
        if not isinstance(value, Buffer) and (parts := members(value)) is not None:
            self._shape.append((type(value), len(parts)))
            names = _member_names(name, value)
            return with_members(value, [self._flatten(param, *part) for part in zip(names, parts)])
        return self._add(name, *self._array(param, name, value))

    def _add(self, name: str, value: Argument, slot: Slot) -> int:
        self._shape.append(Slot)
        self.names.append(name)
        self.values.append(value)
        self.slots.append(slot)
        return len(self.slots) - 1

    def _scalar(self, param: Parameter, name: str, value: Any) -> tuple[Argument, Slot]:
        try:
            dtype = param.dtype or _scalar_dtype(value)
        except ValueError as error:
            raise self._error(TypeError, name, f"cannot be passed: {error}") from None
        if dtype.is_ptr():
            pointee = dtypes.pointee(dtype)
            return Buffer(int(value), pointee, *UNBOUNDED, ANYWHERE, True, None, True), Slot(dtype)
        if dtype.is_floating():
            return float(value), Slot(dtype, is_double=isinstance(value, float) and not param.dtype)
        if dtype is dtypes.u1:
            return bool(value), Slot(dtype)
        if not dtype.min <= value <= dtype.max or value != int(value):
            raise self._error(ValueError, name, f"is {value}, which does not fit in {dtype}")
        value = int(value)
        if param.do_not_specialize:
            return value, Slot(dtype)
        aligned = value % ALIGNMENT == 0 and not param.do_not_specialize_on_alignment
        return value, Slot(dtype, ALIGNMENT if aligned else 1, value == 1)

    def _array(self, param: Parameter, name: str, value: Any) -> tuple[Argument, Slot]:
        try:
            buffer = to_buffer(value)
        except (TypeError, ValueError, RuntimeError) as error:  # the last is PyTorch's own refusal
            if isinstance(error, DeviceError):
                raise
            raise self._error(TypeError, name, f"cannot be passed: {error}") from None
        if buffer is None:
            raise self._error(
                TypeError,
                name,
                f"is a {type(value).__name__}. A kernel takes arrays, numbers, strings, None, "
                "functions and tuples of those; anything else needs "
                "a parameter annotated `bl.constexpr`.",
            )
        if param.dtype is not None and param.dtype.is_ptr():
            buffer = buffer._replace(dtype=dtypes.pointee(param.dtype))
        size = buffer.dtype.itemsize
        if buffer.address % size:
            raise self._error(ValueError, name, f"is not aligned to its {size}-byte elements")
        plain = param.do_not_specialize or param.do_not_specialize_on_alignment
        aligned = buffer.address % ALIGNMENT == 0 and not plain
        return buffer, Slot(PointerType(buffer.dtype), ALIGNMENT if aligned else size)

    def device(self) -> Device:
        """Return the device to launch on, which is where the arrays are.

        A GPU also reaches pinned host memory and its peers' memory. Of several GPUs, the launch
        takes the thread's current one, or else the first.
        """
        places = list(
            dict.fromkeys(x.device for x in self.buffers.values() if x.device != ANYWHERE)
        )
        if len(places) <= 1:
            return places[0] if places else HOST
        gpus = [place for place in places if place.kind in DRIVERS]
        device = next((gpu for gpu in gpus if gpu_driver(gpu).is_current(gpu)), (gpus or places)[0])
        for at, buffer in self.buffers.items():
            if buffer.device not in (device, ANYWHERE) and buffer.address:
                self.values[at] = self.buffers[at] = self._reached(at, device)
        return device

    def _reached(self, at: int, device: Device) -> Buffer:
        """Return an array of another device, with the addresses that `device` has for it."""
        buffer = self.buffers[at]
        mappable = device.kind in DRIVERS and buffer.device.kind in (HOST.kind, device.kind)
        if not mappable or (address := gpu_driver(device).reach(buffer, device)) is None:
            local = next(at for at, x in self.buffers.items() if x.device == device)
            raise ValueError(
                f"{self.function.__name__}: arrays on different devices: `{self.names[local]}` is "
                f"on {device} and `{self.names[at]}` is on {buffer.device}, which it cannot reach. "
                "A GPU reaches only pinned host memory and the memory of its peers."
            )
        by = address - buffer.address
        low, high = buffer.low + by, buffer.high + by
        return buffer._replace(address=address, low=low, high=high, shared=True)

    def _aliasing(self, target: str) -> dict[int, tuple[int, int, int | None, bool]]:
        """The `overlap`, `twin`, `window` and `large` of each pointer."""
        groups, twins = _overlaps(self.buffers), dict[int, int]()
        return {
            at: (groups[at], twins.setdefault(x.address, at), window(x, target), is_large(x))
            for at, x in self.buffers.items()
        }

    def _shared(self) -> tuple[int, ...]:
        return tuple([at for at, x in self.buffers.items() if x.shared])

    def key(self, target: str) -> Hashable:
        """Equal for calls that may share code."""
        return *self._shape, *self.slots, *self._aliasing(target).values(), self._shared()

    def kernel_arguments(self, target: str) -> dict[str, Any]:
        """The arguments as the kernel sees them, with PARAMs made in the current graph."""
        aliasing = self._aliasing(target)
        shared = self._shared()
        slots, names = self.slots, self.names  # `fill` is a cycle, so it must not hold the arrays

        def fill(template: Any) -> Any:
            if isinstance(template, constexpr):
                return template.value
            if not isinstance(template, int):
                return with_members(template, map(fill, members(template) or ()))
            slot = slots[template]
            known = Param(template, names[template], slot.divisor, *aliasing.get(template, ()))
            known = known._replace(is_one=slot.is_one, is_double=slot.is_double)
            known = known._replace(shared=template in shared)
            return tensor(UOp(Op.PARAM, Type(slot.dtype), (), known))

        return {param.name: fill(t) for param, t in zip(self.params, self.templates)}

    def with_ones(self, program: Program) -> Program:
        """Use the integers that are 1: only now, so that no error depends on their value."""
        with program.graph.active():
            ones = {
                p: p.const_like(1) for p, slot in zip(program.params, self.slots) if slot.is_one
            }
            return program.with_body(substitute([program.body], ones)[0]) if ones else program
