"""PTX for tensor cores: `mma.sync`, and Hopper's `wgmma` with its descriptors."""

from __future__ import annotations

from blockdsl.backends.nvidia.chips import MATRIX_TYPES, accumulator_name
from blockdsl.backends.nvidia.function import Function, Sources
from blockdsl.backends.nvidia.writer import Operands, braces, chunks, kind_of
from blockdsl.ir.dtypes import DType
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.uop import UOp
from blockdsl.simt.groups import K_BYTES
from blockdsl.simt.ops import Descriptor, ThreadOp

_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}
_FRAGMENT_WORDS = 4  # of a group's left operand

rules = Rules[Operands]()


def _registers(f: Function, elements: Operands, dtype: DType) -> Operands:
    return [f.held(x, "b64") for x in elements] if dtype.bits == 64 else f.words(elements, dtype)


@rules.rule(Pat(ThreadOp.MMA))
def _mma(f: Function, sources: Sources, node: UOp) -> Operands:
    instruction, steps = node.arg
    a, b, totals = (
        chunks(_registers(f, elements, source.dtype), len(elements) // layout.length)
        for elements, source, layout in zip(
            sources, node.src, (instruction.a, instruction.b, instruction.c)
        )
    )
    opcode, kind = f"mma.sync.aligned.{instruction.name}", kind_of(node.dtype)
    for i, j, k in steps:
        operands = map(braces, (a[i], b[j], totals[k]))
        totals[k] = f.pure_vector(kind, instruction.c.length, opcode, *operands)
    return [register for fragment in totals for register in fragment]


def _descriptor(f: Function, start: str, descriptor: Descriptor, offset: int) -> str:
    """The 64 bits by which `wgmma` finds a tile.

    Its address is at bit 0, the leading stride at 16 and the stride of 8 rows at 32, each in units
    of 16 bytes. The swizzle's code is at bit 62.
    """
    leading = descriptor.panel if descriptor.transposed else 16
    high = (_SWIZZLE_CODES[descriptor.swizzle] << 30) | (8 * descriptor.swizzle // 16)
    address = f.pure("b32", "bfe.u32", start, "4", "14")
    low = f.pure("b32", "add.s32", address, str((leading // 16 << 16) | (offset // 16)))
    return f.pure("b64", "mov.b64", braces([low, f.held(hex(high), "b32")]))


@rules.rule(Pat(ThreadOp.GROUP_MMA))
def _group_mma(f: Function, sources: Sources, node: UOp) -> Operands:
    """Everything that the instructions read is in place before the fence."""
    (left, right), n, a, b, steps, in_place = node.arg
    from_zero = node.src[0].is_const(0)
    if from_zero:
        totals: Operands = [f.register("b32") for _ in sources[0]]
    else:
        totals = sources[0] if in_place else f.fresh(sources[0], "b32")
    fragments = chunks(totals, len(totals) // (n // 2))  # a thread has half of a row of each
    if a is None:
        words = f.words(sources[1], left)
        held = chunks(words, len(words) // _FRAGMENT_WORDS)
        lefts = [braces(held[i]) for i, _, _ in steps]
    else:
        lefts = [_descriptor(f, sources[1][0], a, i) for i, _, _ in steps]
    rights = [_descriptor(f, sources[2][0], b, j) for _, j, _ in steps]
    scales = [] if left.is_int() else ["1", "1"]
    turns = [str(int(each.transposed)) for each in (a, b) if each and left.itemsize == 2]
    types = f"{accumulator_name(left)}.{MATRIX_TYPES[left]}.{MATRIX_TYPES[right]}"
    opcode = f"wgmma.mma_async.sync.aligned.m64n{n}k{K_BYTES // left.itemsize}.{types}"
    f.do("wgmma.fence.sync.aligned")
    for at, ((_, _, k), *operands) in enumerate(zip(steps, lefts, rights)):
        adds = not from_zero or at >= len(fragments)
        f.do(opcode, braces(fragments[k]), *operands, str(int(adds)), *scales, *turns)
    f.do("wgmma.commit_group.sync.aligned")
    return totals


@rules.rule(Pat(ThreadOp.GROUP_WAIT))
def _group_wait(f: Function, sources: Sources, node: UOp) -> Operands:
    f.do("wgmma.wait_group.sync.aligned", str(node.arg))
    return sources[0]
