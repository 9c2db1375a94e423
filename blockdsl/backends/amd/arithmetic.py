"""Elementwise UOps on arrays of registers: LLVM's shared rules, and AMD's own instructions."""

from __future__ import annotations

from collections.abc import Sequence

from blockdsl.backends.amd.legalize import INTRINSICS
from blockdsl.backends.amd.registers import Register, Registers, pack, runs, to_raw, unpack
from blockdsl.backends.amd.thread import Thread
from blockdsl.backends.llvm.alu import Alu, alu_rules
from blockdsl.backends.llvm.builder import Value
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.ir.dtypes import FP8S, DType, fp16, fp32, i16
from blockdsl.ir.ops import Group, Op, group
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.uop import UOp

_PACKED_OPS = group(Op.ADD, Op.SUB, Op.MUL, Op.MULACC, Op.NEG)
_PACKED_HALF_OPS = group(Op.MAX, Op.MIN, Op.ABS)
_PACKED_INTEGER_OPS = group(Op.ADD, Op.AND, Op.OR, Op.SHL, Op.SHR, Op.CAST, Op.BITCAST)

_own = Rules[Value]()


@_own.rule(Pat((Op.EXP2, Op.LOG2), dtype=fp32))
def _transcendental(alu: Alu, operands: Sequence[Value], node: UOp) -> Value:
    """The bare instructions flush subnormals. LLVM's `log2` scales its operand to avoid that."""
    return operands[0].intrinsic("amdgcn.exp2" if node.op is Op.EXP2 else "log2")


@_own.rule(Pat(Op.RSQRT, dtype=fp32))
def _reciprocal_root(alu: Alu, operands: Sequence[Value], node: UOp) -> Value:
    """Scale a subnormal operand up, so that the instruction does not read it as 0."""
    (x,), one = operands, alu.constant(1.0, fp32)
    tiny = x.compare("olt", alu.constant(2.0**-126, fp32))
    before, after = (tiny.select(alu.constant(2.0**power, fp32), one) for power in (24, 12))
    return x.binary("fmul", before).intrinsic("amdgcn.rsq").binary("fmul", after)


@_own.rule(Pat(Op.MATH, "x"))
def _intrinsic(alu: Alu, operands: Sequence[Value], node: UOp, x: UOp) -> Value:
    f, name = alu.function, INTRINSICS[node.arg, x.dtype]
    flags = [f.integer(0, "i1")] if name == "ctlz" else []  # the count of a zero is defined
    return f.call(f"llvm.{name}.{operands[0].suffix}", operands[0].element, [*operands, *flags])


SCALAR_RULES = Rules(_own, alu_rules)
arithmetic_rules = Rules[Registers]()


def _fp8_name(thread: Thread, dtype: DType) -> str:
    return ("fp8", "bf8")[thread.chip.fp8.index(dtype)]


@arithmetic_rules.rule(Pat(Op.CAST, "x", dtype=FP8S))
def _to_fp8(thread: Thread, cast: UOp, x: UOp) -> Registers:
    """The instruction converts two values into half of a word, and does not saturate."""
    f, largest = thread.kernel, cast.dtype.format.largest
    limits = [thread.alu.constant(limit, fp32) for limit in (-largest, largest)]
    name, result = f"cvt.pk.{_fp8_name(thread, cast.dtype)}.f32", []
    for four in runs([register.value for register in thread.registers[x]], 4):
        clamped = [
            v.compare("uno", v).select(v, v.intrinsic("amdgcn.fmed3", *limits)) for v in four
        ]
        word = Value(f, "0", "i32")
        for half, pair in enumerate(runs(clamped, 2)):
            word = f.amdgcn(name, "i32", pair[0], pair[-1], word, bool(half))
        result += unpack(word.convert("bitcast", "i8", 4))[: len(four)]
    return result


@arithmetic_rules.rule(Pat(Op.CAST, Pat(name="x", dtype=FP8S)))
def _from_fp8(thread: Thread, cast: UOp, x: UOp) -> Registers:
    name, result = f"cvt.pk.f32.{_fp8_name(thread, x.dtype)}", []
    for four in runs(thread.registers[x], 4):
        word = to_raw((four * 4)[:4])
        for half, pair in enumerate(runs(four, 2)):
            both = thread.kernel.amdgcn(name, "float", word, bool(half), lanes=2)
            result += unpack(both)[: len(pair)]
    return result


def _has_packed_form(thread: Thread, node: UOp) -> bool:
    if node.dtype is i16 or (node.op is Op.BITCAST and node.src[0].dtype is i16):
        return node.op in _PACKED_INTEGER_OPS and node.src[0].dtype.kind in ("signed", "unsigned")
    if node.op is Op.CAST:
        return node.dtype in thread.chip.packed_casts and node.src[0].dtype is fp32
    if node.op in _PACKED_HALF_OPS:
        return node.dtype is fp16
    return node.op in _PACKED_OPS and node.dtype in thread.chip.packed


@arithmetic_rules.rule(Pat(ThreadOp.RCP, "x"))
def _reciprocal(thread: Thread, node: UOp, x: UOp) -> Registers:
    return unpack(*(register.value.intrinsic("amdgcn.rcp") for register in thread.registers[x]))


@arithmetic_rules.rule(Pat(Group.ELEMENTWISE))
def _elementwise(thread: Thread, node: UOp) -> Registers:
    """Registers that have the same operands share one instruction."""
    rows = list(zip(*thread.sources(node)))
    distinct = list(dict.fromkeys(rows))
    made: dict[tuple[Register, ...], Register] = {}
    for run in runs(distinct, 2 if _has_packed_form(thread, node) else 1):
        value = thread.alu.render(node, [pack(list(operand)) for operand in zip(*run)])
        made.update(zip(run, unpack(value)))
    return [made[row] for row in rows]
