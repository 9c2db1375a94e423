"""The text of one `amdgpu_kernel`: an LLVM function with a line table, and phis of many values."""

from __future__ import annotations

import os
import urllib.parse
from collections.abc import Callable, Sequence

from blockdsl.backends.llvm.builder import Function, Module, Value
from blockdsl.errors import Location

GLOBAL_POINTER = "ptr addrspace(1)"
LDS_POINTER = "ptr addrspace(3)"
CODE_OBJECT_VERSION = 500  # ROCm 6 and later load it


def quoted(text: str) -> str:
    """An LLVM string, with nothing in it that could be taken for the code around it."""
    return '"' + urllib.parse.quote(os.fsencode(text), safe="/ ").replace("%", "\\") + '"'


class Kernel(Function):
    """Each instruction is marked with the source line that `locate` was last given."""

    def __init__(self, entry: str, params: Sequence[str], threads: int, start: Location) -> None:
        module = Module()
        self.module, self._metadata = module, dict[str, str]()
        file = self._file(start)
        unit = self.metadata(
            f"distinct !DICompileUnit(language: DW_LANG_Python, file: {file}, "
            'producer: "blockdsl", emissionKind: LineTablesOnly)'
        )
        self._scope = self.metadata(
            f'distinct !DISubprogram(name: "{entry}", file: {file}, line: {start.line}, '
            f"type: !DISubroutineType(types: !{{}}), spFlags: DISPFlagDefinition, unit: {unit})"
        )
        flags = [
            self.metadata('!{i32 2, !"Debug Info Version", i32 3}'),
            self.metadata(f'!{{i32 1, !"amdhsa_code_object_version", i32 {CODE_OBJECT_VERSION}}}'),
        ]
        module.lines += [
            f"!llvm.dbg.cu = !{{{unit}}}",
            f"!llvm.module.flags = !{{{', '.join(flags)}}}",
        ]
        # Outside IEEE mode, a maximum drops a signalling NaN too, with no instruction to quiet it.
        attributes = (
            f'nounwind "amdgpu-flat-work-group-size"="{threads},{threads}" '
            f'"uniform-work-group-size"="true" "amdgpu-ieee"="false" !dbg {self._scope}'
        )
        super().__init__(module, entry, "void", params, "amdgpu_kernel", attributes)
        module.functions[entry] = self
        self._marks: dict[Location, str] = {}
        self._mark = self._position(start)

    def metadata(self, text: str) -> str:
        """The name of a metadata node."""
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

    def do(self, text: str) -> None:
        super().do(f"{text}, !dbg {self._mark}")

    def emit(self, element: str, lanes: int, text: str) -> Value:
        return super().emit(element, lanes, f"{text}, !dbg {self._mark}")

    def amdgcn(self, name: str, result: str, *args: Value | int | bool, lanes: int = 1) -> Value:
        """Call `llvm.amdgcn.<name>`. A Python bool is an i1, and an int an i32."""
        values = [
            arg
            if isinstance(arg, Value)
            else self.integer(arg, "i1" if type(arg) is bool else "i32")
            for arg in args
        ]
        return self.call(f"llvm.amdgcn.{name}", result, values, lanes)

    def branch(
        self,
        condition: Value,
        then: Callable[[], list[Value]],
        otherwise: Callable[[], list[Value]],
        likely: bool | None = None,
    ) -> list[Value]:
        """If and else. The result is the values of the arm taken."""
        if condition.known is not None:
            return then() if condition.known else otherwise()
        first, second, after = self.label(), self.label(), self.label()
        self.fork(condition, first, second, likely)
        ends, arms = [], []
        for label, arm in ((first, then), (second, otherwise)):
            self.begin(label)
            with self.scope():
                arms.append(arm())
            ends.append(self.block)
            self.do(f"br label %{after}")
        self.begin(after)
        return [
            self.emit(
                a.element, a.lanes, f"phi {a.type} [{a.text}, %{ends[0]}], [{b.text}, %{ends[1]}]"
            )
            for a, b in zip(*arms)
        ]

    def loop(self, initial: list[Value], body: Callable[[list[Value], str], list[Value]]) -> None:
        """`body` gets the carried values and the label to leave by, and gives their next values."""
        top, after, before = self.label(), self.label(), self.block
        self.jump(top, top)
        start = len(self._lines)
        phis = [
            self.emit(x.element, x.lanes, f"phi {x.type} [{x.text}, %{before}]") for x in initial
        ]
        with self.scope():
            following = body(phis, after)
        for line, value in enumerate(following, start):
            self._lines[line] = self._lines[line].replace(
                "]", f"], [{value.text}, %{self.block}]", 1
            )
        self.jump(top, after)
