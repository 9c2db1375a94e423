"""Constant folding and algebraic simplification of elementwise ops.

Every rule keeps every value, including wrap-around, signed zeros and NaN. A sum or product may feed
a pointer, where it is assumed not to overflow (analysis/no_wrap.py). So no rule makes one overflow
that did not before, and a rule that removes a mask, a shift or a division passes its operand
through `keep_wrapping`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

import numpy as np

from blockdsl.analysis.no_wrap import add_offset, int64_offset, keep_wrapping, may_break_no_wrap
from blockdsl.analysis.ranges import may_overflow, range_of
from blockdsl.ir import numerics
from blockdsl.ir.declaration import OpKind
from blockdsl.ir.dtypes import INTS, SIGNED, bf16, fp16, fp32, fp64, u1
from blockdsl.ir.ops import WRAPS, Group, Op
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.shapes import log2
from blockdsl.ir.uop import UOp, under_hints

arithmetic = Rules[UOp]()

_BITS = frozenset((*INTS, u1))
_IEEE = (fp16, bf16, fp32, fp64)  # arithmetic on fp8 saturates, so x * 1 need not be x
_C = Pat(Op.CONST, name="c")

# Where Python agrees with the op, folding needs no NumPy.
_ON_INTEGERS: dict[OpKind, Callable[[int, int], int]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.MAX: max,
    Op.MIN: min,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
}


def log2_of(node: UOp) -> int | None:
    """Return the exponent of an integer constant that is a power of two, and otherwise None."""
    if node.op is Op.CONST and node.arg > 0 and node.arg & (node.arg - 1) == 0:
        return log2(int(node.arg))
    return None


@arithmetic.rule(Pat(Group.ALU))
def fold_constants(node: UOp) -> UOp | None:
    """Fold an op whose operands are constants, or whose range is one value.

    A NaN is left to be computed, since a constant would not keep its bits.
    """
    if node.dtype in _BITS and (values := range_of(node)).low == values.high:
        return node.const_like(values.low)
    if node.dtype.is_ptr() or any(source.op is not Op.CONST for source in node.src):
        return None
    if node.dtype in _BITS and node.op in _ON_INTEGERS:
        folded = _ON_INTEGERS[node.op](node.src[0].arg, node.src[1].arg)
        return node.const_like(folded)
    stored = [numerics.from_scalar(source.arg, source.dtype) for source in node.src]
    with np.errstate(all="ignore"):
        result = numerics.evaluate(node.op, node.dtype, node.src[-1].dtype, stored, node.arg)
        value = numerics.to_scalar(result, node.dtype)
    return UOp(Op.CONST, node.type, (), value) if value == value else None


@arithmetic.rule(Pat(Group.COMMUTATIVE))
def constant_goes_last(node: UOp) -> UOp | None:
    a, b = node.src
    return node.with_src((b, a)) if a.op is Op.CONST and b.op is not Op.CONST else None


@arithmetic.rule(Pat(Op.HINT, _C))
def drop_hint_on_constant(hint: UOp, c: UOp) -> UOp:
    return c


_IDENTITY: dict[OpKind, int] = {
    **dict.fromkeys((Op.ADD, Op.SUB, Op.OR, Op.XOR, Op.SHL, Op.SHR), 0),
    **dict.fromkeys((Op.MUL, Op.IDIV), 1),
    Op.AND: -1,
}


@arithmetic.rule(Pat(_IDENTITY, "x", _C, dtype=_BITS, arg=None))
def integer_identity(node: UOp, x: UOp, c: UOp) -> UOp | None:
    if node.op is Op.OR and c is c.const_like(-1):
        return c
    if c.arg != numerics.fit(_IDENTITY[node.op], c.dtype):
        return None
    return x if node.op in Group.SUM else keep_wrapping(x)


@arithmetic.rule(Pat(Op.INDEX, "pointer", Pat(Op.CONST, arg=0)))
def index_by_zero(index: UOp, pointer: UOp) -> UOp:
    return pointer


@arithmetic.rule(Pat((Op.ADD, Op.SUB, Op.MUL, Op.FDIV), "x", _C, dtype=_IEEE, arg=None))
def float_identity(node: UOp, x: UOp, c: UOp) -> UOp | None:
    """Remove an identity operand. x + 0.0 is not x, since -0.0 + 0.0 is 0.0."""
    identity = -0.0 if node.op is Op.ADD else 0.0 if node.op is Op.SUB else 1.0
    return x if c.arg == identity and c is c.const_like(identity) else None


@arithmetic.rule(Pat(Op.FDIV, "x", _C, dtype=_IEEE))
def divide_float_by_power_of_two(node: UOp, x: UOp, c: UOp) -> UOp | None:
    mantissa, exponent = math.frexp(c.arg)
    if abs(mantissa) == 0.5 and abs(exponent - 1) < c.dtype.format.bias:
        return x.alu(Op.MUL, 1 / c.arg, arg=node.arg)
    return None


@arithmetic.rule(Pat(Op.NEG, Pat(Op.NEG, "x"), dtype=INTS + _IEEE))
def negate_twice(node: UOp, x: UOp) -> UOp:
    return x


@arithmetic.rule(Pat(Group.IDEMPOTENT | Group.COMPARISON | {Op.SUB, Op.XOR}))
def same_operands(node: UOp) -> UOp | None:
    a, b = node.src
    if a is not b or a.dtype not in _BITS:
        return None
    if node.op in Group.IDEMPOTENT:
        return keep_wrapping(a)
    return node.const_like(node.op in (Op.CMPEQ, Op.CMPLE))


@arithmetic.rule(Pat(Op.SUB, "x", _C, dtype=SIGNED))
def subtract_constant(node: UOp, x: UOp, c: UOp) -> UOp | None:
    return x + -c.arg if c.arg != c.dtype.min else None


@arithmetic.rule(Pat(Group.ASSOCIATIVE, dtype=_BITS, arg=None))
def merge_constants(node: UOp) -> UOp | None:
    """Rewrite (x + 1) + 2 as x + 3."""
    inner, c = node.src
    if inner.op is not node.op or inner.arg is not None:
        return None
    if c.op is not Op.CONST or inner.src[1].op is not Op.CONST:
        return None
    merged = _ON_INTEGERS[node.op](inner.src[1].arg, c.arg)
    overflows = node.dtype in SIGNED and not node.dtype.min <= merged <= node.dtype.max
    return None if overflows else inner.src[0].alu(node.op, merged)


@arithmetic.rule(
    Pat(Op.SUB, Pat(Op.ADD, "x", "y", arg=None), "y", dtype=INTS),
    Pat(Op.ADD, Pat(Op.SUB, "x", "y"), "y", dtype=INTS, arg=None),
)
def cancel_term(node: UOp, x: UOp, y: UOp) -> UOp:
    return x


@arithmetic.rule(Pat((Op.MAX, Op.MIN), "a", "b", dtype=INTS))
def ordered_operands(node: UOp, a: UOp, b: UOp) -> UOp | None:
    for small, large in ((a, b), (b, a)):
        if range_of(small).high <= range_of(large).low:
            return keep_wrapping(large if node.op is Op.MAX else small)
    return None


@arithmetic.rule(Pat(Op.ABS, "x", dtype=INTS))
def absolute_of_nonnegative(node: UOp, x: UOp) -> UOp | None:
    return keep_wrapping(x) if range_of(x).low >= 0 else None


@arithmetic.rule(Pat(Op.MOD, "x", "modulus", dtype=INTS))
def remainder_of_smaller(node: UOp, x: UOp, modulus: UOp) -> UOp | None:
    values = range_of(x)
    return keep_wrapping(x) if values.low >= 0 and values.high < range_of(modulus).low else None


@arithmetic.rule(Pat((Op.IDIV, Op.MOD), "x", _C, dtype=INTS))
def divide_by_power_of_two(node: UOp, x: UOp, c: UOp) -> UOp | None:
    """Use a shift or a mask if x is not negative, or the division is exact.

    Only then does a shift, which floors, give the truncated quotient.
    """
    shift, values = log2_of(c), range_of(x)
    if shift is None or (values.low < 0 and values.divisor < c.arg):
        return None
    return x >> shift if node.op is Op.IDIV else x & (c.arg - 1)


@arithmetic.rule(Pat(Op.AND, "x", _C, dtype=INTS))
def mask_that_keeps_all(node: UOp, x: UOp, c: UOp) -> UOp | None:
    values = range_of(x)
    may_be_set = ((1 << values.high.bit_length()) - 1) & -values.divisor
    return keep_wrapping(x) if values.low >= 0 and may_be_set & ~c.arg == 0 else None


@arithmetic.rule(Pat(Op.XOR, Pat(Group.COMPARISON, "a", "b", name="test"), Pat(Op.CONST, arg=True)))
def invert_comparison(node: UOp, test: UOp, a: UOp, b: UOp) -> UOp | None:
    if test.op is Op.CMPEQ or test.op is Op.CMPNE:
        return a.ne(b) if test.op is Op.CMPEQ else a.eq(b)
    if a.dtype.is_floating():  # with a NaN, neither a < b nor b <= a
        return None
    return b.le(a) if test.op is Op.CMPLT else b.lt(a)


@arithmetic.rule(Pat((Op.CMPEQ, Op.CMPNE), Pat(name="x", dtype=u1), _C))
def compare_bool_with_constant(node: UOp, x: UOp, c: UOp) -> UOp:
    return x if c.arg == (node.op is Op.CMPEQ) else ~x


@arithmetic.rule(Pat(Op.CMPNE, Pat(Op.CAST, Pat(name="x", dtype=u1)), Pat(Op.CONST, arg=0)))
def bool_through_a_number(node: UOp, x: UOp) -> UOp:
    return x


def same_but_for_hints(a: UOp, b: UOp) -> UOp | None:
    """Return the value that `a` and `b` both are, with the hints that both have."""
    behind_b = under_hints(b)
    return next((node for node in under_hints(a) if node in behind_b), None)


@arithmetic.rule(Pat(Op.WHERE, "test", "a", "b"))
def fold_select(node: UOp, test: UOp, a: UOp, b: UOp) -> UOp | None:
    if test.op is Op.CONST:
        return b if test.is_const(False) else a
    if (same := same_but_for_hints(a, b)) is not None:
        return same
    if node.arg is not None:  # advice to a back end, about the operands as they stand
        return None
    if test.op is Op.XOR and test.src[1].is_const(True):
        return test.src[0].where(b, a)
    if a.op is Op.WHERE and a.operand("condition") is test:
        return test.where(a.operand("if_true"), b)
    if b.op is Op.WHERE and b.operand("condition") is test:
        return test.where(a, b.operand("if_false"))
    return None


@arithmetic.rule(Pat(Op.WHERE, "test", "a", "b", dtype=u1))
def choose_bool_constant(node: UOp, test: UOp, a: UOp, b: UOp) -> UOp | None:
    if b.op is Op.CONST:
        return ~test | a if b.arg else test & a
    if a.op is Op.CONST:
        return test | b if a.arg else ~test & b
    return None


@arithmetic.rule(Pat(Op.CAST, Pat(Op.CAST, Pat(name="x", dtype=_BITS), name="middle", dtype=INTS)))
def cast_integer_twice(node: UOp, middle: UOp, x: UOp) -> UOp | None:
    """Drop the first cast if it keeps the value, or all the bits that the second reads."""
    narrows = node.dtype in INTS and node.dtype.bits <= middle.dtype.bits
    if narrows or (node.dtype in _BITS and range_of(x).fits(middle.dtype)):
        return x.cast(node.dtype)
    return None


@arithmetic.rule(Pat(Op.CAST, Pat(Op.CAST, Pat(name="x", dtype=_IEEE), name="wide", dtype=_IEEE)))
def widen_float_and_back(node: UOp, wide: UOp, x: UOp) -> UOp | None:
    return x if node.dtype is x.dtype and wide.dtype.bits > x.dtype.bits else None


@arithmetic.rule(Pat(Op.BITCAST, Pat(Op.BITCAST, "x")))
def bitcast_twice(node: UOp, x: UOp) -> UOp:
    return x.bitcast(node.dtype)


@arithmetic.rule(Pat(Op.ADD, arg=WRAPS))
def drop_needless_wraps_flag(node: UOp) -> UOp | None:
    """Make an ADD with the WRAPS flag a plain one, if ranges show that it cannot wrap.

    Most flags go once a loop is in closed form and its counter has a range.
    """
    base, term = node.src
    if (offset := int64_offset(node)) is not None:
        return plain if (plain := add_offset(base, offset)) is not node else None
    return None if node.shape and (may_overflow(node) or may_break_no_wrap(base)) else base + term
