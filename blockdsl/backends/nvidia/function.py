"""The PTX function that the rules write to, and how they name and group its values."""

from __future__ import annotations

from typing import NamedTuple

from blockdsl.backends.nvidia.chips import NvidiaChip
from blockdsl.backends.nvidia.writer import TRUE, Operands, Writer, kind_of
from blockdsl.ir.dtypes import DType, bf16

Sources = list[Operands]  # the operands of each of a node's sources


class Function(Writer):
    """A writer that knows what it writes for."""

    def __init__(self, name: str, chip: NvidiaChip, *, fuse: bool, traps: bool) -> None:
        super().__init__()
        self.name, self.chip, self.fuse = name, chip, fuse
        self.module: dict[str, None] = {}  # the declarations that it needs before it
        self.strings: dict[str, str] = {}  # the name of each
        self.local_bytes = 0
        self.extended: dict[str, str] = {}  # of a 64-bit register, the int32 that it was cast from
        self.traps = traps  # whether a failed assertion only stops the kernel, with no message

    def each(self, dtype: DType, opcode: str, sources: Sources) -> Operands:
        """One pure instruction for each register of the sources."""
        kind = kind_of(dtype)
        return [self.pure(kind, opcode, *operands) for operands in zip(*sources)]

    def product64(self, a: str, b: str) -> str:
        """Multiply 64-bit integers. Two that are int32 values take one instruction, not four."""
        narrow = [self.extended.get(x, x if x.lstrip("-").isdigit() else "") for x in (a, b)]
        if all(narrow):
            return self.pure("b64", "mul.wide.s32", *narrow)
        return self.pure("b64", "mul.lo.s64", a, b)


def type_name(dtype: DType) -> str:
    """As instructions spell it."""
    if dtype is bf16:
        return "bf16"
    return f"{'f' if dtype.is_floating() else 's' if dtype.is_int_signed() else 'u'}{dtype.bits}"


class Vector(NamedTuple):
    """How `width` consecutive elements travel: as they are if they fill a register, else packed."""

    dtype: DType
    width: int

    @property
    def packed(self) -> bool:
        return 1 < self.dtype.bits < 32 and self.width > 1

    @property
    def kind(self) -> str:
        return "b32" if self.packed else kind_of(self.dtype)

    @property
    def length(self) -> int:
        """In registers."""
        return max(1, self.width * self.dtype.bits // 32) if self.packed else self.width

    @property
    def multiple(self) -> str:
        """Its `length`, as instructions spell it."""
        return f".v{self.length}" if self.length > 1 else ""

    @property
    def suffix(self) -> str:
        """Of a load or a store."""
        return f"{self.multiple}.b{self.width * self.dtype.bits // self.length}"

    def pack(self, f: Function, elements: Operands) -> Operands:
        if self.packed:
            return f.words(elements, self.dtype)
        return [f.held(element, self.kind) for element in elements]

    def unpack(self, f: Function, registers: Operands) -> Operands:
        return f.elements(registers, self.dtype, self.width) if self.packed else registers

    def results(self, f: Function, mask: str, otherwise: Operands) -> Operands:
        """The registers for an instruction to fill, if `mask` lets it run."""
        if mask == TRUE:
            return [f.register(self.kind) for _ in range(self.length)]
        return f.fresh(self.pack(f, otherwise), self.kind)
