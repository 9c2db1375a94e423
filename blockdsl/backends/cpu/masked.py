"""LLVM's masked loads, stores, gathers and scatters. Every one of them is written here.

LLVM rewrites such an access when it knows some lanes of the mask, and has got that wrong: with
AVX2 it reads the masked-off half of eight 64-bit lanes, and with AVX-512 a narrowing store of one
lane overwrites its neighbours. So each mask passes through an empty `asm` statement, after which
LLVM knows nothing of any lane. The mask stays in the kind of register that the instruction wants,
so this adds no instruction.
"""

from __future__ import annotations

from blockdsl.backends.cpu.target import Cpu
from blockdsl.backends.llvm.builder import Value, matched


def load(cpu: Cpu, start: Value, mask: Value, other: Value) -> Value:
    f = start.function
    args = [start, f.integer(1, "i32"), _opaque(cpu, mask), other]
    return f.call(f"llvm.masked.load.{other.suffix}.p0", other.element, args, other.lanes)


def store(cpu: Cpu, start: Value, mask: Value, value: Value) -> None:
    f = start.function
    args = [value, start, f.integer(1, "i32"), _opaque(cpu, mask)]
    f.call(f"llvm.masked.store.{value.suffix}.p0", "void", args)


def gather(cpu: Cpu, addresses: Value, mask: Value, other: Value) -> Value:
    f = addresses.function
    _, mask, other = matched(addresses, mask, other)
    args = [addresses, f.integer(1, "i32"), _opaque(cpu, mask), other]
    name = f"llvm.masked.gather.{other.suffix}.{addresses.suffix}"
    return f.call(name, other.element, args, addresses.lanes)


def scatter(cpu: Cpu, addresses: Value, mask: Value, value: Value) -> None:
    f = addresses.function
    args = [value, addresses, f.integer(1, "i32"), _opaque(cpu, mask)]
    f.call(f"llvm.masked.scatter.{value.suffix}.{addresses.suffix}", "void", args)


def _opaque(cpu: Cpu, mask: Value) -> Value:
    """Return `mask` as a value that LLVM cannot see into.

    The constant true stays, since it is the only way to write a gather or scatter with no mask.
    """
    if mask.known:
        return mask
    in_bits = cpu.mask_register == "k"
    filled = mask.shuffle(
        [lane % mask.lanes for lane in range(max(mask.lanes, 8 if in_bits else 4))]
    )
    held = filled if in_bits else filled.convert("sext", "i32")
    call = f'call {held.type} asm "", "={cpu.mask_register},0"({held}) nounwind memory(none)'
    held = mask.function.pure(held.element, held.lanes, f"{call} willreturn")
    return (held if in_bits else held.compare("slt", 0)).shuffle(range(mask.lanes))
