"""Purity analysis: finds from its bytecode what an operation on compile-time values can read.

Operations on constants run as plain Python, which the front end cannot observe. Where an operand is
not inert, `reads_of` follows all the code that could run. If that code is pure, its result depends
only on the variables and attributes that it names. When in doubt the answer is "impure", which is
always safe: captures.py then repeats the operation at each launch.
"""

from __future__ import annotations

import builtins
import dis
import enum
import functools
import gc
import re
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from blockdsl.frontend.bytecode import nested_code
from blockdsl.frontend.inert import Inlined, active_parts, is_inert, is_own_module, is_stateless
from blockdsl.language.aggregates import Aggregate

MISSING = object()
_MAX_OBJECTS = 200  # past this, repeating an operation is quicker than checking what it reads

_LAZY_PACKAGES = ("blockdsl", "triton", "numpy", "torch")  # their `__getattr__` only imports

# These instructions import, or read names and attributes that may be missing or that the code does
# not spell out.
_IMPURE_INSTRUCTIONS = frozenset({"IMPORT_NAME", "LOAD_NAME", "PUSH_EXC_INFO", "MATCH_CLASS"})
_REFLECTIVE = frozenset({"__dict__", "__globals__", "__closure__", "__getattribute__"})
_DESCRIPTIVE = frozenset({"__class__", "__name__", "__qualname__", "__module__", "__doc__"})
# The special methods that Python may call implicitly. Those for annotating, copying and pickling
# are left out, because pure code runs them only by naming them.
_SPECIAL_METHOD = re.compile(r"__(?!annotate|replace|reduce|copy|deepcopy|[gs]etstate)\w+__")
_PLAIN_BASES = (object, tuple, int, float, str, types.SimpleNamespace)
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # a `class` statement sets only the second flag


class Read(NamedTuple):
    """An item of a dict, or an attribute of anything else, and its value."""

    holder: Any
    name: str
    value: Any


def find_variable(function: Any, name: str) -> Read:
    """Return a closure variable or global of `function`. Its value is MISSING if it is unbound."""
    free = function.__code__.co_freevars
    if name not in free:
        return Read(function.__globals__, name, function.__globals__.get(name, MISSING))
    cell = function.__closure__[free.index(name)]
    try:
        return Read(cell, "cell_contents", cell.cell_contents)
    except ValueError:
        return Read(cell, "cell_contents", MISSING)


def class_reads(kind: type, name: str) -> list[Read]:
    """Return the lookups that Python makes for a class attribute, up to the one that finds it.

    Only the user's classes count. The list is empty if none of them has the attribute.
    """
    reads = []
    for base in kind.__mro__:
        if not is_stateless(base):
            (namespace,) = gc.get_referents(vars(base))  # the real dict, which a launch can read
            reads.append(Read(namespace, name, namespace.get(name, MISSING)))
            if name in namespace:
                return reads
    return []


def reads_of(values: Iterable[Any], names: Iterable[str] = ()) -> list[Read] | None:
    """Return all that an operation on `values` can read, or None if it may be impure.

    `names` are the attributes that the operation itself reads.
    """
    try:
        return _Analysis(names).run(values)
    except (_Impure, RecursionError):
        return None


class _Impure(Exception):
    """The analysis has met something whose state it cannot list."""


@functools.lru_cache(maxsize=256)
def _names_in(code: types.CodeType) -> tuple[list[str], set[str]] | None:
    """Return the variables and attributes that code names, or None if an instruction is impure."""
    variables, attributes = set(code.co_freevars), set()
    for inner in nested_code(code):
        for op in dis.get_instructions(inner):
            is_reflective = op.opcode in dis.hasname and op.argval in _REFLECTIVE
            if op.opname in _IMPURE_INSTRUCTIONS or is_reflective:
                return None
            if op.opname == "LOAD_GLOBAL":
                variables.add(op.argval)
            elif op.opcode in dis.hasname:
                attributes.add(op.argval)
    return sorted(variables), attributes - _DESCRIPTIVE


class _Analysis:
    """Follows every object that an operation can reach.

    It does not track which object an attribute is taken from: each name in any reachable code is
    looked up on each reachable object.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._names = set(names) - _DESCRIPTIVE
        self._seen: dict[int, Any] = {}
        self._holders: list[tuple[Any, set[str]]] = []  # each with the names looked up so far
        self._reads: list[Read] = []

    def run(self, values: Iterable[Any]) -> list[Read]:
        self._follow(*values)
        while unfinished := [entry for entry in self._holders if not self._names <= entry[1]]:
            for holder, done in unfinished:
                for name in sorted(self._names - done):
                    done.add(name)
                    self._attribute(holder, name)
        return self._reads

    def _read(self, holder: Any, name: str, value: Any) -> None:
        self._reads.append(Read(holder, name, value))
        self._follow(value)
        if isinstance(value, Inlined) and id(value) not in self._seen:  # it may have attributes
            self._seen[id(value)] = value
            self._holders.append((value, set()))

    def _follow(self, *values: Any) -> None:
        for value in active_parts(values):
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                if len(self._seen) > _MAX_OBJECTS:
                    raise _Impure
                self._enter(value)

    def _enter(self, value: Any) -> None:
        if isinstance(value, types.FunctionType):
            self._function(value)
        elif type(value) in (staticmethod, classmethod):
            self._follow(value.__func__)
        elif type(value) is property:
            self._follow(value.fget)
        elif type(value) is types.ModuleType or is_own_module(value):
            package = value.__name__.partition(".")[0]
            if "__getattr__" in vars(value) and package not in _LAZY_PACKAGES:
                raise _Impure
            self._holders.append((value, set()))
        elif isinstance(value, type):
            self._class(value)
        elif type(value).__name__ not in ("_tuplegetter", "member_descriptor"):  # these are fields
            self._instance(value)

    def _function(self, function: types.FunctionType) -> None:
        if (names := _names_in(function.__code__)) is None:
            raise _Impure
        variables, attributes = names
        self._names |= attributes
        self._holders.append((function, set()))
        self._reads.append(Read(function, "__code__", function.__code__))  # reloaders replace it
        if function.__defaults__:
            self._read(function, "__defaults__", function.__defaults__)
        for name, value in (function.__kwdefaults__ or {}).items():
            self._read(function.__kwdefaults__, name, value)
        for name in variables:
            read = find_variable(function, name)
            self._read(*read)
            if read.value is MISSING:
                self._follow(getattr(builtins, name, None))

    def _class(self, kind: type) -> None:
        """Follow the special methods of a class, which run without being named."""
        members = vars(kind)
        if kind.__flags__ & (_IMMUTABLE_TYPE | _HEAP_TYPE) != _HEAP_TYPE:
            raise _Impure
        if "__getattr__" in members or "__getattribute__" in members:
            raise _Impure
        self._follow(type(kind), *kind.__bases__)
        self._holders.append((kind, set()))
        if issubclass(kind, Aggregate):
            self._names.update(kind._annotations)  # a field's default is a class attribute
        for name, member in members.items():
            is_method = callable(member) or isinstance(member, classmethod)
            is_special = is_method and _SPECIAL_METHOD.fullmatch(name)
            if is_special and (isinstance(member, Inlined) or not is_inert(member)):
                self._attribute(kind, name)

    def _instance(self, value: Any) -> None:
        """Follow an object whose state is all in its attributes, or in its items as a tuple."""
        for base in type(value).__mro__:
            is_mixin = base.__module__ in ("abc", "collections.abc", "enum", "typing")
            if base not in _PLAIN_BASES and not is_mixin and is_stateless(base):
                raise _Impure
        self._follow(type(value), *(value if isinstance(value, tuple) else ()))
        self._holders.append((value, set()))
        if isinstance(value, types.SimpleNamespace):  # its `==` and `repr` read every attribute
            self._names.update(vars(value))

    def _attribute(self, holder: Any, name: str) -> None:
        if isinstance(holder, types.ModuleType):
            if is_own_module(holder):
                self._follow(vars(holder).get(name))
            elif name in vars(holder):
                self._read(vars(holder), name, vars(holder)[name])
            elif name == "random" and holder is np:  # it is imported when it is first used
                raise _Impure
            return
        if isinstance(holder, type):
            for read in class_reads(holder, name):
                self._read(*read)
            return
        inherited = class_reads(type(holder), name)
        own = getattr(holder, "__dict__", None)
        if inherited and isinstance(inherited[-1].value, types.MemberDescriptorType):  # a slot
            self._read(holder, name, getattr(holder, name, MISSING))
        elif isinstance(holder, enum.Enum) and name in ("name", "value"):
            self._read(own, f"_{name}_", getattr(holder, name))
        elif own is not None and name in own:
            self._read(holder, name, own[name])
        # A class attribute is followed already, but the instance may later shadow it.
        elif own is not None and inherited:
            self._read(own, name, MISSING)
