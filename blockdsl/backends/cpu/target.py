"""The processors that code is generated for, as data: vector width, `dot` tile and instructions."""

from __future__ import annotations

import dataclasses
import enum
import functools
from typing import NamedTuple

from blockdsl.backends.llvm.host import host_machine
from blockdsl.backends.llvm.machine import Machine
from blockdsl.ir.dtypes import DType, bf16, i8, i16, u8

TILE_SIDE = 16  # the rows of a tile register, and the words in each


class Unit(enum.Enum):
    """What one instruction multiplies. A word is 32 bits of successive values of k."""

    LANES = "in each lane, one word by one word"
    PAIRS = "two rows by two columns, of two words each"
    TILES = "16 rows by 16 columns, of up to 16 words each, in tile registers"

    @property
    def least_words(self) -> int:
        """Return the least depth for which the instruction works, and is worth using."""
        return {Unit.LANES: 1, Unit.PAIRS: 2, Unit.TILES: 4}[self]


class DotInstruction(NamedTuple):
    """An intrinsic that multiplies the narrow elements in each 32-bit lane, and sums the products.

    `{bits}` in its name stands for the vector's width. If it `accumulates`, its first operand is
    the accumulator.
    """

    name: str
    a: DType
    b: DType
    accumulates: bool = True
    takes_words: bool = False  # its operands are typed as int32, not as their elements
    unit: Unit = Unit.LANES

    @property
    def group(self) -> int:
        return 32 // self.a.bits


@dataclasses.dataclass(frozen=True)
class Cpu:
    machine: Machine
    vector_bytes: int
    tile: tuple[int, int]  # the rows and vectors of a dot's result that stay in registers
    fp16_casts: bool = True  # it has vector conversions between fp16 and fp32
    cheap_masks: bool = False  # a masked load or store costs little more than a plain one
    dots: tuple[DotInstruction, ...] = ()  # for narrow operands, the fastest first

    @property
    def slow_gathers(self) -> bool:
        """Return whether one access for each lane beats the gather and scatter instructions."""
        return self.machine.cpu.startswith("znver")

    @property
    def mask_register(self) -> str:
        """Return the `asm` constraint of a mask: a mask register if there is one, else a vector."""
        return "k" if self.cheap_masks else "x" if self.machine.triple.startswith("x86") else "w"

    @property
    def has_fma(self) -> bool:
        return self.has("fma") or not self.machine.triple.startswith("x86")

    def lanes(self, dtype: DType | None = None) -> int:
        """Return how many elements fill a vector. With no dtype, as in loops, each has 4 bytes."""
        return self.vector_bytes // (4 if dtype is None else dtype.itemsize)

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.machine.features.split(",")

    def on(self, triple: str) -> Cpu:
        """Return the same processor under another operating system."""
        return dataclasses.replace(self, machine=self.machine._replace(triple=triple))


def _architecture(machine: Machine) -> str:
    return machine.triple.partition("-")[0].replace("arm64", "aarch64")


_X86_SIGNS = {"ss": (i8, i8), "su": (i8, u8), "us": (u8, i8), "uu": (u8, u8)}
_ARM_SIGNS = {"s": (i8, i8), "us": (u8, i8), "u": (u8, u8)}

# The instructions for narrow operands that each feature brings, the fastest first.
ARM_DOTS = {
    "i8mm": [
        DotInstruction(f"llvm.aarch64.neon.{sign}mmla.v4i32.v16i8", *types, unit=Unit.PAIRS)
        for sign, types in _ARM_SIGNS.items()
    ],
    "dotprod": [
        DotInstruction(f"llvm.aarch64.neon.{sign}dot.v4i32.v16i8", *_ARM_SIGNS[sign])
        for sign in "su"
    ],
    "bf16": [
        DotInstruction("llvm.aarch64.neon.bfmmla", bf16, bf16, unit=Unit.PAIRS),
        DotInstruction("llvm.aarch64.neon.bfdot.v4f32.v8bf16", bf16, bf16),
    ],
}
AMX_DOTS = {
    "amx-int8": [
        DotInstruction(f"llvm.x86.tdpb{signs}d", *types, unit=Unit.TILES)
        for signs, types in _X86_SIGNS.items()
    ],
    "amx-bf16": [DotInstruction("llvm.x86.tdpbf16ps", bf16, bf16, unit=Unit.TILES)],
}


def describe(machine: Machine) -> Cpu:
    """Return the `Cpu` that has a machine's triple and features."""
    features = set(machine.features.split(","))

    def available(table: dict[str, list[DotInstruction]]) -> tuple[DotInstruction, ...]:
        return tuple(x for name, dots in table.items() if f"+{name}" in features for x in dots)

    if _architecture(machine) == "aarch64":
        return Cpu(machine, 16, (6, 4), dots=available(ARM_DOTS))
    casts = "+f16c" in features
    bytes_ = DotInstruction("llvm.x86.avx512.vpdpbusd.{bits}", u8, i8, takes_words=True)
    if {"+avx512f", "+avx512bw", "+avx512vl"} <= features:
        pairs = DotInstruction("llvm.x86.avx512.pmaddw.d.512", i16, i16, accumulates=False)
        halves = DotInstruction("llvm.x86.avx512bf16.dpbf16ps.512", bf16, bf16)
        # Intel's is no faster than FMAs.
        doubled = [halves] if machine.cpu.startswith("znver") else []
        dots = available(AMX_DOTS | {"avx512bf16": doubled, "avx512vnni": [bytes_]})
        return Cpu(machine, 64, (6, 4), casts, True, (*dots, pairs))
    if "+avx2" in features:
        pairs = DotInstruction("llvm.x86.avx2.pmadd.wd", i16, i16, accumulates=False)
        return Cpu(machine, 32, (6, 2), casts, False, (*available({"avxvnni": [bytes_]}), pairs))
    pairs = DotInstruction("llvm.x86.sse2.pmadd.wd", i16, i16, accumulates=False)
    return Cpu(machine, 16, (4, 2), casts, False, (pairs,))


# Each entry lists every feature that it adds to the baseline, so that `missing` can look for them
# on the host.
_X86 = "x86_64-unknown-linux-gnu"
_AVX2 = "+sse4.2,+popcnt,+avx,+avx2,+fma,+f16c,+bmi,+bmi2,+lzcnt,+movbe"
_AVX512 = f"{_AVX2},+avx512f,+avx512bw,+avx512cd,+avx512dq,+avx512vl"
CPUS = {
    "x86-64": describe(Machine(_X86, "x86-64")),
    "avx2": describe(Machine(_X86, "x86-64-v3", _AVX2)),
    "avx512": describe(Machine(_X86, "x86-64-v4", _AVX512)),
    "neon": describe(Machine("aarch64-unknown-linux-gnu", "generic")),
}


@functools.cache
def host() -> Cpu:
    return describe(host_machine())


def processor(name: str | None) -> Cpu:
    """Return the processor that BLOCKDSL_CPU names, under the host's operating system."""
    if name is None:
        return host()
    if name not in CPUS:
        raise ValueError(f"BLOCKDSL_CPU is {name!r}, not one of {', '.join(CPUS)}")
    cpu, ours = CPUS[name], host().machine
    return cpu.on(ours.triple) if _architecture(cpu.machine) == _architecture(ours) else cpu


def missing(machine: Machine) -> list[str]:
    """Return what the host lacks to run code for `machine`: an architecture, or features."""
    if _architecture(machine) != _architecture(host().machine):
        return [_architecture(machine)]
    needed = [feature[1:] for feature in machine.features.split(",") if feature.startswith("+")]
    return [feature for feature in needed if not host().has(feature)]


def runnable() -> list[str]:
    """Return the names in `CPUS` whose code the host can run."""
    return [name for name, cpu in CPUS.items() if not missing(cpu.machine)]
