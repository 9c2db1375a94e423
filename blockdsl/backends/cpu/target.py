"""What the code generator knows of a processor."""

from __future__ import annotations

import dataclasses
import functools

from blockdsl.backends.llvm.machine import Machine, llvm
from blockdsl.ir.dtypes import DType


@dataclasses.dataclass(frozen=True)
class Cpu:
    machine: Machine
    vector_bytes: int
    tile: tuple[int, int]  # the rows and vectors of a dot's result that stay in registers
    fma: bool = True
    fp16_casts: bool = True  # between fp16 and fp32, in vectors
    cheap_masks: bool = False  # a masked load or store costs little more than a plain one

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
        return Cpu(machine, 16, (8, 2))
    fma, casts = "+fma" in features, "+f16c" in features
    if {"+avx512f", "+avx512bw", "+avx512vl"} <= features:
        return Cpu(machine, 64, (8, 2), cheap_masks=True)
    if "+avx2" in features:
        return Cpu(machine, 32, (6, 2), fma, casts)
    return Cpu(machine, 16, (4, 2), fma, casts)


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
