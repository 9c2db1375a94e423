"""Decodes a whole kernel: its parameters, its basic blocks, and the branches between them.

A phi becomes a copy on each incoming edge, and each edge is a step that makes its copies.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field

import numpy as np

from blockdsl.errors import KernelFault, failed_assertion
from blockdsl.sim.amdgpu.chips import Chip
from blockdsl.sim.amdgpu.decoder import INSTRUCTIONS, Call, Decoder, Value, intrinsic
from blockdsl.sim.amdgpu.syntax import BOOL, LDS, Cursor, Module, Scalar, unquote
from blockdsl.sim.batch import Batch
from blockdsl.sim.lanes import Lanes
from blockdsl.sim.memory import round_up
from blockdsl.sim.program import Site, postorder

_TARGET = re.compile(r'label (%"[^"]*"|%[-\w.$]+)')


@dataclass
class _Edge:
    source: str
    target: str
    pc: int = 0
    start: int = 0  # the target's first step
    copies: list[tuple[int, int]] = field(default_factory=list)

    def __call__(self, batch: Batch, lanes: Lanes) -> bool:
        registers = batch.registers
        values, undefined, origins = registers.values, registers.undefined, registers.origins
        # Read all before writing any, because one phi may feed another.
        read = [(to, values[of], undefined[of], origins.get(of)) for to, of in self.copies]
        for slot, value, bad, origin in read:
            if origin is not None or slot in origins:
                registers.set_origin(slot, origin, lanes)
            registers.write(slot, value, bad, lanes)
        return batch.jump(self.start, lanes)


class KernelDecoder(Decoder):
    """A decoded kernel. Dynamic LDS follows the `static_bytes` of its variables."""

    def __init__(self, module: Module, chip: Chip) -> None:
        super().__init__(module, chip)
        self.attributes = module.attributes
        self._edges: dict[str, list[_Edge]] = {label: [] for label in module.blocks}
        self._phis: list[tuple[str, Site, Value, Cursor]] = []
        starts = {}
        try:
            self.static_bytes = self._place_variables(module.variables)
            self.params = self._read_params(Cursor(module.header.text))
            for label in _dominators_first(module.blocks):
                starts[label] = len(self.program.steps)
                self._decode_block(label, module.blocks[label])
            for label, site, phi, cursor in self._phis:
                self.site = site
                self._connect(label, phi, cursor)
        except KernelFault as fault:
            raise self.site.blame(fault) from None
        except (ValueError, IndexError, KeyError) as error:
            raise self.site.blame(KernelFault(f"cannot read this instruction: {error}")) from error
        for label, edges in self._edges.items():
            for edge in edges:
                edge.start = starts[label]
                self.program.jumps[edge.pc] = (edge.start,)

    def _place_variables(self, definitions: list[str]) -> int:
        pointer, end = Scalar("pointer", 32, LDS), 0
        for definition in sorted(definitions, key=lambda line: " external " in line):
            cursor = Cursor(definition)
            name = cursor.take()
            cursor.flags()
            end = round_up(end, int(cursor.after("align") or 1))
            self.values[name] = Value((pointer,), (self.constant(pointer, end),))
            end += cursor.strides()[0]
        return end

    def _read_params(self, cursor: Cursor) -> dict[str, Value]:
        while cursor.take()[0] != "@":
            pass
        cursor.expect("(")
        params = {}
        while not cursor.accept(")"):
            type = cursor.type()
            while (name := cursor.skip_word())[0] != "%":
                pass
            params[name] = self.values[name] = self.fresh(type)
            cursor.accept(",")
        return params

    def _decode_block(self, label: str, sites: list[Site]) -> None:
        self.may_yield()
        self.released = False
        for position, self.site in enumerate(sites):
            self.following = [site.text for site in sites[position + 1 : position + 4]]
            cursor = Cursor(self.site.text)
            name = opcode = cursor.take()
            if cursor.accept("="):
                opcode = cursor.take()
            if position == len(sites) - 1:
                self._end_block(label, opcode, cursor)
            elif opcode == "phi":
                cursor.flags()
                phi = self.values[name] = self.fresh(cursor.type())
                self.may_yield(phi)
                self._phis.append((label, self.site, phi, cursor))
            elif opcode not in INSTRUCTIONS:
                raise KernelFault(f"unknown instruction: `{opcode}`")
            elif (value := INSTRUCTIONS[opcode](self, opcode, cursor)) is not None:
                self.values[name] = value

    def _connect(self, label: str, phi: Value, cursor: Cursor) -> None:
        """Add a phi's copies to the edges into its block, now that all values are defined."""
        self.may_yield()
        incoming = {}
        while cursor.accept("["):
            start = cursor.at
            cursor.at = cursor.tokens.index("]", start) - 1
            incoming[cursor.take()] = start
            cursor.take()
            cursor.accept(",")
        for edge in self._edges[label]:
            cursor.at = incoming[edge.source]
            edge.copies += zip(phi.slots, self.operand(cursor, phi.type).slots)

    def _end_block(self, label: str, opcode: str, cursor: Cursor) -> None:
        targets = _TARGET.findall(self.site.text)
        if opcode in ("ret", "unreachable"):
            self.program.jumps[self.emit(_exit if opcode == "ret" else _unreachable)] = ()
            return
        if opcode not in ("br", "switch"):
            raise KernelFault(f"a block ends in `{opcode}`, not in a branch")
        if opcode == "switch":
            value = self.typed(cursor)
            self.may_yield(value)
            cursor.at = cursor.tokens.index("[") + 1
            for target in targets[1:]:
                self._branch(self.elementwise((BOOL,), np.equal, value, self.typed(cursor)))
                self._edge(label, target)
                cursor.at += len((",", "label", target))
            del targets[1:]
        elif len(targets) == 2:
            self._branch(self.typed(cursor))
        for target in targets:
            self._edge(label, target)

    def _branch(self, condition: Value) -> None:
        """Emit a branch to the next step where `condition` holds, and else to the one after."""
        slot, pc = condition.slots[0], len(self.program.steps)

        def step(batch: Batch, lanes: Lanes) -> bool:
            return batch.branch(slot, pc + 1, pc + 2, lanes)

        self.program.jumps[self.emit(step)] = (pc + 1, pc + 2)

    def _edge(self, source: str, target: str) -> None:
        edge = _Edge(source, target)
        edge.pc = self.emit(edge)
        self._edges[target].append(edge)


@intrinsic("trap", "debugtrap")
def trap(decoder: Decoder, call: Call) -> None:
    """Decode a trap, whose call may have an "assertion" attribute with a message."""
    found = re.search(r'"assertion"=("[^"]*")', decoder.site.text)
    message = unquote(found[1]) if found else "the kernel trapped"

    def step(batch: Batch, lanes: Lanes) -> None:
        raise failed_assertion(message, batch.geometry.program_id(lanes.index[0]), None)

    decoder.emit(step)


def _exit(batch: Batch, lanes: Lanes) -> bool:
    return batch.exit(lanes)


def _unreachable(batch: Batch, lanes: Lanes) -> bool:
    raise KernelFault(f"{batch.geometry.describe(lanes.index[0])} comes to `unreachable`")


def _dominators_first(blocks: dict[str, list[Site]]) -> list[str]:
    """Return the reachable blocks in reverse postorder, which puts definitions before uses."""
    successors = {label: _TARGET.findall(sites[-1].text)[::-1] for label, sites in blocks.items()}
    return postorder(next(iter(blocks)), successors)[::-1]
