"""Finds a block's affine form: its first element, plus a stride for each index bit that is 1.

    rows[:, None] * stride + cols[None, :]      # shape (4, 8), rows = first + arange(0, 4)

has the origin `first * stride`, the strides 1, 2 and 4 for the column's bits, and `stride` and `2 *
stride` for the row's. A query may be about some of the bits only. The origin is then a block, made
of the elements where those bits are 0.

`%`, `//`, `minimum` and `where` are piecewise affine, and their guard says that the block lies on
one piece. Sums wrap as their dtype does, so a widening cast needs a guard too. On the way to a
pointer it needs none, since signed sums and products are assumed not to overflow there
(analysis/no_wrap.py).
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from typing import NamedTuple

from blockdsl.analysis.affine.forms import AffineForm, Stride, without_wrapping
from blockdsl.analysis.affine.piecewise import always_before, clamp, convert, divide
from blockdsl.analysis.conjuncts import conjuncts
from blockdsl.analysis.index_bits import all_bits, inverted_bits, source_bits, without_bits
from blockdsl.analysis.memo import Memo
from blockdsl.analysis.no_wrap import int64_offset, is_no_wrap, is_sign_extension
from blockdsl.analysis.splats import as_scalar
from blockdsl.ir.dtypes import INTS, i64, u1
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.shapes import Shape, axis_bits
from blockdsl.ir.uop import Type, UOp, const, iota


class AffineQuery(NamedTuple):
    """Asks how `node` changes with these bits of its index."""

    node: UOp
    bits: frozenset[int]
    no_wrap: bool = False  # The node feeds a pointer, and the answer's origin is an int64.


Answer = Generator[AffineQuery, AffineForm | None, AffineForm | None]

_PIECEWISE = (Op.IDIV, Op.MOD, Op.SHR, Op.AND, Op.SHL)


class AffineInference(Memo[AffineQuery, AffineForm | None]):
    """Answers an `AffineQuery` with simplified nodes, or None if the block is not affine."""

    def __init__(self, simplify: Callable[[UOp], UOp]) -> None:
        super().__init__(self._simplified)
        self.simplify = simplify

    def _simplified(self, query: AffineQuery) -> Answer:
        found = yield from _answer(query)
        if found is None or (guard := self.simplify(found.guard)).is_const(False):
            return None
        origin = self.simplify(found.origin)
        return found._replace(origin=_collapsed(origin), guard=_collapsed(guard))


def _answer(query: AffineQuery) -> Answer:
    node, bits, no_wrap = query
    op = node.op
    if not bits or op is Op.CONST:
        origin = _collapsed(node if not bits else as_scalar(node) or node)
        uniform = dict.fromkeys(bits, Stride(0))
        return AffineForm(origin.cast(i64) if no_wrap else origin, uniform, const(True, u1), True)
    if op is Op.HINT:
        return (yield query._replace(node=node.src[0]))
    if op in Group.VIEW:
        return (yield from _view(query))
    if no_wrap and is_sign_extension(node):
        return (yield query._replace(node=node.src[0]))
    if no_wrap and (offset := int64_offset(node)) is not None:
        found = yield query._replace(node=node.src[0])
        return found and found._replace(origin=found.origin + offset, exact=False)
    if no_wrap and not is_no_wrap(node):
        found = yield AffineQuery(node, bits)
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
        is_offset = op is Op.INDEX and not source.dtype.is_ptr()
        if (found := (yield AffineQuery(source, bits, no_wrap or is_offset))) is None:
            return None
        operands.append(found)
    return _elementwise(node, operands)


def _elementwise(node: UOp, operands: list[AffineForm]) -> AffineForm | None:
    op = node.op
    if op is Op.INDEX or (op in Group.SUM and node.dtype in INTS):
        return _sum(node, *operands)
    if all(operand.is_uniform for operand in operands):
        return _on_origins(node, operands)
    if op is Op.CAST or op is Op.BITCAST:
        return convert(operands[0], node.dtype)
    if op is Op.MIN or op is Op.MAX:
        return clamp(node, *operands)
    if op in _PIECEWISE and operands[1].is_uniform:
        return divide(node, *operands)
    return None


def _select(node: UOp, bits: frozenset[int]) -> Answer:
    """Return the form of a WHERE.

    Either the condition is uniform and both choices have the same strides, or the guard says that
    the first choice is always taken.
    """
    test, a, b = node.src
    chosen = yield AffineQuery(a, bits)
    other = yield AffineQuery(b, bits)
    uniform = yield AffineQuery(test, bits)
    if chosen and other and uniform and uniform.is_uniform and chosen.strides == other.strides:
        return _on_origins(node, [uniform, chosen, other])._replace(
            strides=chosen.strides, exact=False
        )
    guard = yield from always(test, bits)
    return chosen._replace(guard=chosen.guard & guard) if chosen and guard else None


def always(
    test: UOp, bits: frozenset[int]
) -> Generator[AffineQuery, AffineForm | None, UOp | None]:
    """Return a condition under which `test` is true for every value of `bits`."""
    guard = const(True, u1)
    for part in conjuncts(test):
        if (uniform := (yield AffineQuery(part, bits))) is not None and uniform.is_uniform:
            guard &= uniform.guard & uniform.origin
            continue
        if part.op not in (Op.CMPLT, Op.CMPLE) or part.src[0].dtype not in INTS:
            return None
        a, b = (yield AffineQuery(part.src[0], bits)), (yield AffineQuery(part.src[1], bits))
        if a is None or b is None or (ordered := always_before(part, a, b)) is None:
            return None
        guard &= ordered
    return guard


def _collapsed(x: UOp) -> UOp:
    """Return `x` as a scalar if it is a splat or has one element."""
    return as_scalar(x) or (x.reshape(()) if x.numel == 1 else x)


def _all_guards(forms: Iterable[AffineForm]) -> UOp:
    first, *others = (form.guard for form in forms)
    for guard in others:
        first &= guard
    return first


def _iota(node: UOp, bits: frozenset[int]) -> AffineForm:
    origin = iota(node.numel >> len(bits))
    for bit in sorted(bits):  # make room for each bit that is asked about
        origin = origin + (origin & -(1 << bit)) if origin.numel > 1 else origin
    return AffineForm(origin, {bit: Stride(1 << bit) for bit in bits}, const(True, u1), True)


def _view(query: AffineQuery) -> Answer:
    """Return the form of a view, which renumbers the bits of its source.

    A flip or a slice also moves the origin, by the strides of the bits that it inverts.
    """
    view, bits, no_wrap = query
    sources = source_bits(view)
    asked = {source for bit in bits if (source := sources[bit]) is not None}
    if view.op is Op.SHRINK:
        asked.update(axis_bits(view.src[0].shape, view.arg.axis))
    found = yield AffineQuery(view.src[0], frozenset(asked), no_wrap)
    if found is None:
        return None
    origin, shape = found.origin, without_bits(view.shape, bits)
    strides, shift = dict(found.strides), Stride(0)
    for bit in asked.intersection(inverted_bits(view)):
        shift, strides[bit] = shift.plus(strides[bit]), strides[bit].times(-1)
    if shift.factor:
        moved = shift.node(i64 if origin.dtype.is_ptr() else origin.dtype)
        origin = origin.index(moved) if origin.dtype.is_ptr() else origin + moved
    origin, guard = (_same_view(view, x, shape) for x in (origin, found.guard))
    strides = {
        bit: Stride(0) if (source := sources[bit]) is None else strides[source] for bit in bits
    }
    return AffineForm(origin, strides, guard, found.exact)


def _same_view(view: UOp, x: UOp, shape: Shape) -> UOp:
    if not x.shape or view.op is Op.SHRINK:
        return x
    return view.replace(type=Type(x.dtype, shape), src=[x])


def _on_origins(node: UOp, operands: list[AffineForm]) -> AffineForm:
    """Apply an op to its operands' origins, which is its form if they are all uniform."""
    shape = max(operand.origin.shape for operand in operands)
    src = tuple(operand.origin.expand(shape) for operand in operands)
    origin = node.replace(type=Type(node.dtype, shape), src=src)
    return AffineForm(origin, operands[0].strides, _all_guards(operands), True)


def _sum(node: UOp, a: AffineForm, b: AffineForm | None = None) -> AffineForm | None:
    if b is None:
        return AffineForm(
            -a.origin, {bit: stride.times(-1) for bit, stride in a.strides.items()}, a.guard
        )
    origin = a.origin.alu(node.op, b.origin)
    if node.op is not Op.MUL:
        sign = -1 if node.op is Op.SUB else 1
        strides = {
            bit: stride.plus(b.strides[bit].times(sign)) for bit, stride in a.strides.items()
        }
        return AffineForm(origin, strides, a.guard & b.guard)
    if a.is_uniform:
        a, b = b, a
    if not a.is_uniform and (not b.is_uniform or b.origin.shape):
        return None
    strides = {bit: stride.scaled(b.origin) for bit, stride in a.strides.items()}
    return AffineForm(origin, strides, a.guard & b.guard)


def every_bit(x: UOp) -> frozenset[int]:
    """Return all the index bits of `x`."""
    return frozenset(all_bits(x.shape))
