"""A block as its first element, plus a step for each bit of its index that is 1.

    rows[:, None] * stride + cols[None, :]      # shape (4, 8), rows = first + arange(0, 4)

has origin `first * stride`, steps 1, 2, 4 for the column's bits, and `stride`, `2 * stride` for the
row's. A question may be about some of the bits only. The origin is then a block: the elements
where those bits are 0.

`%`, `//`, `minimum` and `where` are linear piecewise; their guard says that the block lies on one
piece. Sums wrap as their dtype does, so a wider cast needs a guard too, except on the way to a
pointer, where signed sums and products are trusted not to overflow.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Iterable
from typing import NamedTuple

from blockdsl.ir.dtypes import INTS, SIGNED, DType, i64, integer, pointee, u1
from blockdsl.ir.numerics import fit
from blockdsl.ir.ops import Group, Op, OpKind
from blockdsl.ir.shapes import Shape
from blockdsl.ir.uop import Type, UOp, const, iota
from blockdsl.passes.address.bits import all_bits, axis_bits, set_bits, source_bits, without_bits
from blockdsl.passes.licence import is_sign_extension, is_trusted_sum, whole_offset
from blockdsl.passes.memo import Memo
from blockdsl.passes.movement import as_scalar


class Step(NamedTuple):
    """`factor` times an int64 scalar, or times 1. Keeping them apart shows when a step doubles."""

    factor: int
    unit: UOp | None = None

    def times(self, scale: int) -> Step:
        count = int(fit(self.factor * scale, i64))
        return Step(count, self.unit if count else None)

    def scaled(self, scale: UOp) -> Step:
        if scale.op is Op.CONST or not self.factor:
            return self.times(scale.arg if self.factor else 0)
        scale = scale.cast(i64)
        return Step(self.factor, scale if self.unit is None else self.unit * scale)

    def plus(self, other: Step) -> Step:
        if not self.factor or not other.factor:
            return self if self.factor else other
        if self.unit is other.unit:
            return Step(self.factor + other.factor, self.unit).times(1)
        common = math.gcd(self.factor, other.factor)
        a, b = (Step(step.factor // common, step.unit).node(i64) for step in (self, other))
        return Step(common, a + b)

    def node(self, dtype: DType) -> UOp:
        count = const(self.factor, dtype)
        return count if self.unit is None else self.unit.cast(dtype) * count


class Linear(NamedTuple):
    origin: UOp  # a scalar if all its elements are one
    steps: dict[int, Step]
    guard: UOp
    whole: bool = False  # the sum is right in whole numbers too: it does not wrap

    @property
    def is_flat(self) -> bool:
        return not any(step.factor for step in self.steps.values())

    def reach(self) -> tuple[int, int] | None:
        """How far below and above the origin the block goes, if every step is a constant."""
        if any(step.unit is not None for step in self.steps.values()):
            return None
        counts = [step.factor for step in self.steps.values()]
        return sum(min(count, 0) for count in counts), sum(max(count, 0) for count in counts)

    def stride(self, bits: Iterable[int]) -> Step | None:
        """The step of the lowest of `bits`, if each of the others doubles it."""
        steps = [self.steps[bit] for bit in bits] or [Step(0)]
        doubles = all(step == steps[0].times(1 << place) for place, step in enumerate(steps))
        return steps[0] if doubles else None


class Question(NamedTuple):
    node: UOp
    bits: frozenset[int]
    trusted: bool = False  # it feeds a pointer; the answer's origin is int64


Answer = Generator[Question, Linear | None, Linear | None]

_DIVISIONS = (Op.IDIV, Op.MOD, Op.SHR, Op.AND, Op.SHL)


class Linearity(Memo[Question, Linear | None]):
    """Answers a `Question` with simplified nodes, or None if the block is not linear."""

    def __init__(self, simplify: Callable[[UOp], UOp]) -> None:
        super().__init__(self._simplified)
        self.simplify = simplify

    def _simplified(self, question: Question) -> Answer:
        found = yield from self._answer(question)
        if found is None or (guard := self.simplify(found.guard)).is_const(False):
            return None
        origin = self.simplify(found.origin)
        return found._replace(origin=_collapsed(origin), guard=_collapsed(guard))

    def _answer(self, question: Question) -> Answer:
        node, bits, trusted = question
        op = node.op
        if not bits or op is Op.CONST:
            origin = _collapsed(node if not bits else as_scalar(node) or node)
            flat = dict.fromkeys(bits, Step(0))
            return Linear(origin.cast(i64) if trusted else origin, flat, const(True, u1), True)
        if op is Op.HINT:
            return (yield question._replace(node=node.src[0]))
        if op in Group.VIEW:
            return (yield from _view(question))
        if trusted and is_sign_extension(node):
            return (yield question._replace(node=node.src[0]))
        if trusted and (offset := whole_offset(node)) is not None:
            found = yield question._replace(node=node.src[0])
            return found and found._replace(origin=found.origin + offset, whole=False)
        if trusted and not is_trusted_sum(node):
            found = yield Question(node, bits)
            found = found and (found if node.dtype.bits == 64 else without_wrapping(found))
            return found and found._replace(origin=found.origin.cast(i64))
        if op is Op.IOTA:
            return _iota(node, bits)
        if op not in Group.ELEMENTWISE:
            return None
        if op is Op.WHERE:
            return (yield from self._select(node, bits))
        operands = []
        for source in node.src:
            counts = op is Op.INDEX and not source.dtype.is_ptr()
            if (found := (yield Question(source, bits, trusted or counts))) is None:
                return None
            operands.append(found)
        if op is Op.INDEX or (op in Group.SUM and node.dtype in INTS):
            return _sum(node, *operands)
        if all(operand.is_flat for operand in operands):
            return _on_origins(node, operands)
        if op is Op.CAST or op is Op.BITCAST:
            return _convert(operands[0], node.dtype)
        if op is Op.MIN or op is Op.MAX:
            return _clamp(node, *operands)
        if op in _DIVISIONS and operands[1].is_flat:
            return _divide(node, *operands)
        return None

    def _select(self, node: UOp, bits: frozenset[int]) -> Answer:
        """Either both choices run in step, or the guard says that the first is always taken."""
        test, a, b = node.src
        chosen, other, flat = (
            (yield Question(a, bits)),
            (yield Question(b, bits)),
            (yield Question(test, bits)),
        )
        if chosen and other and flat and flat.is_flat and chosen.steps == other.steps:
            return _on_origins(node, [flat, chosen, other])._replace(
                steps=chosen.steps, whole=False
            )
        guard = yield from always(test, bits)
        return chosen._replace(guard=chosen.guard & guard) if chosen and guard else None


def always(test: UOp, bits: frozenset[int]) -> Generator[Question, Linear | None, UOp | None]:
    """A condition under which `test` is true whatever `bits` are."""
    guard = const(True, u1)
    for part in conjuncts(test):
        if (flat := (yield Question(part, bits))) is not None and flat.is_flat:
            guard &= flat.guard & flat.origin
            continue
        if part.op not in (Op.CMPLT, Op.CMPLE) or part.src[0].dtype not in INTS:
            return None
        a, b = (yield Question(part.src[0], bits)), (yield Question(part.src[1], bits))
        if a is None or b is None or (ordered := _ordered(part, a, b)) is None:
            return None
        guard &= ordered
    return guard


def conjuncts(mask: UOp) -> list[UOp]:
    """Blocks whose AND is `mask`. Views of a comparison are moved onto its operands."""
    found: dict[UOp, None] = {}
    pending: list[tuple[UOp, tuple[UOp, ...]]] = [(mask, ())]
    seen = set()
    while pending:
        node, views = item = pending.pop()
        if item in seen:
            continue
        seen.add(item)
        if node.op is Op.AND:
            pending += [(source, views) for source in reversed(node.src)]
        elif node.op in Group.VIEW and node.src[0].shape:
            pending.append((node.src[0], (node, *views)))
        elif node.op is Op.HINT:
            pending.append((node.src[0], views))
        elif node.op in Group.COMPARISON:
            found[UOp(node.op, mask.type, tuple(_viewed(x, views) for x in node.src))] = None
        else:
            found[_viewed(node, views)] = None
    return list(found)


def _viewed(x: UOp, views: Iterable[UOp]) -> UOp:
    for view in views:
        x = UOp(view.op, Type(x.dtype, view.shape), (x,), view.arg)
    return x


def _collapsed(x: UOp) -> UOp:
    return as_scalar(x) or (x.reshape(()) if x.numel == 1 else x)


def _all_guards(forms: Iterable[Linear]) -> UOp:
    first, *others = (form.guard for form in forms)
    for guard in others:
        first &= guard
    return first


def _iota(node: UOp, bits: frozenset[int]) -> Linear:
    origin = iota(node.numel >> len(bits))
    for bit in sorted(bits):  # make room for each bit that is asked about
        origin = origin + (origin & -(1 << bit)) if origin.numel > 1 else origin
    return Linear(origin, {bit: Step(1 << bit) for bit in bits}, const(True, u1), True)


def _view(question: Question) -> Answer:
    view, bits, trusted = question
    sources = source_bits(view)
    asked = {source for bit in bits if (source := sources[bit]) is not None}
    if view.op is Op.SHRINK:
        asked.update(axis_bits(view.src[0].shape, view.arg.axis))
    found = yield Question(view.src[0], frozenset(asked), trusted)
    if found is None:
        return None
    origin, shape = found.origin, without_bits(view.shape, bits)
    steps, shift = dict(found.steps), Step(0)
    for bit in asked.intersection(set_bits(view)):
        shift, steps[bit] = shift.plus(steps[bit]), steps[bit].times(-1)
    if shift.factor:
        moved = shift.node(i64 if origin.dtype.is_ptr() else origin.dtype)
        origin = origin.index(moved) if origin.dtype.is_ptr() else origin + moved
    origin, guard = (_same_view(view, x, shape) for x in (origin, found.guard))
    steps = {bit: Step(0) if (source := sources[bit]) is None else steps[source] for bit in bits}
    return Linear(origin, steps, guard, found.whole)


def _same_view(view: UOp, x: UOp, shape: Shape) -> UOp:
    if not x.shape or view.op is Op.SHRINK:
        return x
    return UOp(view.op, Type(x.dtype, shape), (x,), view.arg)


def _on_origins(node: UOp, operands: list[Linear]) -> Linear:
    shape = max(operand.origin.shape for operand in operands)
    src = tuple(operand.origin.expand(shape) for operand in operands)
    origin = UOp(node.op, Type(node.dtype, shape), src, node.arg)
    return Linear(origin, operands[0].steps, _all_guards(operands), True)


def _sum(node: UOp, a: Linear, b: Linear | None = None) -> Linear | None:
    if b is None:
        return Linear(-a.origin, {bit: step.times(-1) for bit, step in a.steps.items()}, a.guard)
    origin = a.origin.alu(node.op, b.origin)
    if node.op is not Op.MUL:
        sign = -1 if node.op is Op.SUB else 1
        steps = {bit: step.plus(b.steps[bit].times(sign)) for bit, step in a.steps.items()}
        return Linear(origin, steps, a.guard & b.guard)
    if a.is_flat:
        a, b = b, a
    if not a.is_flat and (not b.is_flat or b.origin.shape):
        return None
    steps = {bit: step.scaled(b.origin) for bit, step in a.steps.items()}
    return Linear(origin, steps, a.guard & b.guard)


def without_wrapping(form: Linear) -> Linear | None:
    """The same block, with a guard that keeps its sum inside its dtype."""
    if form.whole or form.is_flat:
        return form
    origin, dtype = form.origin, form.origin.dtype
    signed = integer(dtype.bits, signed=True)
    steps = {
        bit: Step(int(fit(count, signed)), unit and unit.cast(signed).cast(i64)).times(1)
        for bit, (count, unit) in form.steps.items()
    }
    form = Linear(origin, steps, form.guard, whole=True)
    if (reach := form.reach()) is not None:
        down, up = reach
        if up - down > dtype.max - dtype.min:
            return None
        return form._replace(
            guard=form.guard & origin.ge(dtype.min - down) & origin.le(dtype.max - up)
        )
    if dtype.bits == 64 or any(abs(step.factor) >> 24 for step in steps.values()):
        return None  # the guard itself could overflow
    low = high = origin.cast(i64)
    for unit in dict.fromkeys(step.unit for step in steps.values()):
        counts = [step.factor for step in steps.values() if step.unit is unit]
        a, b = (
            Step(sum(pick(count, 0) for count in counts), unit).node(i64) for pick in (min, max)
        )
        low, high = low + a.minimum(b), high + a.maximum(b)
    return form._replace(guard=form.guard & low.ge(dtype.min) & high.le(dtype.max))


def _convert(form: Linear, dtype: DType) -> Linear | None:
    source = form.origin.dtype
    if source in INTS and dtype in INTS:
        if dtype.bits <= source.bits:
            return Linear(form.origin.cast(dtype), form.steps, form.guard)
        whole = without_wrapping(form)
        keeps_value = dtype in SIGNED or source not in SIGNED
        return whole and whole._replace(origin=whole.origin.cast(dtype), whole=keeps_value)
    if not all(side.is_ptr() or side in INTS for side in (source, dtype)):
        return None
    old, new = (pointee(side).itemsize if side.is_ptr() else 1 for side in (source, dtype))
    if not new or any(step.factor * old % new for step in form.steps.values()):
        return None
    steps = {bit: Step(count * old // new, unit) for bit, (count, unit) in form.steps.items()}
    return Linear(form.origin.bitcast(dtype), steps, form.guard)


def _ordered(test: UOp, a: Linear, b: Linear) -> UOp | None:
    """A condition under which all of `a` comes before all of `b`, by the comparison `test`."""
    first, second = without_wrapping(a), without_wrapping(b)
    if not (first and second and (below := first.reach()) and (above := second.reach())):
        return None
    ordered = (first.origin + below[1]).alu(test.op, second.origin + above[0])
    return first.guard & second.guard & ordered


def _clamp(node: UOp, a: Linear, b: Linear) -> Linear | None:
    """The operand that varies, where the other does not cut it off."""
    if a.is_flat:
        a, b = b, a
    test = node.src[0].le(node.src[1])
    guard = _ordered(test, a, b) if node.op is Op.MIN else _ordered(test, b, a)
    whole = without_wrapping(a)
    return whole._replace(guard=guard) if whole and guard else None


def _divisor(op: OpKind, by: UOp) -> int | None:
    """The constant that a division, a shift or a mask of low or high bits cuts a number at."""
    if by.op is not Op.CONST:
        return None
    size: int = by.arg
    if op in (Op.SHL, Op.SHR):
        size = 1 << size if 0 <= size < by.dtype.bits else 0
    elif op is Op.AND:
        size = -size if size < 0 else size + 1
        size = 0 if size & (size - 1) else size
    return size if 0 < size <= by.dtype.max else None


def _divide(node: UOp, x: Linear, by: Linear) -> Linear | None:
    """Steps that the divisor divides go to the quotient; the others must fit in the remainder."""
    op, size = node.op, _divisor(node.op, by.origin)
    origin, guard = x.origin.alu(op, by.origin), by.guard
    if op is Op.SHL and size:
        return Linear(origin, {bit: s.times(size) for bit, s in x.steps.items()}, guard & x.guard)
    form = x if op is Op.AND else without_wrapping(x)
    if form is None or (extent := form.reach()) is None:
        return None
    inside = {bit: Step(0) if size and s.factor % size == 0 else s for bit, s in form.steps.items()}
    down, up = form._replace(steps=inside).reach() or extent
    if up - down >= (size or node.dtype.max):
        return None
    if op in (Op.IDIV, Op.MOD):
        left, last = x.origin % by.origin, by.origin - 1
        guard &= (x.origin + extent[0]).ge(0) & by.origin.gt(0)
    elif size:
        left, last = x.origin & (size - 1), const(size - 1, node.dtype)
    else:
        return None
    guard &= form.guard & (last - left).ge(up) & (left.ge(-down) if down else True)
    if op is Op.MOD or (op is Op.AND and by.origin.arg >= 0):
        return Linear(origin, inside, guard, whole=True)
    scale = 1 if op is Op.AND else size or 1
    steps = {bit: Step((s.factor - inside[bit].factor) // scale) for bit, s in form.steps.items()}
    return Linear(origin, steps, guard, whole=op is not Op.AND)


def every_bit(x: UOp) -> frozenset[int]:
    return frozenset(all_bits(x.shape))
