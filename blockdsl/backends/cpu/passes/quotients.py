"""Removes the `//` and `%` of a flat index from a pointer or a mask, where algebra can.

A kernel often takes an index apart only to put it together again, or to test the row:

    x + (i // n + down) * n + i % n + right      is      x + down * n + right + i
    i // n + down < rows                         is      i < (rows - down) * n

Both are then affine over the whole block. The first reads the offsets as a polynomial, in which
each `a % b` is `a - a // b * b`, and succeeds if the quotients cancel.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Generator

from blockdsl.analysis.memo import Memo
from blockdsl.analysis.no_wrap import int64_offset, is_no_wrap, is_sign_extension, keep_wrapping
from blockdsl.analysis.ranges import range_of
from blockdsl.analysis.splats import as_scalar
from blockdsl.ir.dtypes import SIGNED, i32, i64
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import Type, UOp, const

_MOST_TERMS = 32
_MODEST = 1 << 30  # Sums and products of a few numbers below this fit in an int64.

# A coefficient for each product. A product lists its factors, in the order in which they were met.
_Polynomial = dict[tuple[UOp, ...], int]


def divides(block: UOp) -> bool:
    """Return whether a block is computed with `//` or `%` of blocks, or their shifts and masks."""
    blocks = toposort([block], lambda node: node.src if node.shape and not node.is_effect else ())
    return any(node.shape and (node.op in (Op.IDIV, Op.MOD) or _cuts_bits(node)) for node in blocks)


def _cuts_bits(node: UOp) -> bool:
    return node.op in (Op.SHR, Op.AND) and node.dtype in SIGNED and node.src[1].op is Op.CONST


class Recombiner(Memo[UOp, _Polynomial]):
    """Maps an offset to its polynomial. The sums that feed a pointer do not overflow."""

    def __init__(self, simplify: Callable[[UOp], UOp]) -> None:
        super().__init__(self._polynomial)
        self.simplify = simplify
        self._ranks: dict[UOp, int] = {}

    def pointer(self, pointer: UOp) -> UOp | None:
        """Return the same pointers with no division of blocks, if there is such a form."""
        base, terms = self._split(pointer)
        if any(divides(x) for x in (base, *itertools.chain(*terms))):
            return None
        for product in sorted(terms, key=lambda product: any(x.shape for x in product)):
            factors = (x.cast(i64) for x in product)
            base = base.index(functools.reduce(operator.mul, factors, const(terms[product], i64)))
        return self.simplify(base.expand(pointer.shape))

    def _split(self, pointer: UOp) -> tuple[UOp, _Polynomial]:
        """Return the pointer that a chain of INDEX ops and views starts from, and its offsets."""
        chain = toposort([pointer], lambda x: x.src[:1] if _moves_pointers(x) else ())
        base, total = chain[0], _Polynomial()
        for node in chain[1:]:
            if node.op is Op.INDEX:
                total = _sum(total, self[node.operand("offset")])
            elif node.op is not Op.HINT:
                base, total = self._viewed(node, base), self._view(node, total)
        return base, total

    def _polynomial(self, node: UOp) -> Generator[UOp, _Polynomial, _Polynomial]:
        if (scalar := as_scalar(node)) is not None:
            return self._factor(scalar)
        if node.op is Op.HINT or is_sign_extension(node):
            return (yield node.src[0])
        if node.op in Group.VIEW:
            return self._view(node, (yield node.src[0]))
        if (offset := int64_offset(node)) is not None:
            return _sum((yield node.src[0]), self._factor(offset))
        if not is_no_wrap(node):
            return self._exact(node)
        first = yield node.src[0]
        if node.op is Op.NEG:
            return _sum({}, first, -1)
        second = yield node.src[1]
        if node.op is Op.MUL:
            found = self._product(first, second)
        else:
            found = _sum(first, second, -1 if node.op is Op.SUB else 1)
        return found if len(found) <= _MOST_TERMS else self._factor(node)

    def _exact(self, node: UOp) -> _Polynomial:
        """Return the polynomial of a value that may wrap, with only its remainders written out."""
        total = _Polynomial()
        while node.dtype in SIGNED and len(total) < _MOST_TERMS:
            if node.op is Op.MOD and (by := as_scalar(node.src[1])) is not None:
                quotient = node.replace(op=Op.IDIV)
            elif node.op is Op.AND and _cuts_bits(node) and _is_low_mask(node.src[1].arg):
                by = const(node.src[1].arg + 1, i64)
                quotient = node.src[0] >> node.src[1].arg.bit_length()
            else:
                break
            multiple = self._product(self._factor(self._one_division(quotient)), self._factor(by))
            total, node = _sum(total, multiple, -1), node.src[0]
        return _sum(total, self._factor(keep_wrapping(self._one_division(node))))

    def _one_division(self, node: UOp) -> UOp:
        """Return `x // a // b` as `x // (a * b)` for constants, and any other node as it is."""
        while node.op in (Op.IDIV, Op.SHR) and node.src[0].op is node.op:
            (x, a), b = node.src[0].src, node.src[1]
            if not all(by.op is Op.CONST and by.arg > 0 for by in (a, b)):
                break
            both = a.arg * b.arg if node.op is Op.IDIV else a.arg + b.arg
            if both > node.dtype.max:
                break
            node = x.alu(node.op, both)
        return self.simplify(node)

    def _factor(self, node: UOp) -> _Polynomial:
        while is_sign_extension(node) and not node.shape:
            node = node.src[0]
        if node.op is Op.CONST:
            return {(): node.arg} if node.arg else {}
        self._ranks.setdefault(node, len(self._ranks))
        return {(node,): 1}

    def _product(self, a: _Polynomial, b: _Polynomial) -> _Polynomial:
        total: Counter[tuple[UOp, ...]] = Counter()
        for (left, m), (right, n) in itertools.product(a.items(), b.items()):
            total[tuple(sorted(left + right, key=self._ranks.__getitem__))] += m * n
        return _sum({}, total)

    def _view(self, view: UOp, polynomial: _Polynomial) -> _Polynomial:
        total = _Polynomial()
        for product, coefficient in polynomial.items():
            factors = (self._factor(self._viewed(view, x)) for x in product)
            total = _sum(total, functools.reduce(self._product, factors, {(): coefficient}))
        return total

    def _viewed(self, view: UOp, x: UOp) -> UOp:
        if not x.shape:
            return x
        return self.simplify(view.replace(type=Type(x.dtype, view.shape), src=[x]))


def _moves_pointers(node: UOp) -> bool:
    return bool(node.shape) and (node.op in Group.VIEW or node.op in (Op.INDEX, Op.HINT))


def _is_low_mask(value: int) -> bool:
    return 0 < value < _MODEST and value & (value + 1) == 0


def _sum(a: _Polynomial, b: _Polynomial, sign: int = 1) -> _Polynomial:
    total = {**a, **{product: a.get(product, 0) + sign * count for product, count in b.items()}}
    return {product: count for product, count in total.items() if count}


def compare_dividend(test: UOp) -> tuple[UOp, UOp] | None:
    """Turn a comparison of `x // n + a` with a scalar into one of `x`.

    Return the new comparison, and a scalar guard under which the two are equal.
    """
    if test.op not in (Op.CMPLT, Op.CMPLE) or test.src[0].dtype not in (i32, i64):
        return None
    below = as_scalar(test.src[0]) is None  # whether the quotient is on the lesser side
    (node, views, shift), limit = _shifted(test.src[not below]), test.src[below]
    if node.op is not Op.IDIV or not node.shape or divides(node.src[0]):
        return None
    x, by, bound = node.src[0], as_scalar(node.src[1]), as_scalar(limit)
    if by is None or bound is None:
        return None
    # A divisor of 2 or more halves the quotient's range, so adding a modest shift cannot wrap.
    guard = by.ge(2) & by.le(i32.max) & shift.gt(-_MODEST) & shift.lt(_MODEST)
    guard &= bound.ge(i32.min) & bound.le(i32.max)
    least = bound.cast(i64) - shift.cast(i64) + int((test.op is Op.CMPLE) == below)
    # This is the lowest dividend whose quotient, which is truncated, is `least` or more.
    first = least.gt(0).where(least * by.cast(i64), (least - 1) * by.cast(i64) + 1)
    for view in reversed(views):
        x = view.replace(src=[x])
    return x.cast(i64).lt(first) if below else x.cast(i64).ge(first), guard


def guard_of_true_test(test: UOp, all_true: Callable[[UOp], UOp | None]) -> UOp | None:
    """Return a scalar under which a test like `0 <= x % n` or `x % n - 1 < n` is true throughout.

    `all_true` is the address analysis's.
    """
    if test.op not in (Op.CMPLT, Op.CMPLE) or test.src[0].dtype not in (i32, i64):
        return None
    below = as_scalar(test.src[0]) is None
    (node, _, shift), bound = _shifted(test.src[not below]), as_scalar(test.src[below])
    if node.op is not Op.MOD or not node.shape or bound is None:
        return None
    by, shifts, strict = as_scalar(node.src[1]), range_of(shift), test.op is Op.CMPLT
    if by is None or max(-shifts.low, shifts.high) >= _MODEST:
        return None
    if below:
        room = 0 if bound is by else range_of(bound).low - range_of(by).high
        holds = shifts.high + strict <= room + 1
    else:
        holds = range_of(bound).high + strict <= shifts.low
    signs = all_true(node.src[0].ge(0)) if holds and not divides(node.src[0]) else None
    return signs and signs & by.gt(0) & by.le(_MODEST)


def _shifted(node: UOp) -> tuple[UOp, list[UOp], UOp]:
    """Return the block under the views and scalar terms of `node`, the views and the sum."""
    views, shift = [], const(0, node.dtype)
    while node.shape:
        if node.op in Group.VIEW:
            views.append(node)
            node = node.src[0]
        elif node.op in (Op.ADD, Op.SUB) and (term := as_scalar(node.src[1])) is not None:
            node, shift = node.src[0], shift.alu(node.op, term)
        elif node.op is Op.ADD and (term := as_scalar(node.src[0])) is not None:
            node, shift = node.src[1], shift + term
        else:
            break
    return node, views, shift
