"""LLVM's masked loads, stores, gathers and scatters. Every one of them is written here.

LLVM rewrites such an access when it knows some lanes of the mask, and has got that wrong: with
AVX2 it reads the masked-off half of eight 64-bit lanes, and with AVX-512 a narrowing store of one
lane overwrites its neighbours. So each mask passes through an empty `asm` statement, after which
LLVM knows nothing of any lane. The mask stays in the kind of register that the instruction wants,
so this seldom adds an instruction.
"""

from __future__ import annotations

from blockdsl.backends.cpu.target import Cpu
from blockdsl.backends.llvm.builder import Value, splat_together


def load(cpu: Cpu, start: Value, mask: Value, other: Value) -> Value:
    f = start.function
    args = [start, f.integer(1, "i32"), _opaque(cpu, mask, other), other]
    return f.call(f"llvm.masked.load.{other.suffix}.p0", other.element, args, other.lanes)


def store(cpu: Cpu, start: Value, mask: Value, value: Value) -> None:
    f = start.function
    args = [value, start, f.integer(1, "i32"), _opaque(cpu, mask, value)]
    f.call(f"llvm.masked.store.{value.suffix}.p0", "void", args)


def gather(cpu: Cpu, addresses: Value, mask: Value, other: Value) -> Value:
    f = addresses.function
    _, mask, other = splat_together(addresses, mask, other)
    args = [addresses, f.integer(1, "i32"), _opaque(cpu, mask, other), other]
    name = f"llvm.masked.gather.{other.suffix}.{addresses.suffix}"
    return f.call(name, other.element, args, addresses.lanes)


def scatter(cpu: Cpu, addresses: Value, mask: Value, value: Value) -> None:
    f = addresses.function
    args = [value, addresses, f.integer(1, "i32"), _opaque(cpu, mask, value)]
    f.call(f"llvm.masked.scatter.{value.suffix}.{addresses.suffix}", "void", args)


def _opaque(cpu: Cpu, mask: Value, data: Value) -> Value:
    """Return the `mask` of an access to `data`, as a value that LLVM cannot see into.

    The constant true stays, since it is the only way to write a gather or scatter with no mask.
    """
    if mask.known:
        return mask
    # AVX2 wants a mask's lanes as wide as the data's, and then it may fill two registers.
    is_wide = cpu.vector_bytes == 32 and data.element in ("i64", "double", "ptr")
    element = "i1" if cpu.cheap_masks else "i64" if is_wide else "i32"
    if is_wide and mask.lanes == 8:
        wide = mask.convert("sext", element)
        low, high = (_hidden(cpu, wide.shuffle(range(n, n + 4)), element) for n in (0, 4))
        return low.shuffle(range(8), high).compare("slt", 0)
    held = _hidden(cpu, mask, element)
    return (held if cpu.cheap_masks else held.compare("slt", 0)).shuffle(range(mask.lanes))


def _hidden(cpu: Cpu, mask: Value, element: str) -> Value:
    """Pass a mask through the `asm`, with undefined lanes added if it is less than a register."""
    lanes = max(mask.lanes, 8 if cpu.cheap_masks else 4)
    held = mask.shuffle([min(lane, mask.lanes) for lane in range(lanes)]).convert("sext", element)
    call = f'call {held.type} asm "", "={cpu.mask_register},0"({held}) nounwind memory(none)'
    return mask.function.pure(element, lanes, f"{call} willreturn")
