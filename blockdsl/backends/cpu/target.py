"""What the code generator knows of a processor."""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

from blockdsl.backends.llvm.machine import Machine, llvm
from blockdsl.ir.dtypes import DType, bf16, i8, i16, u8


class DotInstruction(NamedTuple):
    """An intrinsic that adds, in each 32-bit lane, the products of the narrow elements in it.

    `{bits}` in its name stands for the vector's width. It takes the sums first if it `accumulates`.
    """

    name: str
    a: DType
    b: DType
    accumulates: bool = True
    takes_words: bool = False  # its operands are typed as int32, not as their elements

    @property
    def group(self) -> int:
        return 32 // self.a.bits


@dataclasses.dataclass(frozen=True)
class Cpu:
    machine: Machine
    vector_bytes: int
    tile: tuple[int, int]  # the rows and vectors of a dot's result that stay in registers
    fp16_casts: bool = True  # between fp16 and fp32, in vectors
    cheap_masks: bool = False  # a masked load or store costs little more than a plain one
    integer_dot: DotInstruction | None = None
    bf16_dot: DotInstruction | None = None

    @property
    def slow_gathers(self) -> bool:
        """Whether an access for each lane beats the gather and scatter instructions."""
        return self.machine.cpu.startswith("znver")

    @property
    def has_fma(self) -> bool:
        return self.has("fma") or not self.machine.triple.startswith("x86")

    def lanes(self, dtype: DType | None = None) -> int:
        """Elements in a vector. Loops count 4 bytes for an element of any type."""
        return self.vector_bytes // (4 if dtype is None else dtype.itemsize)

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.machine.features.split(",")

    def on(self, triple: str) -> Cpu:
        """The same processor under another operating system."""
        return dataclasses.replace(self, machine=self.machine._replace(triple=triple))


def describe(machine: Machine) -> Cpu:
    """The processor that a machine's triple and features amount to."""
    features = set(machine.features.split(","))
    if machine.triple.startswith(("aarch64", "arm64")):
        sdot = DotInstruction("llvm.aarch64.neon.sdot.v4i32.v16i8", i8, i8)
        return Cpu(machine, 16, (6, 4), integer_dot=sdot if "+dotprod" in features else None)
    casts = "+f16c" in features
    bytes_ = DotInstruction("llvm.x86.avx512.vpdpbusd.{bits}", u8, i8, takes_words=True)
    if {"+avx512f", "+avx512bw", "+avx512vl"} <= features:
        pairs = DotInstruction("llvm.x86.avx512.pmaddw.d.512", i16, i16, accumulates=False)
        halves = DotInstruction("llvm.x86.avx512bf16.dpbf16ps.512", bf16, bf16)
        doubled = "+avx512bf16" in features and machine.cpu.startswith("znver")  # not on Intel's
        integers = bytes_ if "+avx512vnni" in features else pairs
        return Cpu(machine, 64, (6, 4), casts, True, integers, halves if doubled else None)
    if "+avx2" in features:
        pairs = DotInstruction("llvm.x86.avx2.pmadd.wd", i16, i16, accumulates=False)
        return Cpu(machine, 32, (6, 2), casts, False, bytes_ if "+avxvnni" in features else pairs)
    pairs = DotInstruction("llvm.x86.sse2.pmadd.wd", i16, i16, accumulates=False)
    return Cpu(machine, 16, (4, 2), casts, False, pairs)


_X86 = "x86_64-unknown-linux-gnu"
_AVX2 = "+avx2,+fma,+f16c"
CPUS = {
    "x86-64": describe(Machine(_X86, "x86-64")),
    "avx2": describe(Machine(_X86, "x86-64-v3", _AVX2)),
    "avx512": describe(Machine(_X86, "x86-64-v4", f"{_AVX2},+avx512f,+avx512bw,+avx512vl")),
    "neon": describe(Machine("aarch64-unknown-linux-gnu", "generic", "+neon")),
}


@functools.cache
def host() -> Cpu:
    binding = llvm()
    features = binding.get_host_cpu_features().flatten()
    return describe(Machine(binding.get_process_triple(), binding.get_host_cpu_name(), features))
