"""The elementwise ops that the CPU renders differently from backends/llvm/alu.py."""

from __future__ import annotations

from collections.abc import Sequence

from blockdsl.backends.cpu.codegen.memory import every_lane
from blockdsl.backends.cpu.ops import CpuOp
from blockdsl.backends.llvm.alu import Alu, alu_rules, safe_divisor
from blockdsl.backends.llvm.builder import Value
from blockdsl.ir.dtypes import fp64, i32, i64, u32, u64
from blockdsl.ir.ops import Op
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.uop import UOp

# Integers of up to this many bits divide exactly as doubles, even by a rounded reciprocal.
_EXACT_BITS = 50
_UNITS = 2.0**52  # From here to twice as much, the low bits of a double count whole numbers.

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


@_instructions.rule(Pat((Op.IDIV, Op.MOD), dtype=(i64, u64)))
def _divide_wide(alu: Alu, operands: Sequence[Value], node: UOp) -> Value | None:
    """Divide vectors of 64-bit integers as doubles, if no lane is negative or huge.

    Only AVX-512 converts between the two, so the integers go through a double's low bits.
    """
    f, (a, b) = alu.function, operands
    lanes = max(a.lanes, b.lanes)
    if lanes == 1 or (b.known is not None and (b.known <= 0 or b.known.bit_count() == 1)):
        return None
    units, half, bias = (alu.constant(x, fp64) for x in (_UNITS, 0.5, 1.5 * _UNITS))
    exponent = units.convert("bitcast", "i64")
    raised_a, raised_b = ((x | exponent).convert("bitcast", "double") for x in (a, b))
    divisor = raised_b.binary("fsub", units)
    # Half a step up keeps the product strictly between the quotient and the next integer.
    dividend = raised_a.binary("fsub", alu.constant(_UNITS - 0.5, fp64))
    product = dividend.binary("fmul", alu.constant(1.0, fp64).binary("fdiv", divisor))
    biased = product.binary("fsub", half).binary("fadd", bias)
    if node.op is Op.IDIV:
        quick = biased.convert("bitcast", "i64") ^ bias.convert("bitcast", "i64")
    else:
        multiple = biased.binary("fsub", bias).binary("fmul", divisor)
        quick = raised_a.binary("fsub", multiple).convert("bitcast", "i64") ^ exponent

    def each_lane() -> Value:
        results = f.variable(quick)
        with f.for_range(lanes) as lane:
            result = alu.render(node, [a.extract(lane), b.extract(lane)])
            results.slot.gep(lane, "i64").store(result)
        return results.get()

    small = every_lane(((a | (b - 1)) >> _EXACT_BITS).compare("eq", 0))
    return f.if_else_value(small, lambda: quick, each_lane, likely=True)


instruction_rules = Rules(_instructions, alu_rules)
