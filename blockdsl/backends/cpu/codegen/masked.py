"""LLVM's masked loads, stores, gathers and scatters. Every one of them is written here.

LLVM rewrites such an access when it knows some lanes of the mask, and has got that wrong: with
AVX2 it reads the masked-off half of eight 64-bit lanes, and with AVX-512 a narrowing store of one
lane overwrites its neighbours. So each mask passes through an empty `asm` statement, after which
LLVM knows nothing of any lane. The mask stays in the kind of register that the instruction wants,
so this seldom adds an instruction.

Where the processor lacks the instruction, LLVM would branch on each lane. memory.py asks first, and
does without branches.
"""

from __future__ import annotations

from blockdsl.backends.cpu.target import Cpu
from blockdsl.backends.llvm.builder import Value, splat_together

_WORDS = ("i32", "float", "i64", "double", "ptr")


def has_runs(cpu: Cpu, element: str) -> bool:
    """Return whether one instruction loads or stores adjacent elements under a mask."""
    return cpu.cheap_masks or has_gather(cpu, element)


def has_gather(cpu: Cpu, element: str) -> bool:
    return cpu.has("avx2") and element in _WORDS


def has_scatter(cpu: Cpu, element: str) -> bool:
    return cpu.cheap_masks and element in _WORDS


def load(cpu: Cpu, start: Value, mask: Value, other: Value) -> Value:
    f = start.function
    args = [start, f.integer(1, "i32"), _opaque(cpu, mask, other), other]
    return f.call(f"llvm.masked.load.{other.suffix}.p0", other.element, args, other.lanes)


def store(cpu: Cpu, start: Value, mask: Value, value: Value) -> None:
    f = start.function
    args = [value, start, f.integer(1, "i32"), _opaque(cpu, mask, value)]
    f.call(f"llvm.masked.store.{value.suffix}.p0", "void", args)


def gather(cpu: Cpu, base: Value, offsets: Value, mask: Value, other: Value) -> Value:
    """Load the elements at `offsets` from the scalar `base`, or at pointers if `base` is null."""
    f = base.function
    offsets, mask, other = splat_together(offsets, mask, other)
    if not cpu.cheap_masks:
        return _gather_avx2(base, offsets, mask, other)
    addresses = offsets if offsets.element == "ptr" else base.gep(offsets, other.element)
    args = [addresses, f.integer(1, "i32"), _opaque(cpu, mask, other), other]
    name = f"llvm.masked.gather.{other.suffix}.{addresses.suffix}"
    return f.call(name, other.element, args, addresses.lanes)


def _gather_avx2(base: Value, offsets: Value, mask: Value, other: Value) -> Value:
    """Name AVX2's instruction, since for many processors LLVM would branch on each lane instead."""
    f, lanes = base.function, offsets.lanes
    bits = 32 if other.element in ("i32", "float") else 64
    most = 8 if bits == 32 and offsets.element == "i32" else 4
    if lanes > most:
        halves = (range(lanes // 2), range(lanes // 2, lanes))
        low, high = (
            _gather_avx2(base, *(x.shuffle(half) for x in (offsets, mask, other)))
            for half in halves
        )
        return low.shuffle(range(lanes), high)
    word, cast = f"i{bits}", "ptrtoint" if other.element == "ptr" else "bitcast"
    scale = f.integer(1 if offsets.element == "ptr" else bits // 8, "i8")
    offsets = offsets.convert("ptrtoint", "i64") if offsets.element == "ptr" else offsets
    count = max(lanes, 4)
    picks = [min(lane, lanes) for lane in range(count)]
    old, at, on = (
        x.shuffle(picks, f.zero(x.element, lanes))
        for x in (other.convert(cast, word), offsets, mask.convert("sext", word))
    )
    index, data = ("d" if x.element == "i32" else "q" for x in (at, old))
    wide = ".256" if count == 8 or "q" in (index, data) else ""
    loaded = f.call(
        f"llvm.x86.avx2.gather.{index}.{data}{wide}", word, [old, base, at, on, scale], count
    )
    back = "inttoptr" if other.element == "ptr" else "bitcast"
    return loaded.shuffle(range(lanes)).convert(back, other.element)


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
