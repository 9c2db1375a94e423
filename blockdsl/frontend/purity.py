"""What an operation on compile-time values can read, if that can be told from its code.

Operations on constants run as plain Python, out of the front end's sight. Most are on *inert*
values, such as numbers, dtypes and tuples of those, and run none of the user's code. For the
others, `reads_of` follows all the code that could run. If that code is pure, its result depends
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
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from blockdsl.frontend.bytecode import nested_code
from blockdsl.frontend.fingerprints import contents
from blockdsl.ir.dtypes import DType, PointerType
from blockdsl.language.aggregates import Aggregate
from blockdsl.language.composite import Composite
from blockdsl.language.constants import constexpr, constexpr_function
from blockdsl.language.tensors import tensor

MISSING = object()
_MAX_OBJECTS = 200  # past this, repeating an operation is quicker than checking what it reads

SCALARS = frozenset(
    {tensor, DType, PointerType, bool, int, float, complex, str, bytes, range, object}
    | {type(None), type(...), type(NotImplemented)}
)
# What `contents` opens, and that runs no code but that of its parts.
_TRANSPARENT = frozenset(
    {tuple, list, set, frozenset, dict, slice, functools.partial, types.MethodType}
)

# The packages, modules and names that read no state, and the exceptions among their members.
_BUILTINS = (
    "abs all any bin bool bytes callable chr complex dict divmod enumerate filter float format "
    "frozenset hash hex int isinstance issubclass len list map max min object ord pow print range "
    "repr reversed round set slice sorted str sum super tuple type zip"
)
_STATELESS = (
    "blockdsl.errors blockdsl.frontend blockdsl.ir blockdsl.language "
    "_operator abc ast cmath collections enum itertools math reprlib types typing ml_dtypes numpy "
    "_functools.reduce functools.partial dataclasses._recursive_repr "
    "torch.Size torch.device torch.dtype torch.finfo torch.iinfo"
)
_STATEFUL = (
    "numpy.random numpy.load numpy.loadtxt numpy.fromfile numpy.fromregex numpy.genfromtxt "
    "numpy.memmap numpy.datetime64 numpy.ctypeslib numpy.lib.format numpy.lib.npyio"
)
_STATELESS_NAMES = tuple(
    f"{name}." for name in (*_STATELESS.split(), *(f"builtins.{b}" for b in _BUILTINS.split()))
)
_STATEFUL_NAMES = tuple(f"{name}." for name in _STATEFUL.split())
_LAZY_PACKAGES = ("blockdsl", "triton", "numpy", "torch")  # their `__getattr__` only imports

# These import, or read names and attributes that may be missing, or that the code does not spell.
_IMPURE_INSTRUCTIONS = frozenset({"IMPORT_NAME", "LOAD_NAME", "PUSH_EXC_INFO", "MATCH_CLASS"})
_REFLECTIVE = frozenset({"__dict__", "__globals__", "__closure__", "__getattribute__"})
_DESCRIPTIVE = frozenset({"__class__", "__name__", "__qualname__", "__module__", "__doc__"})
# All but those for annotating, copying and pickling, which no pure code runs without naming them.
_SPECIAL_METHOD = re.compile(r"__(?!annotate|replace|reduce|copy|deepcopy|[gs]etstate)\w+__")
_NUMPY_VALUES = (np.generic, np.dtype, np.ufunc, np.finfo, np.iinfo)
_PLAIN_BASES = (object, tuple, int, float, str, types.SimpleNamespace)
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # a `class` statement sets only the second flag
_ROUTINES = (types.FunctionType, types.BuiltinFunctionType)
_inert_routines: set[Any] = set()


class Inlined:
    """The base of what the front end itself runs when it is called, and so sees the reads of."""


def is_own_module(value: Any) -> bool:
    """Return whether `value` is a module of blockdsl, under its own name or Triton's."""
    is_module = isinstance(value, types.ModuleType)
    return is_module and value.__name__.partition(".")[0] in ("blockdsl", "triton")


def is_stateless(definition: Any) -> bool:
    """Return whether a class or function belongs to a library and is known to read no state."""
    if isinstance(definition, types.FunctionType):  # `functools.wraps` changes its own names
        module = definition.__globals__.get("__name__")
        if not str(module).startswith("numpy."):
            return _is_stateless_name(f"{module}.{definition.__code__.co_qualname}.")
    elif isinstance(definition, type):
        if issubclass(definition, BaseException):
            return True
        # A class that is made by a call, as `make_dataclass` does, bears the maker's module.
        if definition.__module__ in ("types", "abc", "enum"):
            return hasattr(sys.modules[definition.__module__], definition.__name__)
    return _is_stateless_name(f"{definition.__module__}.{definition.__qualname__}.")


@functools.lru_cache(maxsize=1024)
def _is_stateless_name(name: str) -> bool:
    return name.startswith(_STATELESS_NAMES) and not name.startswith(_STATEFUL_NAMES)


def active_parts(values: Iterable[Any]) -> Iterator[Any]:
    """Yield the objects among and inside `values` that are not inert.

    Using an inert value runs none of the user's code, and reads only what its fingerprint holds.
    """
    for value in values:
        kind = type(value)
        if kind in SCALARS or isinstance(value, Inlined):
            continue
        if kind in _TRANSPARENT:
            yield from active_parts(contents(value) or ())
        elif kind is types.FunctionType:
            if not is_stateless(value):
                yield value
            elif hasattr(value, "__wrapped__"):
                yield from active_parts([value.__wrapped__])
        elif kind in (types.BuiltinFunctionType, types.MethodWrapperType):
            if not isinstance(value.__self__, types.ModuleType | None):
                yield from active_parts([value.__self__])
            elif not is_stateless(value):
                yield value
        elif kind in (types.MethodDescriptorType, types.WrapperDescriptorType):
            yield from active_parts([value.__objclass__])
        elif isinstance(value, type):
            if value not in SCALARS and not is_stateless(value):
                yield value
        elif kind in (constexpr, constexpr_function):
            yield from active_parts([value.value if kind is constexpr else value.fn])
        elif isinstance(value, Composite):
            yield from active_parts([kind, *vars(value).values()])
        elif not _is_library_value(value):
            yield value


def _is_library_value(value: Any) -> bool:
    """Return whether `value` is data of blockdsl, NumPy or PyTorch that a fingerprint covers."""
    kind = type(value)
    package = str(kind.__module__).partition(".")[0]
    if package == "numpy" and callable(value) and not isinstance(value, np.ufunc):
        return hasattr(value, "__qualname__") and is_stateless(value)  # a function that dispatches
    if package == "blockdsl":
        is_frozen = isinstance(value, enum.Enum | str) or contents(value) is not None
        return is_frozen and is_stateless(kind)
    if package in ("numpy", "ml_dtypes"):
        has_objects = kind is np.ndarray and value.dtype.hasobject
        return (kind is np.ndarray or isinstance(value, _NUMPY_VALUES)) and not has_objects
    return package == "torch" and is_stateless(kind)


def is_inert(value: Any) -> bool:
    """Return whether `value` has no active part. Every operation asks, so common cases go first."""
    kind = type(value)
    if kind in SCALARS:
        return True
    if kind is tuple or kind is list:
        return all(map(is_inert, value))
    if kind is dict:
        return all(map(is_inert, value)) and all(map(is_inert, value.values()))
    if kind is types.MethodType:
        return is_inert(value.__self__) and is_inert(value.__func__)
    if kind in _ROUTINES and value in _inert_routines:
        return True
    inert = not any(True for _ in active_parts([value]))
    if inert and kind in _ROUTINES and _is_global(value):
        _inert_routines.add(value)
    return inert


def _is_global(routine: Any) -> bool:
    """Return whether a function is a module's, and so holds no object of the user's."""
    return getattr(sys.modules.get(routine.__module__), routine.__name__, None) is routine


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
    """Return the places that Python looks in for an attribute of a class, up to the one with it.

    Only the user's classes count. The list is empty if none of them has the attribute.
    """
    reads = []
    for base in kind.__mro__:
        if not is_stateless(base):
            (namespace,) = gc.get_referents(vars(base))  # the dict itself, which a launch can read
            reads.append(Read(namespace, name, namespace.get(name, MISSING)))
            if name in namespace:
                return reads
    return []


def reads_of(values: Iterable[Any], names: Iterable[str] = ()) -> list[Read] | None:
    """Return all that an operation on `values` can read, or None if it may be impure.

    `names` are the attributes that the operation itself takes.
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
        if isinstance(value, Inlined) and id(value) not in self._seen:  # it may bear attributes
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
        """Follow an object whose state is all in its attributes, or in the tuple that it is."""
        for base in type(value).__mro__:
            is_mixin = base.__module__ in ("abc", "collections.abc", "enum", "typing")
            if base not in _PLAIN_BASES and not is_mixin and is_stateless(base):
                raise _Impure
        self._follow(type(value), *(value if isinstance(value, tuple) else ()))
        self._holders.append((value, set()))
        if isinstance(value, types.SimpleNamespace):  # it compares and prints them all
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
        elif own is not None and inherited:  # its class is followed, but it may come to hide that
            self._read(own, name, MISSING)
