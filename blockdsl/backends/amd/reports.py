"""`device_print` and `device_assert`: the kernel writes to a buffer, and the host reads it.

Such a kernel takes the buffer's address as one more argument, and its launch waits for it. That is
too slow for an assertion, which therefore only traps, unless the launch has `debug=True`.
The buffer holds 32-bit words:

    header    lines asked for; 1 + the number of the first assertion to fail, or 0; its program id
    a line    the number of its statement; the program id; its indices; two words for each value
"""

from __future__ import annotations

import dataclasses
import sys
from typing import NamedTuple

import numpy as np

from blockdsl.backends.amd.kernel import GLOBAL_POINTER
from blockdsl.backends.amd.registers import Registers, to_raw, unpack
from blockdsl.backends.amd.thread import Thread
from blockdsl.backends.llvm.builder import Value
from blockdsl.backends.llvm.line_table import quoted
from blockdsl.backends.print_lines import print_line
from blockdsl.errors import Location, failed_assertion
from blockdsl.gpu.ir.thread_ops import PrintLines, ThreadOp
from blockdsl.ir.dtypes import DType, u32
from blockdsl.ir.numerics import Array
from blockdsl.ir.ops import Atomic, Print
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.uop import UOp

HEADER_WORDS = 8
MOST_LINES = 1 << 18  # in one launch
_COUNT, _FAILED, _FAILED_IN = 0, 1, 2  # places in the header
_INDICES = 4  # the place in a line of its indices


class _Statement(NamedTuple):
    lines: PrintLines
    dtypes: tuple[DType, ...]

    @property
    def words(self) -> int:
        return _INDICES + self.lines.rank + 2 * len(self.dtypes)


class _Assertion(NamedTuple):
    message: str
    location: Location | None


@dataclasses.dataclass(frozen=True)
class Reports:
    """The print statements and assertions of a kernel that writes to the buffer."""

    statements: tuple[_Statement, ...]
    assertions: tuple[_Assertion, ...]

    @classmethod
    def of(cls, effects: list[UOp], debug: bool) -> Reports | None:
        """Return the reports among `effects`, or None if the kernel needs no buffer."""
        statements = dict.fromkeys(_statement(x) for x in effects if x.op is ThreadOp.PRINT)
        asserts = (effect for effect in effects if effect.op is ThreadOp.ASSERT)
        assertions = dict.fromkeys(_Assertion(effect.arg, effect.loc) for effect in asserts)
        waits = statements or (debug and assertions)
        return cls(tuple(statements), tuple(assertions)) if waits else None

    @property
    def line_words(self) -> int:
        return max((statement.words for statement in self.statements), default=0)

    def words(self, lines: int = MOST_LINES) -> int:
        """Return the size of the part of the buffer that holds this many lines."""
        return HEADER_WORDS + min(lines, MOST_LINES) * self.line_words

    def used(self, buffer: Array) -> int:
        """Return how many words a launch has written, according to the header."""
        return self.words(int(buffer[_COUNT]))

    def deliver(self, buffer: Array) -> None:
        """Print the lines, grouped by program, and then raise any failed assertion."""
        asked = int(buffer[_COUNT])
        if asked:
            lines = buffer[HEADER_WORDS : self.used(buffer)].reshape(-1, self.line_words)
            sys.stdout.writelines(map(self._text, lines[np.lexsort(lines[:, 1:_INDICES].T)]))
        if asked > MOST_LINES:
            print(f"({asked - MOST_LINES} more lines of device_print did not fit in its buffer)")
        if buffer[_FAILED]:
            message, location = self.assertions[buffer[_FAILED] - 1]
            x, y, z = buffer[_FAILED_IN : _FAILED_IN + 3].tolist()
            raise failed_assertion(message, (x, y, z), location) from None

    def _text(self, words: Array) -> str:
        (prefix, hex, rank), dtypes = self.statements[words[0]]
        program, index, rest = words[1:_INDICES], words[_INDICES:][:rank], words[_INDICES + rank :]
        pairs = rest[: 2 * len(dtypes)].reshape(-1, 2)
        values = [(pair.tobytes()[: dtype.itemsize], dtype) for pair, dtype in zip(pairs, dtypes)]
        return print_line(Print(prefix, hex), program, index.tolist(), values)


def _statement(node: UOp) -> _Statement:
    values = node.operands("columns")[node.arg.rank :]
    return _Statement(node.arg, tuple(value.dtype for value in values))


# A rule here gets the kernel's `Reports` too.
report_rules = Rules[Registers]()


def _word(thread: Thread, position: Value | int) -> Value:
    return thread.kernel.params[-1].gep(position, "i32")


def _write(start: Value, words: dict[int, Value]) -> None:
    for position, word in words.items():
        start.gep(4 * position).store(word, 4)


@report_rules.rule(Pat(ThreadOp.PRINT))
def _print(thread: Thread, reports: Reports, node: UOp) -> Registers:
    f, rank = thread.kernel, node.arg.rank
    (wanted,), *columns = thread.sources(node)
    rows = list(zip(*columns)) or [()]
    number = f.integer(reports.statements.index(_statement(node)), "i32")
    with f.if_then(wanted.value):
        claim = [_word(thread, _COUNT), number.like(len(rows))]
        first = thread.alu.atomic(Atomic("add", "relaxed"), u32, claim, "agent")
        for line, row in enumerate(rows):
            fields = [number, *map(thread.program_id, range(3)), *(x.value for x in row[:rank])]
            words = dict(enumerate(fields))
            for position, register in enumerate(row[rank:]):
                raw = register.value if register.vector.element == "i1" else to_raw([register])
                halves = [half.value.convert("zext", "i32") for half in unpack(raw)]
                words.update(enumerate(halves, len(fields) + 2 * position))
            with f.if_then((first + line).compare("ult", MOST_LINES)):
                _write(_word(thread, (first + line) * reports.line_words + HEADER_WORDS), words)
    return []


@report_rules.rule(Pat(ThreadOp.ASSERT, "holds", Pat()))
def _trap(thread: Thread, reports: Reports | None, node: UOp, holds: UOp) -> Registers | None:
    """Trap, if there is no buffer. LLVM ignores the message, and the simulator reports it.

    A debug trap stops only under a debugger, so a store to address 0 follows it.
    """
    if reports is not None:
        return None
    f, trap = thread.kernel, "llvm.trap" if thread.chip.traps else "llvm.debugtrap"
    f.module.declarations[trap] = f"declare void @{trap}()"
    with f.if_then(thread.any_lane(~thread.scalar(holds)), likely=False):
        f.emit_void(f'call void @{trap}() "assertion"={quoted(node.arg)}')
        f.emit_void(f"store volatile i32 0, {GLOBAL_POINTER} null, align 4")
        f.ret()
    return []


@report_rules.rule(Pat(ThreadOp.ASSERT, "holds", Pat()))
def _assert(thread: Thread, reports: Reports, node: UOp, holds: UOp) -> Registers:
    """Record the failure and end the wave. A trap could kill the host before it said why."""
    f, fails = thread.kernel, ~thread.scalar(holds)
    number = f.integer(1 + reports.assertions.index(_Assertion(node.arg, node.loc)), "i32")
    with f.if_then(thread.any_lane(fails), likely=False):
        claim = [_word(thread, _FAILED), number, number.like(0)]
        earlier = thread.alu.atomic(Atomic("cas", "relaxed"), u32, claim, "agent")
        with f.if_then(earlier.compare("eq", 0)):
            _write(_word(thread, _FAILED_IN), {axis: thread.program_id(axis) for axis in range(3)})
        f.ret()
    return []


def stop_after_failure(thread: Thread) -> None:
    """End the wave if an assertion has failed, since its loop may wait for the failed wave."""
    flag = [_word(thread, _FAILED), thread.kernel.integer(0, "i32")]
    failed = thread.alu.atomic(Atomic("load", "relaxed"), u32, flag, "agent")
    with thread.kernel.if_then(thread.any_lane(failed.compare("ne", 0)), likely=False):
        thread.kernel.ret()
