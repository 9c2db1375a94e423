"""The native function that tries guard sets, written as LLVM IR against CPython's C API.

    dispatch    for each guard set: `attempt`; if none passes, the ordinary launch
    attempt     the guards, the grid, the effects, and the launch itself
    resolve     a grid of any kind: it calls a grid function, then `grid`

Each Python function of those names writes the native one.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

from blockdsl.backends.cpu.runtime.abi import Status, field, get, put
from blockdsl.backends.llvm.builder import Function, Module, Value
from blockdsl.ir.shapes import MAX_GRID_SIZE
from blockdsl.runtime.fast_launch import cpython, guards
from blockdsl.runtime.fast_launch.cpython import (
    at,
    constant,
    equal,
    release,
    same,
    tuple_members,
    tuple_size,
    type_of,
)
from blockdsl.runtime.fast_launch.layout import (
    FAULT_WORD,
    FIRST_ARGUMENT_WORD,
    MAX_OBJECTS,
    MAX_WORDS,
    Guard,
    Header,
)

_FASTCALL_WITH_KEYWORDS = 0x80 | 0x2
_SAFE_GRID_LIMIT = 2**15  # Below it, y and z cannot make too many programs with any x.


def _grid(f: Function) -> None:
    """Write `i1 grid(object, words, limit)`, which reads plain ints with y and z under `limit`."""
    grid, words, limit = f.params
    overflow = f.variable(f.integer(0, "i32"))

    def read(size: Value, axis: Value) -> None:
        with f.if_then(~same(type_of(size), constant(f, "int"))):
            f.ret(f.integer(0, "i1"))
        value = f.call("PyLong_AsLongLongAndOverflow", "i64", [size, overflow.slot])
        with f.if_then(
            value.compare("uge", same(axis, 0).select(f.integer(MAX_GRID_SIZE + 1), limit))
        ):
            f.ret(f.integer(0, "i1"))
        put(words.gep(axis, "i64"), 0, value)

    for axis in range(3):
        put(words, axis, 1)
    with f.if_then(~same(type_of(grid), constant(f, "tuple"))):
        read(grid, f.integer(0))
        f.ret(f.integer(1, "i1"))
    count = tuple_size(grid)
    with f.if_then((count - 1).compare("ult", 3)):
        with f.for_range(count) as position:
            read(at(tuple_members(grid), position, "ptr"), position)
        f.ret(f.integer(1, "i1"))
    f.ret(f.integer(0, "i1"))


def _resolve(f: Function) -> None:
    """Write `i1 resolve(header, arguments, words)`, which finds the grid's sizes or raises."""
    header, arguments, words = f.params
    given, safe = get(arguments, 0, "ptr"), f.integer(_SAFE_GRID_LIMIT)

    def fail_if_null(value: Value) -> Value:
        with f.if_then(same(value, None)):
            f.ret(f.integer(0, "i1"))
        return value

    def call_grid_function() -> Value:
        named = fail_if_null(f.call("PyDict_Copy", "ptr", [get(header, Header.NAMED, "ptr")]))
        with f.for_range(get(header, Header.OBJECTS) - 1) as position:  # the keys are there already
            name = at(get(header, Header.NAMES, "ptr"), position, "ptr")
            with f.if_then(~same(name, None)):
                f.call("PyDict_SetItem", "i32", [named, name, at(arguments, position + 1, "ptr")])
        sizes = f.call("PyObject_CallOneArg", "ptr", [given, named])
        release(named)
        return sizes

    is_plain = same(f.call("PyCallable_Check", "i32", [given]), 0)
    grid = f.if_else_value(
        is_plain, lambda: f.call("Py_NewRef", "ptr", [given]), call_grid_function
    )
    with f.if_then(~f.call("grid", "i1", [fail_if_null(grid), words, safe])):
        checked = f.call("PyObject_CallOneArg", "ptr", [constant(f, "to_grid"), grid])
        release(grid)
        f.call("grid", "i1", [fail_if_null(checked), words, f.integer(MAX_GRID_SIZE + 1)])
        release(checked)
        f.ret(f.integer(1, "i1"))
    release(grid)
    f.ret(f.integer(1, "i1"))


def _attempt(f: Function) -> None:
    """Write `i1 attempt(header, arguments, count, keywords, result)`: false if a guard fails.

    Otherwise it writes the call's result, which is null after an exception.
    """
    header, arguments, count, keywords, result = f.params
    words, no, yes = f.alloca(f"[{MAX_WORDS} x i64]"), f.integer(0, "i1"), f.integer(1, "i1")
    names = get(header, Header.KEYWORDS, "ptr")
    with f.if_then(~same(count, get(header, Header.POSITIONAL))):
        f.ret(no)
    with f.if_then(~same(names, keywords)):
        with f.if_then(same(names, None) | same(keywords, None)):
            f.ret(no)
        with f.if_then(~equal(names, keywords)):
            f.ret(no)
    objects = f.alloca(f"[{MAX_OBJECTS} x ptr]")
    with f.for_range(get(header, Header.OBJECTS)) as position:
        objects.gep(position, "ptr").store(arguments.gep(position, "ptr").load("ptr"), 8)

    def run_guards(first: Value, count: Value) -> None:
        guard = field(header, len(Header)).gep(first * len(Guard), "i64")
        with f.if_then(~f.call("passes", "i1", [guard, count, objects, words])):
            f.ret(no)

    run_guards(f.integer(0), get(header, Header.GUARDS))
    with f.if_then(~f.call("resolve", "i1", [header, arguments, words])):
        f.ret(yes)
    x, y, z = (get(words, axis) for axis in range(3))
    with f.if_then(~same(x * y * z, 0)):
        run_guards(get(header, Header.GUARDS), get(header, Header.EFFECTS))
        launch, descriptor = (get(header, n, "ptr") for n in (Header.LAUNCH, Header.DESCRIPTOR))
        values, fault = field(words, FIRST_ARGUMENT_WORD), field(words, FAULT_WORD)
        status = f.call(launch, "i32", [descriptor, values, x, y, z, fault])
        with f.if_then(same(status, Status.RAISED)):
            f.ret(yes)
        with f.if_then(same(status, Status.FAULT)):
            size = get(header, Header.WORDS) * 8
            packed = f.call("PyBytes_FromStringAndSize", "ptr", [words, size])
            with f.if_then(same(packed, None)):
                f.ret(yes)
            answer = f.call(
                "PyObject_CallOneArg", "ptr", [get(header, Header.REPORT, "ptr"), packed]
            )
            release(packed)
            release(answer)
            f.ret(same(answer, None))
    result.store(f.call("Py_NewRef", "ptr", [get(header, Header.RESULT, "ptr")]), align=8)
    f.ret(yes)


def _dispatch(f: Function) -> None:
    """Write the builtin. Its `self` is the pair of the Python launch and the guard sets."""
    state, arguments, count, keywords = f.params
    launch, guard_sets = (at(tuple_members(state), f.integer(n), "ptr") for n in range(2))
    position, result = f.variable(f.integer(0)), f.variable(f.zero("ptr"))
    with f.infinite_loop() as break_if:  # Python code that a guard calls may change the list.
        break_if(position.get().compare("sge", f.call("PyList_Size", "i64", [guard_sets])))
        guard_set = f.call("PyList_GetItem", "ptr", [guard_sets, position.get()])
        f.call("Py_IncRef", "void", [guard_set])
        packed = at(tuple_members(guard_set), f.integer(0), "ptr")
        header = f.call("PyBytes_AsString", "ptr", [packed])
        fits = f.call("attempt", "i1", [header, arguments, count, keywords, result.slot])
        release(guard_set)
        with f.if_then(fits):
            f.ret(result.get())
        with f.if_then(~same(f.call("PyErr_Occurred", "ptr", []), None)):
            ordinary = f.call("PyErr_ExceptionMatches", "i32", [constant(f, "Exception")])
            with f.if_then(same(ordinary, 0)):  # such as Ctrl-C
                f.ret(f.zero("ptr"))
            f.call("PyErr_Clear", "void", [])
        position.set(position.get() + 1)
    f.ret(f.call("PyObject_Vectorcall", "ptr", [launch, arguments, count, keywords]))


def _define(module: Module) -> None:
    guards.define(module)
    _grid(module.define("grid", "i1", ["ptr", "ptr", "i64"], "internal"))
    _resolve(module.define("resolve", "i1", ["ptr"] * 3, "internal"))
    _attempt(module.define("attempt", "i1", ["ptr", "ptr", "i64", "ptr", "ptr"], "internal"))
    _dispatch(module.define("dispatch", "ptr", ["ptr", "ptr", "i64", "ptr"]))


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_loaded: dict[str, dict[str, int]] = {}


def _address(name: str) -> int:
    """Return a symbol's address. If two threads load the code, both use the first copy."""
    if not _loaded:
        _loaded.setdefault("dispatch", cpython.load("dispatch", _define, "getters"))
    return _loaded["dispatch"][name]


def set_getters(addresses: Sequence[int]) -> None:
    """Give the guards the addresses of `pytorch.C_GETTERS`."""
    (ctypes.c_void_p * len(addresses)).from_address(_address("getters"))[:] = list(addresses)


@functools.cache
def _definition() -> _MethodDefinition:
    definition = _MethodDefinition(b"launch", _address("dispatch"), _FASTCALL_WITH_KEYWORDS)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # Builtins point into it until exit.
    return definition


_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


def dispatcher(launch: Callable[..., Any], guard_sets: list[Any]) -> Callable[..., Any]:
    """Return a builtin that is called as `launch` is, and tries `guard_sets` before it."""
    builtin: Callable[..., Any] = _new_builtin(
        ctypes.addressof(_definition()), (launch, guard_sets), None
    )
    return builtin
