"""Writing LLVM IR against CPython's C API, and loading it into this process."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from blockdsl.backends.cpu.runtime import loader
from blockdsl.backends.cpu.runtime.abi import get
from blockdsl.backends.llvm.builder import Function, Module, Value
from blockdsl.backends.llvm.machine import generic_object_code, llvm
from blockdsl.runtime import cache, mappings
from blockdsl.runtime.options import to_grid

HEAD = object.__basicsize__ // 8  # the words of a PyObject, of which the type is the last
_EQUALS = 2  # Py_EQ
_NAMES = "base dtype device is_neg data_ptr untyped_storage nbytes resizable is_shared"
# What the native code needs of Python. `load` puts their addresses in the table @constants.
_CONSTANTS: dict[str, Any] = {
    **{name: sys.intern(name) for name in _NAMES.split()},
    **{"ndarray": np.ndarray, "int": int, "tuple": tuple, "True": True, "False": False},
    **{"Exception": Exception, "to_grid": to_grid, "mapping_is_shared": mappings.is_shared},
}


def constant(f: Function, name: str) -> Value:
    return get(Value(f, "@constants", "ptr"), list(_CONSTANTS).index(name), "ptr")


def same(a: Value, b: Value | int | None) -> Value:
    """Return whether two words are equal. None is the null pointer."""
    return a.compare("eq", a.function.zero("ptr") if b is None else b)


def type_of(value: Value) -> Value:
    return get(value, HEAD - 1, "ptr")


def tuple_size(value: Value) -> Value:
    return get(value, HEAD)


def tuple_members(value: Value) -> Value:
    return value.gep(tuple.__basicsize__)


def release(value: Value) -> None:
    """Drop a reference, which may be null."""
    value.function.call("Py_DecRef", "void", [value])


def equal(a: Value, b: Value) -> Value:
    f = a.function
    return same(f.call("PyObject_RichCompareBool", "i32", [a, b, f.integer(_EQUALS, "i32")]), 1)


def at(array: Value, position: Value, element: str = "i64") -> Value:
    """Load the word at a position that is known only at run time."""
    return array.gep(position, element).load(element, align=8)


def load(entry: str, define: Callable[[Module], None], *exports: str) -> dict[str, int]:
    """Return the addresses of `entry` and `exports`, which `define` writes. They stay loaded."""
    triple = llvm().get_process_triple()
    key = f"{entry} {triple} {HEAD} {tuple.__basicsize__} numpy {np.__version__}"
    if (code := cache.load(key)) is None:
        module = Module()
        module.lines.append(f"@constants = global [{len(_CONSTANTS)} x ptr] zeroinitializer")
        define(module)
        cache.store(key, code := generic_object_code(str(module), triple))
    library = loader.load(code, entry, "constants", *exports)
    table = (ctypes.c_void_p * len(_CONSTANTS)).from_address(library["constants"])
    table[:] = [id(value) for value in _CONSTANTS.values()]
    addresses = {name: library[name] for name in (entry, *exports)}
    library.detach()
    return addresses
