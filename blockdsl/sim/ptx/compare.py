"""Comparisons: into predicates (`setp`), into numbers (`set`), and to select (`slct`)."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from blockdsl.sim.lanes import Array
from blockdsl.sim.program import Step
from blockdsl.sim.ptx.bits import copy
from blockdsl.sim.ptx.datatypes import PRED, Type
from blockdsl.sim.ptx.elementwise import (
    Compute,
    Operation,
    apply,
    join,
    moving,
    operation,
    pick,
    split,
    step_for,
)
from blockdsl.sim.ptx.instruction import Instruction, Modifiers, decodes

_ORDER: dict[str, Compute] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_UNSIGNED: dict[str, Compute] = {
    **_ORDER,
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
}
# A name that ends in "u" is also true when either side is NaN.
_FLOAT: dict[str, Compute] = {
    **_ORDER,
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}


def _comparison(modifiers: Modifiers, type: Type) -> Compute:
    """Return the comparison that the opcode names. For packed floats, each half gets a column."""
    format = type.format
    if format is None:
        tests = _ORDER if type.signed else _UNSIGNED
        return tests[modifiers.need(*tests)]
    test, flushes = _FLOAT[modifiers.need(*_FLOAT)], modifiers.flag("ftz")

    def value(bits: Array) -> Array:
        bits = split(bits) if type.parts > 1 else bits
        return format.decode(format.flush(bits) if flushes else bits)

    return lambda a, b: test(value(a), value(b))


def _combination(modifiers: Modifiers) -> Compute | None:
    name = modifiers.take("and", "or", "xor")
    return getattr(np, f"logical_{name}") if name else None


@lru_cache(maxsize=1024)
def _predicate(opcode: str, second: bool) -> Operation:
    """Build a result of `setp`. The `second` is the first's complement, or a pair's upper half."""
    modifiers = Modifiers(opcode)
    type = modifiers.type()
    compare, combine = _comparison(modifiers, type), _combination(modifiers)
    modifiers.finish()

    def chosen(a: Array, b: Array) -> Array:
        return compare(a, b)[:, int(second)].copy() if type.parts > 1 else ~compare(a, b)

    test = chosen if second or type.parts > 1 else compare
    if combine is None:
        return Operation(PRED, (type, type), test)
    return Operation(PRED, (type, type, PRED), lambda a, b, c: combine(test(a, b), c))


@decodes("setp")
def _set_predicate(instruction: Instruction) -> Step:
    instruction.left, made = [], _predicate(instruction.opcode, False)
    results, *texts = instruction.operands(1 + len(made.sources))
    if "|" not in results:
        return apply(instruction, made)
    slots = [instruction.source(text, type) for text, type in zip(texts, made.sources)]
    first, second = (instruction.target(text.strip(), PRED) for text in results.split("|"))
    held = instruction.builder.temporary(PRED)  # the first result may overwrite an operand
    instruction.earlier.append(step_for(_predicate(instruction.opcode, True), held, slots))
    instruction.earlier.append(step_for(made, first, slots))
    return step_for(copy(PRED), second, [held])


@operation("set")
def _set(modifiers: Modifiers) -> Operation:
    """Build `set`, for which true is 1.0 in a float, and all ones in an integer."""
    result, type = modifiers.type(), modifiers.type()
    compare, combine = _comparison(modifiers, type), _combination(modifiers)
    ones = ~np.zeros(1, f"u{result.size // type.parts}")
    true = result.format.encode(np.ones(1)) if result.format else ones

    def compute(a: Array, b: Array, c: Array | None = None) -> Array:
        holds = compare(a, b)
        if combine is not None and c is not None:
            holds = combine(holds, c[:, None] if type.parts > 1 else c)
        return join(holds * true) if type.parts > 1 else holds * true

    return Operation(result, (type, type, PRED) if combine else (type, type), compute)


@operation("slct")
def _select_by_sign(modifiers: Modifiers) -> Operation:
    type, selector = modifiers.type(), modifiers.type("s32 f32")
    modifiers.left.append("ge")
    compare, zero = _comparison(modifiers, selector), np.zeros(1, selector.view)
    return moving(type, (type, type, selector), lambda a, b, c: pick(compare(c, zero), a, b), 2)
