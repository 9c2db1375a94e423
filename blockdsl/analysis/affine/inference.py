"""A block as its first element, plus a step for each bit of its index that is 1.

    rows[:, None] * stride + cols[None, :]      # shape (4, 8), rows = first + arange(0, 4)

has origin `first * stride`, steps 1, 2, 4 for the column's bits, and `stride`, `2 * stride` for the
row's. A question may be about some of the bits only. The origin is then a block: the elements
where those bits are 0.

`%`, `//`, `minimum` and `where` are linear piecewise; their guard says that the block lies on one
piece. Sums wrap as their dtype does, so a wider cast needs a guard too, except on the way to a
pointer, where signed sums and products are trusted not to overflow (analysis/no_wrap.py).
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from typing import NamedTuple

from blockdsl.analysis.affine.forms import Linear, Step, without_wrapping
from blockdsl.analysis.affine.piecewise import always_before, clamp, convert, divide
from blockdsl.analysis.conjuncts import conjuncts
from blockdsl.analysis.index_bits import all_bits, inverted_bits, source_bits, without_bits
from blockdsl.analysis.memo import Memo
from blockdsl.analysis.no_wrap import is_sign_extension, is_trusted_sum, whole_offset
from blockdsl.analysis.splats import as_scalar
from blockdsl.ir.dtypes import INTS, i64, u1
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.shapes import Shape, axis_bits
from blockdsl.ir.uop import Type, UOp, const, iota


class Question(NamedTuple):
    """How does `node` change with these bits of its index?"""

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
        found = yield from _answer(question)
        if found is None or (guard := self.simplify(found.guard)).is_const(False):
            return None
        origin = self.simplify(found.origin)
        return found._replace(origin=_collapsed(origin), guard=_collapsed(guard))


def _answer(question: Question) -> Answer:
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
    if op is Op.WHERE:
        return (yield from _select(node, bits))
    if op not in Group.ELEMENTWISE:
        return None
    operands = []
    for source in node.src:
        counts = op is Op.INDEX and not source.dtype.is_ptr()
        if (found := (yield Question(source, bits, trusted or counts))) is None:
            return None
        operands.append(found)
    return _elementwise(node, operands)


def _elementwise(node: UOp, operands: list[Linear]) -> Linear | None:
    op = node.op
    if op is Op.INDEX or (op in Group.SUM and node.dtype in INTS):
        return _sum(node, *operands)
    if all(operand.is_flat for operand in operands):
        return _on_origins(node, operands)
    if op is Op.CAST or op is Op.BITCAST:
        return convert(operands[0], node.dtype)
    if op is Op.MIN or op is Op.MAX:
        return clamp(node, *operands)
    if op in _DIVISIONS and operands[1].is_flat:
        return divide(node, *operands)
    return None


def _select(node: UOp, bits: frozenset[int]) -> Answer:
    """Either both choices run in step, or the guard says that the first is always taken."""
    test, a, b = node.src
    chosen = yield Question(a, bits)
    other = yield Question(b, bits)
    flat = yield Question(test, bits)
    if chosen and other and flat and flat.is_flat and chosen.steps == other.steps:
        return _on_origins(node, [flat, chosen, other])._replace(steps=chosen.steps, whole=False)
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
        if a is None or b is None or (ordered := always_before(part, a, b)) is None:
            return None
        guard &= ordered
    return guard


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
    """A view renumbers the bits. A flip or a pick also moves the origin along those it sets."""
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
    for bit in asked.intersection(inverted_bits(view)):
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
    """An op on operands that do not change with the bits is that op on their origins."""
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


def every_bit(x: UOp) -> frozenset[int]:
    return frozenset(all_bits(x.shape))
