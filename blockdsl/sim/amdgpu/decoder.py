"""Turns a kernel's instructions into steps, once, and holds the tables of what can be decoded.

Each element of a vector has a register of its own, so moving elements about costs no step:

    %v = load <2 x half>, ptr addrspace(3) %p       a step, which writes registers 7 and 8
    %x = extractelement <2 x half> %v, i32 1        no step: %x is register 8

Poison and `undef` are both represented by the register file's undefined bits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from blockdsl.errors import KernelFault
from blockdsl.sim.amdgpu.chips import EVERY, Chip
from blockdsl.sim.amdgpu.syntax import Cursor, Module, Scalar, Type, literal_bits
from blockdsl.sim.batch import Batch
from blockdsl.sim.lanes import Array, Geometry, Lanes, some
from blockdsl.sim.program import Program, Step
from blockdsl.sim.registers import RegisterPlan, undefined_if_any


class Value(NamedTuple):
    type: Type
    slots: tuple[int, ...]


class Call(NamedTuple):
    name: str  # without "llvm."
    type: Type
    args: list[Value]


Instruction = Callable[["Decoder", str, Cursor], Value | None]
Intrinsic = Callable[["Decoder", Call], Value | None]
INSTRUCTIONS: dict[str, Instruction] = {}
INTRINSICS: dict[str, tuple[Intrinsic, str]] = {}
Function = TypeVar("Function", bound=Callable[..., Value | None])

_ATTRIBUTES = frozenset(
    {"align", "captures", "dereferenceable", "immarg", "inreg", "noalias", "nocapture", "nofpclass"}
    | {"nofree", "nonnull", "noundef", "range", "readnone", "readonly", "signext", "writeonly"}
    | {"zeroext", "initializes"}
)


def instruction(*opcodes: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        INSTRUCTIONS.update(dict.fromkeys(opcodes, function))
        return function

    return register


def intrinsic(*names: str, chips: str = EVERY) -> Callable[[Function], Function]:
    """Register a decoder for `names`, with any suffixes, on the generations in `chips`."""

    def register(function: Function) -> Function:
        INTRINSICS.update(dict.fromkeys(names, (function, chips)))
        return function

    return register


class Decoder:
    """Holds the registers and steps of the instructions decoded so far."""

    def __init__(self, module: Module, chip: Chip) -> None:
        self.chip = chip
        self.program = Program()
        self.plan = RegisterPlan()
        self.site = module.header
        self.values: dict[str, Value] = {}
        self.known: dict[int, int] = {}  # the bits of each register that holds a constant
        self.inputs: dict[int, Callable[[Geometry], Array]] = {}  # set as a batch starts
        self.released = False  # whether a release fence has come since the last memory access
        self.clamps_overflow = False  # in conversions to 8-bit floats
        self.following: Sequence[str] = ()  # the next few instructions of the block
        self._constants: dict[tuple[int, int | None], int] = {}
        self._recent: set[int] = set()  # registers written since the last `may_yield`

    def fresh(self, type: Type) -> Value:
        slots = tuple([self.plan.add(scalar.dtype) for scalar in type])
        self._recent.update(slots)
        self.plan.transient.update(slots)
        return Value(type, slots)

    def constant(self, scalar: Scalar, bits: int | None) -> int:
        """Return the register that holds the constant `bits`, or poison for None."""
        key = scalar.bits, bits
        if key not in self._constants:
            slot = self._constants[key] = self.plan.add(scalar.dtype, bits)
            if bits is not None:
                self.known[slot] = bits
        return self._constants[key]

    def immediate(self, value: Value) -> int:
        if value.slots[0] not in self.known:
            raise KernelFault("an operand that must be a constant is not")
        return self.known[value.slots[0]]

    def may_yield(self, *operands: Value) -> None:
        """Mark that other threads may run before the next step, which reads `operands`."""
        self._recent.clear()
        for operand in operands:
            self.plan.transient.difference_update(operand.slots)

    def emit(self, step: Step) -> int:
        """Add a step and return its number. Only an instruction's first step is counted."""
        sites = self.program.sites
        return self.program.add(step, self.site, counted=not sites or sites[-1] is not self.site)

    def typed(self, cursor: Cursor) -> Value:
        return self.operand(cursor, cursor.type())

    def operands(self, cursor: Cursor) -> list[Value]:
        """Read a list of typed operands, separated by commas."""
        values = [self.typed(cursor)]
        while cursor.accept(","):
            values.append(self.typed(cursor))
        return values

    def operand(self, cursor: Cursor, type: Type) -> Value:
        while cursor.peek() in _ATTRIBUTES:
            cursor.skip_word()
        token = cursor.take()
        if token[0] in "%@":
            value = self.values.get(token)
            if value is None:
                raise KernelFault(f"`{token}` is not defined here")
            if value.type != type:
                raise KernelFault(f"`{token}` has another type than this instruction says")
            if not self._recent.issuperset(value.slots):
                self.plan.transient.difference_update(value.slots)
            return value
        if token in ("poison", "undef", "zeroinitializer"):
            bits = 0 if token == "zeroinitializer" else None
            return Value(type, tuple(self.constant(scalar, bits) for scalar in type))
        if token in ("<", "{", "splat"):
            cursor.accept("(")
            slots = tuple(value.slots[0] for value in self.operands(cursor))
            cursor.take()
            return Value(type, slots * (len(type) // len(slots)))
        if token in INSTRUCTIONS:  # a constant expression is an instruction in brackets
            while not cursor.accept("("):
                cursor.take()
            made = INSTRUCTIONS[token](self, token, cursor)
            cursor.expect(")")
            assert made is not None
            return made
        if token.endswith("nan") and cursor.accept("("):
            token += f"({cursor.take()}{cursor.take()}"
        return Value(type, (self.constant(type[0], literal_bits(token, type[0])),))

    def elementwise(
        self,
        type: Type,
        function: Callable[..., Array],
        *operands: Value,
        poison: Callable[..., Array] | None = None,
        origin: Value | None = None,
    ) -> Value:
        """Emit `function` on each element's operands. `poison` of them says where it is poison.

        An operand of one element is broadcast. The result points into the same argument as
        `origin`.
        """
        result, dtype = self.fresh(type), type[0].dtype
        columns = [x.slots * (len(type) // len(x.slots)) for x in operands]
        rows = list(zip(result.slots, zip(*columns)))

        def step(batch: Batch, lanes: Lanes) -> None:
            registers = batch.registers
            values, undefined = registers.values, registers.undefined
            if origin is not None:
                registers.set_origin(result.slots[0], registers.origins.get(origin.slots[0]), lanes)
            for slot, sources in rows:
                inputs = [values[source] for source in sources]
                masks = [mask for source in sources if (mask := undefined[source]) is not None]
                if poison is not None and some(mask := poison(*inputs)):
                    masks.append(mask)
                bad = undefined_if_any(masks, dtype) if masks else None
                registers.write(slot, function(*inputs), bad, lanes)

        self.emit(step)
        return result

    def input(self, type: Type, compute: Callable[[Geometry], Array]) -> Value:
        """Return a scalar that `compute` sets for each thread when its batch starts."""
        slot = self.plan.add(type[0].dtype, 0)
        self.inputs[slot] = compute
        return Value(type, (slot,))


@instruction("call", "tail", "notail")
def call(decoder: Decoder, opcode: str, cursor: Cursor) -> Value | None:
    cursor.flags()
    type, callee = cursor.type(), cursor.take()
    name = stem = callee.removeprefix("@llvm.")
    while stem and stem not in INTRINSICS:
        stem = stem.rpartition(".")[0]
    if not stem:
        raise KernelFault(f"unknown instruction: a call of `{callee}`")
    function, chips = INTRINSICS[stem]
    if decoder.chip.generation not in chips:
        raise KernelFault(f"{decoder.chip.name} has no `{callee[1:]}`")
    cursor.expect("(")
    args = [] if cursor.peek() in (")", "metadata") else decoder.operands(cursor)
    return function(decoder, Call(name, type, args))
