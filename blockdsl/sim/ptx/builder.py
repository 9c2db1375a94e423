"""Turns a parsed kernel into a `Program`: it resolves registers, variables, labels and guards.

Calls are inlined. Each copy of a function has a `Frame`, in which its names are resolved.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import NamedTuple

from blockdsl.errors import KernelFault
from blockdsl.sim.batch import Batch
from blockdsl.sim.lanes import Lanes
from blockdsl.sim.memory import round_up
from blockdsl.sim.program import Program, Site, Step
from blockdsl.sim.ptx.datatypes import PRED, U64, Type
from blockdsl.sim.ptx.instruction import DECODERS, Entry, Instruction, Label, Modifiers
from blockdsl.sim.ptx.parse import Function, Scope, Statement, Variable
from blockdsl.sim.registers import RegisterPlan, undefined_if_any

SHARED_BASE = 1024  # from sm_80, the system keeps the first kilobyte of a block's shared memory


class Input(NamedTuple):
    """A value known at launch: a variable's address plus `offset`, or its bytes at that offset."""

    variable: Variable
    offset: int
    type: Type
    is_address: bool


class Use(NamedTuple):
    """The registers that one instruction reads and writes. `pc` is its first step."""

    pc: int
    opcode: str
    reads: list[int]
    writes: list[int]
    guarded: bool


class Frame:
    """One inlined copy of a function: its registers, labels and local memory."""

    def __init__(self, builder: Builder, function: Function, caller: Frame | None) -> None:
        self.builder = builder
        self.function = function
        self.caller = caller
        self.end = Label()
        self.offsets: dict[tuple[Scope, str], int] = {}  # in the thread's local memory
        self._slots: dict[tuple[Scope, str], int] = {}
        self._labels: dict[tuple[Scope, str], Label] = {}

    def register(self, name: str, scope: Scope) -> int | None:
        if (slot := self._slots.get((scope, name))) is not None:
            return slot
        found = scope.find(name)
        if not found or found[1].space != "reg":
            return None
        if (found[0], name) not in self._slots:
            self._slots[found[0], name] = self.builder.temporary(found[1].type)
        return self._slots.setdefault((scope, name), self._slots[found[0], name])

    def label(self, name: str, scope: Scope | None) -> Label:
        while scope and name not in scope.labels:
            scope = scope.parent
        if not scope:
            raise KernelFault(f"there is no label `{name}`")
        return self._labels.setdefault((scope, name), Label())

    def variable(self, name: str, scope: Scope) -> tuple[Scope, Variable]:
        found = scope.find(name)
        if not found:
            raise KernelFault(f"`{name}` is not declared, or is unknown to the simulator")
        return found

    def is_local(self, variable: Variable) -> bool:
        """Return whether `variable` is in local memory, as the parameters of calls are."""
        of_kernel = self.caller is None and variable in self.function.parameters
        return variable.space == "local" or (variable.space == "param" and not of_kernel)

    def local_offset(self, name: str, scope: Scope) -> int:
        owner, variable = self.variable(name, scope)
        if (owner, name) not in self.offsets:
            self.offsets[owner, name] = start = round_up(self.builder.local_bytes, variable.align)
            self.builder.local_bytes = start + variable.size
        return self.offsets[owner, name]

    def address(self, name: str, offset: int, scope: Scope, type: Type) -> int:
        """Return the slot that holds a variable's address, in its own space, plus `offset`."""
        builder, (owner, variable) = self.builder, self.variable(name, scope)
        if self.is_local(variable):
            return builder.constant(self.local_offset(name, scope) + offset, type)
        if variable.space in ("param", "const"):
            if variable not in builder.bank_offsets:
                builder.bank_offsets[variable] = round_up(builder.bank_bytes, variable.align)
                builder.bank_bytes = builder.bank_offsets[variable] + variable.size
            return builder.constant(builder.bank_offsets[variable] + offset, type)
        # Dynamic shared memory follows all the static, so its address is known only at launch.
        if variable.space == "global" or not variable.size:
            return builder.input(Input(variable, offset, type, True))
        if (owner, name) not in builder.shared_offsets:
            start = round_up(builder.static_bytes, variable.align)
            builder.shared_offsets[owner, name] = start
            builder.static_bytes = start + variable.size
        return builder.constant(SHARED_BASE + builder.shared_offsets[owner, name] + offset, type)


class Builder:
    """Decodes the kernel `entry` into `program` and `plan`, in its constructor."""

    def __init__(self, entry: Function, functions: list[Function]) -> None:
        self.entry = entry
        self.functions = {function.name: function for function in functions}
        self.program = Program()
        self.plan = RegisterPlan()
        self.uses: list[Use] = []
        self.inputs: dict[Input, int] = {}
        self.specials: dict[tuple[str, Type], int] = {}
        self.shared_offsets: dict[tuple[Scope, str], int] = {}
        self.bank_offsets: dict[Variable, int] = {}  # of parameters and constants
        self.bank_start = self.plan.add(U64.bits, 0)  # the slot for the bank's generic address
        self.bank_bytes = 0
        self.static_bytes = 0
        self.local_bytes = 0
        self.at_start: set[Callable[[Batch], object]] = set()  # run before each batch
        self.at_end: set[Callable[[Builder], None]] = set()  # run once all is decoded
        self._named: dict[Hashable, int] = {}
        self._jumps: dict[int, tuple[Label, ...]] = {}
        self._pauses: set[int] = set()
        self.add_body(Frame(self, entry, None))
        self.add_exit(Site("PTX", entry.body[-1].site.line if entry.body else 1, "}", None))
        self.program.uncounted.add(len(self.program.steps) - 1)
        for pc, labels in self._jumps.items():
            self.program.jumps[pc] = tuple(label.pc for label in labels)
        self._find_transient_registers()
        for finish in self.at_end:
            finish(self)

    @property
    def dynamic_offset(self) -> int:
        aligns = [i.variable.align for i in self.inputs if i.variable.space == "shared"]
        return round_up(self.static_bytes, max(aligns, default=1))

    def temporary(self, type: Type) -> int:
        return self.plan.add(type.bits)

    def named(self, name: Hashable, type: Type, constant: int | None = None) -> int:
        """Return the slot called `name`, which is allocated on first use."""
        if name not in self._named:
            self._named[name] = self.plan.add(type.bits, constant)
        return self._named[name]

    def constant(self, bits: int, type: Type) -> int:
        return self.named((bits, type.size, type is PRED), type, bits % (1 << 8 * type.size))

    def input(self, input: Input) -> int:
        return self.inputs.setdefault(input, self.named(input, input.type, 0))

    def special(self, name: str, type: Type) -> int:
        return self.specials.setdefault((name, type), self.named((name, type), type, 0))

    def add_jump(self, step: Step, site: Site, *labels: Label, counted: bool = True) -> None:
        self._jumps[self.program.add(step, site, counted)] = labels

    def add_exit(self, site: Site) -> None:
        self.add_jump(lambda batch, lanes: batch.exit(lanes), site)

    def add_goto(self, label: Label, site: Site, counted: bool = True) -> None:
        self.add_jump(
            lambda batch, lanes: batch.jump(label.pc, lanes), site, label, counted=counted
        )

    def add_branch(self, slot: int, true: Label, false: Label, site: Site, counted: bool) -> None:
        def step(batch: Batch, lanes: Lanes) -> bool:
            return batch.branch(slot, true.pc, false.pc, lanes)

        self.add_jump(step, site, true, false, counted=counted)

    def place(self, label: Label, site: Site) -> None:
        """Put `label` here. Threads may reconverge at it, so falling through becomes a jump."""
        if len(self.program.steps) - 1 not in self._jumps:
            self.add_goto(label, site, counted=False)
        label.pc = len(self.program.steps)

    def add_body(self, frame: Frame) -> None:
        body = frame.function.body
        branches = (s.operands for s in body if s.opcode.startswith("bra"))
        wanted = {name for operands in branches for name in operands}
        for statement in body:
            try:
                if statement.opcode:
                    self._add_instruction(statement, frame)
                elif statement.operands[0] in wanted or statement.scope.tables:
                    self.place(frame.label(statement.operands[0], statement.scope), statement.site)
            except KernelFault as fault:
                raise (fault if fault.location else statement.site.blame(fault)) from None

    def _add_instruction(self, statement: Statement, frame: Frame) -> None:
        instruction, site = Instruction(statement, self, frame), statement.site
        (decode, schedules), words = _decoder(statement.opcode)
        del instruction.left[: words - 1]
        guard, skip = None, None
        start = len(self.program.steps)
        negated = (statement.guard or "").startswith("!")
        if statement.guard:
            guard = instruction.source(statement.guard.lstrip("! "), PRED)
        use = Use(start, statement.opcode, instruction.reads, instruction.writes, guard is not None)
        self.uses.append(use)
        if schedules and instruction.name != "bra":  # it may read its operands after a pause
            self._pauses.add(start)
        if guard is not None and schedules:  # then the guard is a branch
            is_branch = instruction.name == "bra"
            run, skip = instruction.label(instruction.texts[0]) if is_branch else Label(), Label()
            labels = (skip, run) if negated else (run, skip)
            self.add_branch(guard, labels[0], labels[1], site, counted=is_branch)
            if is_branch:
                return self.place(skip, site)
            self.place(run, site)
            guard = None
        step = decode(instruction)
        instruction.finish()
        if step is not None:
            if instruction.earlier:
                step = _in_turn(instruction.earlier, step)
            if guard is not None:
                step = _guarded(step, guard, negated, instruction)
            pc = self.program.add(step, site)
            if schedules:
                self._pauses.add(pc)
        if skip:
            self.place(skip, site)

    def _find_transient_registers(self) -> None:
        """Find the registers that are live only within one uninterrupted stretch of steps."""
        breaks = self._pauses | set(self._jumps)
        stretches, count = [], 0
        for pc in range(len(self.program.steps) + 1):
            count += (pc in self._pauses) + (pc - 1 in breaks)
            stretches.append(count)
        written_in: dict[int, int] = {}
        lasting: set[int] = set()
        for use in self.uses:
            here = stretches[use.pc]
            lasting.update(slot for slot in use.reads if written_in.get(slot) != here)
            if use.guarded or use.opcode.startswith(("ld.", "atom.")):  # written in parts
                lasting.update(use.writes)
            written_in.update(dict.fromkeys(use.writes, here))
        self.plan.transient = set(written_in) - lasting


@lru_cache(maxsize=4096)
def _decoder(opcode: str) -> tuple[Entry, int]:
    """Return the decoder for an opcode, and how many of the opcode's words selected it."""
    words = opcode.split(".")
    for count in range(len(words), 0, -1):
        if entry := DECODERS.get(".".join(words[:count])):
            return entry, count
    raise Modifiers(opcode).unknown()


def _in_turn(earlier: list[Step], last: Step) -> Step:
    def step(batch: Batch, lanes: Lanes) -> bool | None:
        for prepare in earlier:
            prepare(batch, lanes)
        return last(batch, lanes)

    return step


def _guarded(inner: Step, guard: int, negated: bool, instruction: Instruction) -> Step:
    """Predicate `inner` on a guard. An undefined guard gives undefined results, or a fault.

    It is a fault if the instruction has side effects.
    """
    has_effects = "[" in instruction.statement.site.text or not instruction.writes
    writes = instruction.writes

    def step(batch: Batch, lanes: Lanes) -> None:
        registers = batch.registers
        condition, unknown = registers.values[guard], registers.undefined[guard]
        if unknown is not None and has_effects:
            registers.defined(guard, lanes, "the predicate of an access")
        if chosen := lanes.where(~condition if negated else condition):
            inner(batch, chosen)
        if unknown is not None and (unsure := lanes.where(unknown)):
            for slot in writes:
                value = registers.values[slot]
                registers.write(slot, value, undefined_if_any([unknown], value.dtype), unsure)

    return step
