"""Lanes whose value cannot be trusted, and the fault when one of them is used.

Kernels compute freely in lanes that are masked off or not selected, and pure ops are speculated. So
an overflow, a division by zero or a false hint only marks its lanes. The mark travels with the
value, and becomes a fault at the marking line if a live lane reaches memory or decides a branch.

An overflow's mark survives only sums, products and widening, and matters only in an address:
a hash that wraps and is then masked is exact.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from blockdsl.backends.interpreter.memory import Memory
from blockdsl.backends.interpreter.values import Values, pure_values
from blockdsl.errors import KernelFault
from blockdsl.ir import dtypes
from blockdsl.ir.numerics import Array
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.uop import UOp

_WRAPPING = {Op.ADD: np.add, Op.SUB: np.subtract, Op.MUL: np.multiply, Op.NEG: np.negative}
_KEEP_OVERFLOW = Group.SUM | {Op.INDEX, Op.HINT, Op.CAST, Op.BITCAST}

# A lane's mark is 0, the number of the node that overflowed, or that of another node plus _FIRM.
_FIRM = 1 << 30


class Marked(np.ndarray[Any, Any]):
    """A value with a mark for each lane, not all 0."""

    marks: Array


def _marks(value: Array) -> Array:
    return value.marks if isinstance(value, Marked) else np.zeros(value.shape, np.int32)


def _firm(marks: Array) -> Array:
    """`marks`, less those of overflows."""
    return np.where(marks >= _FIRM, marks, 0)


def _overflows(node: UOp, operands: Values, result: Array) -> Array:
    """A wrapped result is off by a multiple of 2**bits, which float64 shows at any width."""
    exact = _WRAPPING[node.op](*(x.astype(np.float64) for x in operands))  # type: ignore[index]
    return np.asarray(np.abs(exact - result) > 2.0 ** (node.dtype.bits - 1))


def _hint_is_false(node: UOp, value: Array) -> bool:
    kind, figures = node.arg
    step = dtypes.pointee(node.dtype).itemsize if node.dtype.is_ptr() else 1
    numbers = np.atleast_1d(value["address"] if node.dtype.is_ptr() else value)
    if not node.dtype.is_floating():
        numbers = numbers.astype(np.int64)
    # For each axis, how far each element is from the one before it; the first, from itself.
    gaps = [np.diff(numbers, 1, axis, numbers.take([0], axis)) for axis in range(numbers.ndim)]
    if kind == "multiple_of":  # it speaks of the first element of each run, along whichever axis
        starts = numbers[np.all([gap != step for gap in gaps], axis=0)]
        return any((starts % figure).any() for figure in figures)
    wanted = step if kind == "max_contiguous" else 0
    places = list(np.indices(numbers.shape))
    return any(
        ((gap != wanted) & (place % figure != 0)).any()
        for gap, place, figure in zip(gaps, places, figures)
    )


def _settled(node: UOp, operands: Values, marks: list[Array]) -> Array:
    """The lanes in which one unmarked operand decides the result, as a 0 does a product."""
    if node.op in (Op.AND, Op.MUL):
        decisive = [operand == 0 for operand in operands]
    elif node.op is Op.OR and node.dtype.is_bool():
        decisive = list(operands)
    else:
        return np.asarray(False)
    return np.asarray(decisive[0] & (marks[0] == 0) | decisive[1] & (marks[1] == 0))


def _keeps_overflow(node: UOp) -> bool:
    if node.op not in (Op.CAST, Op.BITCAST) or node.dtype.is_ptr():
        return node.op in _KEEP_OVERFLOW
    # Between int32 and uint32 a wrapped value is exact: the offsets from 2**31 are written so.
    return node.dtype.is_int() and (
        node.dtype.bits == 64 or node.dtype.bits > node.src[0].dtype.bits
    )


def _inherited(node: UOp, operands: Values, marks: list[Array]) -> Array:
    """The marks of a pure node's result, given those of its operands."""
    if node.op is Op.GATHER:
        taken = np.asarray(pure_values.apply(node, [marks[0], operands[1]]))
        return np.asarray(np.maximum(taken, _firm(marks[1])))
    if node.op in Group.MOVEMENT:
        return np.asarray(pure_values.apply(node, marks))
    if node.op is Op.WHERE:
        return np.maximum(np.where(operands[0], marks[1], marks[2]), _firm(marks[0]))
    if node.op is Op.DOT:
        rows, columns = marks[0].max(-1, keepdims=True), marks[1].max(-2, keepdims=True)
        return _firm(np.maximum(np.maximum(rows, columns), marks[2]))
    merged: Array = functools.reduce(np.maximum, marks)
    if node.op is Op.REDUCE:
        return _firm(merged.max(node.arg.axis))
    if node.op is Op.SCAN:
        turn = functools.partial(np.flip, axis=node.arg.axis if node.arg.reverse else ())
        return _firm(turn(np.maximum.accumulate(turn(merged), node.arg.axis)))
    merged = np.where(_settled(node, operands, marks), 0, merged)
    return merged if _keeps_overflow(node) else _firm(merged)


class Doubts:
    """One launch's marks. `numbers` has the number of each node that has marked a lane."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.numbers: dict[UOp, int] = {}

    def attach(self, node: UOp, operands: Values, result: Any) -> Any:
        """`result`, marked where `node` or its operands give cause for doubt."""
        marks, plain = None, [np.asarray(x) for x in operands]
        if any(isinstance(x, Marked) for x in operands):
            if not node.is_effect:
                marks = _inherited(node, plain, [_marks(x) for x in operands])
            elif node.op is Op.LOAD:
                marks = np.where(plain[1], 0, _marks(operands[2]))
        if node.op in _WRAPPING and node.dtype.is_int_signed():
            marks = self._mark(marks, _overflows(node, plain, result), node, 0)
        elif node.op in (Op.IDIV, Op.MOD) and node.dtype.is_int():
            marks = self._mark(marks, plain[1] == 0, node, _FIRM)
        elif node.op is Op.HINT:
            lanes = np.full(node.shape, _hint_is_false(node, result))
            marks = self._mark(marks, lanes, node, _FIRM)
        if marks is None or not marks.any():
            return result
        members = result if node.op in Group.REDUCE_SCAN else [result]
        marked = [np.asarray(member).view(Marked) for member in members]
        for member in marked:
            member.marks = marks
        return marked if node.op in Group.REDUCE_SCAN else marked[0]

    def _mark(self, marks: Array | None, lanes: Array, node: UOp, level: int) -> Array | None:
        """An earlier mark of the same level stays: it is nearer the cause."""
        if not lanes.any():
            return marks
        mark = level + self.numbers.setdefault(node, len(self.numbers) + 1)
        earlier = 0 if marks is None else marks
        return np.where(lanes & (earlier <= level), mark, earlier)

    def use(self, node: UOp, operands: Values) -> None:
        """Fault if `node` is an effect that is about to act on a marked lane."""
        if node.op is Op.ASSERT:
            self.decide(operands[0])
        elif node.op in Group.MEMORY and any(isinstance(x, Marked) for x in operands):
            pointers, mask, *values = operands
            live = np.asarray(mask)
            self.decide(mask)
            self._report(_marks(pointers)[live], node)
            for value in values if node.op is not Op.LOAD else ():
                self._report(_firm(_marks(value)[live]), node)

    def decide(self, condition: Array) -> None:
        """Fault if a marked value is about to steer the program, or to mask an access."""
        if isinstance(condition, Marked):
            self._report(_firm(condition.marks), None)

    def _report(self, marks: Array, access: UOp | None) -> None:
        if not marks.any():
            return
        node = list(self.numbers)[int(marks.max()) % _FIRM - 1]
        use = f"the {access.op.name.lower()} at {access.loc}" if access else "a mask or a condition"
        program = f"in program {self.memory.program_id}"
        if node.op is Op.HINT:
            figures = ", ".join(map(str, node.arg.values))
            cause = f"the hint `{node.arg.kind}` of {figures} is false {program}"
            advice = f"It reaches {use}, and a GPU widens accesses by it: mend it or remove it."
        elif node.op in _WRAPPING:
            cause = f"{node.dtype} overflow in an offset, {program}"
            advice = f"It feeds the address of {use}. Check the offset and the mask."
        else:
            cause = f"integer division by zero {program}"
            advice = f"The result is used by {use}. Mask that lane, or choose with `bl.where`."
        raise KernelFault(cause, advice, node.loc)
