"""Renders elementwise UOps and atomics as LLVM instructions, on scalars or vectors.

    alu = Alu(function, Dialect(contract=True))
    value = alu.render(node, [a, b])

The rules read only a node's op, `arg` and dtypes, and take the number of lanes from the operands.
No instruction written here traps or gives poison. Some ops have no rule: MATH, EXP2, LOG2, RSQRT,
float MOD, casts that round to zero, and arithmetic on floats that the dialect lacks. A target must
legalize those, or put a rule of its own in front.
"""

from __future__ import annotations

import dataclasses
import math
import struct
from collections.abc import Sequence

from blockdsl.backends.llvm.builder import Function, Value
from blockdsl.ir import dtypes
from blockdsl.ir.dtypes import FLOATS, DType, pointee
from blockdsl.ir.numerics import Scalar, bits_of
from blockdsl.ir.ops import Atomic, Group, Op
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.uop import UOp

_FLOAT_NAMES = {
    dtypes.fp16: "half",
    dtypes.bf16: "bfloat",
    dtypes.fp32: "float",
    dtypes.fp64: "double",
}

# A rule is called with the `Alu`, the operands' values and the node.
alu_rules = Rules[Value]()


@dataclasses.dataclass(frozen=True)
class Dialect:
    """How a target spells types. Floats that are not `native` are held as integers."""

    native: tuple[DType, ...] = (dtypes.fp32, dtypes.fp64)
    pointer: str = "ptr"
    contract: bool = True  # a multiply and an add may fuse

    def type(self, dtype: DType) -> str:
        if dtype.is_ptr():
            return self.pointer
        return _FLOAT_NAMES[dtype] if dtype in self.native else f"i{dtype.bits}"

    def stored_type(self, dtype: DType) -> str:
        return "i8" if dtype is dtypes.u1 else self.type(dtype)


@dataclasses.dataclass(frozen=True)
class Alu:
    """Renders UOps into `function`. A target puts its own `rules` in front of `alu_rules`."""

    function: Function
    dialect: Dialect
    rules: Rules[Value] = alu_rules

    def constant(self, value: Scalar, dtype: DType) -> Value:
        """Return a scalar constant. `dtype` must hold `value` exactly."""
        element = self.dialect.type(dtype)
        if dtype.is_ptr():
            text = f"inttoptr (i64 {int(value)} to {element})" if value else "null"
        elif dtype in (dtypes.fp32, dtypes.fp64):
            text = "0x" + struct.pack(">d", value).hex()
        elif dtype in self.dialect.native:
            text = f"0x{'H' if dtype is dtypes.fp16 else 'R'}{bits_of(value, dtype):04X}"
        else:
            bits = bits_of(value, dtype) if dtype.is_floating() else int(value)
            return self.function.integer(bits, element)
        return Value(self.function, text, element)

    def render(self, node: UOp, operands: Sequence[Value]) -> Value:
        value = self.rules.apply(node, self, operands)
        assert value is not None, f"{node} of {node.src} was not legalized"
        return value

    def atomic(
        self, atomic: Atomic, dtype: DType, operands: Sequence[Value], syncscope: str = ""
    ) -> Value:
        """Write one lane's atomic, and return the old value.

        The `operands` are (pointer, value), or (pointer, value, compared) for a compare-and-swap.
        """
        pointer, value = operands[:2]
        f, kind = self.function, atomic.kind
        ordering = "monotonic" if atomic.ordering == "relaxed" else atomic.ordering
        reading = "acquire" if ordering in ("acquire", "acq_rel") else "monotonic"
        writing = "release" if ordering in ("release", "acq_rel") else "monotonic"
        scope = f'syncscope("{syncscope}") ' if syncscope else ""
        align = f"align {dtype.itemsize * value.lanes}"
        if kind == "load":
            text = f"load atomic {value.type}, {pointer} {scope}{reading}, {align}"
            return f.emit(value.element, 1, text)
        if kind == "store":
            f.emit_void(f"store atomic {value}, {pointer} {scope}{writing}, {align}")
            return value.like(0)
        if kind == "cas":
            text = f"cmpxchg {pointer}, {operands[2]}, {value} {scope}{ordering} {reading}, {align}"
            pair = f.emit(f"{{{value.type}, i1}}", 1, text)
            return f.emit(value.element, 1, f"extractvalue {pair}, 0")
        unsigned = kind in ("max", "min") and dtype.is_int_unsigned()
        name = "fadd" if dtype.is_floating() else f"u{kind}" if unsigned else kind
        operand = _as_float(value, dtype) if dtype.is_floating() else value
        text = f"atomicrmw {name} {pointer}, {operand} {scope}{ordering}, {align}"
        return f.emit(operand.element, value.lanes, text).convert("bitcast", value.element)


def _as_float(value: Value, dtype: DType) -> Value:
    return value.convert("bitcast", _FLOAT_NAMES[dtype])


def _signedness(node: UOp) -> str:
    return "s" if node.src[0].dtype.is_int_signed() else "u"


@alu_rules.rule(Pat(Op.CONST))
def _const(alu: Alu, operands: Sequence[Value], node: UOp) -> Value:
    return alu.constant(node.arg, node.dtype)


@alu_rules.rule(Pat(Op.HINT))
def _hint(alu: Alu, operands: Sequence[Value], node: UOp) -> Value:
    return operands[0]


@alu_rules.rule(Pat(Op.WHERE))
def _where(alu: Alu, operands: Sequence[Value], node: UOp) -> Value:
    return operands[0].select(operands[1], operands[2])


@alu_rules.rule(Pat(Op.INDEX))
def _index(alu: Alu, operands: Sequence[Value], node: UOp) -> Value:
    return operands[0].gep(operands[1], alu.dialect.stored_type(pointee(node.dtype)))


@alu_rules.rule(Pat(Group.COMPARISON))
def _compare(alu: Alu, operands: Sequence[Value], node: UOp) -> Value:
    predicate = node.op.name[3:].lower()
    if node.src[0].dtype.is_floating():
        predicate = "une" if node.op is Op.CMPNE else "o" + predicate
    elif node.op in (Op.CMPLT, Op.CMPLE):
        predicate = _signedness(node) + predicate
    return operands[0].compare(predicate, operands[1])


# Floats.

_FLOAT_INTRINSICS = {
    Op.ABS: "fabs",
    Op.MULACC: "fma",
    Op.MAX: "maxnum",
    Op.MIN: "minnum",
    Op.FLOOR: "floor",
    Op.CEIL: "ceil",
    Op.TRUNC: "trunc",
    Op.RINT: "rint",
    Op.SQRT: "sqrt",
}


@alu_rules.rule(Pat(tuple(_FLOAT_INTRINSICS), dtype=FLOATS))
def _float_intrinsic(alu: Alu, operands: Sequence[Value], node: UOp) -> Value:
    assert isinstance(node.op, Op)
    return operands[0].intrinsic(_FLOAT_INTRINSICS[node.op], *operands[1:])


@alu_rules.rule(Pat((Op.ADD, Op.SUB, Op.MUL), dtype=FLOATS))
def _float_arithmetic(alu: Alu, operands: Sequence[Value], node: UOp) -> Value:
    flag = " contract" if alu.dialect.contract and node.arg is None else ""
    return operands[0].binary(f"f{node.op.name.lower()}{flag}", operands[1])


@alu_rules.rule(Pat(Op.FDIV))
def _float_divide(alu: Alu, operands: Sequence[Value], node: UOp) -> Value:
    return operands[0].binary("fdiv", operands[1])


@alu_rules.rule(Pat(Op.NEG, dtype=FLOATS))
def _float_negate(alu: Alu, operands: Sequence[Value], node: UOp) -> Value:
    (x,) = operands
    return alu.function.pure(x.element, x.lanes, f"fneg {x}")


# Integers.

_INTEGERS = (*dtypes.INTS, dtypes.u1)


@alu_rules.rule(Pat((Op.ADD, Op.SUB, Op.MUL, Op.AND, Op.OR, Op.XOR), dtype=_INTEGERS))
def _wrapping(alu: Alu, operands: Sequence[Value], node: UOp) -> Value:
    return operands[0].binary(node.op.name.lower(), operands[1])


@alu_rules.rule(Pat((Op.NEG, Op.ABS), dtype=_INTEGERS))
def _negate(alu: Alu, operands: Sequence[Value], node: UOp) -> Value:
    (x,) = operands
    return x.like(0) - x if node.op is Op.NEG else x.intrinsic("smax", x.like(0) - x)


@alu_rules.rule(Pat((Op.MAX, Op.MIN), dtype=_INTEGERS))
def _extreme(alu: Alu, operands: Sequence[Value], node: UOp) -> Value:
    return operands[0].intrinsic(_signedness(node) + node.op.name.lower(), operands[1])


@alu_rules.rule(Pat(Op.MULHI))
def _multiply_high(alu: Alu, operands: Sequence[Value], node: UOp) -> Value:
    a, b = (x.convert("zext", f"i{2 * node.dtype.bits}") for x in operands)
    return (a * b >> node.dtype.bits).convert("trunc", operands[0].element)


def safe_divisor(b: Value, signed: bool) -> Value:
    """Return `b`, with 1 in place of the divisors that can trap: 0, and a signed -1."""
    return (b + 1).compare("ugt", 1).select(b, 1) if signed else b.intrinsic("umax", b.like(1))


@alu_rules.rule(Pat((Op.IDIV, Op.MOD), dtype=_INTEGERS))
def _divide(alu: Alu, operands: Sequence[Value], node: UOp) -> Value:
    a, b = operands
    instruction = _signedness(node) + ("div" if node.op is Op.IDIV else "rem")
    if b.known not in (None, 0, -1):
        return a.binary(instruction, b)
    if not node.dtype.is_int_signed():
        return a.binary(instruction, safe_divisor(b, signed=False))
    result = a.binary(instruction, safe_divisor(b, signed=True))
    return result if node.op is Op.MOD else b.compare("eq", -1).select(a.like(0) - a, result)


@alu_rules.rule(Pat((Op.SHL, Op.SHR)))
def _shift(alu: Alu, operands: Sequence[Value], node: UOp) -> Value:
    x, count = operands
    last = node.dtype.bits - 1
    instruction = "shl" if node.op is Op.SHL else "ashr" if node.dtype.is_int_signed() else "lshr"
    if count.known is not None and 0 <= count.known <= last:
        return x.binary(instruction, count)
    if instruction == "ashr":
        return x.binary(instruction, count.intrinsic("umin", count.like(last)))
    return count.compare("ule", last).select(x.binary(instruction, count & last), 0)


# Conversions.


@alu_rules.rule(Pat(Op.BITCAST))
def _bitcast(alu: Alu, operands: Sequence[Value], node: UOp) -> Value:
    (x,) = operands
    if node.src[0].dtype.is_ptr() and not node.dtype.is_ptr():
        x = x.convert("ptrtoint", "i64")
    elif node.dtype.is_ptr() and not node.src[0].dtype.is_ptr():
        return x.convert("bitcast", "i64").convert("inttoptr", alu.dialect.pointer)
    return x.convert("bitcast", alu.dialect.type(node.dtype))


@alu_rules.rule(Pat(Op.CAST))
def _cast(alu: Alu, operands: Sequence[Value], node: UOp) -> Value:
    (x,), source, target = operands, node.src[0].dtype, node.dtype
    element = alu.dialect.type(target)
    if source.is_floating():
        x = _as_float(x, source)
    if target is dtypes.u1:
        zero = Value(alu.function, "0.0", x.element)
        return x.compare("une", zero) if source.is_floating() else x.compare("ne", 0)
    if target.is_floating():
        widening = "fpext" if source.bits < target.bits else "fptrunc"
        instruction = widening if source.is_floating() else f"{_signedness(node)}itofp"
        return x.convert(instruction, _FLOAT_NAMES[target]).convert("bitcast", element)
    if source.is_floating():
        return _saturate(alu, x.convert("fpext", "float") if source.bits < 32 else x, target)
    extension = "sext" if source.is_int_signed() else "zext"
    return x.convert(extension if source.bits < target.bits else "trunc", element)


def _saturate(alu: Alu, x: Value, target: DType) -> Value:
    """Convert a float to an integer, saturating at the integer's limits.

    LLVM scalarizes its saturating intrinsic on a vector, so a vector is clamped with selects.
    """
    instruction = "fptosi" if target.is_int_signed() else "fptoui"
    element = f"i{target.bits}"
    if x.lanes == 1:
        return alu.function.call(f"llvm.{instruction}.sat.{element}.{x.suffix}", element, [x])
    dtype = dtypes.fp32 if x.element == "float" else dtypes.fp64
    lowest, beyond = (alu.constant(float(n), dtype) for n in (target.min, target.max + 1))
    raised = x.compare("ogt", lowest).select(x, lowest)
    too_high = x.compare("oge", beyond)
    whole = too_high.select(lowest, raised).convert(instruction, element)
    whole = too_high.select(whole.like(target.max), whole)
    return x.compare("ole", alu.constant(math.inf, dtype)).select(whole, 0)
