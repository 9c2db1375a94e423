"""Piecewise affine ops: casts, `minimum`, `maximum`, `//`, `%`, shifts and bit masks.

    (first + arange(0, 8)) % n

is `first % n` plus strides of 1, 2 and 4, under the guard that all 8 values lie between two
multiples of n. Each function takes its operands' affine forms, and returns None if the result has
none.
"""

from __future__ import annotations

from blockdsl.analysis.affine.forms import AffineForm, Stride, without_wrapping
from blockdsl.ir.declaration import OpKind
from blockdsl.ir.dtypes import INTS, SIGNED, DType, pointee
from blockdsl.ir.ops import Op
from blockdsl.ir.uop import UOp, const


def convert(form: AffineForm, dtype: DType) -> AffineForm | None:
    """Return the form of a cast between integers, or of a bitcast to or from a pointer."""
    source = form.origin.dtype
    if source in INTS and dtype in INTS:
        if dtype.bits <= source.bits:
            return AffineForm(form.origin.cast(dtype), form.strides, form.guard)
        exact = without_wrapping(form)
        keeps_value = dtype in SIGNED or source not in SIGNED
        return exact and exact._replace(origin=exact.origin.cast(dtype), exact=keeps_value)
    if not all(side.is_ptr() or side in INTS for side in (source, dtype)):
        return None
    old, new = (pointee(side).itemsize if side.is_ptr() else 1 for side in (source, dtype))
    if not new or any(stride.factor * old % new for stride in form.strides.values()):
        return None
    strides = {bit: Stride(count * old // new, unit) for bit, (count, unit) in form.strides.items()}
    return AffineForm(form.origin.bitcast(dtype), strides, form.guard)


def always_before(test: UOp, a: AffineForm, b: AffineForm) -> UOp | None:
    """Return a condition under which the comparison `test` holds for all of `a` and `b`."""
    first, second = without_wrapping(a), without_wrapping(b)
    if not (first and second and (below := first.reach()) and (above := second.reach())):
        return None
    ordered = (first.origin + below[1]).alu(test.op, second.origin + above[0])
    if first.origin is second.origin:  # as in a triangular mask. Under the guards neither wraps.
        ordered = const(below[1] < above[0] + (test.op is Op.CMPLE), ordered.dtype, ordered.shape)
    return first.guard & second.guard & ordered


def clamp(node: UOp, a: AffineForm, b: AffineForm) -> AffineForm | None:
    """Return the form of a MIN or MAX: the varying operand's, guarded against being clamped."""
    if a.is_uniform:
        a, b = b, a
    test = node.src[0].le(node.src[1])
    guard = always_before(test, a, b) if node.op is Op.MIN else always_before(test, b, a)
    exact = without_wrapping(a)
    return exact._replace(guard=guard) if exact and guard else None


def _divisor(op: OpKind, by: UOp) -> int | None:
    """Return the constant at which a division, a shift or a low or high bit mask cuts a number."""
    if by.op is not Op.CONST:
        return None
    size: int = by.arg
    if op in (Op.SHL, Op.SHR):
        size = 1 << size if 0 <= size < by.dtype.bits else 0
    elif op is Op.AND:
        size = -size if size < 0 else size + 1
        size = 0 if size & (size - 1) else size
    return size if 0 < size <= by.dtype.max else None


def divide(node: UOp, x: AffineForm, by: AffineForm) -> AffineForm | None:
    """Return the form of a quotient, a remainder, a shift or a bit mask.

    Strides that the divisor divides go to the quotient. The others must fit in the remainder.
    """
    op, size = node.op, _divisor(node.op, by.origin)
    origin, guard = x.origin.alu(op, by.origin), by.guard
    if op is Op.SHL and size:
        return AffineForm(
            origin, {bit: s.times(size) for bit, s in x.strides.items()}, guard & x.guard
        )
    form = x if op is Op.AND else without_wrapping(x)
    if form is None or (extent := form.reach()) is None:
        return None
    inside = {
        bit: Stride(0) if size and s.factor % size == 0 else s for bit, s in form.strides.items()
    }
    down, up = form._replace(strides=inside).reach() or extent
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
        return AffineForm(origin, inside, guard, exact=True)
    scale = 1 if op is Op.AND else size or 1
    strides = {
        bit: Stride((s.factor - inside[bit].factor) // scale) for bit, s in form.strides.items()
    }
    return AffineForm(origin, strides, guard, exact=op is not Op.AND)
