"""Integer and bit instructions against Python's integers, following the manual's pseudocode."""

import itertools
import operator

import numpy as np
import pytest

from tests.sim.handwritten import evaluate, result

TYPES = ["u16", "s16", "u32", "s32", "u64", "s64"]


def dtype_of(type):
    return np.dtype(f"{'i' if type[0] == 's' else 'u'}{int(type[1:]) // 8}")


def samples(type):
    limits, rng = np.iinfo(dtype_of(type)), np.random.default_rng(0)
    edges = [0, 1, 2, 7, limits.max, limits.max - 1, limits.min, limits.max + limits.min]
    return edges + rng.integers(limits.min, limits.max, 4, limits.dtype).tolist()


def check(opcode, result_type, function, *operands, extra=""):
    """An operand is a type, or a list of 32-bit values."""
    rows = list(itertools.product(*(samples(o) if isinstance(o, str) else o for o in operands)))
    dtypes = [dtype_of(o if isinstance(o, str) else "u32") for o in operands]
    columns = [np.array(column, dtype) for column, dtype in zip(zip(*rows), dtypes)]
    bits = int(result_type[1:])
    got = evaluate(opcode, f"u{bits // 8}", *columns, extra=extra)
    assert got.tolist() == [function(*row) % 2**bits for row in rows]


def quotient(a, b):
    return -1 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


@pytest.mark.parametrize("type", TYPES)
def test_arithmetic(type):
    bits = int(type[1:])
    binary = {
        "add": operator.add,
        "sub": operator.sub,
        "mul.lo": operator.mul,
        "mul.hi": lambda a, b: a * b >> bits,
        "div": quotient,
        "rem": lambda a, b: a - quotient(a, b) * b if b else -1,
        "min": min,
        "max": max,
    }
    for name, function in binary.items():
        check(f"{name}.{type}", type, function, type, type)
    check(f"mad.hi.{type}", type, lambda a, b, c: (a * b >> bits) + c, type, type, type)
    check(f"sad.{type}", type, lambda a, b, c: abs(a - b) + c, type, type, type)
    check(f"shr.{type}", type, lambda a, n: a >> min(n, 99), type, [0, 1, bits - 1, bits, 2**31])
    check(f"shl.b{bits}", type, lambda a, n: a << min(n, 99), type, [0, 1, bits - 1, bits, 2**16])
    if bits < 64:
        wide = f"{type[0]}{2 * bits}"
        check(f"mul.wide.{type}", wide, operator.mul, type, type)
        check(f"mad.wide.{type}", wide, lambda a, b, c: a * b + c, type, type, wide)
    if type[0] == "s":
        check(f"abs.{type}", type, abs, type)
        check(f"neg.{type}", type, operator.neg, type)


def signed(value, bits):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def test_saturating_24_bit_and_dot_products():
    check("sub.sat.s32", "s32", lambda a, b: min(max(a - b, -(2**31)), 2**31 - 1), "s32", "s32")
    check("mul24.hi.s32", "s32", lambda a, b: signed(a, 24) * signed(b, 24) >> 16, "s32", "s32")
    check("mul24.lo.u32", "u32", lambda a, b: a % 2**24 * (b % 2**24), "u32", "u32")

    def bytes_dot(a, b, c):
        return c + sum(signed(a >> s, 8) * (b >> s & 255) for s in (0, 8, 16, 24))

    check("dp4a.s32.u32", "s32", bytes_dot, "u32", "u32", "s32")


@pytest.mark.parametrize("to", ["u8", "s8", *TYPES])
@pytest.mark.parametrize("source", TYPES)
def test_conversion(source, to):
    limits, register = np.iinfo(dtype_of(to)), "u64"  # a wider register is extended by `to`'s sign
    wrap = (lambda a: signed(a, limits.bits)) if to[0] == "s" else (lambda a: a & limits.max)
    check(f"cvt.{to}.{source}", register, wrap, source)
    if any(not limits.min <= value <= limits.max for value in samples(source)):
        check(
            f"cvt.sat.{to}.{source}",
            register,
            lambda a: min(max(a, limits.min), limits.max),
            source,
        )


@pytest.mark.parametrize("type", ["u32", "s32", "u64", "s64"])
def test_bit_fields(type):
    top, places = int(type[1:]) - 1, [0, 1, 5, 31, 32, 63, 64, 200, 258]

    def extract(a, start, length):
        start, length = start & 255, length & 255
        sign = a >> min(start + length - 1, top) & 1 if type[0] == "s" and length else 0
        inside = [i < length and start + i <= top for i in range(top + 1)]
        return sum((a >> start + i & 1 if on else sign) << i for i, on in enumerate(inside))

    def insert(a, start, length):
        field = (2 ** (length & 255) - 1) << (start & 255)
        return a << (start & 255) & field | 0x5A5A5A5A & ~field

    def find(a):
        return (~a if a < 0 else a).bit_length() - 1

    check(f"bfe.{type}", type, extract, type, places, places)
    check(f"bfind.{type}", "u32", find, type)
    check(f"bfind.shiftamt.{type}", "u32", lambda a: -1 if find(a) < 0 else top - find(a), type)
    if type == "u32":
        check(
            "bfi.b32", type, lambda a, b, s, n: insert(a, s, n), type, [0x5A5A5A5A], places, places
        )
    if type[0] == "u":
        check(f"popc.b{top + 1}", "u32", int.bit_count, type)
        check(f"clz.b{top + 1}", "u32", lambda a: top + 1 - a.bit_length(), type)
        check(f"brev.b{top + 1}", type, lambda a: int(f"{a:0{top + 1}b}"[::-1], 2), type)


def test_permutes_and_funnel_shifts():
    def permute(a, b, c):
        picked = [(b << 32 | a) >> 8 * (c >> s & 7) & 255 for s in (0, 4, 8, 12)]
        signs = [c >> s & 8 for s in (0, 4, 8, 12)]
        return int.from_bytes([255 * (v >> 7) if s else v for v, s in zip(picked, signs)], "little")

    counts = [0, 1, 31, 32, 45]
    check("prmt.b32", "u32", permute, "u32", "u32", [0x5410, 0x7362, 0x8880, 0xFFFFB9A4])
    check("prmt.b32.f4e", "u32", lambda a, b, c: (b << 32 | a) >> 8 * (c & 3), "u32", "u32", counts)
    check(
        "shf.l.wrap.b32", "u32", lambda a, b, n: (b << 32 | a) << n % 32 >> 32, "u32", "u32", counts
    )
    check(
        "shf.r.clamp.b32", "u32", lambda a, b, n: (b << 32 | a) >> min(n, 32), "u32", "u32", counts
    )
    check("lop3.b32", "u32", lambda a, b, c: a & b ^ c, "u32", "u32", "u32", extra=", 0x6A")
    check("bmsk.clamp.b32", "u32", lambda a, n: 2**n - 1 << a, counts, counts)
    check("szext.clamp.s32", "u32", lambda a, n: signed(a, min(n, 32)) if n else 0, "s32", counts)


@pytest.mark.parametrize("type", TYPES)
def test_comparisons(type):
    a, b = (np.array(c, dtype_of(type)) for c in zip(*itertools.product(samples(type), repeat=2)))
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        assert (evaluate(f"setp.{name}.{type}", bool, a, b) == getattr(operator, name)(a, b)).all()
    assert (evaluate(f"setp.lt.xor.{type}", bool, a, b, a > 2) == (a < b) ^ (a > 2)).all()
    assert (evaluate(f"set.lt.f32.{type}", "f4", a, b) == (a < b)).all()
    assert (evaluate(f"selp.{type}", a.dtype, a, b, a < b) == np.minimum(a, b)).all()


def test_two_predicates_and_a_negated_operand():
    body = """setp.lt.u32 %p0, %t, 2; setp.lt.and.u32 %p0|%p1, %t, 3, !%p0;
        selp.u32 %r0, 1, 0, %p0; @%p1 add.u32 %r0, %r0, 2;"""
    assert result(body, threads=4).tolist() == [0, 0, 1, 2]


def test_carries():
    add = "add.cc.u32 %r1, %t, 0xFFFFFFFE; addc.cc.u32 %r2, 0xFFFFFFFF, 0; addc.u32 %r0, 5, 0;"
    assert result(add, threads=4).tolist() == [5, 5, 6, 6]
    assert result("sub.cc.u32 %r1, %t, 2; subc.u32 %r0, 5, 0;", threads=4).tolist() == [4, 4, 5, 5]
    product = "mad.lo.cc.u32 %r1, %t, 0x80000000, 0x80000000; madc.hi.u32 %r0, %t, 0x80000000, 0;"
    assert result(product, threads=4).tolist() == [0, 1, 1, 2]


def test_packing_in_nested_scopes():
    body = """mov.b32 %r1, 0x11223344;
        { .reg .b16 lo, hi; mov.b32 {lo, hi}, %r1;
          { .reg .b16 lo; mov.b16 lo, 0; }
          mov.b64 %d0, {hi, lo, lo, hi}; }
        mov.b64 {%r0, _}, %d0;"""
    assert result(body, threads=1)[0] == 0x33441122
