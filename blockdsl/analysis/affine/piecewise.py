"""The ops that are linear only in pieces: casts, `minimum`, `maximum`, `//`, `%`, shifts and masks.

    (first + arange(0, 8)) % n

is `first % n` plus steps of 1, 2 and 4, under the guard that the 8 lie between two multiples of n.
Each function takes linear forms and gives one, or None.
"""

from __future__ import annotations

from blockdsl.analysis.affine.forms import Linear, Step, without_wrapping
from blockdsl.ir.dtypes import INTS, SIGNED, DType, pointee
from blockdsl.ir.ops import Op, OpKind
from blockdsl.ir.uop import UOp, const


def convert(form: Linear, dtype: DType) -> Linear | None:
    """A cast between integers, or a bitcast that has a pointer on either side."""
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


def always_before(test: UOp, a: Linear, b: Linear) -> UOp | None:
    """A condition under which all of `a` comes before all of `b`, by the comparison `test`."""
    first, second = without_wrapping(a), without_wrapping(b)
    if not (first and second and (below := first.reach()) and (above := second.reach())):
        return None
    ordered = (first.origin + below[1]).alu(test.op, second.origin + above[0])
    return first.guard & second.guard & ordered


def clamp(node: UOp, a: Linear, b: Linear) -> Linear | None:
    """The operand that varies, where the other does not cut it off."""
    if a.is_flat:
        a, b = b, a
    test = node.src[0].le(node.src[1])
    guard = always_before(test, a, b) if node.op is Op.MIN else always_before(test, b, a)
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


def divide(node: UOp, x: Linear, by: Linear) -> Linear | None:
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
