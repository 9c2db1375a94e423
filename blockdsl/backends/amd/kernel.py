"""The text of one `amdgpu_kernel`: an LLVM function with AMD's attributes and intrinsics."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from blockdsl.backends.llvm.builder import Value
from blockdsl.backends.llvm.line_table import DebugFunction
from blockdsl.errors import Location

GLOBAL_POINTER = "ptr addrspace(1)"
LDS_POINTER = "ptr addrspace(3)"
CODE_OBJECT_VERSION = 500  # ROCm 6 and later load it


class Kernel(DebugFunction):
    """An `amdgpu_kernel` for programs of exactly `threads` threads. `limits` are attributes."""

    def __init__(
        self, entry: str, params: Sequence[str], threads: int, start: Location, limits: str
    ) -> None:
        # Outside IEEE mode, a maximum drops a signalling NaN too, with no instruction to quiet it.
        attributes = (
            f'nounwind "amdgpu-flat-work-group-size"="{threads},{threads}" '
            f'"uniform-work-group-size"="true" "amdgpu-ieee"="false"{limits}'
        )
        version = f'!{{i32 1, !"amdhsa_code_object_version", i32 {CODE_OBJECT_VERSION}}}'
        super().__init__(start, entry, "void", params, "amdgpu_kernel", attributes, [version])

    def amdgcn(self, name: str, result: str, *args: Value | int | bool, lanes: int = 1) -> Value:
        """Call `llvm.amdgcn.<name>`. A Python bool is an i1, and an int an i32."""
        values = [
            arg
            if isinstance(arg, Value)
            else self.integer(arg, "i1" if type(arg) is bool else "i32")
            for arg in args
        ]
        return self.call(f"llvm.amdgcn.{name}", result, values, lanes)

    def loop(self, initial: list[Value], body: Callable[[list[Value], str], list[Value]]) -> None:
        """Emit a loop. `body` takes its phis and exit label, and returns the phis' next values."""
        top, after, before = self.label(), self.label(), self.block
        self.br(top, top)
        start = len(self._lines)
        phis = [
            self.emit(x.element, x.lanes, f"phi {x.type} [{x.text}, %{before}]") for x in initial
        ]
        with self.scope():
            following = body(phis, after)
        for line, value in enumerate(following, start):
            back_edge = f"[{value.text}, %{self.block}]"
            self._lines[line] = self._lines[line].replace("]", f"], {back_edge}", 1)
        self.br(top, after)
