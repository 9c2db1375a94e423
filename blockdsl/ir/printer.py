"""Prints UOps of any level: one line for each node, in schedule order, with its source line.

    kernel double(x: *fp32 /16) {
      %0 = iota : i32[8]                                # double.py:6
      %1 = index x, %0 : *fp32[8]
      %2 = load %1, True, 0.0 : fp32[8]

Constants stand where they are used, and a scalar stands for its own broadcast.
"""

from __future__ import annotations

import functools
import hashlib
import struct
from collections.abc import Iterable

from blockdsl.errors import Location
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.traverse import Schedule, toposort
from blockdsl.ir.uop import VOID, Program, Region, Type, UOp

Lines = list[tuple[str, Location | None]]


class Printer:
    """Names a program's values and collects its lines. A level may print more in a subclass."""

    def __init__(self, program: Program) -> None:
        self.program, self.schedule = program, Schedule(program.body)
        self.names: dict[UOp, str] = {param: param.arg.name for param in program.params}
        self.count = 0
        self.layouts: dict[object, str] = {}  # the short name of each, defined above the kernel
        self.lines: Lines = []

    def print(self) -> Lines:
        self.region(self.program.body, self.schedule[self.program.body], "  ")
        params = ", ".join(
            f"{p.arg.name}: {p.type}" + (f" /{p.arg.divisor}" if p.arg.divisor > 1 else "")
            for p in self.program.params
        )
        head = [f"{name} = {layout}" for layout, name in self.layouts.items()]
        head.append(f"kernel {self.program.name}({params}) {{")
        return [*((text, None) for text in head), *self.lines, ("}", None)]

    def type(self, type: Type) -> str:
        if type.layout is None:
            return str(type)
        name = self.layouts.setdefault(type.layout, f"#L{len(self.layouts)}")
        return f"{Type(type.dtype, type.shape)} {name}"

    def arg(self, arg: object) -> str:
        """Return an op's argument. A NamedTuple shows the fields that differ from the defaults."""
        if not hasattr(arg, "_asdict"):
            return "" if arg is None else f"[{arg!r}]"
        defaults = getattr(arg, "_field_defaults", {})
        shown = [
            f"{name}={self.type(value) if isinstance(value, Type) else repr(value)}"
            for name, value in arg._asdict().items()
            if defaults.get(name, ...) != value
        ]
        return f"[{', '.join(shown)}]" if shown else ""

    def define(self, node: UOp) -> str:
        self.names[node] = f"%{self.count}"
        self.count += 1
        return self.names[node]

    def list(self, nodes: Iterable[UOp]) -> str:
        return ", ".join(self.names[node] for node in nodes if not isinstance(node, Region))

    def region(self, region: Region, nodes: Iterable[UOp], indent: str) -> None:
        for node in nodes:
            self.node(node, indent)
        if region.results:
            self.lines.append((f"{indent}yield {self.list(region.results)}", None))

    def node(self, node: UOp, indent: str) -> None:
        if node.op is Op.CONST:
            self.names[node] = repr(node.arg)
        elif node.op is Op.EXPAND and not node.src[0].shape:
            self.names[node] = self.names[node.src[0]]
        elif node.op is Op.RESULT:
            self.names[node] = f"{self.names[node.src[0]]}.{node.arg}"
        elif node.op is not Op.ARG and node not in self.program.params:
            text = f"{node.op.name.lower()}{self.arg(node.arg)} {self.list(node.src)}".rstrip()
            name = self.define(node)
            if node.type != VOID:
                text = f"{name} = {text} : {self.type(node.type)}"
            elif node.regions or not node.is_effect:
                text = f"{name} = {text}"
            self.lines.append((indent + text, node.loc))
            for inner in node.regions:
                args = ", ".join(f"{self.define(arg)}: {self.type(arg.type)}" for arg in inner.args)
                self.lines.append((f"{indent}({args}) {{" if args else f"{indent}{{", None))
                nodes = (
                    toposort(inner.results)
                    if node.op in Group.REDUCE_SCAN
                    else self.schedule[inner]
                )
                self.region(inner, nodes, indent + "  ")
                self.lines.append((indent + "}", None))


@functools.singledispatch
def program_lines(program: Program) -> Lines:
    """Return each line of a program's text, with the source that it comes from.

    A subclass of `Program` that holds more than UOps registers a printer of its own.
    """
    return Printer(program).print()


def format_program(program: Program) -> str:
    """Return a program as text. A comment marks each change of source line."""
    lines, last = [], ""
    for text, location in program_lines(program):
        if location is not None and str(location) != last:
            last = str(location)
            text = f"{text:<60}  # {last}"
        lines.append(text)
    return "\n".join(lines) + "\n"


def program_digest(program: Program) -> str:
    """Return a hash that is equal for programs that are the same, source lines included.

    The front end is quick, and its output reflects the source, the callees, the captured values
    and the specialisation. So the disk cache is keyed on that output, and cannot go stale.
    """
    numbers: dict[UOp, int] = {}
    lines = [repr((program.name, program.location))]
    for node in toposort([*program.params, program.body]):
        numbers[node] = len(numbers)
        arg = struct.pack("d", node.arg) if isinstance(node.arg, float) else node.arg
        src = [numbers[source] for source in node.src]
        lines.append(f"{node.op.name} {node.type} {arg!r} {src} {node.loc!r}")
    return hashlib.sha256("\n".join(lines).encode(errors="backslashreplace")).hexdigest()
