"""Legalization: rules that leave only ops that the code generator has, in their fastest forms."""

from __future__ import annotations

import functools

from blockdsl.backends.cpu.ops import NARROW_FLOATS, CpuOp
from blockdsl.backends.cpu.passes.narrow_casts import round_trips, to_bf16
from blockdsl.backends.cpu.target import Cpu
from blockdsl.ir.dtypes import FP8S, DType, bf16, fp32, fp64
from blockdsl.ir.ops import Op, Rounding
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.rewrite import rewrite
from blockdsl.ir.uop import Region, Type, UOp, region, results_of
from blockdsl.libm import exponential, math_rules, software_rules
from blockdsl.libm.narrow_floats import compute_in_fp32, exact_casts, software_casts

_everywhere = Rules[UOp]()
_avx512 = Rules[UOp]()
_widening = Rules(compute_in_fp32(NARROW_FLOATS), round_trips)


def legalized(root: UOp, cpu: Cpu) -> UOp:
    """Return `root` in ops that the code generator has. Narrow floats are widened first."""
    return rewrite(rewrite(root, _widening), _legal_rules(cpu))


@functools.cache
def _legal_rules(cpu: Cpu) -> Rules[UOp]:
    lacking = (Op.EXP2, Op.LOG2, Op.RSQRT)
    return Rules(
        _everywhere,
        _avx512 if cpu.has("avx512f") else Rules(),
        math_rules,
        software_rules({fp32: lacking, fp64: lacking}),
        compute_in_fp32(NARROW_FLOATS),
        to_bf16,
        exact_casts,
        software_casts((bf16, *FP8S) if cpu.fp16_casts else NARROW_FLOATS),
    )


def addition(dtype: DType, cpu: Cpu) -> Region:
    """Return a legalized combiner that adds two floats."""
    a, b = UOp(Op.ARG, Type(dtype)), UOp(Op.ARG, Type(dtype))
    total = legalized(a.alu(Op.ADD, b, arg=Rounding.NEAREST), cpu)
    return region([a, b], [], [total])


@_everywhere.rule(Pat(Op.PARAM, dtype=(fp32, *NARROW_FLOATS)))
def _pass_as_double(param: UOp) -> UOp:
    return param.replace(type=Type(fp64)).cast(param.dtype)


@_everywhere.rule(Pat(Op.RESULT, Pat(Op.SCAN, name="scan")))
def _scan_forward(result: UOp, scan: UOp) -> UOp | None:
    if not scan.arg.reverse:
        return None

    def flip(block: UOp) -> UOp:
        return UOp(Op.FLIP, block.type, (block,), scan.arg.axis)

    flipped = map(flip, scan.operands("blocks"))
    forward = scan.replace(src=(*flipped, scan.body), arg=scan.arg._replace(reverse=False))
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
    return UOp(CpuOp.LDEXP, x.type, (factors.mantissa, factors.power))
