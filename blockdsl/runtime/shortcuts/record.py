"""Writes down a launch as a recipe. Its checks are at least as strict as specialize.py's key."""

from __future__ import annotations

import functools
import itertools
import struct
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from blockdsl.backends.base import Argument, Buffer
from blockdsl.backends.cpu.abi import argument_format, first_words
from blockdsl.backends.cpu.binary import CpuBinary
from blockdsl.frontend.captures import Capture
from blockdsl.frontend.fingerprints import can_change, fingerprint
from blockdsl.frontend.function import Function
from blockdsl.ir.dtypes import DType
from blockdsl.language.composite import leaves, members
from blockdsl.language.constants import constexpr
from blockdsl.runtime import targets
from blockdsl.runtime.compiled import CompiledKernel
from blockdsl.runtime.options import OPTION_NAMES
from blockdsl.runtime.shortcuts import layout
from blockdsl.runtime.shortcuts.layout import FAULT_WORD, FIRST_ARGUMENT_WORD, Check, Header
from blockdsl.runtime.specialize import ALIGNMENT, Call, window

_WRITEABLE = 0x400  # NPY_ARRAY_WRITEABLE
_INT64 = range(-(2**63), 2**63)


def _is_plain(value: Any) -> bool:
    """Whether a constant cannot change, and compiles as anything of its type that equals it."""
    if isinstance(value, float):
        return value != 0
    return value is None or isinstance(value, int | str | DType | Function)


class _NoRecipe(Exception):
    """An argument is of a kind that the dispatcher cannot read."""


class _Recipe:
    """A recipe while it is being written. A method's `at` is a position among the objects."""

    def __init__(self, call: Call, written: Collection[int], arguments: int) -> None:
        self.call, self.written = call, written
        self.steps: list[int] = []
        self.kept: list[Any] = []
        self.objects = arguments
        self.words = [FIRST_ARGUMENT_WORD + w for w in first_words(s.dtype for s in call.slots)]

    def keep(self, value: Any) -> int:
        """The address of an object, which now lives as long as the recipe."""
        self.kept.append(value)
        return id(value)

    def add(
        self, check: Check, *operands: int, at: int = 0, like: Any = ..., word: int = 0
    ) -> None:
        """A step on the object `at`, which must have the type of `like`."""
        kind = 0 if like is ... else self.keep(type(like))
        self.steps += [check, at, kind, word, *operands, *[0] * (4 - len(operands))]

    def surroundings(self) -> None:
        """The settings that choose a route."""
        for variable in targets.CONTEXT_VARIABLES:
            self.add(Check.CONTEXT, self.keep(variable), self.keep(variable.get()))
        environment = targets.ENVIRONMENT
        for key in targets.ENVIRONMENT_KEYS.values():
            value = self.keep(environment[key]) if key in environment else 0
            self.add(Check.ITEM, self.keep(environment), self.keep(key), value)

    def capture(self, capture: Capture) -> None:
        """A value that the compilation read from outside its arguments."""
        value, holder = capture.read(), capture.holder
        if isinstance(value, constexpr):
            self.capture(Capture(value, "value", capture.fingerprint))
        elif not capture.holds_by_identity():
            self.add(Check.ASK, self.keep(lambda _: capture.holds()))
            return
        check = Check.ITEM if type(holder) is dict else Check.ATTRIBUTE
        name = sys.intern(capture.name) if type(capture.name) is str else capture.name
        found = 0 if check is Check.ITEM and name not in holder else self.keep(value)
        self.add(check, self.keep(holder), self.keep(name), found)

    def argument(self, at: int, given: Any, template: Any) -> None:
        """`template` is what specialize.py made of `given`."""
        if hasattr(type(given), "kernel_argument"):
            if given.kernel_argument is not given.kernel_argument:
                raise _NoRecipe  # nothing would keep it alive
            place, self.objects = self.objects, self.objects + 1
            self.add(Check.FIELD, self.keep("kernel_argument"), place, at=at, like=given)
            self.argument(place, given.kernel_argument, template)
        elif isinstance(template, int):
            add = self.array if template in self.call.buffers else self.scalar
            add(at, given, template)
        elif isinstance(template, constexpr):
            self.constant(at, given)
        else:
            for part in zip(self.parts(at, given), members(given) or (), members(template) or ()):
                self.argument(*part)

    def parts(self, at: int, whole: Any) -> range:
        """Make objects of the members of a tuple, or of the attributes of a record."""
        first = self.objects
        self.objects += len(whole if isinstance(whole, tuple) else vars(whole))
        if isinstance(whole, tuple):
            self.add(Check.MEMBERS, len(whole), first, at=at, like=whole)
        else:
            for place, name in enumerate(vars(whole), first):
                self.add(Check.FIELD, self.keep(name), place, at=at, like=whole)
        return range(first, self.objects)

    def constant(self, at: int, value: Any) -> None:
        if _is_plain(value):
            self.add(Check.EQUAL, self.keep(value), at=at, like=value)
        elif isinstance(value, tuple | constexpr):
            inside = value if isinstance(value, tuple) else vars(value).values()
            for part in zip(self.parts(at, value), inside):
                self.constant(*part)
        else:
            known, fixed = fingerprint(value), None if can_change(value) else value
            ask = self.keep(lambda other: other is fixed or fingerprint(other) == known)
            self.add(Check.ASK, ask, at=at, like=value)

    def fill(self, template: Any) -> None:
        """Values that are the same in each launch that the recipe fits, such as defaults."""
        for position in (leaf for leaf in leaves(template) if isinstance(leaf, int)):
            value = self.call.values[position]
            if isinstance(value, Buffer):
                raise _NoRecipe
            packed = struct.pack(argument_format([self.call.slots[position].dtype]), value)
            self.add(Check.FILL, int.from_bytes(packed, sys.byteorder), word=self.words[position])

    def scalar(self, at: int, given: Any, position: int) -> None:
        dtype, word = self.call.slots[position].dtype, self.words[position]
        if isinstance(given, bool):
            self.constant(at, given)
            self.fill(position)
        elif dtype.is_floating():
            self.add(Check.FLOAT, at=at, like=given, word=word)
        elif isinstance(given, int | np.integer) and int(given) in _INT64 and not dtype.is_bool():
            limits = dtype.min, min(dtype.max, _INT64[-1])
            self.add(Check.INT, layout.int_class(int(given)), *limits, at=at, like=given, word=word)
        else:
            raise _NoRecipe

    def array(self, at: int, given: Any, position: int) -> None:
        torch, buffer = sys.modules.get("torch"), self.call.buffers[position]
        if isinstance(given, np.ndarray):
            check, detail = Check.NUMPY, _WRITEABLE * (position in self.written)
        elif torch is not None and isinstance(given, torch.Tensor) and buffer.address:
            check, detail = Check.TORCH, self.keep(given.device)
        else:
            raise _NoRecipe
        alignment = buffer.dtype.itemsize - 1, buffer.address % ALIGNMENT == 0
        operands = self.keep(given.dtype), detail, *alignment
        self.add(check, *operands, at=at, like=given, word=self.words[position])

    def overlaps(self) -> None:
        """How each two arrays lie. It comes after the steps that write their words."""
        spans = {self.words[at]: (x.address, x.low, x.high) for at, x in self.call.buffers.items()}
        for a, b in itertools.combinations(spans, 2):
            self.add(Check.PAIR, a, b, layout.relation(spans[a], spans[b]))


def record(
    call: Call,
    compiled: CompiledKernel,
    route: targets.Route,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[Any, ...] | None:
    """The recipe for a launch, or None if it has arrays of another library or is too large."""
    names = [param.name for param in call.params]
    declared = call.function.signature.parameters.values()
    if any(param.kind in (param.VAR_POSITIONAL, param.VAR_KEYWORD) for param in declared):
        return None
    given, templates = dict(zip(names, args)) | kwargs, dict(zip(names, call.templates))
    defaults = {param.name: param.default for param in call.params if param.name not in given}
    recipe = _Recipe(call, compiled.written_positions, 1 + len(given))
    try:
        for at, (name, value) in enumerate(given.items(), 1):
            recipe.argument(at, value, templates.get(name, constexpr(None)))
            if name in OPTION_NAMES and name in kwargs and isinstance(templates.get(name), int):
                recipe.constant(at, value)  # it is an option too, and the code depends on that
        recipe.fill(tuple(templates[name] for name in defaults))
    except _NoRecipe:
        return None
    if recipe.words[-1] > layout.MAX_WORDS or recipe.objects > layout.MAX_OBJECTS:
        return None
    recipe.overlaps()
    recipe.surroundings()
    for capture in compiled.captures.found.values():
        recipe.capture(capture)
    for name, value in defaults.items():
        if can_change(value):
            recipe.capture(Capture(defaults, name, fingerprint(value)))
    binary = compiled.binary
    header = {
        Header.POSITIONAL: 1 + len(args),
        Header.KEYWORDS: recipe.keep(tuple(kwargs)) if kwargs else 0,
        Header.OBJECTS: 1 + len(given),
        Header.STEPS: len(recipe.steps) // len(layout.Step),
        Header.WORDS: recipe.words[-1],
        Header.RESULT: recipe.keep(compiled),
        Header.GRID: recipe.keep(functools.partial(_resolve_grid, names, defaults)),
        Header.LAUNCH: binary.pool.address if isinstance(binary, CpuBinary) else 0,
        Header.DESCRIPTOR: binary.descriptor if isinstance(binary, CpuBinary) else 0,
        Header.FINISH: recipe.keep(_finisher(call, compiled, route)),
    }
    words = [value % 2**64 for value in (*map(header.__getitem__, Header), *recipe.steps)]
    return struct.pack(f"{len(words)}Q", *words), *recipe.kept


def _resolve_grid(
    names: Sequence[str], defaults: dict[str, Any], grid: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """`Header.GRID`, once it has its first two arguments."""
    if callable(grid):
        kwargs.update(zip(names, args))
        return grid(defaults | kwargs)
    return grid


def _finisher(
    call: Call, compiled: CompiledKernel, route: targets.Route
) -> Callable[[bytes], bool]:
    """What turns a launch's words back into arguments. It keeps no array alive."""
    arguments = argument_format(slot.dtype for slot in call.slots)
    unpack = struct.Struct(f"{FIRST_ARGUMENT_WORD}Q{arguments}").unpack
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
