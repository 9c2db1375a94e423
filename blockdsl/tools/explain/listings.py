"""A kernel's code at each stage, as lines that know which source line they come from.

The line tables themselves are left out. So is every folder's name, since a page gets shared.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from blockdsl.backends.cpu.compile import with_line_table
from blockdsl.backends.cpu.runtime.binary import CpuBinary
from blockdsl.backends.llvm.line_table import unquoted
from blockdsl.errors import Location
from blockdsl.ir.printer import Lines, program_lines
from blockdsl.passes.driver import Trace
from blockdsl.runtime.compiled import CompiledKernel

# In assembly, PTX included: `.file 1 "folder" "name"` or `.file 1 "path"`, and `.loc 1 <line>`.
_FILE = re.compile(r"^\s*\.file\s+(\d+)\s(.*)", re.M)
_STRING = re.compile(r'"((?:\\.|[^"\\])*)"')
_LOC = re.compile(r"\s*\.loc\s+(\d+)\s+(\d+)")
_FOR_DEBUGGERS = re.compile(r"\s*(\.file\s|\.cfi_|\.Ltmp\d+:|\.Lfunc_begin)")

# In LLVM IR: an instruction's mark names a location, which names a scope, which names a file.
_MARK = re.compile(r",? !dbg (!\d+)")
_DEBUG_NODE = re.compile(r"^(!\d+) = (?:distinct )?!DI\w+\((.*)\)$", re.M)
_FIELD = re.compile(r'(\w+): ("[^"]*"|[^,]*)')


def _assembly_path(strings: str) -> str:
    """Return the path in a `.file` directive, whose strings have C's escapes."""
    parts = (part.encode().decode("unicode_escape") for part in _STRING.findall(strings))
    return os.path.join(*(os.fsdecode(part.encode("latin-1")) for part in parts))


def _assembly_lines(text: str) -> Lines:
    paths = {number: _assembly_path(strings) for number, strings in _FILE.findall(text)}
    lines: Lines = []
    location = None
    for line in text.partition("\t.section\t.debug")[0].expandtabs(4).splitlines():
        if found := _LOC.match(line):
            location = Location(paths[found[1]], int(found[2]))
        elif not _FOR_DEBUGGERS.match(line):
            lines.append((line, location if line.startswith(" ") else None))
    return lines


def _llvm_lines(text: str) -> Lines:
    nodes = {name: dict(_FIELD.findall(fields)) for name, fields in _DEBUG_NODE.findall(text)}

    def location(line: str) -> Location | None:
        if not (line.startswith(" ") and (mark := _MARK.search(line))):
            return None
        position = nodes[mark[1]]
        file = nodes[nodes[position["scope"]]["file"]]
        return Location(unquoted(file["filename"]), int(position["line"]))

    code = (line for line in text.splitlines() if not _DEBUG_NODE.match(line))
    return [(_MARK.sub("", line), location(line)) for line in code]


_READERS = {"llir": _llvm_lines, **dict.fromkeys(("ptx", "amdgcn", "asm"), _assembly_lines)}


def listings(compiled: CompiledKernel, trace: Trace) -> Iterator[tuple[str, Lines]]:
    """Yield the UOps after each pass that changed them, and then each kind of textual code."""
    previous = None
    for stage in trace.stages:
        if (current := (type(stage.program), stage.program.body)) != previous:
            yield stage.name, program_lines(stage.program)
        previous = current
    binary = compiled.binary
    if isinstance(binary, CpuBinary):  # A GPU's code always has its line table.
        binary = with_line_table(binary, compiled.options, trace)
    for kind, make in binary.listings().items():
        if kind in _READERS:
            yield kind, _READERS[kind](str(make()))
