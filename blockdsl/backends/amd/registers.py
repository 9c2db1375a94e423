"""A thread's registers as LLVM values, and putting them together into vectors and words.

A register is one lane of whichever value produced it. It is taken out only when a scalar is wanted,
so a vector that goes from a load to a matrix instruction, or to a store, is never taken apart.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from blockdsl.backends.amd.kernel import GLOBAL_POINTER
from blockdsl.backends.llvm.builder import Value

Item = TypeVar("Item")
_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64, GLOBAL_POINTER: 64}


class Register(NamedTuple):
    vector: Value
    lane: int = 0

    @property
    def value(self) -> Value:
        return self.vector.extract(self.lane)


Registers = list[Register]


def width(element: str) -> int:
    """Return the number of bits in an LLVM scalar type."""
    return _BITS.get(element) or int(element[1:])


def runs(items: Sequence[Item], size: int) -> list[list[Item]]:
    return [list(items[start : start + size]) for start in range(0, len(items), size)]


def unpack(*vectors: Value) -> Registers:
    return [Register(vector, lane) for vector in vectors for lane in range(vector.lanes)]


def pack(registers: Registers) -> Value:
    """Return the vector of these registers, or the scalar if there is one."""
    first, count = registers[0].vector, len(registers)
    if count == 1:
        return registers[0].value
    sources = list(dict.fromkeys(register.vector for register in registers))
    if len(sources) <= 2 and first.lanes == sources[-1].lanes > 1:
        picks = [lane + first.lanes * (vector is not first) for vector, lane in registers]
        return first if picks == list(range(first.lanes)) else first.shuffle(picks, *sources[1:])
    values, f = [register.value for register in registers], first.function
    literals = [f"{x.type} poison" if x.text[0] == "%" else str(x) for x in values]
    empty = all(x.text[0] == "%" for x in values)
    vector = Value(f, "poison" if empty else f"<{', '.join(literals)}>", first.element, count)
    for lane, value in enumerate(values):
        if value.text[0] == "%":
            vector = f.pure(first.element, count, f"insertelement {vector}, {value}, i32 {lane}")
    return vector


def raw_type(size: int) -> tuple[str, int]:
    """Return the element type and count that hold `size` bytes: words, or one narrower integer."""
    return f"i{8 * min(size, 4)}", max(1, size // 4)


def to_raw(registers: Registers) -> Value:
    vector = pack(registers)
    if vector.element == GLOBAL_POINTER:
        vector = vector.convert("ptrtoint", "i64")
    return vector.convert("bitcast", *raw_type(width(vector.element) * vector.lanes // 8))


def from_raw(raw: Value, element: str) -> Registers:
    count = width(raw.element) * raw.lanes // width(element)
    if element == GLOBAL_POINTER:
        return unpack(raw.convert("bitcast", "i64", count).convert("inttoptr", element))
    return unpack(raw.convert("bitcast", element, count))


def _in_a_word(element: str, count: int) -> int:
    """Return how many elements share a phi. LLVM would give each narrow one a whole register."""
    bits = width(element)
    return 32 // bits if bits in (8, 16) and bits * count >= 32 else 1


def to_carried(registers: Registers) -> list[Value]:
    """Return the values that stand for `registers` in phis."""
    share = _in_a_word(registers[0].vector.element, len(registers))
    return [to_raw(run) if share > 1 else run[0].value for run in runs(registers, share)]


def from_carried(values: Iterator[Value], element: str, count: int) -> Registers:
    """Undo `to_carried`, taking only as many of `values` as are needed."""
    share = _in_a_word(element, count)
    taken = itertools.islice(values, count // share)
    if share == 1:
        return unpack(*taken)
    return [register for word in taken for register in from_raw(word, element)]
