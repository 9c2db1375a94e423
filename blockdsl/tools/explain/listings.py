"""A kernel's code at each stage, as lines that know which source line they come from."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from blockdsl.errors import Location
from blockdsl.ir.printer import program_lines
from blockdsl.passes.driver import Trace
from blockdsl.runtime.compiled import CompiledKernel

Lines = list[tuple[str, Location | None]]

_FILE = re.compile(r'^\s*\.file\s+(\d+)\s.*?([^"/\\]*)"[^"]*$', re.M)
_LOC = re.compile(r"\s*\.loc\s+(\d+)\s+(\d+)")


def _assembly_lines(text: str, files: list[str]) -> Lines:
    """Follow the `.loc` directives. `.file` spells a path its own way, so match on the name."""
    by_name = {os.path.basename(file): file for file in files}
    paths = {number: by_name.get(name, files[0]) for number, name in _FILE.findall(text)}
    for name, file in by_name.items():  # a page gets shared, so it names no folder
        text = text.replace(file, name)
    lines: Lines = []
    location = None
    for line in text.partition("\t.section\t.debug")[0].expandtabs(4).splitlines():
        if found := _LOC.match(line):
            location = Location(paths.get(found[1], files[0]), int(found[2]))
        elif not _FILE.match(line):
            lines.append((line, location if line.startswith(" ") else None))
    return lines


def listings(
    compiled: CompiledKernel, trace: Trace, files: list[str]
) -> Iterator[tuple[str, Lines]]:
    """Each pass that changed the UOps, then each kind of code that is text."""
    previous = None
    for stage in trace.stages:
        if stage.program.body is not previous:
            yield stage.name, program_lines(stage.program)
        previous = stage.program.body
    for kind in ("llir", "ptx", "amdgcn", "asm"):
        if kind in compiled.asm:
            yield kind, _assembly_lines(compiled.asm[kind], files)
