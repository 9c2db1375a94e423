"""Debug line tables: an LLVM function whose instructions carry their source lines as `!dbg`.

LLVM keeps those locations through its passes, and writes them into the assembly as `.loc`
directives.
"""

from __future__ import annotations

import os
import re
import urllib.parse
from collections.abc import Sequence

from blockdsl.backends.llvm.builder import Function, Module, Value
from blockdsl.errors import Location


def quoted(text: str) -> str:
    """Return `text` as an LLVM string, escaped so that none of it can be read as code."""
    return '"' + urllib.parse.quote(os.fsencode(text), safe="/ ").replace("%", "\\") + '"'


def unquoted(string: str) -> str:
    """Return the text of an LLVM string, in which LLVM's printer may have doubled backslashes."""
    escaped = string[1:-1].replace("\\\\", "\\5C").encode()
    return os.fsdecode(re.sub(rb"\\(..)", lambda found: bytes([int(found[1], 16)]), escaped))


class DebugFunction(Function):
    """A function that attaches to each instruction the source line last given to `locate`.

    The function makes its own module. `flags` are that module's other flags, as metadata nodes.
    """

    def __init__(
        self,
        start: Location,
        name: str,
        result: str,
        params: Sequence[str],
        prefix: str = "",
        attributes: str = "",
        flags: Sequence[str] = (),
    ) -> None:
        self.module = module = Module()
        self._metadata: dict[str, str] = {}
        file = self._file(start)
        unit = self.metadata(
            f"distinct !DICompileUnit(language: DW_LANG_Python, file: {file}, "
            'producer: "blockdsl", emissionKind: LineTablesOnly)'
        )
        self._scope = self.metadata(
            f'distinct !DISubprogram(name: "{name}", file: {file}, line: {start.line}, '
            f"type: !DISubroutineType(types: !{{}}), spFlags: DISPFlagDefinition, unit: {unit})"
        )
        listed = ", ".join(map(self.metadata, ['!{i32 2, !"Debug Info Version", i32 3}', *flags]))
        module.lines += [f"!llvm.dbg.cu = !{{{unit}}}", f"!llvm.module.flags = !{{{listed}}}"]
        super().__init__(module, name, result, params, prefix, f"{attributes} !dbg {self._scope}")
        module.functions[name] = self
        self._marks: dict[Location, str] = {}
        self._mark = self._position(start)

    def metadata(self, text: str) -> str:
        """Add a metadata node to the module if it is new, and return its name."""
        if text not in self._metadata:
            name = self._metadata[text] = f"!{len(self._metadata)}"
            self.module.lines.append(f"{name} = {text}")
        return self._metadata[text]

    def _file(self, location: Location) -> str:
        return self.metadata(f'!DIFile(filename: {quoted(location.file)}, directory: "")')

    def _position(self, location: Location) -> str:
        if location not in self._marks:
            file, caller = self._file(location), location.caller
            scope = self.metadata(
                f"!DILexicalBlockFile(scope: {self._scope}, file: {file}, discriminator: 0)"
            )
            call = "" if caller is None else f", inlinedAt: {self._position(caller)}"
            text = f"!DILocation(line: {location.line}, scope: {scope}{call})"
            self._marks[location] = self.metadata(text)
        return self._marks[location]

    def locate(self, location: Location | None) -> None:
        if location is not None:
            self._mark = self._position(location)

    def emit_void(self, text: str) -> None:
        super().emit_void(f"{text}, !dbg {self._mark}")

    def emit(self, element: str, lanes: int, text: str) -> Value:
        return super().emit(element, lanes, f"{text}, !dbg {self._mark}")
