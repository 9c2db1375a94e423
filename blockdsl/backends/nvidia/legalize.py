"""Legalisation: rewrites the thread UOps that a chip's PTX lacks into those that it has."""

from __future__ import annotations

import functools

from blockdsl.backends.nvidia.chips import NvidiaChip
from blockdsl.errors import CompilationError
from blockdsl.gpu.ir.registers import concatenate, shuffle_vector
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.gpu.math import gpu_math_rules
from blockdsl.ir import dtypes
from blockdsl.ir.dtypes import FLOATS, FP8S, bf16, fp16, fp32, fp64, i8, i32, i64, u1, u8, u16, u32
from blockdsl.ir.ops import Group, Op, Rounding
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.rewrite import rewrite, sequence
from blockdsl.ir.uop import VOID, Program, Type, UOp, const, region, results_of
from blockdsl.libm.narrow_floats import compute_in_fp32, exact_casts, software_casts
from blockdsl.passes.arithmetic import log2_of

NARROW = (fp16, bf16, *FP8S)
MOST_PRINTED = 32  # `vprintf` ignores any further values

# The functions that are one instruction, by name and the type of their first operand.
# The op EXP2 flushes a subnormal result to zero, and the function keeps it, as in Triton.
INSTRUCTIONS = {
    ("exp2", fp32): "ex2.approx.f32",
    ("fast_log2f", fp32): "lg2.approx.f32",
    ("fast_sinf", fp32): "sin.approx.f32",
    ("fast_cosf", fp32): "cos.approx.f32",
    ("popc", i32): "popc.b32",
    ("clz", i32): "clz.b32",
    ("brev", i32): "brev.b32",
}

general = Rules[UOp]()


@general.rule(Pat(Op.CAST, "x", dtype=u1))
def cast_to_bool(cast: UOp, x: UOp) -> UOp:
    return x.ne(0)


@general.rule(Pat(Op.CAST, Pat(name="x", dtype=u1)))
def cast_from_bool(cast: UOp, x: UOp) -> UOp:
    return x.where(cast.const_like(1), 0)


@general.rule(Pat((Op.CMPEQ, Op.CMPNE), Pat(name="a", dtype=u1), "b"))
def compare_bools(test: UOp, a: UOp, b: UOp) -> UOp:
    return a ^ b if test.op is Op.CMPNE else ~(a ^ b)


@general.rule(Pat(Op.WHERE, "condition", "a", "b", dtype=u1))
def select_bools(where: UOp, condition: UOp, a: UOp, b: UOp) -> UOp:
    return (condition & a) | (~condition & b)


@general.rule(Pat((Op.IDIV, Op.MOD), "x", Pat(Op.CONST, name="c"), dtype=(i32, i64)))
def divide_by_power_of_two(node: UOp, x: UOp, c: UOp) -> UOp | None:
    """Shift, since nvJitLink would divide. A shift floors, so a negative x is biased first."""
    if (shift := log2_of(c)) is None:
        return None
    raised: UOp = x + (x >> x.dtype.bits - 1 & c.arg - 1)
    return raised >> shift if node.op is Op.IDIV else x - (raised & -c.arg)


@general.rule(Pat(Group.UNARY | Group.BINARY))
def widen_bytes(node: UOp) -> UOp | None:
    """Extend 8-bit operands, since the high bits of a byte's 32-bit register are arbitrary."""
    dtype = node.src[0].dtype
    if dtype not in (i8, u8) or node.op in (Op.ADD, Op.SUB, Op.MUL, Op.AND, Op.OR, Op.XOR):
        return None
    first, *others = (source.cast(i32 if dtype is i8 else u32) for source in node.src)
    return first.alu(node.op, *others).cast(node.dtype)


@general.rule(Pat(Op.CAST, Pat(name="x", dtype=fp64), dtype=(i8, u8)))
def double_to_byte(cast: UOp, x: UOp) -> UOp:
    return x.cast(i32).maximum(cast.dtype.min).minimum(cast.dtype.max).cast(cast.dtype)


@general.rule(Pat(Op.CAST, Pat(name="x", dtype=(i8, u8)), dtype=FLOATS))
def byte_to_float(cast: UOp, x: UOp) -> UOp:
    """Convert through fp16, which holds any byte and does not need the slow conversion unit."""
    return cast if cast.dtype is fp16 else x.cast(fp16).cast(cast.dtype, cast.arg)


@general.rule(Pat(ThreadOp.PRINT))
def format_lines(printing: UOp) -> UOp | None:
    """Turn the arg into a format for `vprintf`, and widen each value to 64 bits."""
    if isinstance(printing.arg, str):
        return None
    (prefix, hex, rank), (first, *columns) = printing.arg, printing.src
    shape = columns[0].shape if columns else ()
    places = [UOp(Op.PROGRAM_ID, Type(i32), (), axis).expand(shape) for axis in range(3)]
    values = [index.cast(dtypes.i64) for index in (*places, *columns[:rank])]
    words = ["pid (%lld, %lld, %lld)"]
    if rank:
        words.append(f"idx ({', '.join(['%lld'] * rank)})")
    if prefix:
        words.append(prefix.replace("%", "%%"))
    if len(values) + len(columns[rank:]) > MOST_PRINTED:
        raise CompilationError(
            f"a print on an NVIDIA GPU takes at most {MOST_PRINTED - len(values)} such values",
            "Print them in several calls.",
            printing.loc,
        )
    for value in columns[rank:]:
        dtype = value.dtype
        if hex or dtype.is_ptr():
            words.append(f"0x%0{2 * dtype.itemsize}llx")
            value = value.bitcast(dtypes.integer(dtype.bits, signed=False))
        elif dtype.is_floating():
            words.append("%f")
        else:
            words.append("%lld" if dtype.is_int_signed() else "%llu")
        values.append(value.cast(fp64 if value.dtype.is_floating() else dtypes.i64))
    return UOp(ThreadOp.PRINT, VOID, (first, *values), " ".join(words) + "\n")


def _add_by_swapping(atomic: UOp) -> UOp:
    """Return a compare-and-swap loop for each element. Threads may diverge: it has no shuffle."""
    pointers, masks, values = atomic.src
    effects, olds = [], []
    for at, offset in enumerate(atomic.arg.offsets):
        pointer = shuffle_vector(pointers, [at]).bitcast(dtypes.PointerType(u16))
        mask, guess = shuffle_vector(masks, [at]), UOp(Op.ARG, Type(u16))
        total = (guess.bitcast(bf16) + shuffle_vector(values, [at])).bitcast(u16)
        arg = atomic.arg._replace(offsets=(offset,), how=atomic.arg.how._replace(kind="cas"))
        old = UOp(ThreadOp.ATOMIC, guess.type, (pointer, mask, total, guess), arg)
        attempt = region([guess], [old], [old, old.ne(guess)])
        effects.append(UOp(Op.WHILE, VOID, (const(0, u16), attempt)))
        olds.append(results_of(effects[-1])[0].bitcast(bf16))
    return sequence(effects, concatenate(olds))


@functools.cache
def rules_for(chip: NvidiaChip) -> Rules[UOp]:
    """Return the chip's rules. One that returns its own node keeps later ones from expanding it."""
    own, half_ops = Rules[UOp](), dict(chip.half_ops)

    @own.rule(Pat(Group.UNARY | Group.BINARY | {Op.MULACC}))
    def keep_half_arithmetic(node: UOp) -> UOp | None:
        dtype = node.src[0].dtype
        compares = dtype is fp16 and node.op in Group.COMPARISON
        return node if compares or node.op in half_ops.get(dtype, ()) else None

    @own.rule(Pat(Op.CAST, Pat((Op.ADD, Op.SUB, Op.MUL), name="x", dtype=fp32), arg=None))
    def compute_in_halves(cast: UOp, x: UOp) -> UOp | None:
        """Undo the widening of one op's operands. Rounding to fp32 first would change nothing."""
        halves = [each.src[0] for each in x.src if each.op is Op.CAST]
        if [half.dtype for half in halves] != [cast.dtype] * 2 or cast.dtype not in half_ops:
            return None
        return halves[0].alu(x.op, halves[1], arg=Rounding.NEAREST)

    @own.rule(Pat(Op.CAST, "x"))
    def keep_conversion(cast: UOp, x: UOp) -> UOp | None:
        """Keep the casts from fp32 and from fp8 to fp16, and make the others out of those."""
        source, target = x.dtype, cast.dtype
        exact = cast.arg is not Rounding.ZERO
        if source is fp32 and target in chip.conversions and (exact or not target.is_fp8()):
            return cast
        if (source, target) in ((fp64, fp32), (fp16, fp32), (bf16, fp32), (dtypes.i16, fp16)):
            return cast
        if source in (dtypes.fp8e4nv, dtypes.fp8e5):
            return cast if target is fp16 else x.cast(fp16).cast(target, cast.arg)
        if source is fp16:
            return x.cast(fp32).cast(target, cast.arg)
        if target in chip.conversions and source is not fp32:
            return exact_casts.apply(cast) or x.cast(fp32).cast(target, cast.arg)
        return None

    @own.rule(Pat(ThreadOp.ATOMIC))
    def add_bf16(atomic: UOp) -> UOp | None:
        lacking = atomic.operand("value").dtype is bf16 and bf16 not in dict(chip.atomic_bytes)
        return _add_by_swapping(atomic) if lacking else None

    return Rules(
        general,
        own,
        gpu_math_rules(INSTRUCTIONS, lacking={fp32: [Op.LOG2], fp64: [Op.EXP2, Op.LOG2, Op.RSQRT]}),
        compute_in_fp32(NARROW),
        exact_casts,
        software_casts([bf16, *FP8S]),
    )


def legalize_for(program: Program, chip: NvidiaChip) -> Program:
    return program.with_body(rewrite(program.body, rules_for(chip)))
