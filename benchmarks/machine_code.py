"""Reads figures off a kernel's machine code: NVIDIA's SASS, or AMD's assembly."""

import importlib.metadata
import re
import subprocess
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class Dialect(NamedTuple):
    """Patterns for one vendor's listing. All but the first two are matched against an opcode."""

    instruction: str  # gives `opcode` and `operands`
    stops: str  # a whole instruction after which the next one does not run
    padding: str
    branch: str
    load: str
    store: str
    matrix: str
    copy: str  # an asynchronous one
    width: Callable[[str], int]  # bytes for each thread


def _sass_width(opcode: str) -> int:
    if opcode.startswith("UTMA"):
        return 16  # a bulk copy is as wide as anything
    bits = re.search(r"\.[US]?(8|16|64|128|256)\b", opcode)
    return int(bits[1]) // 8 if bits else 4


def _amdgcn_width(opcode: str) -> int:
    if words := re.search(r"dword(?:x(\d))?", opcode):
        return 4 * int(words[1] or 1)
    if bits := re.search(r"_[biu](\d+)", opcode):
        return int(bits[1]) // 8
    return 2 if "short" in opcode else 1


SASS = Dialect(
    instruction=r"\s+/\*[0-9a-f]+\*/\s+(?P<all>(?:@\S+\s+)?(?P<opcode>[\w.]+)(?P<operands>[^;]*));",
    stops=r"EXIT\s*$|BRA\s+`",
    padding="NOP",
    branch="BRA",
    load=r"LDG\b|LDGSTS|UTMALDG",
    store=r"STG\b|UTMASTG",
    matrix=r"[A-Z]+MMA",
    copy="LDGSTS|UTMALDG",
    width=_sass_width,
)
AMDGCN = Dialect(
    instruction=r"\t(?P<all>(?P<opcode>[a-z]\w+)(?P<operands>[^;]*))",
    stops="s_endpgm|s_branch",
    padding="s_nop|s_code_end|s_delay_alu",
    branch="s_c?branch",
    load="(global|buffer|flat)_load",
    store="(global|buffer|flat)_store",
    matrix="v_(mfma|wmma)",
    copy="(global|buffer)_load_lds",
    width=_amdgcn_width,
)


class Reading(NamedTuple):
    instructions: int
    loop_instructions: int  # in the largest loop
    load_bytes: int  # the width that carries the most bytes
    store_bytes: int
    matrix: str  # the commonest such instruction, or ""
    copy: str


def disassemble(cubin: bytes) -> str:
    files = importlib.metadata.files("nvidia-cuda-nvdisasm") or []
    program = next(file.locate() for file in files if file.stem == "nvdisasm")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        return subprocess.check_output([program, "--print-code", path], text=True)


def read(listing: str, dialect: Dialect) -> Reading:
    code, labels = [], {}
    for line in listing.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(code)
        found = re.match(dialect.instruction, line)
        if found and not re.match(dialect.padding, found["opcode"]):
            code.append(found)
    edges = []
    for at, each in enumerate(code):
        if not re.match(dialect.stops, each["all"]):
            edges.append((at, at + 1))
        if re.match(dialect.branch, each["opcode"]):
            edges.append((at, labels[re.search(r"\.L\w+", each["operands"])[0]]))

    def matching(pattern: str) -> list[str]:
        return [each["opcode"] for each in code if re.match(pattern, each["opcode"])]

    def main_width(pattern: str) -> int:
        widths = Counter(map(dialect.width, matching(pattern)))
        return max(widths, key=lambda width: width * widths[width], default=0)

    def commonest(pattern: str) -> str:
        counts = Counter(matching(pattern))
        return max(counts, key=counts.__getitem__, default="")

    return Reading(
        len(code),
        _largest_loop(edges),
        main_width(dialect.load),
        main_width(dialect.store),
        commonest(dialect.matrix),
        commonest(dialect.copy).partition(".")[0],
    )


def _largest_loop(edges: list[tuple[int, int]]) -> int:
    """A jump backwards may be only a return from code placed out of line, so follow the flow."""
    forward, backward = defaultdict(list), defaultdict(list)
    for source, target in edges:
        forward[source].append(target)
        backward[target].append(source)

    def reached(start: int, neighbours: dict[int, list[int]]) -> set[int]:
        seen, waiting = set(), [start]
        while waiting:
            fresh = set(neighbours[waiting.pop()]) - seen
            seen |= fresh
            waiting += fresh
        return seen

    heads = {target for source, target in edges if target < source}
    return max((len(reached(at, forward) & reached(at, backward)) for at in heads), default=0)
