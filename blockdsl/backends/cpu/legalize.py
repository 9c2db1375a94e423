"""Rules that leave only ops that the code generator has, and pick a processor's faster forms."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from blockdsl.backends.cpu.ops import CpuOp
from blockdsl.backends.cpu.target import Cpu
from blockdsl.backends.llvm.alu import Alu, alu_rules, safe_divisor
from blockdsl.backends.llvm.builder import Value
from blockdsl.ir.dtypes import FP8S, DType, bf16, fp16, fp32, fp64, i32, u32
from blockdsl.ir.ops import Fold, Op, Rounding
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.rewrite import rewrite
from blockdsl.ir.uop import VOID, Region, Type, UOp, region, results_of
from blockdsl.passes.math import exponential, math_rules, software_rules
from blockdsl.passes.narrow import compute_in_fp32, exact_casts, software_casts

_NARROW = (fp16, bf16, *FP8S)
_everywhere = Rules[UOp]()
_avx512 = Rules[UOp]()


@functools.cache
def legal_rules(cpu: Cpu) -> Rules[UOp]:
    lacking = (Op.EXP2, Op.LOG2, Op.RSQRT)
    return Rules(
        _everywhere,
        _avx512 if cpu.has("avx512f") else Rules(),
        math_rules,
        software_rules({fp32: lacking, fp64: lacking}),
        compute_in_fp32(_NARROW),
        exact_casts,
        software_casts((bf16, *FP8S) if cpu.fp16_casts else _NARROW),
    )


def addition(dtype: DType, cpu: Cpu) -> Region:
    """A legal combiner that adds two floats."""
    a, b = UOp(Op.ARG, Type(dtype)), UOp(Op.ARG, Type(dtype))
    total = rewrite(a.alu(Op.ADD, b, arg=Rounding.NEAREST), legal_rules(cpu))
    return region([a, b], [], [total])


@_everywhere.rule(Pat(Op.PARAM, dtype=(fp32, *_NARROW)))
def _pass_as_double(param: UOp) -> UOp:
    return UOp(Op.PARAM, Type(fp64), (), param.arg).cast(param.dtype)


@_everywhere.rule(Pat(Op.RESULT, Pat(Op.SCAN, name="scan")))
def _scan_forward(result: UOp, scan: UOp) -> UOp | None:
    if not scan.arg.reverse:
        return None

    def flip(block: UOp) -> UOp:
        return UOp(Op.FLIP, block.type, (block,), scan.arg.axis)

    forward = UOp(Op.SCAN, VOID, (*map(flip, scan.src[:-1]), scan.body), Fold(scan.arg.axis))
    return flip(results_of(forward)[result.arg])


@_everywhere.rule(Pat(Op.HINT, "x"))
def _drop_hint(hint: UOp, x: UOp) -> UOp:
    return x


@_avx512.rule(Pat(Op.MATH, "x", arg="exp", dtype=fp32), Pat(Op.EXP2, "x", dtype=fp32))
def _exponential_by_scaling(call: UOp, x: UOp) -> UOp:
    if call.op is Op.EXP2:
        factors = exponential.exp2_factors(exponential.limited(x, 1))
    else:
        factors = exponential.exp_factors(exponential.limited(x))
    return UOp(CpuOp.SCALE, x.type, (factors.mantissa, factors.power))


_instructions = Rules[Value]()


@_instructions.rule(Pat(CpuOp.SCALE))
def _scale(alu: Alu, operands: Sequence[Value], node: UOp) -> Value:
    f, lanes = alu.function, max(x.lanes for x in operands)
    a, b = (
        x.splat(16) if x.lanes == 1 else x.shuffle([*range(lanes)] * (16 // lanes))
        for x in operands
    )
    args = [a, b, a, f.integer(-1, "i16"), f.integer(4, "i32")]  # every lane; the usual rounding
    return f.call("llvm.x86.avx512.mask.scalef.ps.512", "float", args, 16).shuffle(range(lanes))


@_instructions.rule(Pat((Op.IDIV, Op.MOD), dtype=(i32, u32)))
def _divide_as_doubles(alu: Alu, operands: Sequence[Value], node: UOp) -> Value | None:
    """There is no vector division of integers, and a quotient of doubles truncates to the same.

    Division by 0 gives what it does on scalars: one step may check an address that another uses.
    """
    a, b = operands
    if b.known is not None or max(a.lanes, b.lanes) == 1:
        return None
    signed = node.dtype is i32
    widen = "sitofp" if signed else "uitofp"
    safe = safe_divisor(b, signed)
    dividend, divisor = (x.convert(widen, "double") for x in (a, safe))
    # Half a step away from zero keeps the product with a rounded reciprocal on the right side.
    half = alu.constant(0.5, fp64).intrinsic("copysign", dividend)
    reciprocal = alu.constant(1.0, fp64).binary("fdiv", divisor)
    product = dividend.binary("fadd", half).binary("fmul", reciprocal)
    quotient = product.convert("fptosi" if signed else "fptoui", "i32")
    if node.op is Op.MOD:
        return a - quotient * safe
    return b.compare("eq", -1).select(a.like(0) - a, quotient) if signed else quotient


instruction_rules = Rules(_instructions, alu_rules)
