"""Rewrites thread UOps until each has an AMD instruction, or a short sequence that LLVM knows."""

from __future__ import annotations

import functools

from blockdsl.backends.amd.chips import AmdChip
from blockdsl.gpu.context import Context
from blockdsl.gpu.math import gpu_math_rules
from blockdsl.ir.dtypes import FP8S, bf16, fp8e4nv, fp8e5, fp16, fp32, fp64, i16, i32, u8
from blockdsl.ir.ops import Op, Rounding
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.rewrite import rewrite
from blockdsl.ir.uop import Program, UOp
from blockdsl.libm.narrow_floats import compute_in_fp32, exact_casts, software_casts

# The functions that LLVM has for these operand types, by their names there.
INTRINSICS = {
    ("exp2", fp32): "exp2",
    ("popc", i32): "ctpop",
    ("clz", i32): "ctlz",
    ("brev", i32): "bitreverse",
}


def _fp8_as_fp16(x: UOp) -> UOp:
    """Return an OCP fp8 as fp16, by 16-bit ops that take two elements at a time.

    e5m2 is the high byte of an fp16. e4m3, moved down a bit under its sign, is one that is 256
    times too small. Only in its NaN does adding 1 carry into the exponent's top bit.
    """
    on_top = x.bitcast(u8).cast(i16) << 8
    if x.dtype is fp8e5:
        return on_top.bitcast(fp16)
    small = on_top >> 1 & ~0x4000
    nan = small + 0x80 & 0x4000
    return (small | nan).bitcast(fp16).alu(Op.MUL, 256.0, arg=Rounding.NEAREST)


@functools.cache
def _arithmetic_rules(chip: AmdChip) -> Rules[UOp]:
    rules, converted = Rules[UOp](), (bf16, *chip.fp8)

    @rules.rule(Pat(Op.CAST, "x", dtype=converted), Pat(Op.CAST, Pat(name="x", dtype=converted)))
    def cast_through_fp32(cast: UOp, x: UOp) -> UOp | None:
        """The hardware converts these types to and from fp32 only."""
        return None if fp32 in (x.dtype, cast.dtype) else x.cast(fp32).cast(cast.dtype)

    widened = Rules[UOp]()

    @widened.rule(Pat(Op.CAST, Pat(name="x", dtype={fp8e4nv, fp8e5} - set(chip.fp8))))
    def fp8_through_fp16(cast: UOp, x: UOp) -> UOp:
        return _fp8_as_fp16(x).cast(cast.dtype, cast.arg if cast.dtype.is_fp8() else None)

    rules.rule(Pat((Op.FDIV, Op.MOD), dtype=fp16))(compute_in_fp32([fp16]).apply)
    return Rules(
        gpu_math_rules(INTRINSICS, lacking={fp64: (Op.EXP2, Op.LOG2, Op.RSQRT)}),
        compute_in_fp32((bf16, *FP8S)),
        widened,
        exact_casts,
        software_casts([dtype for dtype in FP8S if dtype not in chip.fp8]),
        rules,
    )


def legalize(program: Program, context: Context) -> Program:
    assert isinstance(context.chip, AmdChip)
    return program.with_body(rewrite(program.body, _arithmetic_rules(context.chip)))
