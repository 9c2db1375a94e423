"""Integer arithmetic, comparisons, selection, and the instructions that only move bits.

Flags such as `nsw` and `disjoint` are checked: where one does not hold, the result is poison.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from blockdsl.errors import KernelFault
from blockdsl.sim.amdgpu.decoder import Call, Decoder, Value, instruction, intrinsic
from blockdsl.sim.amdgpu.syntax import BOOL, Cursor, Scalar, Type
from blockdsl.sim.batch import Batch
from blockdsl.sim.lanes import Array, Lanes, some
from blockdsl.sim.registers import all_bits, no_bits

Binary = Callable[[Array, Array], Any]


def signed(x: Array, bits: int) -> Array:
    if bits > 64:
        return np.where(x >> bits - 1, x - (1 << bits), x)
    spare = 8 * x.itemsize - bits
    return (x.view(f"i{x.itemsize}") << spare) >> spare if spare else x.view(f"i{x.itemsize}")


def wrapped(x: Array, scalar: Scalar) -> Array:
    """Truncate any integers to the width of `scalar`."""
    if scalar.bits > 64 or x.dtype == object:
        x = x.astype(object) % (1 << scalar.bits)
    elif scalar.bits < 8 * scalar.dtype.itemsize:
        x = x.astype(np.uint64) & np.uint64((1 << scalar.bits) - 1)
    return x.astype(scalar.dtype, copy=False)


def _unsigned(x: Array, bits: int) -> Array:
    return x.view(np.uint8) if bits == 1 else x


def _quotient(a: Array, b: Array) -> Array:
    quotient: Array = (a - np.fmod(a, b)) // b
    return quotient


# Each op, and how it reads its operands.
_BINARY: dict[str, tuple[Binary, Callable[[Array, int], Array]]] = {
    "add": (operator.add, _unsigned),
    "sub": (operator.sub, _unsigned),
    "mul": (operator.mul, _unsigned),
    "and": (operator.and_, _unsigned),
    "or": (operator.or_, _unsigned),
    "xor": (operator.xor, _unsigned),
    "shl": (operator.lshift, _unsigned),
    "lshr": (operator.rshift, _unsigned),
    "ashr": (operator.rshift, signed),
    "udiv": (operator.floordiv, _unsigned),
    "urem": (operator.mod, _unsigned),
    "sdiv": (_quotient, signed),
    "srem": (np.fmod, signed),
    "smin": (np.minimum, signed),
    "smax": (np.maximum, signed),
    "umin": (np.minimum, _unsigned),
    "umax": (np.maximum, _unsigned),
    "usub.sat": (lambda a, b: a - np.minimum(a, b), _unsigned),
}
_RELATIONS: dict[str, Binary] = {
    name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}


def binary_function(name: str, scalar: Scalar) -> Binary:
    function, read = _BINARY[name]
    bits = scalar.bits
    if read is _unsigned and (bits in (8, 16, 32, 64) or name in ("and", "or", "xor")):
        return function
    return lambda a, b: wrapped(function(read(a, bits), read(b, bits)), scalar)


def _overflow(name: str, bits: int, is_signed: bool) -> Binary:
    function, read = _BINARY[name][0], signed if is_signed else _unsigned
    low = -(1 << bits - 1) if is_signed else 0
    # float64 holds any result that is in range exactly, up to 53 bits; beyond, Python's ints do.
    wide = np.float64 if bits <= 53 else object

    def overflows(a: Array, b: Array) -> Any:
        left = read(a, bits).astype(wide)
        if name == "shl":
            exact = left * 2 ** np.minimum(b, bits).astype(wide)
        else:
            exact = function(left, read(b, bits).astype(wide))
        return (exact < low) | (exact >= low + (1 << bits))

    return overflows


def _broken_promises(name: str, flags: list[str], bits: int) -> Binary | None:
    checks = [_overflow(name, bits, flag == "nsw") for flag in flags if flag in ("nsw", "nuw")]
    if "disjoint" in flags:
        checks.append(lambda a, b: a & b != 0)
    if name in ("shl", "lshr", "ashr"):
        checks.append(lambda a, b: b >= bits)
        if "exact" in flags:
            checks.append(lambda a, b: a >> b << b != a)
    if len(checks) < 2:
        return checks[0] if checks else None
    return lambda a, b: np.any(np.broadcast_arrays(*(check(a, b) for check in checks)), axis=0)


def two_operands(decoder: Decoder, cursor: Cursor) -> tuple[Value, Value]:
    a = decoder.typed(cursor)
    cursor.expect(",")
    return a, decoder.operand(cursor, a.type)


@instruction("add", "sub", "mul", "and", "or", "xor", "shl", "lshr", "ashr")
@instruction("udiv", "urem", "sdiv", "srem")
def binary(decoder: Decoder, opcode: str, cursor: Cursor) -> Value:
    flags = cursor.flags()
    a, b = two_operands(decoder, cursor)
    scalar = a.type[0]
    if opcode[1:] in ("div", "rem"):
        _check_division(decoder, a, b, opcode[0] == "s")
    poison = _broken_promises(opcode, flags, scalar.bits)
    return decoder.elementwise(a.type, binary_function(opcode, scalar), a, b, poison=poison)


def _check_division(decoder: Decoder, a: Value, b: Value, is_signed: bool) -> None:
    """Fault on division by zero and on signed overflow: undefined behaviour, not just poison."""
    bits = a.type[0].bits

    def step(batch: Batch, lanes: Lanes) -> None:
        for top, bottom in zip(a.slots, b.slots):
            divisor = batch.registers.defined(bottom, lanes, "a divisor")
            bad = divisor == 0
            if is_signed:
                lowest = batch.registers.values[top] == 1 << bits - 1
                bad = bad | lowest & (signed(divisor, bits) == -1)
            if some(bad & lanes.mask):
                raise KernelFault("an integer division by zero, or of the lowest value by -1")

    decoder.emit(step)


@intrinsic("smin", "smax", "umin", "umax", "usub.sat")
def binary_intrinsic(decoder: Decoder, call: Call) -> Value:
    function = binary_function(call.name.rpartition(".")[0], call.type[0])
    return decoder.elementwise(call.type, function, *call.args)


@intrinsic("abs")
def absolute(decoder: Decoder, call: Call) -> Value:
    scalar = call.type[0]
    return decoder.elementwise(
        call.type,
        lambda x: wrapped(np.abs(signed(x, scalar.bits)), scalar),
        call.args[0],
        poison=(lambda x: x == 1 << scalar.bits - 1) if decoder.immediate(call.args[1]) else None,
    )


@intrinsic("fshl", "fshr")
def funnel_shift(decoder: Decoder, call: Call) -> Value:
    scalar, left = call.type[0], call.name.startswith("fshl")

    def shift(high: Array, low: Array, count: Array) -> Array:
        up = count % scalar.bits if left else scalar.bits - count % scalar.bits
        return wrapped(high << up | low >> (scalar.bits - up), scalar)

    return decoder.elementwise(call.type, shift, *call.args)


@intrinsic("ctpop", "ctlz", "cttz")
def count_bits(decoder: Decoder, call: Call) -> Value:
    scalar, kind = call.type[0], call.name[:4]

    def count(x: Array) -> Array:
        bits = x[:, None] >> np.arange(scalar.bits, dtype=x.dtype) & 1
        if kind != "ctpo":
            bits = np.cumsum(bits if kind == "cttz" else bits[:, ::-1], axis=1) == 0
        return wrapped(bits.sum(axis=1), scalar)

    zero_is_poison = kind != "ctpo" and decoder.immediate(call.args[1])
    poison = (lambda x: x == 0) if zero_is_poison else None
    return decoder.elementwise(call.type, count, call.args[0], poison=poison)


@intrinsic("bitreverse", "bswap")
def reverse(decoder: Decoder, call: Call) -> Value:
    scalar = call.type[0]
    spare = 8 * scalar.dtype.itemsize - scalar.bits  # these bits come out at the low end

    def function(x: Array) -> Array:
        if call.name.startswith("bitreverse"):
            x = np.packbits(np.unpackbits(x.copy().view(np.uint8)), bitorder="little").view(x.dtype)
        turned: Array = x.byteswap() >> spare
        return turned

    return decoder.elementwise(call.type, function, *call.args)


@intrinsic("amdgcn.perm")
def permute_bytes(decoder: Decoder, call: Call) -> Value:
    """Decode `v_perm`. A selector picks one of 8 bytes, a sign (8 to 11), zeros (12) or ones."""

    def permute(high: Array, low: Array, selectors: Array) -> Array:
        both = np.stack(np.broadcast_arrays(low, high, selectors), axis=1).view(np.uint8)
        table = np.full((len(both), 14), 0xFF, np.uint8)
        table[:, :8], table[:, 8:12], table[:, 12] = both[:, :8], (both[:, 1:8:2] >> 7) * 255, 0
        return np.take_along_axis(table, np.minimum(both[:, 8:], 13), 1).view(np.uint32)[:, 0]

    return decoder.elementwise(call.type, permute, *call.args)


@instruction("icmp")
def compare(decoder: Decoder, opcode: str, cursor: Cursor) -> Value:
    predicate = cursor.flags()[-1]
    a, b = two_operands(decoder, cursor)
    relation, bits = _RELATIONS[predicate[-2:]], a.type[0].bits

    def signed_relation(a: Array, b: Array) -> Any:
        return relation(signed(a, bits), signed(b, bits))

    function = signed_relation if predicate[0] == "s" else relation
    return decoder.elementwise((BOOL,) * len(a.type), function, a, b)


def cast_operands(decoder: Decoder, cursor: Cursor) -> tuple[list[str], Value, Type]:
    flags, value = cursor.flags(), decoder.typed(cursor)
    cursor.expect("to")
    return flags, value, cursor.type()


@instruction("trunc", "zext", "sext", "ptrtoint", "inttoptr")
def resize(decoder: Decoder, opcode: str, cursor: Cursor) -> Value:
    flags, value, type = cast_operands(decoder, cursor)
    source, target = value.type[0], type[0]
    if source.bits == target.bits:
        return Value(type, value.slots)
    if value.slots[0] in decoder.known and opcode == "inttoptr":
        bits = decoder.immediate(value) % (1 << target.bits)
        return Value(type, (decoder.constant(target, bits),))

    def convert(x: Array) -> Array:
        return wrapped(signed(x, source.bits) if opcode == "sext" else x, target)

    def poison(x: Array) -> Array:
        broken: Array = (signed(x, source.bits) < 0) & ("nneg" in flags)
        if "nuw" in flags:
            broken |= convert(x) != x
        if "nsw" in flags:
            broken |= signed(convert(x), target.bits) != signed(x, source.bits)
        return broken

    return decoder.elementwise(type, convert, value, poison=poison if flags else None)


@instruction("select")
def select(decoder: Decoder, opcode: str, cursor: Cursor) -> Value:
    """Decode `select`, whose result is poison only if the condition or the chosen value is."""
    cursor.flags()
    condition, a, b = decoder.operands(cursor)
    result = decoder.fresh(a.type)
    conditions = condition.slots * (len(a.slots) // len(condition.slots))
    rows = list(zip(result.slots, conditions, a.slots, b.slots))

    def step(batch: Batch, lanes: Lanes) -> None:
        registers = batch.registers
        values, undefined, origins = registers.values, registers.undefined, registers.origins
        for slot, test, yes, no in rows:
            value = np.where(values[test], values[yes], values[no])
            bad, masks = None, (undefined[test], undefined[yes], undefined[no])
            if not masks[0] is masks[1] is masks[2] is None:
                unknown, if_yes, if_no = (no_bits(value.dtype) if m is None else m for m in masks)
                bad = np.where(
                    unknown, all_bits(value.dtype), np.where(values[test], if_yes, if_no)
                )
            if yes in origins or slot in origins:
                agreed = origins.get(yes) is origins.get(no)
                registers.set_origin(slot, origins.get(yes) if agreed else None, lanes)
            registers.write(slot, value, bad, lanes)

    decoder.emit(step)
    return result


@instruction("freeze")
def freeze(decoder: Decoder, opcode: str, cursor: Cursor) -> Value:
    value = decoder.typed(cursor)
    result = decoder.fresh(value.type)

    def step(batch: Batch, lanes: Lanes) -> None:
        for slot, source in zip(result.slots, value.slots):
            batch.registers.write(slot, batch.registers.values[source], None, lanes)

    decoder.emit(step)
    return result
