"""Writes down a launch as a recipe. Its checks are at least as strict as specialize.py's key."""

from __future__ import annotations

import functools
import itertools
import os
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from blockdsl.backends.base import Argument, Buffer
from blockdsl.backends.cpu.binary import CpuBinary
from blockdsl.frontend.captures import Capture, fingerprint
from blockdsl.frontend.function import Function
from blockdsl.ir.dtypes import DType
from blockdsl.language.constants import constexpr
from blockdsl.runtime import targets
from blockdsl.runtime.compiled import CompiledKernel
from blockdsl.runtime.options import to_grid
from blockdsl.runtime.shortcuts import layout
from blockdsl.runtime.shortcuts.layout import FAULT_WORD, FIRST_ARGUMENT_WORD, Check, Header
from blockdsl.runtime.specialize import ALIGNMENT, Call, Slot, window

_WRITEABLE = 0x400  # NPY_ARRAY_WRITEABLE
_INT64 = range(-(2**63), 2**63)


def _is_plain(value: Any) -> bool:
    """Whether a constant cannot change, and compiles as anything of its type that equals it."""
    if isinstance(value, float):
        return value != 0
    return value is None or isinstance(value, int | str | DType | Function)


class _Recipe:
    def __init__(self) -> None:
        self.steps: list[int] = []
        self.objects: list[Any] = []

    def keep(self, value: Any) -> int:
        self.objects.append(value)
        return id(value)

    def add(
        self, check: Check, *operands: int, at: int = 0, like: Any = ..., word: int = 0
    ) -> None:
        """A step on the call's argument `at`, which must have the type of `like`."""
        kind = 0 if like is ... else self.keep(type(like))
        self.steps += [check, at, kind, word, *operands, *[0] * (4 - len(operands))]

    def surroundings(self) -> None:
        """The settings that choose a route."""
        for variable in targets.CONTEXT_VARIABLES:
            self.add(Check.CONTEXT, self.keep(variable), self.keep(variable.get()))
        environment: Any = os.environ  # its own dict is the one way to read it in nanoseconds
        for key in map(environment.encodekey, targets.ENVIRONMENT_VARIABLES):
            value = self.keep(environment._data[key]) if key in environment._data else 0
            self.add(Check.ITEM, self.keep(environment._data), self.keep(key), value)

    def capture(self, capture: Capture) -> None:
        value, holder = capture.read(), capture.holder
        if value is not capture.read() or isinstance(value, list | dict | set | tuple):
            self.add(Check.ASK, self.keep(lambda _: capture.holds()))
            return
        check = Check.ITEM if type(holder) is dict else Check.ATTRIBUTE
        self.add(check, *map(self.keep, (holder, sys.intern(capture.name), value)))
        if isinstance(value, constexpr):
            self.capture(Capture(value, "value", capture.fingerprint))

    def constant(self, at: int, value: Any) -> None:
        if _is_plain(value):
            self.add(Check.EQUAL, self.keep(value), at=at, like=value)
        else:
            known = fingerprint(value)
            ask = self.keep(lambda other: fingerprint(other) == known)
            self.add(Check.ASK, ask, at=at, like=value)

    def scalar(self, at: int | None, given: Any, value: Any, slot: Slot, word: int) -> bool:
        floating = slot.dtype.is_floating()
        if at is None or isinstance(given, bool):
            bits = struct.unpack("q", struct.pack("d", value))[0] if floating else int(value)
            self.add(Check.FILL, bits, word=word)
            if at is not None:
                self.constant(at, given)
        elif floating:
            self.add(Check.FLOAT, at=at, like=given, word=word)
        elif isinstance(given, int | np.integer) and value in _INT64 and not slot.dtype.is_bool():
            limits = slot.dtype.min, min(slot.dtype.max, _INT64[-1])
            self.add(Check.INT, layout.int_class(value), *limits, at=at, like=given, word=word)
        else:
            return False
        return True

    def array(self, at: int | None, given: Any, buffer: Buffer, written: bool, word: int) -> bool:
        torch = sys.modules.get("torch")
        if isinstance(given, np.ndarray):
            check, detail = Check.NUMPY, _WRITEABLE * written
        elif torch is not None and isinstance(given, torch.Tensor):
            check, detail = Check.TORCH, self.keep(given.device)
        else:
            return False
        alignment = buffer.dtype.itemsize - 1, buffer.address % ALIGNMENT == 0
        operands = self.keep(given.dtype), detail, *alignment
        self.add(check, *operands, at=at or 0, like=given, word=word)
        return at is not None


def record(
    call: Call,
    compiled: CompiledKernel,
    route: targets.Route,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[Any, ...] | None:
    """The recipe for a launch; None if it has nested arguments, or arrays of another library."""
    names = [param.name for param in call.params]
    declared = call.function.signature.parameters.values()
    if len(args) > len(names) or any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in declared):
        return None
    given = dict(zip(names, args)) | kwargs
    places = {name: at for at, name in enumerate(given, 1)}
    defaults = {param.name: param.default for param in call.params if param.name not in given}
    if not set(call.names) <= set(names):
        return None
    recipe, word = _Recipe(), FIRST_ARGUMENT_WORD
    arrays: dict[int, tuple[int, int, int]] = {}
    for name in given.keys() - call.names:
        recipe.constant(places[name], given[name])
    for position, (name, value, slot) in enumerate(zip(call.names, call.values, call.slots)):
        at, original = places.get(name), given.get(name)
        if isinstance(value, Buffer):
            fits = recipe.array(at, original, value, position in compiled.written_positions, word)
            arrays[word] = value.address, value.low, value.high
        else:
            fits = recipe.scalar(at, original, value, slot, word)
        word += 3 if isinstance(value, Buffer) else 1
        if not fits or word > layout.MAX_WORDS:
            return None
    for a, b in itertools.combinations(arrays, 2):
        recipe.add(Check.PAIR, a, b, layout.relation(arrays[a], arrays[b]))
    recipe.surroundings()
    for capture in compiled.captures.found.values():
        recipe.capture(capture)
    binary = compiled.binary
    header = {
        Header.POSITIONAL: 1 + len(args),
        Header.KEYWORDS: recipe.keep(tuple(kwargs)) if kwargs else 0,
        Header.STEPS: len(recipe.steps) // len(layout.Step),
        Header.WORDS: word,
        Header.RESULT: recipe.keep(compiled),
        Header.GRID: recipe.keep(functools.partial(_resolve_grid, names, defaults)),
        Header.LAUNCH: binary.pool.address if isinstance(binary, CpuBinary) else 0,
        Header.DESCRIPTOR: binary.descriptor if isinstance(binary, CpuBinary) else 0,
        Header.FINISH: recipe.keep(_finisher(call, compiled, route)),
    }
    words = [value % 2**64 for value in (*map(header.__getitem__, Header), *recipe.steps)]
    return struct.pack(f"{len(words)}Q", *words), *recipe.objects


def _resolve_grid(
    names: Sequence[str], defaults: dict[str, Any], grid: Any, /, *args: Any, **kwargs: Any
) -> tuple[int, int, int]:
    if callable(grid):
        kwargs.update(zip(names, args))
        grid = grid(defaults | kwargs)
    return to_grid(grid)


def _finisher(
    call: Call, compiled: CompiledKernel, route: targets.Route
) -> Callable[[bytes], bool]:
    """What turns a launch's words back into arguments. It keeps no array alive."""
    codes = {"pointer": "QQQ", "float": "d", "signed": "q", "bool": "?7x"}
    layout_of = "".join(codes.get(slot.dtype.kind, "Q") for slot in call.slots)
    unpack = struct.Struct(f"={FIRST_ARGUMENT_WORD}Q{layout_of}").unpack
    models = [x._replace(owner=None) if isinstance(x, Buffer) else None for x in call.values]
    windows = {at: window(x, route.target) for at, x in call.buffers.items()}
    binary = compiled.binary

    def finish(packed: bytes) -> bool:
        words = unpack(packed)
        grid, rest = (words[0], words[1], words[2]), words[FIRST_ARGUMENT_WORD:]
        if isinstance(binary, CpuBinary):
            raise binary.fault(words[FAULT_WORD:FIRST_ARGUMENT_WORD], grid, rest)
        take = iter(rest).__next__
        values: list[Argument] = []
        for at, model in enumerate(models):
            if model is None:
                values.append(take())
                continue
            written = at in compiled.written_positions
            buffer = Buffer(take(), model.dtype, take(), take(), model.device, written, None)
            if windows[at] is not None and windows[at] != window(buffer, route.target):
                return False
            values.append(buffer)
        route.launch(binary, grid, values)
        return True

    return finish
