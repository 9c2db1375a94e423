"""Reads figures off a kernel's machine code: NVIDIA's SASS, or AMD's assembly.

Most figures are of the *hot path*: the usual way through the innermost loop that does most work, or
the whole kernel if no loop does much.
"""

import collections
import importlib.metadata
import importlib.util
import math
import re
import subprocess
import tempfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

MATRIX_CLASSES = {"mma": r"[HIQD]MMA|v_(mfma|wmma)", "wgmma": r"[HIQ]GMMA", "tcgen05": r"UTC\w*MMA"}
SHORTEST_LOOP = 17  # instructions; a shorter loop only waits or tidies up
TMA_BYTES = 64  # A TMA copy counts as moving so many bytes in each thread.
WIDEST = 16  # bytes that a thread moves in one instruction


class Dialect(NamedTuple):
    """Patterns for one vendor's listing. All but the first two are matched against an opcode."""

    instruction: str  # gives `all`, `opcode` and `operands`
    stops: str  # a whole instruction after which the next one does not run
    padding: str
    branch: str
    exit: str
    access: str  # by a thread, to global memory
    store: str
    copy: str  # an asynchronous load
    tma: str
    barrier: str
    width: Callable[[str], int]  # bytes for each thread


def _sass_width(opcode: str) -> int:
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
    stops=r"EXIT\s*$|BRA(\.U)?\s+`|RET|BPT",
    padding="NOP",
    branch="BRA",
    exit="EXIT",
    access=r"(LDG|STG|LDGSTS|LD|ST|ATOMG|REDG?)\b",
    store="STG|UTMASTG",
    copy="LDGSTS|UTMALDG",
    tma="UTMA(LDG|STG)|UBLKCP",
    barrier=r"BAR\.",
    width=_sass_width,
)
AMDGCN = Dialect(
    instruction=r"\t(?P<all>(?P<opcode>[a-z]\w+)(?P<operands>[^;]*))",
    stops="s_endpgm|s_branch",
    padding="s_nop|s_code_end|s_delay_alu",
    branch="s_c?branch",
    exit="s_endpgm",
    access="(global|buffer|flat)_(load|store)",
    store="(global|buffer|flat)_store",
    copy="(global|buffer)_load_lds",
    tma="tensor_(load|store)",
    barrier="s_barrier(_wait)?$",
    width=_amdgcn_width,
)


class Instruction(NamedTuple):
    text: str
    opcode: str
    successors: tuple[int, ...]
    multiply_adds: int  # of one warp
    width: int  # the bytes that a thread moves to or from global memory


class Reading(NamedTuple):
    instructions: int
    width: float  # of the accesses to global memory, in bytes, weighted by the bytes that they move
    matrix: str  # the fastest of `MATRIX_CLASSES` that it has, or ""
    is_loop: bool  # whether the hot path is one, which the rest are counted on
    hot: int
    barriers: int
    copies: int  # asynchronous loads
    loads: int  # the others, from global memory
    multiply_adds: int
    moved_bytes: int


class Assembled(NamedTuple):
    listing: str
    dialect: Dialect
    registers: int
    spill_bytes: int
    serialised: bool = False  # whether ptxas made every wgmma wait


def assemble(code: str, target: str) -> Assembled:
    """Assemble PTX with the ptxas that Triton ships, or read the notes in AMD assembly."""
    if not target.startswith("sm_"):
        registers, spills = (
            int(re.search(rf"\.vgpr{kind}_count:\s+(\d+)", code)[1]) for kind in ("", "_spill")
        )
        return Assembled(code, AMDGCN, registers, 4 * spills)
    triton = Path(importlib.util.find_spec("triton").origin).parent
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(code)
        arch = re.search(r"\.target (\w+)", code)[1]
        command = [triton / "backends/nvidia/bin/ptxas-blackwell", "-v", f"-arch={arch}"]
        done = subprocess.run([*command, source, "-o", binary], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"ptxas refuses the code: {done.stderr}")
        listing, log = disassemble(binary.read_bytes()), done.stderr
    registers = int(re.search(r"Used (\d+) registers", log)[1])
    spills = max(map(int, re.findall(r"(\d+) bytes spill stores", log)))
    return Assembled(listing, SASS, registers, spills, "serialized due to" in log)


def disassemble(cubin: bytes) -> str:
    files = importlib.metadata.files("nvidia-cuda-nvdisasm") or []
    program = next(file.locate() for file in files if file.stem == "nvdisasm")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        listing = subprocess.check_output([program, "--print-code", path], text=True)
    # nvJitLink may put routines of its own, each in a section, before the kernel.
    return re.sub(r"^//-+ \.text\.__cuda_.*?(?=^//-|\Z)", "", listing, flags=re.M | re.S)


def _multiply_adds(opcode: str) -> int:
    if shape := re.match(r"[HIQ]GMMA\.64x(\d+)x(\d+)", opcode):
        return 16 * math.prod(map(int, shape.groups()))
    if shape := re.match(
        r"[HIQD]MMA\.(16|8)(8)(\d+)|v_(?:mfma|wmma)_\w+?_(\d+)x(\d+)x(\d+)", opcode
    ):
        return math.prod(int(side) for side in shape.groups() if side)
    return int(bool(re.match(MATRIX_CLASSES["tcgen05"], opcode)))  # its shape is in a register


def parse(listing: str, dialect: Dialect) -> list[Instruction]:
    """Return the instructions but for padding, each with those that may run after it."""
    lines, labels = [], {}
    for line in listing.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(lines)
        found = re.match(dialect.instruction, line)
        if found and not re.match(dialect.padding, found["opcode"]):
            lines.append(found)
    code = []
    for at, line in enumerate(lines):
        opcode, after = line["opcode"], [] if re.match(dialect.stops, line["all"]) else [at + 1]
        if re.match(dialect.branch, opcode):
            after.append(labels[re.search(r"\.L\w+", line["operands"])[0]])
        width = dialect.width(opcode) if re.match(dialect.access, opcode) else 0
        successors = tuple(each for each in after if each < len(lines))
        code.append(Instruction(line["all"], opcode, successors, _multiply_adds(opcode), width))
    return code


class _Flow:
    """The flow of control. A jump backwards may only return from code that is out of line."""

    def __init__(self, code: Sequence[Instruction], dialect: Dialect) -> None:
        self.code, self.dialect = code, dialect
        self.order: list[int] = []  # each instruction comes after its successors, loops aside
        self.latches: dict[int, set[int]] = collections.defaultdict(set)  # of each loop's header
        self.predecessors: dict[int, list[int]] = collections.defaultdict(list)
        is_open, stack = {0: True}, [(0, iter(code[0].successors))]
        while stack:
            at, rest = stack[-1]
            if (after := next(rest, None)) is None:
                is_open[at] = False
                self.order.append(stack.pop()[0])
                continue
            self.predecessors[after].append(at)
            if after not in is_open:
                is_open[after] = True
                stack.append((after, iter(code[after].successors)))
            elif is_open[after]:
                self.latches[after].add(at)

    def innermost_loops(self) -> list[int]:
        """Return the headers of the loops that do real work, and hold no other that does."""
        bodies = {}
        for header, latches in self.latches.items():
            body, waiting = {header}, list(latches)
            while waiting:
                if (at := waiting.pop()) not in body:
                    body.add(at)
                    waiting += self.predecessors[at]
            works = any(self.code[at].multiply_adds or self.code[at].width > 1 for at in body)
            if works and len(body) >= SHORTEST_LOOP:
                bodies[header] = body
        return [header for header, body in bodies.items() if body & bodies.keys() == {header}]

    def best_path(
        self, start: int, ends: Collection[int], with_stores: bool = True
    ) -> tuple[tuple[int, int, int], list[Instruction]]:
        """Return the shortest of the paths that do most work: it stands for the usual one.

        Its score is its multiply-adds, the bytes that it moves, and its length negated.
        """
        best: dict[int, tuple[tuple[int, int, int], int]] = {}  # a score, and the next instruction
        for at in self.order:
            each = self.code[at]
            forward = (
                x for x in each.successors if x in best and at not in self.latches.get(x, ())
            )
            choices = [(best[x][0], x) for x in forward] + [((0, 0, 0), -1)] * (at in ends)
            if choices:
                (products, moved, length), after = max(choices)
                if with_stores or not re.match(self.dialect.store, each.opcode):
                    moved += each.width + TMA_BYTES * bool(re.match(self.dialect.tma, each.opcode))
                best[at] = (products + each.multiply_adds, moved, length - 1), after
        path, at = [], start
        while at >= 0:
            path.append(self.code[at])
            at = best[at][1]
        return best[start][0], path


def hot_path(code: Sequence[Instruction], dialect: Dialect) -> tuple[Sequence[Instruction], bool]:
    """Return the hot path, and whether it is a loop."""
    flow = _Flow(code, dialect)
    exits = [at for at, each in enumerate(code) if re.match(dialect.exit, each.opcode)]
    (products, moved, _), _ = flow.best_path(0, {*exits, *flow.latches})
    # In a loop of products, stores belong to an epilogue that was flattened into it.
    loops = [flow.best_path(x, flow.latches[x], not products) for x in flow.innermost_loops()]
    score, path = max(loops, key=lambda loop: loop[0], default=((0, -1, 0), []))
    is_minor = not score[0] and (products or 4 * score[1] < moved)
    return (code[: exits[-1] + 1], False) if is_minor else (path, True)


def read(listing: str, dialect: Dialect) -> tuple[Reading, str]:
    """Return the figures of a listing, and the text of its hot path."""
    code = parse(listing, dialect)
    hot, is_loop = hot_path(code, dialect)

    def count(pattern: str, among: Sequence[Instruction]) -> int:
        return sum(bool(re.match(pattern, each.opcode)) for each in among)

    # A TMA copy stands for about as many of the widest accesses.
    widths = [x.width for x in code if x.width] + [WIDEST] * WIDEST * count(dialect.tma, code)
    classes = [name for name, pattern in MATRIX_CLASSES.items() if count(pattern, code)]
    reading = Reading(
        instructions=len(code),
        width=sum(width * width for width in widths) / sum(widths) if widths else WIDEST,
        matrix=classes[-1] if classes else "",
        is_loop=is_loop,
        hot=len(hot),
        barriers=count(dialect.barrier, hot),
        copies=count(dialect.copy, hot),
        loads=count(f"(?!{dialect.copy}|{dialect.store})(?:{dialect.access})", hot),
        multiply_adds=sum(each.multiply_adds for each in hot),
        moved_bytes=sum(each.width for each in hot),
    )
    return reading, "".join(f"{each.text}\n" for each in hot)
