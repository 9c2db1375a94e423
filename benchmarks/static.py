"""`python -m benchmarks static`: our GPU code beside Triton's for the same source, with no GPU.

Both compilers' PTX goes through the same assembler. Bank conflicts and sectors come from running
one program of each in the simulator. All of these are proxies for speed, not measurements of it.

The listings are left in build/static/, with Triton's figures, which later runs reuse.
"""

import hashlib
import importlib.metadata
import json
import mmap
import re
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import blockdsl
from benchmarks import machine_code
from benchmarks.report import choose, print_table
from benchmarks.workloads import cases
from blockdsl import sim
from blockdsl.backends.nvidia import cubin
from blockdsl.runtime.trial import Trial
from blockdsl.sim import Counters

TARGETS = ("sm_80", "sm_90a", "gfx942", "gfx1100")
FOLDER = Path(__file__).parents[1] / "build" / "static"
AMD_STAGES = 2  # three stages of these tiles do not fit in 64 KiB
SIMULATED_DEPTH = 256  # of `matmul`; it specialises as 8192 does


class Figures(NamedTuple):
    instructions: int
    loop_instructions: int
    load_bytes: int
    store_bytes: int
    matrix: str
    copy: str
    registers: int
    spill_bytes: int
    shared_bytes: int
    conflicts: int  # bank conflicts in one program
    loop_conflicts: int
    sectors: float  # for each global request


def zeros(shape: Any, dtype: Any) -> np.ndarray:
    """Aligned as a GPU's allocations are. The pages take no memory until they are touched."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype).reshape(shape)


def hollow_case(module: Any, name: str, target: str) -> cases.Case:
    """A workload at its GPU size, on zeros."""
    with mock.patch.multiple(module, noise=zeros, poison=zeros):
        case = module.GPU[name]()
    if name == "scatter_add":
        case.args = (*case.args[:2], zeros(case.out.shape, case.out.dtype), case.args[3])
    if name == "matmul":
        case.args = (*case.args[:5], SIMULATED_DEPTH, *case.args[6:])
    if target.startswith("gfx") and "num_stages" in case.meta:
        case.meta["num_stages"] = AMD_STAGES
    return case


def figures(
    stem: str, target: str, asm: Mapping[str, Any], shared_bytes: int, counters: Counters
) -> Figures:
    if target.startswith("sm_"):
        code, registers, spills = cubin.assemble(asm["ptx"], target)
        listings = {"ptx": asm["ptx"], "sass": machine_code.disassemble(code)}
        reading = machine_code.read(listings["sass"], machine_code.SASS)
    else:
        listings = {kind: asm[kind] for kind in ("llir", "amdgcn")}
        reading = machine_code.read(asm["amdgcn"], machine_code.AMDGCN)
        registers = int(re.search(r"\.vgpr_count:\s+(\d+)", asm["amdgcn"])[1])
        spills = 4 * int(re.search(r"\.vgpr_spill_count:\s+(\d+)", asm["amdgcn"])[1])
    for kind, text in listings.items():
        (FOLDER / f"{stem}.{kind}").write_text(text)
    tallies, total = list(counters.by_instruction.values()), counters.total
    warps = tallies[0].instructions  # every warp runs the first instruction once
    looping = sum(tally.bank_conflicts for tally in tallies if tally.instructions > warps)
    sectors = total.sectors / max(total.global_requests, 1)
    return Figures(
        *reading, registers, spills, shared_bytes, total.bank_conflicts, looping, sectors
    )


def ours(name: str, target: str) -> Figures:
    case = hollow_case(cases, name, target)
    with blockdsl.use_backend(f"sim:{target}"):
        trial = Trial(case.kernel, case.kernel, case.args, {"grid": case.grid, **case.meta})
    asm, binary = trial.compiled.asm, trial.compiled.binary
    counters = binary.simulate((1, 1, 1), trial.call.values)
    return figures(f"{name}-{target}-blockdsl", target, asm, binary.shared_bytes, counters)


def build_with_triton(name: str, target: str) -> Figures:
    from benchmarks import triton_build  # slow to import, and often not needed

    case = hollow_case(triton_build.workloads(), name, target)
    built = triton_build.build(case.kernel, case.args, case.meta, target)
    args = [*built.args, None, None]
    shape = {"grid": 1, "threads": built.threads, "shared_bytes": built.shared_bytes}
    if target.startswith("sm_"):
        counters = sim.run_ptx(built.asm["ptx"], args, **shape)
    else:
        counters = sim.run_amdgpu(built.asm["llir"], args, target=target, **shape)
    return figures(f"{name}-{target}-triton", target, built.asm, built.shared_bytes, counters)


def tritons(name: str, target: str) -> Figures:
    here = Path(__file__).parent
    sources = [*here.glob("workloads/*.py"), here / "static.py", here / "machine_code.py"]
    key = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources)))
    for package in "triton", "nvidia-nvjitlink":
        key.update(importlib.metadata.version(package).encode())
    path = FOLDER / f"{name}-{target}-triton-{key.hexdigest()[:12]}.json"
    if not path.exists():
        path.write_text(json.dumps(build_with_triton(name, target)))
    return Figures(*json.loads(path.read_text()))


def losses(we: Figures, they: Figures) -> list[str]:
    def matrix_class(figures: Figures) -> int:
        return bool(figures.matrix) + ("GMMA" in figures.matrix)

    worse = {
        "spills more": we.spill_bytes > they.spill_bytes,
        "has narrower loads": we.load_bytes < they.load_bytes,
        "has narrower stores": we.store_bytes < they.store_bytes,
        "has a slower class of matrix instruction": matrix_class(we) < matrix_class(they),
        "lacks asynchronous copies": they.copy and not we.copy,
        "has bank conflicts in its loop": we.loop_conflicts,
    }
    return [loss for loss, found in worse.items() if found]


def report(target: str, pairs: Mapping[str, tuple[Figures, Figures]]) -> None:
    columns = {
        "instructions": "{0.instructions}",
        "in loop": "{0.loop_instructions}",
        "registers": "{0.registers}",
        "spill B": "{0.spill_bytes}",
        "shared B": "{0.shared_bytes}",
        "load B": "{0.load_bytes}",
        "store B": "{0.store_bytes}",
        "conflicts": "{0.conflicts}",
        "sectors/request": "{0.sectors:.1f}",
    }
    ratios = {name: we.instructions / they.instructions for name, (we, they) in pairs.items()}
    print(f"{target}: each cell is blockdsl / Triton\n")
    print_table(
        {"workload": name, "ratio": f"{ratios[name]:.2f}"}
        | {title: " / ".join(map(cell.format, pair)) for title, cell in columns.items()}
        for name, pair in pairs.items()
    )
    for name, (we, they) in pairs.items():
        if we.matrix or they.matrix or we.copy or they.copy:
            used = (" + ".join(filter(None, (f.matrix, f.copy))) or "neither" for f in (we, they))
            print(f"{name} uses {' / '.join(used)}")
    mean = statistics.geometric_mean(ratios.values())
    found = [f"{name} {loss}" for name, pair in pairs.items() for loss in losses(*pair)]
    print(f"Instructions against Triton's: geometric mean {mean:.2f}.")
    print(f"Losses: {'; '.join(found) or 'none'}.\n", flush=True)


def main(names: list[str], targets: list[str] | None) -> None:
    names, targets = choose(names, cases.GPU), choose(targets or [], TARGETS)
    FOLDER.mkdir(parents=True, exist_ok=True)
    for target in targets:
        report(target, {name: (ours(name, target), tritons(name, target)) for name in names})
