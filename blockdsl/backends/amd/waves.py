"""LLVM IR for what a wave executes as a whole: shuffles (DPP, permutes), and MFMA and WMMA."""

from __future__ import annotations

from collections.abc import Callable

from blockdsl.backends.amd.registers import (
    Registers,
    from_raw,
    pack,
    runs,
    to_raw,
    unpack,
    width,
)
from blockdsl.backends.amd.thread import Thread
from blockdsl.backends.llvm.builder import Value
from blockdsl.gpu.chip import MatrixInstruction
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.ir.dtypes import DType, i8
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.uop import UOp

ROW = 16  # lanes. DPP moves values within a row, as part of the instruction that uses them.
_ROW_XMASK = 0x160  # the control that fetches from `lane ^ mask`, less the mask
_ALL = 0xF  # as a mask of rows, or of banks
# CDNA has no row_xmask, but quad_perm, row_half_mirror, row_ror:8 and row_mirror are XORs too.
_CDNA_DPP = {1: 0xB1, 2: 0x4E, 3: 0x1B, 7: 0x141, 8: 0x128, 15: 0x140}

wave_rules = Rules[Registers]()


def _by_words(registers: Registers, move: Callable[[Value], Value]) -> Registers:
    """Apply `move` to each 32-bit word that `registers` fill."""
    element = registers[0].vector.element
    moved: Registers = []
    for run in runs(registers, max(1, 32 // width(element))):
        raw = to_raw(run)
        words = unpack(*(move(word.value.convert("zext", "i32")) for word in unpack(raw)))
        moved += from_raw(pack(words).convert("trunc", raw.element), element)
    return moved


@wave_rules.rule(Pat(ThreadOp.SHFL_IDX, "values", "lanes"))
def _shuffle(thread: Thread, node: UOp, values: UOp, lanes: UOp) -> Registers:
    def fetch(registers: Registers, lane: Value) -> Registers:
        f = thread.kernel
        if lane.known is not None:
            return _by_words(registers, lambda word: f.amdgcn("readlane.i32", "i32", word, lane))
        return _by_words(registers, lambda word: f.amdgcn("ds.bpermute", "i32", lane << 2, word))

    vectors = runs(thread.registers[values], values.numel // lanes.numel)
    pairs = zip(vectors, thread.registers[lanes])
    return [register for vector, lane in pairs for register in fetch(vector, lane.value)]


@wave_rules.rule(Pat(ThreadOp.SHFL_UP, "values"))
def _from_below(thread: Thread, node: UOp, values: UOp) -> Registers:
    f, address = thread.kernel, (thread.index() - node.arg & thread.chip.wave_size - 1) << 2
    return _by_words(thread.registers[values], lambda x: f.amdgcn("ds.bpermute", "i32", address, x))


@wave_rules.rule(Pat(ThreadOp.SHFL_BFLY, "values"))
def _butterfly(thread: Thread, node: UOp, values: UOp) -> Registers:
    return _by_words(thread.registers[values], lambda word: _exchange(thread, word, node.arg))


def _exchange(thread: Thread, word: Value, mask: int) -> Value:
    """Return the `word` of the lane `lane ^ mask`, avoiding the LDS unit if possible."""
    f, chip = thread.kernel, thread.chip
    poison = Value(f, "poison", "i32")
    if mask < ROW and (chip.rdna or mask in _CDNA_DPP):
        control = _ROW_XMASK + mask if chip.rdna else _CDNA_DPP[mask]
        return f.amdgcn("update.dpp.i32", "i32", poison, word, control, _ALL, _ALL, True)
    if mask < ROW:
        mirror = 15 if mask > 8 else 7
        return _exchange(thread, _exchange(thread, word, mirror), mask ^ mirror)
    if chip.rdna:
        selectors = sum(((lane ^ mask) % ROW) << (4 * lane) for lane in range(ROW))
        halves = selectors & 0xFFFFFFFF, selectors >> 32
        return f.amdgcn("permlanex16.i32", "i32", poison, word, *halves, True, False)
    if chip.swaps_halves and mask in (16, 32):
        pair = f.amdgcn(f"permlane{mask}.swap", "{i32, i32}", word, word, False, False)
        lower, upper = (f.emit("i32", 1, f"extractvalue {pair}, {half}") for half in (0, 1))
        return (thread.index() & mask).compare("ne", 0).select(lower, upper)
    if mask < 32:  # a swizzle keeps the lane bits in its low five, and flips those from bit 10
        return f.amdgcn("ds.swizzle", "i32", word, mask << 10 | 0x1F)
    return f.amdgcn("ds.bpermute", "i32", (thread.index() ^ mask) << 2, word)


def _operand(instruction: MatrixInstruction, dtype: DType, registers: Registers) -> Value:
    """Return a fragment in the type that the intrinsic declares."""
    vector = to_raw(registers) if dtype.bits == 8 else pack(registers)
    if instruction.name.startswith("wmma"):
        return vector
    if dtype.bits == 8 and vector.lanes == 2:
        return vector.convert("bitcast", "i64", 1)
    return vector.convert("bitcast", "bfloat") if instruction.name.endswith("bf16") else vector


def _instruction(
    thread: Thread, instruction: MatrixInstruction, a: Value, b: Value, c: Value
) -> Value:
    """Emit one matrix instruction. The table lists it transposed, so `b` goes first."""
    name, (a_type, b_type) = instruction.name, instruction.operands
    args: tuple[Value | int, ...]
    if name.endswith("iu8"):
        name, args = f"{name}.{c.suffix}.{a.suffix}", (b_type is i8, b, a_type is i8, a, c, False)
    elif name.startswith("wmma"):
        name, args = f"{name}.{c.suffix}.{a.suffix}", (b, a, c)
    elif name.endswith("f8f6f4"):  # with scales of constant 0, LLVM picks the unscaled instruction
        formats = map(thread.chip.fp8.index, (b_type, a_type))
        name, args = f"{name}.{b.suffix}.{a.suffix}", (b, a, c, *formats, 0, 0, 0, 0)
    else:
        args = b, a, c, 0, 0, 0
    return thread.kernel.amdgcn(name, c.element, *args, lanes=c.lanes)


@wave_rules.rule(Pat(ThreadOp.MMA))
def _mma(thread: Thread, node: UOp) -> Registers:
    instruction, steps = node.arg.instruction, node.arg.steps
    a, b, acc = thread.sources(node)
    left, right = (
        [_operand(instruction, dtype, fragment) for fragment in runs(registers, layout.length)]
        for registers, dtype, layout in zip(
            (a, b), instruction.operands, (instruction.a, instruction.b)
        )
    )
    sums = [pack(fragment) for fragment in runs(acc, instruction.c.length)]
    for i, j, k in steps:
        sums[k] = _instruction(thread, instruction, left[i], right[j], sums[k])
    return unpack(*sums)
