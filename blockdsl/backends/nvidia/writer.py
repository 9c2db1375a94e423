"""The text of one PTX function: its registers, instructions and source lines.

An operand is a string: a register, or a constant as PTX spells it. A pure instruction is written
once however often it is asked for (CSE), and dropped if nothing reads it (DCE). So an array with
repeated elements, a shufflevector, and unpacking a word only to pack it again all cost nothing.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from blockdsl.errors import Location
from blockdsl.ir import dtypes
from blockdsl.ir.dtypes import DType
from blockdsl.ir.numerics import Scalar, bits_of

Operands = Sequence[str]

TRUE, FALSE = "true", "false"  # constant predicates, which never reach the text
_PREFIXES = {"pred": "%p", "b16": "%h", "b32": "%r", "b64": "%d"}
_REGISTER = re.compile(r"%[phrd]\d+")
_LOW_BYTES, _LOW_HALVES = "0x40", "0x5410"  # `prmt` selectors


def kind_of(dtype: DType) -> str:
    """Return the type of the registers that hold `dtype`. A byte is the low bits of a word."""
    return "pred" if dtype is dtypes.u1 else "b32" if dtype.bits == 8 else f"b{dtype.bits}"


def is_register(operand: str) -> bool:
    return operand[0] == "%"


def braces(operands: Operands) -> str:
    return f"{{{', '.join(operands)}}}"


def chunks(operands: Operands, count: int) -> list[Operands]:
    """Cut `operands` into `count` equal parts."""
    size = len(operands) // count
    return [operands[start : start + size] for start in range(0, len(operands), size)]


class Instruction(NamedTuple):
    text: str
    results: Operands  # if it is pure
    registers: Operands  # all that it names, in order
    location: Location | None


class Writer:
    def __init__(self) -> None:
        self.location: Location | None = None
        self._counts = dict.fromkeys(_PREFIXES, 0)
        self._labels = 0
        # Each line, the registers that it defines if it is pure, and its source location.
        self._lines: list[tuple[str, Operands, Location | None]] = []
        self._cold_lines: list[tuple[str, Operands, Location | None]] = []  # after the `ret`
        # The results of each pure instruction, and the word that each tuple of elements came from.
        self._known: dict[object, Operands] = {}
        self.words_of: dict[str, tuple[str, bool]] = {}  # each unpacked half's, and if it is high

    def register(self, kind: str) -> str:
        self._counts[kind] += 1
        return f"{_PREFIXES[kind]}{self._counts[kind]}"

    def label(self) -> str:
        self._labels += 1
        return f"$L{self._labels}"

    def last_line(self) -> str:
        return self._lines[-1][0] if self._lines else ""

    def verbatim(self, line: str) -> None:
        self._lines.append((line, (), self.location))

    def do(self, opcode: str, *operands: str, when: str = TRUE) -> None:
        """Emit an instruction that has an effect. `when` may be a negated predicate."""
        if when != FALSE:
            guard = "" if when == TRUE else f"@{when} "
            self.verbatim(f"\t{guard}{opcode} {', '.join(operands)}".rstrip() + ";")

    def pure(self, kind: str, opcode: str, *operands: str) -> str:
        """Return the register, of type `kind`, with the result of a pure instruction."""
        key = opcode, operands
        if (known := self._known.get(key)) is None:
            known = self._known[key] = (self.register(kind),)
            line = f"\t{opcode} {known[0]}, {', '.join(operands)};"
            self._lines.append((line, known, self.location))
        return known[0]

    def pure_vector(self, kind: str, count: int, opcode: str, *operands: str) -> Operands:
        """Return the `count` registers with the results of a pure instruction."""
        key = opcode, operands, count
        if (known := self._known.get(key)) is None:
            known = self._known[key] = [self.register(kind) for _ in range(count)]
            line = f"\t{opcode} {braces(known)}, {', '.join(operands)};"
            self._lines.append((line, known, self.location))
        return known

    def elected(self) -> str:
        """Return a predicate that is true in one lane of the warp."""
        if "elected" not in self._known:
            self._known["elected"] = (self.register("pred"),)
            self.do("elect.sync", f"_|{self._known['elected'][0]}", "0xffffffff")
        return self._known["elected"][0]

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Enclose code that may not run, so that no later code reuses its results."""
        count = len(self._known)
        yield
        while len(self._known) > count:
            self._known.popitem()

    @contextlib.contextmanager
    def out_of_line(self) -> Iterator[None]:
        """Enclose code that almost never runs. It goes after the function's end."""
        lines, self._lines = self._lines, self._cold_lines
        with self.scope():
            yield
        self._lines = lines

    def constant(self, value: Scalar, dtype: DType) -> str:
        if dtype is dtypes.u1:
            return TRUE if value else FALSE
        if dtype is dtypes.fp32 or dtype is dtypes.fp64:
            prefix = "0f" if dtype is dtypes.fp32 else "0d"
            return f"{prefix}{bits_of(value, dtype):0{dtype.bits // 4}X}"
        if dtype.is_floating():
            return self.held(str(bits_of(value, dtype)), kind_of(dtype))
        return str(value) if abs(value) < 1 << 31 else hex(int(value) % (1 << dtype.bits))

    def held(self, operand: str, kind: str) -> str:
        """Return a register that holds `operand`."""
        if is_register(operand):
            return operand
        if kind == "pred":
            return self.pure(kind, "setp.eq.u32" if operand == TRUE else "setp.ne.u32", "0", "0")
        return self.pure(kind, f"mov.{kind}", operand)

    def copy(self, target: str, source: str, kind: str) -> None:
        self.do(f"mov.{kind}", target, self.held(source, kind) if kind == "pred" else source)

    def fresh(self, sources: Operands, kind: str) -> list[str]:
        """Return new registers that start as copies of `sources`, for an instruction to change."""
        targets = [self.register(kind) for _ in sources]
        for target, source in zip(targets, sources):
            self.copy(target, source, kind)
        return targets

    def position(self) -> int:
        """Return the number of the next line."""
        return len(self._lines)

    def merge_registers(self, start: int, merged: Mapping[str, str]) -> bool:
        """Rename each key of `merged` to its value from the line `start` on, if that is safe.

        It is if the value is last used before the key is first, or is copied to it there.
        """
        sources, touched = {new: old for old, new in merged.items()}, []
        seen: set[str] = set()
        for at in range(start, len(self._lines)):
            line = self._lines[at][0]
            found = _REGISTER.findall(line)
            fresh = [register for register in found if register in merged]
            readers = [sources[register] for register in found if register in sources]
            # A wgmma goes on reading its registers after its line.
            if readers and ("wgmma" in line or not seen.isdisjoint(readers)):
                return False
            seen.update(fresh)
            touched += [at] * bool(fresh)
        for at in touched:
            line, results, location = self._lines[at]
            renamed = _REGISTER.sub(lambda found: merged.get(found[0], found[0]), line)
            self._lines[at] = (renamed, results, location)
        return True

    def words(self, elements: Operands, dtype: DType) -> list[str]:
        """Return 32-bit registers that hold `elements` as memory would. The last may have room."""
        held = [self.held(element, kind_of(dtype)) for element in elements]
        if dtype.bits == 32:
            return held
        if dtype.bits == 64:
            return [half for each in held for half in self.pure_vector("b32", 2, "mov.b64", each)]
        size = 32 // dtype.bits
        return [
            self._packed(tuple(held[at : at + size]), dtype) for at in range(0, len(held), size)
        ]

    def is_packed(self, halves: Operands) -> bool:
        """Return whether each pair of halves is already a word, or is one value twice."""
        return all(a == b or (a, b) in self._known for a, b in zip(halves[::2], halves[1::2]))

    def byte_pairs(self, elements: Operands, dtype: DType) -> list[str]:
        """Return 16-bit registers that hold two bytes each: halves of a word, if one has them."""
        pairs: list[str] = []
        for at in range(0, len(elements), 4):
            four = tuple(elements[at : at + 4])
            if len(four) == 4 and four in self._known:
                pairs += self.elements(self._known[four], dtypes.u16, 2)
            else:
                words = (self.words(two, dtype)[0] for two in (four[:2], four[2:]) if two)
                pairs += [self.pure("b16", "cvt.u16.u32", word) for word in words]
        return pairs

    def _packed(self, parts: tuple[str, ...], dtype: DType) -> str:
        if (known := self._known.get(parts)) is not None:
            return known[0]
        if dtype.bits == 16:
            return self.pure("b32", "mov.b32", braces((parts * 2)[:2]))
        if len(parts) <= 2:
            return parts[0] if len(parts) == 1 else self.pure("b32", "prmt.b32", *parts, _LOW_BYTES)
        low, high = self._packed(parts[:2], dtype), self._packed(parts[2:], dtype)
        return self.pure("b32", "prmt.b32", low, high, _LOW_HALVES)

    def elements(self, words: Operands, dtype: DType, count: int) -> list[str]:
        """Unpack `count` elements from `words`. This is the inverse of `words`."""
        if dtype.bits == 32:
            return list(words)
        if dtype.bits == 64:
            return [self.pure("b64", "mov.b64", braces(pair)) for pair in chunks(words, count)]
        found: list[str] = []
        for word in words:
            if dtype.bits == 16:
                parts = tuple(self.pure_vector("b16", 2, "mov.b32", word))
                self.words_of.update(zip(parts, ((word, False), (word, True))))
            else:
                parts = (word, *(self.pure("b32", "shr.u32", word, str(at)) for at in (8, 16, 24)))
                self._known.setdefault(parts[:2], parts[:1])
                self._known.setdefault(parts[2:], parts[2:3])
            self._known.setdefault(parts, (word,))
            found += parts
        return found[:count]

    def declarations(self) -> list[str]:
        counts = self._counts.items()
        return [
            f"\t.reg .{kind} {_PREFIXES[kind]}<{count + 1}>;" for kind, count in counts if count
        ]

    def live_lines(self) -> list[Instruction]:
        """Return the lines without the dead ones. One backward sweep finds those.

        That is enough because a pure instruction comes before all that read it.
        """
        read: set[str] = set()
        lines = []
        for line, results, location in reversed(self._lines + self._cold_lines):
            if not results or not read.isdisjoint(results):
                read.update(registers := _REGISTER.findall(line))
                lines.append(Instruction(line, results, registers, location))
        return _with_late_shared_loads(lines[::-1])


def _with_late_shared_loads(code: list[Instruction]) -> list[Instruction]:
    """Move each load from shared memory down to its first reader, but past no other effect.

    A dot of plain multiply-adds would otherwise load all its operands first, and spill them.
    """
    placed: list[Instruction] = []
    waiting: dict[str, Instruction] = {}  # each load, by each register that it gives
    for each in code:
        if each.text.startswith("\tld.shared") and each.registers[-1] not in waiting:
            waiting.update(dict.fromkeys(each.registers[:-1], each))
            continue
        for register in each.registers if each.results else list(waiting):
            if load := waiting.get(register):
                placed.append(load)
                for given in load.registers[:-1]:
                    del waiting[given]
        placed.append(each)
    return placed
