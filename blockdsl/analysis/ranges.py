"""Value range analysis: an interval and a power-of-two divisor for each integer or bool node.

Both hold under wrap-around. `program_id * 1024` may wrap, so its interval is all of int32. But it
is still a multiple of 1024, so adding `arange(0, 1024)` to it cannot wrap again.

Constant folding removes comparisons and divisions by these ranges, so they take nothing from the
user's hints.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping
from typing import Any, NamedTuple

from blockdsl.analysis.memo import per_graph
from blockdsl.ir.declaration import OpKind
from blockdsl.ir.dtypes import DType
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.shapes import MAX_GRID_SIZE
from blockdsl.ir.uop import UOp

ANY_DIVISOR = 1 << 64  # stands for the divisor of 0, which every power of two divides


class Range(NamedTuple):
    """The integers from `low` to `high`, inclusive, that are multiples of `divisor`."""

    low: int
    high: int
    divisor: int = 1

    def __or__(self, other: Range) -> Range:
        divisor = min(self.divisor, other.divisor)
        return Range(min(self.low, other.low), max(self.high, other.high), divisor)

    def fits(self, dtype: DType) -> bool:
        return dtype.min <= self.low and self.high <= dtype.max

    def wrapped(self, dtype: DType) -> Range:
        """Return the range that these integers have once they wrap to `dtype`."""
        low, high = (self.low, self.high) if self.fits(dtype) else (dtype.min, dtype.max)
        divisor = min(self.divisor, ANY_DIVISOR)
        if low + -low % divisor > high:  # no multiple is left in code that cannot run
            return Range(low, high)
        return Range(low + -low % divisor, high - high % divisor, divisor)


class LoopFacts(NamedTuple):
    """Holds of a loop's argument in every iteration and after the last. None is unknown.

    passes/loop_facts.py stores these as the `arg` of each ARG. With them in the graph, every
    analysis sees through loops without being shown the program.
    """

    values: Range | None = None
    bit_info: Any = None  # an `axis_info.BitInfo`
    hinted_bit_info: Any = None  # the same, if the hints are true
    bases: frozenset[UOp] | None = None  # a pointer's `aliasing.base_pointers`


def loop_facts_of(node: UOp) -> LoopFacts:
    """Return what is known about a loop's argument or result."""
    if node.op is Op.RESULT and (loop := node.src[0]).op in Group.LOOP:
        node = loop.body.args[node.arg + (loop.op is Op.FOR)]
    return node.arg if isinstance(node.arg, LoopFacts) else LoopFacts()


def choices(node: UOp) -> tuple[UOp, ...]:
    """Return the values that a WHERE, or a result of an IF, selects among."""
    if node.op is Op.RESULT and node.src[0].op is Op.IF:
        return tuple(branch.results[node.arg] for branch in node.src[0].regions)
    return node.operands("if_true", "if_false") if node.op is Op.WHERE else ()


def power_dividing(value: int) -> int:
    """Return the highest power of two that divides `value`."""
    return value & -value or ANY_DIVISOR


def may_overflow(node: UOp) -> bool:
    """Return whether the ranges of its operands let an integer op leave its dtype."""
    return not _TRANSFER[node.op](*map(range_of, node.src)).fits(node.dtype)


def range_before_wrapping(node: UOp, ranges: Mapping[UOp, Range]) -> Range:
    """Return the range of an integer op in unbounded integers, given those of its operands."""
    return _TRANSFER[node.op](*(ranges[source] for source in node.src))


def infer_range(node: UOp) -> Generator[UOp, Range, Range]:
    """Return a range that covers every element of an integer or bool node.

    `range_of` is its memoised form. A level that knows more of its own ops makes another.
    """
    op, dtype = node.op, node.dtype
    found = Range(dtype.min, dtype.max)
    if op is Op.CONST:
        return Range(int(node.arg), int(node.arg), power_dividing(node.arg))
    if op in _TRANSFER and node.src[0].dtype.is_int():
        operands = []
        for source in node.src:
            operands.append((yield source))
        found = _TRANSFER[op](*operands)
    elif op in Group.VIEW or op is Op.GATHER or op is Op.HINT:
        return (yield node.src[0])
    elif options := (node.src if op is Op.STACK else choices(node)):
        return (yield options[0]) | (yield options[1])
    elif op is Op.IOTA:
        found = Range(0, node.numel - 1)
    elif op is Op.PROGRAM_ID:
        found = Range(0, MAX_GRID_SIZE - 1)
    elif op is Op.NUM_PROGRAMS:
        found = Range(1, MAX_GRID_SIZE)
    elif op is Op.PARAM:
        found = found._replace(divisor=node.arg.divisor)
    else:
        found = loop_facts_of(node).values or found
    if op is Op.CAST and dtype.is_bool() and not found.fits(dtype):
        return Range(int(not found.low <= 0 <= found.high), 1)
    return found.wrapped(dtype)


range_of = per_graph(infer_range)


def _spanning(values: list[int], divisor: int = 1) -> Range:
    return Range(min(values), max(values), divisor)


def _add(a: Range, b: Range) -> Range:
    return Range(a.low + b.low, a.high + b.high, min(a.divisor, b.divisor))


def _negate(a: Range) -> Range:
    return Range(-a.high, -a.low, a.divisor)


def _multiply(a: Range, b: Range) -> Range:
    return _spanning([x * y for x in a[:2] for y in b[:2]], a.divisor * b.divisor)


def _absolute(a: Range) -> Range:
    return Range(max(a.low, -a.high, 0), max(-a.low, a.high), a.divisor)


def _truncated_quotient(a: int, b: int) -> int:
    return a // b if (a < 0) == (b < 0) else -(-a // b)


def _divide(a: Range, b: Range) -> Range:
    """Return the range of a truncated quotient. Division by 0 gives 0."""
    divisors = [d for d in (b.low, b.high, -1, 1) if d and b.low <= d <= b.high]
    quotients = [_truncated_quotient(x, d) for x in a[:2] for d in divisors]
    exact = b.low == b.high and b.low > 0 and a.divisor % b.low == 0
    return _spanning(quotients + [0] * (b.low <= 0 <= b.high), a.divisor // b.low if exact else 1)


def _remainder(a: Range, b: Range) -> Range:
    limit = ANY_DIVISOR if b.low <= 0 <= b.high else max(-b.low, b.high) - 1
    low, high = max(min(a.low, 0), -limit), min(max(a.high, 0), limit)
    return Range(low, high, min(a.divisor, b.divisor))


def _shift_left(a: Range, count: Range) -> Range:
    if count.low < 0 or count.high > 64:
        return Range(-ANY_DIVISOR, ANY_DIVISOR, a.divisor)
    return _multiply(a, Range(1 << count.low, 1 << count.high, 1 << count.low))


def _shift_right(a: Range, count: Range) -> Range:
    least, most = (0, 64) if count.low < 0 else (min(count.low, 64), min(count.high, 64))
    return _spanning([x >> n for x in a[:2] for n in (least, most)], max(a.divisor >> most, 1))


def _either_bits(a: Range, b: Range) -> Range:
    """Return a range for any bitwise op: it has no more bits than the longer operand."""
    top = 1 << max((x if x >= 0 else ~x).bit_length() for x in (*a[:2], *b[:2]))
    if min(a.low, b.low) < 0:
        return Range(-top, top - 1, min(a.divisor, b.divisor))
    return Range(0, min(top - 1, a.high + b.high), min(a.divisor, b.divisor))


def _and(a: Range, b: Range) -> Range:
    highs = [x.high for x in (a, b) if x.low >= 0]
    found = Range(0, min(highs)) if highs else _either_bits(a, b)
    return found._replace(divisor=max(a.divisor, b.divisor))


def _less(a: Range, b: Range) -> Range:
    return Range(int(a.high < b.low), int(a.low < b.high))


def _equal(a: Range, b: Range) -> Range:
    return Range(int(a.low == a.high == b.low == b.high), int(a.low <= b.high and b.low <= a.high))


def _not(a: Range) -> Range:
    return Range(1 - a.high, 1 - a.low)


# Transfer functions: the range of each op's result in unbounded integers, before it wraps.
_TRANSFER: dict[OpKind, Callable[..., Range]] = {
    Op.CAST: lambda a: a,
    Op.BITCAST: lambda a: a,
    Op.NEG: _negate,
    Op.ABS: _absolute,
    Op.ADD: _add,
    Op.SUB: lambda a, b: _add(a, _negate(b)),
    Op.MUL: _multiply,
    Op.IDIV: _divide,
    Op.MOD: _remainder,
    Op.MAX: lambda a, b: (a | b)._replace(low=max(a.low, b.low)),
    Op.MIN: lambda a, b: (a | b)._replace(high=min(a.high, b.high)),
    Op.SHL: _shift_left,
    Op.SHR: _shift_right,
    Op.AND: _and,
    Op.OR: _either_bits,
    Op.XOR: _either_bits,
    Op.CMPLT: _less,
    Op.CMPLE: lambda a, b: _not(_less(b, a)),
    Op.CMPEQ: _equal,
    Op.CMPNE: lambda a, b: _not(_equal(a, b)),
}
