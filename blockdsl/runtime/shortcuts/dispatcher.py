"""The native function that tries recipes, written as LLVM IR against CPython's C API.

    dispatch    for each recipe: `attempt`; if none fits, the ordinary launch
    attempt     for each step: `passes`; then `grid`, and the launch itself
    passes      one `Check`; for a NumPy array it calls `cover`

Each Python function of those names writes the native one.
"""

from __future__ import annotations

import ctypes
import enum
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from blockdsl.backends.cpu import loader
from blockdsl.backends.cpu.abi import Status, field, get, put
from blockdsl.backends.llvm.builder import Function, Module, Value
from blockdsl.backends.llvm.machine import generic_object_code, llvm
from blockdsl.ir.shapes import MAX_GRID_SIZE
from blockdsl.runtime import cache
from blockdsl.runtime.options import to_grid
from blockdsl.runtime.shortcuts.layout import (
    FAULT_WORD,
    FIRST_ARGUMENT_WORD,
    MAX_OBJECTS,
    MAX_WORDS,
    Check,
    Header,
    Step,
)
from blockdsl.runtime.specialize import ALIGNMENT

_FASTCALL_WITH_KEYWORDS = 0x80 | 0x2
_SAFE_GRID_LIMIT = 2**15  # Below it, y and z cannot make too many programs with any x.
_EQUALS = 2  # Py_EQ
_HEAD = object.__basicsize__ // 8  # the words of a PyObject, of which the type is the last
_METHODS = ("base", "dtype", "device", "is_neg", "data_ptr", "untyped_storage", "nbytes")
# What the native code needs of Python. `_definition` puts their addresses in the table @objects.
_OBJECTS: dict[str, Any] = {
    **{name: sys.intern(name) for name in _METHODS},
    **{"ndarray": np.ndarray, "int": int, "tuple": tuple, "True": True, "False": False},
    **{"Exception": Exception, "to_grid": to_grid},
}


class _Array(enum.IntEnum):
    """NumPy's PyArrayObject_fields, which its ABI fixes."""

    DATA = _HEAD
    RANK = _HEAD + 1
    SHAPE = _HEAD + 2
    STRIDES = _HEAD + 3
    BASE = _HEAD + 4
    DTYPE = _HEAD + 5
    FLAGS = _HEAD + 6


def _object(f: Function, name: str) -> Value:
    return get(Value(f, "@objects", "ptr"), list(_OBJECTS).index(name), "ptr")


def _is(a: Value, b: Value | int | None) -> Value:
    return a.compare("eq", a.function.zero("ptr") if b is None else b)


def _is_aligned(value: Value) -> Value:
    return _is(value & (ALIGNMENT - 1), 0)


def _type(value: Value) -> Value:
    return get(value, _HEAD - 1, "ptr")


def _release(value: Value) -> None:
    value.function.call("Py_DecRef", "void", [value])


def _equal(a: Value, b: Value) -> Value:
    f = a.function
    return _is(f.call("PyObject_RichCompareBool", "i32", [a, b, f.integer(_EQUALS, "i32")]), 1)


def _bits(*flags: Value) -> Value:
    """A word of these bits, lowest first."""
    words = [flag.convert("zext", "i64") << place for place, flag in enumerate(flags)]
    return functools.reduce(Value.__or__, words)


class _Checks:
    """Writes `i1 passes(step, objects, words)`. It may leave a Python exception set.

    Each `Check` has a method of its name.
    """

    def __init__(self, f: Function) -> None:
        self.f = f
        self.step, self.objects, self.words = f.params
        self.argument = self.objects.offset(get(self.step, Step.ARGUMENT), "ptr").load("ptr")
        self.out = self.words.offset(get(self.step, Step.WORD), "i64")
        wanted = self.object(Step.TYPE)
        self.require(_is(wanted, None) | _is(wanted, _type(self.argument)))
        for check in Check:
            with f.when(_is(get(self.step, Step.CHECK), int(check))):
                getattr(self, f"_{check.name.lower()}")()
        f.leave(f.integer(1, "i1"))

    def object(self, word: Step) -> Value:
        return get(self.step, word, "ptr")

    def require(self, condition: Value) -> None:
        with self.f.when(~condition, likely=False):
            self.f.leave(self.f.integer(0, "i1"))

    def require_of(self, owned: Value, test: Callable[[Value], Value]) -> None:
        """Test a new reference, which is null after an error, and release it."""
        self.require(~_is(owned, None))
        passed = test(owned)
        _release(owned)
        self.require(passed)

    def attribute(self, holder: Value, name: Value) -> Value:
        return self.f.call("PyObject_GetAttr", "ptr", [holder, name])

    def method(self, holder: Value, name: str) -> Value:
        f = self.f
        arguments = [_object(f, name), f.variable(holder).slot, f.integer(1), f.zero("ptr")]
        return f.call("PyObject_VectorcallMethod", "ptr", arguments)

    def number(self, holder: Value, name: str) -> Value:
        """What a method gives, or -1 after an error."""
        result = self.f.variable(self.f.integer(-1))
        with self.f.when(~_is(owned := self.method(holder, name), None)):
            result.set(self.f.call("PyLong_AsLongLong", "i64", [owned]))
            _release(owned)
        return result.get()

    def _context(self) -> None:
        f, found = self.f, self.f.variable(self.f.zero("ptr"))
        f.call("PyContextVar_Get", "i32", [self.object(Step.A), f.zero("ptr"), found.slot])
        _release(found.get())
        self.require(_is(found.get(), self.object(Step.B)))

    def _item(self) -> None:
        found = self.f.call("PyDict_GetItemWithError", "ptr", [*map(self.object, (Step.A, Step.B))])
        self.require(_is(found, self.object(Step.C)))

    def _attribute(self) -> None:
        found = self.attribute(self.object(Step.A), self.object(Step.B))
        self.require_of(found, lambda value: _is(value, self.object(Step.C)))

    def _equal(self) -> None:
        self.require(_equal(self.argument, self.object(Step.A)))

    def _ask(self) -> None:
        answer = self.f.call("PyObject_CallOneArg", "ptr", [self.object(Step.A), self.argument])
        self.require_of(answer, lambda value: _is(value, _object(self.f, "True")))

    def _members(self) -> None:
        f, count = self.f, get(self.step, Step.A)
        self.require(_is(f.call("PyTuple_Size", "i64", [self.argument]), count))
        with f.count(count) as position:
            member = f.call("PyTuple_GetItem", "ptr", [self.argument, position])
            self.objects.offset(get(self.step, Step.B) + position, "ptr").store(member, align=8)

    def _field(self) -> None:
        value = self.attribute(self.argument, self.object(Step.A))
        self.objects.offset(get(self.step, Step.B), "ptr").store(value, align=8)
        self.require_of(value, lambda _: self.f.integer(1, "i1"))

    def _fill(self) -> None:
        put(self.out, 0, get(self.step, Step.A))

    def _int(self) -> None:
        overflow = self.f.variable(self.f.integer(0, "i32"))
        value = self.f.call("PyLong_AsLongLongAndOverflow", "i64", [self.argument, overflow.slot])
        kind = _bits((value + 2**31).compare("ult", 2**32), _is(value, 1), _is_aligned(value))
        low, high = get(self.step, Step.B), get(self.step, Step.C)
        inside = value.compare("sge", low) & value.compare("sle", high)
        self.require(_is(overflow.get(), 0) & _is(kind, get(self.step, Step.A)) & inside)
        put(self.out, 0, value)

    def _float(self) -> None:
        self.out.store(self.f.call("PyFloat_AsDouble", "double", [self.argument]), align=8)
        self.require(_is(self.f.call("PyErr_Occurred", "ptr", []), None))  # an int too large

    def _address(self, address: Value) -> None:
        self.require(_is(address & get(self.step, Step.C), 0))
        self.require(_is(_bits(_is_aligned(address)), get(self.step, Step.D)))
        for word in range(3):
            put(self.out, word, address)

    def _numpy(self) -> None:
        array, flags = self.argument, get(self.step, Step.B).convert("trunc", "i32")
        self.require(_is(get(array, _Array.FLAGS, "i32") & flags, flags))
        self.require(_equal(get(array, _Array.DTYPE, "ptr"), self.object(Step.A)))
        self._address(get(array, _Array.DATA))
        self.f.call("cover", "void", [array, self.out])

    def _torch(self) -> None:
        f, tensor = self.f, self.argument
        dtype = self.attribute(tensor, _object(f, "dtype"))
        self.require_of(dtype, lambda value: _is(value, self.object(Step.A)))
        device = self.attribute(tensor, _object(f, "device"))
        self.require_of(device, lambda value: _equal(value, self.object(Step.B)))
        self.require_of(self.method(tensor, "is_neg"), lambda x: _is(x, _object(f, "False")))
        address = self.number(tensor, "data_ptr")
        self.require(address.compare("sgt", 0))
        self._address(address)

        def cover(storage: Value) -> Value:
            low, size = self.number(storage, "data_ptr"), f.variable(f.integer(-1))
            with f.when(low.compare("sge", 0)):
                size.set(self.number(storage, "nbytes"))
            put(self.out, 1, low)
            put(self.out, 2, low + size.get())
            return size.get().compare("sge", 0)

        self.require_of(self.method(tensor, "untyped_storage"), cover)

    def _pair(self) -> None:
        a, b = (self.words.offset(get(self.step, word), "i64") for word in (Step.A, Step.B))
        overlap = get(a, 1).compare("slt", get(b, 2)) & get(b, 1).compare("slt", get(a, 2))
        self.require(_is(_bits(overlap, _is(get(a, 0), get(b, 0))), get(self.step, Step.C)))


def _cover(f: Function) -> None:
    """Widen (address, low, high) to hold an object's arrays, through `base`, as arrays.py does."""
    holder, out = f.params
    with f.when(_is(f.call("PyType_IsSubtype", "i32", [_type(holder), _object(f, "ndarray")]), 0)):
        base = f.call("PyObject_GetAttr", "ptr", [holder, _object(f, "base")])
        with f.when(_is(base, None)):
            f.call("PyErr_Clear", "void", [])
            f.leave()
        f.call("cover", "void", [base, out])
        _release(base)
        f.leave()
    # The size of an element is at byte 32 of a descriptor in NumPy 1, and at byte 40 in NumPy 2.
    dtype, old = get(holder, _Array.DTYPE, "ptr"), np.__version__.startswith("1.")
    itemsize = get(dtype, _HEAD + 2, "i32").convert("sext", "i64") if old else get(dtype, _HEAD + 3)
    data, empty = get(holder, _Array.DATA), f.variable(f.integer(0, "i1"))
    low, high = f.variable(data), f.variable(data + itemsize)
    with f.count(get(holder, _Array.RANK, "i32").convert("zext", "i64")) as axis:
        size, stride = (
            get(holder, word, "ptr").offset(axis, "i64").load("i64")
            for word in (_Array.SHAPE, _Array.STRIDES)
        )
        reach = (size - 1) * stride
        low.set(low.get() + reach.intrinsic("smin", f.integer(0)))
        high.set(high.get() + reach.intrinsic("smax", f.integer(0)))
        empty.set(empty.get() | _is(size, 0))
    put(out, 1, get(out, 1).intrinsic("smin", empty.get().select(data, low.get())))
    put(out, 2, get(out, 2).intrinsic("smax", empty.get().select(data, high.get())))
    with f.when(~_is(base := get(holder, _Array.BASE, "ptr"), None)):
        f.call("cover", "void", [base, out])
    f.leave()


def _grid(f: Function) -> None:
    """`i1 grid(object, words, limit)`: read plain ints, with y and z under `limit`."""
    grid, words, limit = f.params
    overflow = f.variable(f.integer(0, "i32"))

    def read(size: Value, axis: Value) -> None:
        with f.when(~_is(_type(size), _object(f, "int"))):
            f.leave(f.integer(0, "i1"))
        value = f.call("PyLong_AsLongLongAndOverflow", "i64", [size, overflow.slot])
        with f.when(value.compare("uge", _is(axis, 0).select(f.integer(MAX_GRID_SIZE + 1), limit))):
            f.leave(f.integer(0, "i1"))
        put(words.offset(axis, "i64"), 0, value)

    for axis in range(3):
        put(words, axis, 1)
    with f.when(~_is(_type(grid), _object(f, "tuple"))):
        read(grid, f.integer(0))
        f.leave(f.integer(1, "i1"))
    count = f.call("PyTuple_Size", "i64", [grid])
    with f.when((count - 1).compare("ult", 3)):
        with f.count(count) as position:
            read(f.call("PyTuple_GetItem", "ptr", [grid, position]), position)
        f.leave(f.integer(1, "i1"))
    f.leave(f.integer(0, "i1"))


def _attempt(f: Function) -> None:
    """`i1 attempt(header, arguments, count, keywords, result)`: false if the recipe does not fit.

    Otherwise it writes the call's result, which is null after an exception.
    """
    header, arguments, count, keywords, result = f.params
    words, no, yes = f.reserve(f"[{MAX_WORDS} x i64]"), f.integer(0, "i1"), f.integer(1, "i1")
    names = get(header, Header.KEYWORDS, "ptr")
    with f.when(~_is(count, get(header, Header.POSITIONAL))):
        f.leave(no)
    with f.when(~_is(names, keywords)):
        with f.when(_is(names, None) | _is(keywords, None)):
            f.leave(no)
        with f.when(~_equal(names, keywords)):
            f.leave(no)
    objects = f.reserve(f"[{MAX_OBJECTS} x ptr]")
    with f.count(get(header, Header.OBJECTS)) as position:
        objects.offset(position, "ptr").store(arguments.offset(position, "ptr").load("ptr"), 8)
    with f.count(get(header, Header.STEPS)) as position:
        step = field(header, len(Header)).offset(position * len(Step), "i64")
        with f.when(~f.call("passes", "i1", [step, objects, words])):
            f.leave(no)
    safe = f.integer(_SAFE_GRID_LIMIT)
    with f.when(~f.call("grid", "i1", [get(arguments, 0, "ptr"), words, safe])):
        resolve = get(header, Header.GRID, "ptr")
        grid = f.call("PyObject_Vectorcall", "ptr", [resolve, arguments, count, keywords])
        with f.when(_is(grid, None)):
            f.leave(yes)
        with f.when(~f.call("grid", "i1", [grid, words, safe])):
            checked = f.call("PyObject_CallOneArg", "ptr", [_object(f, "to_grid"), grid])
            with f.when(_is(checked, None)):
                _release(grid)
                f.leave(yes)
            f.call("grid", "i1", [checked, words, f.integer(MAX_GRID_SIZE + 1)])
            _release(checked)
        _release(grid)
    x, y, z = (get(words, axis) for axis in range(3))
    status = f.variable(f.integer(Status.DONE, "i32"))
    with f.when(~_is(x * y * z, 0)):
        status.set(f.integer(Status.FAULT, "i32"))  # which also sends other back ends to FINISH
        with f.when(~_is(launch := get(header, Header.LAUNCH, "ptr"), None)):
            fault, descriptor = field(words, FAULT_WORD), get(header, Header.DESCRIPTOR, "ptr")
            values = field(words, FIRST_ARGUMENT_WORD)
            status.set(f.call(launch, "i32", [descriptor, values, x, y, z, fault]))
    with f.when(_is(status.get(), Status.RAISED)):
        f.leave(yes)
    with f.when(_is(status.get(), Status.FAULT)):
        packed = f.call("PyBytes_FromStringAndSize", "ptr", [words, get(header, Header.WORDS) * 8])
        with f.when(_is(packed, None)):
            f.leave(yes)
        launched = f.call("PyObject_CallOneArg", "ptr", [get(header, Header.FINISH, "ptr"), packed])
        _release(packed)
        _release(launched)
        with f.when(~_is(launched, _object(f, "True"))):
            f.leave(_is(launched, None))
    f.call("Py_IncRef", "void", [compiled := get(header, Header.RESULT, "ptr")])
    result.store(compiled, align=8)
    f.leave(yes)


def _dispatch(f: Function) -> None:
    """The builtin. Its `self` is (the ordinary launch, the list of recipes)."""
    state, arguments, count, keywords = f.params
    launch, recipes = (f.call("PyTuple_GetItem", "ptr", [state, f.integer(n)]) for n in range(2))
    position, result = f.variable(f.integer(0)), f.variable(f.zero("ptr"))
    with f.forever() as stop_if:  # Python code that a step calls may change the list.
        stop_if(position.get().compare("sge", f.call("PyList_Size", "i64", [recipes])))
        recipe = f.call("PyList_GetItem", "ptr", [recipes, position.get()])
        f.call("Py_IncRef", "void", [recipe])
        packed = f.call("PyTuple_GetItem", "ptr", [recipe, f.integer(0)])
        header = f.call("PyBytes_AsString", "ptr", [packed])
        fits = f.call("attempt", "i1", [header, arguments, count, keywords, result.slot])
        _release(recipe)
        with f.when(fits):
            f.leave(result.get())
        with f.when(~_is(f.call("PyErr_Occurred", "ptr", []), None)):
            ordinary = f.call("PyErr_ExceptionMatches", "i32", [_object(f, "Exception")])
            with f.when(_is(ordinary, 0)):  # such as Ctrl-C
                f.leave(f.zero("ptr"))
            f.call("PyErr_Clear", "void", [])
        position.set(position.get() + 1)
    f.leave(f.call("PyObject_Vectorcall", "ptr", [launch, arguments, count, keywords]))


def _object_code(triple: str) -> bytes:
    module = Module()
    module.lines.append(f"@objects = global [{len(_OBJECTS)} x ptr] zeroinitializer, align 8")
    _cover(module.define("cover", "void", ["ptr"] * 2, "internal"))
    _Checks(module.define("passes", "i1", ["ptr"] * 3, "internal"))
    _grid(module.define("grid", "i1", ["ptr", "ptr", "i64"], "internal"))
    _attempt(module.define("attempt", "i1", ["ptr", "ptr", "i64", "ptr", "ptr"], "internal"))
    _dispatch(module.define("dispatch", "ptr", ["ptr", "ptr", "i64", "ptr"]))
    return generic_object_code(str(module), triple)


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@functools.cache
def _definition() -> _MethodDefinition:
    triple = llvm().get_process_triple()
    key = f"dispatcher {triple} {_HEAD} numpy {np.__version__}"
    if (code := cache.load(key)) is None:
        cache.store(key, code := _object_code(triple))
    library = loader.load(code, "dispatch", "objects")
    table = (ctypes.c_void_p * len(_OBJECTS)).from_address(library["objects"])
    table[:] = [id(value) for value in _OBJECTS.values()]
    definition = _MethodDefinition(b"launch", library["dispatch"], _FASTCALL_WITH_KEYWORDS)
    library.detach()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # Builtins point into it until exit.
    return definition


_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


def dispatcher(launch: Callable[..., Any], recipes: list[Any]) -> Callable[..., Any]:
    """A builtin that is called as `launch` is, and tries `recipes` before it."""
    builtin: Callable[..., Any] = _new_builtin(
        ctypes.addressof(_definition()), (launch, recipes), None
    )
    return builtin
