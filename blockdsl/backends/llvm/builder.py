"""An IR builder that writes LLVM IR as text, with structured control flow.

    module = Module()
    f = module.define("sum", "i64", ["i64"])
    total = f.variable(f.integer(0))
    with f.for_range(f.params[0]) as i:
        total.set(total.get() + i * i)
    f.ret(total.get())

A `Value` is a scalar or a vector, and a scalar operand is splat to match a vector one. A `Variable`
is an `alloca`, which LLVM's SROA turns into a register. The builder does its own CSE: it does not
repeat a pure instruction that already dominates the insertion point.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from blockdsl.errors import Location

_FLOAT_SUFFIXES = {"half": "f16", "bfloat": "bf16", "float": "f32", "double": "f64"}
_IDENTITIES = {"add": 0, "sub": 0, "or": 0, "xor": 0, "shl": 0, "lshr": 0, "mul": 1, "and": -1}
_COMMUTATIVE = ("add", "mul", "and", "or", "xor")

_Arm = TypeVar("_Arm")


def vector_type(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


class Value:
    """An SSA value or a constant. For an integer constant, `known` is the value of every lane.

    The operators are those of wrapping integers. `>>` is a logical shift, and an operand that is a
    Python int becomes a constant.
    """

    __slots__ = ("function", "text", "element", "lanes", "known")

    def __init__(
        self, function: Function, text: str, element: str, lanes: int = 1, known: int | None = None
    ) -> None:
        self.function, self.text, self.element = function, text, element
        self.lanes, self.known = lanes, known

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    @property
    def type(self) -> str:
        return vector_type(self.element, self.lanes)

    @property
    def suffix(self) -> str:
        """Return this type as it is spelled in the name of an overloaded intrinsic."""
        name = "p0" if self.element == "ptr" else _FLOAT_SUFFIXES.get(self.element, self.element)
        return name if self.lanes == 1 else f"v{self.lanes}{name}"

    def like(self, other: Value | int) -> Value:
        """Return `other` as a `Value`. A Python int becomes a constant of this element type."""
        return other if isinstance(other, Value) else self.function.integer(other, self.element)

    def splat(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1, f"{self} cannot have {lanes} lanes"
        if self.text[0] != "%":
            return Value(self.function, f"splat ({self})", self.element, lanes, self.known)
        text = f"insertelement {vector_type(self.element, lanes)} poison, {self}, i32 0"
        return self.function.pure(self.element, lanes, text).shuffle([0] * lanes)

    def shuffle(self, picks: Sequence[int], other: Value | None = None) -> Value:
        """Return the `shufflevector` of this vector and `other`. A single pick gives a scalar."""
        if self.lanes == 1 and other is None:
            return self
        if list(picks) == list(range(self.lanes)):
            return self
        if len(picks) == 1:
            source = self if other is None or picks[0] < self.lanes else other
            return source.extract(picks[0] % self.lanes)
        mask = self.function.integers(picks, "i32")
        text = f"shufflevector {self}, {other or self.type + ' poison'}, {mask}"
        return self.function.pure(self.element, len(picks), text)

    def extract(self, position: Value | int) -> Value:
        """Return the `extractelement` of one lane. A scalar stands for any of its lanes."""
        if self.lanes == 1:
            return self
        at = position if isinstance(position, Value) else f"i32 {position}"
        return self.function.pure(self.element, 1, f"extractelement {self}, {at}")

    def binary(self, instruction: str, other: Value | int) -> Value:
        a, b = splat_together(self, self.like(other))
        if a.known is not None and instruction in _COMMUTATIVE:
            a, b = b, a
        if b.known is not None and b.known == _IDENTITIES.get(instruction):
            return a
        if b.known == 0 and instruction in ("mul", "and"):
            return b
        return self.function.pure(a.element, a.lanes, f"{instruction} {a}, {b.text}")

    def compare(self, predicate: str, other: Value | int) -> Value:
        """Return an `fcmp` of floats, or else an `icmp`, with LLVM's `predicate`."""
        a, b = splat_together(self, self.like(other))
        instruction = "fcmp" if a.element in _FLOAT_SUFFIXES else "icmp"
        return self.function.pure("i1", a.lanes, f"{instruction} {predicate} {a}, {b.text}")

    def select(self, if_true: Value, if_false: Value | int) -> Value:
        if self.known is not None:
            return if_true if self.known else if_true.like(if_false)
        if self.lanes == 1 and str(if_true) == str(if_true.like(if_false)):
            return if_true
        _, a, b = splat_together(self, if_true, if_true.like(if_false))
        return self.function.pure(a.element, a.lanes, f"select {self}, {a}, {b}")

    def convert(self, instruction: str, element: str, lanes: int | None = None) -> Value:
        lanes = lanes or self.lanes
        if (element, lanes) == (self.element, self.lanes):
            return self
        text = f"{instruction} {self} to {vector_type(element, lanes)}"
        return self.function.pure(element, lanes, text)

    def intrinsic(self, name: str, *others: Value) -> Value:
        """Call a pure `llvm.<name>` whose operands and result all have one type."""
        operands = splat_together(self, *others)
        first = operands[0]
        return self.function.call(
            f"llvm.{name}.{first.suffix}", first.element, operands, first.lanes
        )

    def gep(self, count: Value | int, element: str = "i8") -> Value:
        """Return this pointer plus `count` elements: a `getelementptr` without `inbounds`."""
        count = count if isinstance(count, Value) else self.function.integer(count)
        if count.known == 0:
            return self
        text = f"getelementptr {element}, {self}, {count}"
        return self.function.pure(self.element, max(self.lanes, count.lanes), text)

    def load(self, element: str, lanes: int = 1, align: int = 1) -> Value:
        text = f"load {vector_type(element, lanes)}, {self}, align {align}"
        return self.function.emit(element, lanes, text)

    def store(self, value: Value, align: int = 1) -> None:
        self.function.emit_void(f"store {value}, {self}, align {align}")

    def __add__(self, other: Value | int) -> Value:
        return self.binary("add", other)

    def __sub__(self, other: Value | int) -> Value:
        return self.binary("sub", other)

    def __mul__(self, other: Value | int) -> Value:
        return self.binary("mul", other)

    def __and__(self, other: Value | int) -> Value:
        return self.binary("and", other)

    def __or__(self, other: Value | int) -> Value:
        return self.binary("or", other)

    def __xor__(self, other: Value | int) -> Value:
        return self.binary("xor", other)

    def __lshift__(self, other: Value | int) -> Value:
        return self.binary("shl", other)

    def __rshift__(self, other: Value | int) -> Value:
        return self.binary("lshr", other)

    def __invert__(self) -> Value:
        return self ^ -1


def splat_together(*values: Value) -> list[Value]:
    """Return `values` with equal lane counts: the scalars are splat if any value is a vector."""
    lanes = max([value.lanes for value in values])
    return [value.splat(lanes) for value in values]


class Variable(NamedTuple):
    """A mutable local. A scalar that is assigned to a vector variable is splat."""

    slot: Value
    element: str
    lanes: int

    def get(self) -> Value:
        text = f"load {vector_type(self.element, self.lanes)}, {self.slot}"
        return self.slot.function.emit(self.element, self.lanes, text)

    def set(self, value: Value) -> None:
        self.slot.function.emit_void(f"store {value.splat(self.lanes)}, {self.slot}")


class Module:
    """An LLVM module: functions, and the declarations and other lines that they need."""

    def __init__(self) -> None:
        self.functions: dict[str, Function] = {}
        self.declarations: dict[str, str] = {}
        self.lines: list[str] = []  # globals, attribute groups and metadata

    def define(
        self, name: str, result: str, params: Sequence[str], prefix: str = "", attributes: str = ""
    ) -> Function:
        """Add a function. `params` are types, with any attributes after a comma: "ptr, noalias"."""
        function = self.functions[name] = Function(self, name, result, params, prefix, attributes)
        return function

    def __str__(self) -> str:
        declared = [text for name, text in self.declarations.items() if name not in self.functions]
        return "\n".join([*map(str, self.functions.values()), *declared, *self.lines, ""])


class Function:
    """The text of one function. Instructions go to the end of the latest basic block."""

    stack = ""  # the address space of stack slots, as " addrspace(5)", if the target has one

    def __init__(
        self,
        module: Module,
        name: str,
        result: str,
        params: Sequence[str],
        prefix: str = "",
        attributes: str = "",
    ) -> None:
        self.module = module
        self.params = [Value(self, f"%p{n}", text.split(",")[0]) for n, text in enumerate(params)]
        listed = ", ".join(f"{text.replace(',', '')} %p{n}" for n, text in enumerate(params))
        self._heading = f"define {prefix} {result} @{name}({listed}) {attributes} {{"
        self._slots: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()
        self._written: dict[str, Value] = {}  # the pure instructions that dominate this point
        self.block = "entry"

    def __str__(self) -> str:
        return "\n".join([self._heading, "entry:", *self._slots, *self._lines, "unreachable\n}"])

    # Constants and instructions.

    def integer(self, value: int, element: str = "i64") -> Value:
        """Return a constant, wrapped to its type's signed range: a true i1 is `known` as -1."""
        half = 1 << (int(element[1:]) - 1)
        value = (value + half) % (2 * half) - half
        text = str(bool(value)).lower() if element == "i1" else str(value)
        return Value(self, text, element, 1, value)

    def integers(self, values: Sequence[int], element: str = "i64") -> Value:
        if len(values) == 1:
            return self.integer(values[0], element)
        listed = ", ".join([f"{element} {value}" for value in values])
        return Value(self, f"<{listed}>", element, len(values))

    def zero(self, element: str, lanes: int = 1) -> Value:
        """Return the zero of any type, which is null for a pointer."""
        return Value(self, "zeroinitializer", element, lanes)

    def locate(self, location: Location | None) -> None:
        """Say which source line the next instructions come from. See line_table.py."""

    def emit_void(self, text: str) -> None:
        """Append an instruction that has no result."""
        self._lines.append(f"  {text}")

    def emit(self, element: str, lanes: int, text: str) -> Value:
        """Append an instruction, and return its result, which has the given type."""
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"  {name} = {text}")
        return Value(self, name, element, lanes)

    def pure(self, element: str, lanes: int, text: str) -> Value:
        """Append a pure instruction, unless an equal one already dominates this point."""
        if text not in self._written:
            self._written[text] = self.emit(element, lanes, text)
        return self._written[text]

    def call(
        self, callee: str | Value, result: str, args: Sequence[Value], lanes: int = 1
    ) -> Value:
        """Call a function pointer, or a function by name, which is declared if need be."""
        returned = vector_type(result, lanes)
        if isinstance(callee, str) and callee not in self.module.declarations:
            types = ", ".join(arg.type for arg in args)
            self.module.declarations[callee] = f"declare {returned} @{callee}({types})"
        target = f"@{callee}" if isinstance(callee, str) else callee.text
        text = f"call {returned} {target}({', '.join(map(str, args))})"
        if result == "void":
            self.emit_void(text)
            return Value(self, "", result)
        return self.emit(result, lanes, text)

    def alloca(self, type: str) -> Value:
        """Return the address of a new stack slot, which is allocated in the entry block."""
        slot = Value(self, f"%s{next(self._numbers)}", f"ptr{self.stack}")
        self._slots.append(f"  {slot.text} = alloca {type}{self.stack and ',' + self.stack}")
        return slot

    def variable(self, initial: Value) -> Variable:
        variable = Variable(self.alloca(initial.type), initial.element, initial.lanes)
        variable.set(initial)
        return variable

    # Control flow.

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    def begin_block(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self.block = label

    def br(self, label: str, then: str | None = None) -> None:
        """Branch to `label`, and begin the block `then`, which by default is unreachable."""
        self.emit_void(f"br label %{label}")
        self.begin_block(then or self.label())

    def cond_br(self, condition: Value, yes: str, no: str, likely: bool | None = None) -> None:
        """End this block with a conditional branch."""
        odds = "" if likely is None else "i32 2000, i32 1" if likely else "i32 1, i32 2000"
        weights = odds and f', !prof !{{!"branch_weights", {odds}}}'
        self.emit_void(f"br {condition}, label %{yes}, label %{no}{weights}")

    def ret(self, value: Value | None = None) -> None:
        """Write a `ret`, and begin an unreachable block for any instructions that follow."""
        self.emit_void(f"ret {value or 'void'}")
        self.begin_block(self.label())

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Enclose code that does not dominate what follows, so that CSE forgets it afterwards."""
        size = len(self._written)
        yield
        while len(self._written) > size:
            self._written.popitem()

    @contextlib.contextmanager
    def if_then(self, condition: Value, likely: bool | None = None) -> Iterator[None]:
        """Enclose code that runs only if `condition` is true."""
        inside, after = self.label(), self.label()
        self.cond_br(condition, inside, after, likely)
        self.begin_block(inside)
        with self.scope():
            yield
        self.br(after, after)

    def _arms(
        self, condition: Value, then: _Arm, otherwise: _Arm, likely: bool | None
    ) -> Iterator[_Arm]:
        """Yield each arm that can run, after beginning its basic block.

        The caller writes the arm, so that deeply nested branches take few Python frames.
        """
        if condition.known is not None:
            yield then if condition.known else otherwise
            return
        first, second, after = self.label(), self.label(), self.label()
        self.cond_br(condition, first, second, likely)
        for label, arm in ((first, then), (second, otherwise)):
            self.begin_block(label)
            with self.scope():
                yield arm
            self.emit_void(f"br label %{after}")
        self.begin_block(after)

    def if_else_values(
        self,
        condition: Value,
        then: Callable[[], list[Value]],
        otherwise: Callable[[], list[Value]],
        likely: bool | None = None,
    ) -> list[Value]:
        """Write an if and an else, and return a `phi` for each value that the arms return."""
        ends, arms = [], []
        for arm in self._arms(condition, then, otherwise, likely):
            arms.append(arm())
            ends.append(self.block)
        if len(arms) == 1:
            return arms[0]
        merged = []
        for a, b in zip(*arms):
            phi = f"phi {a.type} [{a.text}, %{ends[0]}], [{b.text}, %{ends[1]}]"
            merged.append(self.emit(a.element, a.lanes, phi))
        return merged

    def if_else(
        self,
        condition: Value,
        then: Callable[[], None],
        otherwise: Callable[[], None] = lambda: None,
        likely: bool | None = None,
    ) -> None:
        """Write an if and an else whose arms return no value."""
        for arm in self._arms(condition, then, otherwise, likely):
            arm()

    def if_else_value(
        self,
        condition: Value,
        then: Callable[[], Value],
        otherwise: Callable[[], Value],
        likely: bool | None = None,
    ) -> Value:
        """Write an if and an else whose arms each return one value, and return its `phi`."""
        return self.if_else_values(condition, lambda: [then()], lambda: [otherwise()], likely)[0]

    @contextlib.contextmanager
    def infinite_loop(self) -> Iterator[Callable[[Value], None]]:
        """Enclose the body of an endless loop. Yield a function that writes "break if"."""
        top, after = self.label(), self.label()

        def break_if(condition: Value) -> None:
            onward = self.label()
            self.cond_br(condition, after, onward)
            self.begin_block(onward)

        self.br(top, top)
        with self.scope():
            yield break_if
        self.br(top, after)

    @contextlib.contextmanager
    def for_range(self, trip_count: Value | int) -> Iterator[Value]:
        """Enclose the body of a counted loop, and yield its counter. `trip_count` is unsigned."""
        trip_count = trip_count if isinstance(trip_count, Value) else self.integer(trip_count)
        if trip_count.known == 1:
            yield trip_count.like(0)
            return
        top, latch, after, before = self.label(), self.label(), self.label(), self.block
        self.cond_br(trip_count.like(1).compare("ule", trip_count), top, after)
        self.begin_block(top)
        phi = f"phi {trip_count.type} [0, %{before}], [%{latch}.next, %{latch}]"
        with self.scope():
            yield (counter := self.emit(trip_count.element, 1, phi))
            self.br(latch, latch)
            self.emit_void(f"%{latch}.next = add nuw {counter}, 1")
            self.cond_br(
                trip_count.compare("ne", Value(self, f"%{latch}.next", trip_count.element)),
                top,
                after,
            )
        self.begin_block(after)
