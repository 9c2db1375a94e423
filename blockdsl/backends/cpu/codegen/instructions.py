"""The elementwise ops that the CPU renders differently from backends/llvm/alu.py."""

from __future__ import annotations

from collections.abc import Sequence

from blockdsl.backends.cpu.ops import CpuOp
from blockdsl.backends.llvm.alu import Alu, alu_rules, safe_divisor
from blockdsl.backends.llvm.builder import Value
from blockdsl.ir.dtypes import fp64, i32, u32
from blockdsl.ir.ops import Op
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.uop import UOp

_instructions = Rules[Value]()


@_instructions.rule(Pat(CpuOp.LDEXP))
def _ldexp(alu: Alu, operands: Sequence[Value], node: UOp) -> Value:
    """Render LDEXP as `vscalefps`. The intrinsic has 16 lanes, so a shorter vector is repeated."""
    f, lanes = alu.function, max(x.lanes for x in operands)
    a, b = (
        x.splat(16) if x.lanes == 1 else x.shuffle([*range(lanes)] * (16 // lanes))
        for x in operands
    )
    args = [a, b, a, f.integer(-1, "i16"), f.integer(4, "i32")]  # every lane; the usual rounding
    return f.call("llvm.x86.avx512.mask.scalef.ps.512", "float", args, 16).shuffle(range(lanes))


@_instructions.rule(Pat((Op.IDIV, Op.MOD), dtype=(i32, u32)))
def _divide_as_doubles(alu: Alu, operands: Sequence[Value], node: UOp) -> Value | None:
    """Divide vectors of 32-bit integers as doubles, whose quotient truncates to the same value.

    The processor has no vector division of integers. Division by 0 must give the same result as on
    scalars, since one loop nest may check an address that another uses.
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
