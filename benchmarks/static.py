"""`python -m benchmarks static`: our GPU code beside Triton's for the same source, with no GPU.

Both compilers' PTX goes through the same assembler, and bank conflicts come from running one
program of each in the simulator. All of these are proxies for speed, not measurements of it.

Each kernel leaves its code and its hot path in build/static/. Triton's figures stay there too, and
later runs reuse them.
"""

import hashlib
import importlib.metadata
import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks import machine_code
from benchmarks.capture import SETS, Capture
from benchmarks.report import OURS, choose, print_table
from blockdsl.backends.target import target_named

TARGETS = ("sm_80", "sm_90a", "sm_100a", "sm_120", "gfx942", "gfx950", "gfx1100")
USUAL_TARGETS, USUAL_SETS = ("sm_80", "sm_90a", "gfx942"), ("libraries", "causes")
FOLDER = Path(__file__).parents[1] / "build" / "static"
UNROLLINGS = (1 / 8, 1 / 4, 1 / 2, 2, 4, 8)


class Figures(NamedTuple):
    reading: machine_code.Reading
    registers: int
    spill_bytes: int
    serialised: bool
    threads: int
    resident: int  # the programs that a multiprocessor runs at once
    conflicts: int | None
    passes: int | None
    seconds: float
    note: str


Results = dict[str, Figures | str]  # for each kernel, its figures or why it was refused


def capture(compiler: str, target: str, names: Sequence[str], simulate: bool) -> dict[str, dict]:
    """Return each workload's captures, from a new process with cold caches."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "benchmarks.capture", compiler, target, folder, *names]
        caches = {"TRITON_CACHE_DIR": folder, "BLOCKDSL_CACHE_DIR": folder}
        subprocess.run(
            command + ["--no-simulate"] * (not simulate),
            cwd=Path(__file__).parents[1],
            env={"TRITON_DEFAULT_FP_FUSION": "1"} | os.environ | caches,
            check=True,
        )
        return {name: json.loads(Path(folder, f"{name}.json").read_text()) for name in names}


def figures(captured: Capture, target: str, stem: Path) -> Figures | str:
    """Return a kernel's figures, and leave its listings in files that begin with `stem`."""
    if not captured.code:
        return captured.problem
    listing, dialect, registers, spills, serialised = machine_code.assemble(captured.code, target)
    reading, hot = machine_code.read(listing, dialect)
    is_ptx = dialect is machine_code.SASS
    listings = {"ptx": captured.code, "sass": listing} if is_ptx else {"amdgcn": listing}
    for kind, text in (listings | {"hot": hot}).items():
        Path(f"{stem}.{kind}").write_text(text)
    _, threads, shared_bytes, seconds, conflicts, passes, note = captured
    resident = target_named(target).chip.resident(threads, max(registers, 1), shared_bytes)
    return Figures(
        reading, registers, spills, serialised, threads, resident, conflicts, passes, seconds, note
    )


def _triton_key(simulate: bool) -> str:
    """Return a digest of all that Triton's figures depend on."""
    here = Path(__file__).parent
    own = ("static", "capture", "interception", "machine_code", "triton_build")
    sources = [*sorted(here.glob("workloads/*.py")), *(here / f"{name}.py" for name in own)]
    versions = [importlib.metadata.version(x) for x in ("triton", "liger-kernel", "fla-core")]
    key = hashlib.sha256(b"".join(path.read_bytes() for path in sources))
    key.update(repr((versions, simulate)).encode())
    return key.hexdigest()[:12]


def measure(compiler: str, target: str, names: Sequence[str], simulate: bool) -> Results:
    """Return the results for each kernel of these workloads. Ours are always made anew."""
    folder = FOLDER / target / compiler
    folder.mkdir(parents=True, exist_ok=True)
    key = "latest" if compiler == OURS else _triton_key(simulate)
    paths = {name: folder / f"{name}-{key}.pickle" for name in names}
    if missing := [name for name in names if compiler == OURS or not paths[name].exists()]:
        for name, kernels in capture(compiler, target, missing, simulate).items():
            titles = {x: f"{name}.{x}" if name in SETS["libraries"] else name for x in kernels}
            found = {
                title: figures(Capture(*kernels[kernel]), target, folder / title)
                for kernel, title in titles.items()
            }
            paths[name].write_bytes(pickle.dumps(found))
    return {k: v for path in paths.values() for k, v in pickle.loads(path.read_bytes()).items()}


def unrolling(a: Figures, b: Figures) -> float | None:
    """Return how many of `b`'s hot paths one of `a`'s stands for, or None if only one is a loop."""
    one, other = a.reading, b.reading
    if one.is_loop != other.is_loop:
        return None
    works = [(one.multiply_adds, other.multiply_adds), (one.moved_bytes, other.moved_bytes), (1, 1)]
    work, length = next(x / y for x, y in works if x and y), one.hot / other.hot
    near = [n for n in UNROLLINGS if 0.9 < work / n < 1.1 and 0.7 < length / n < 1.4]
    return near[0] if near and one.is_loop else 1


def deficits(a: Figures, b: Figures) -> list[str]:
    """Return the ways in which `a` is clearly behind `b`."""
    one, other, trips = a.reading, b.reading, unrolling(a, b)
    rank = ["", *machine_code.MATRIX_CLASSES].index
    both_ran = a.conflicts is not None and b.conflicts is not None
    # A short loop has no copy either if all its tiles were requested before it began.
    waits_for_loads = not one.copies and one.loads > other.loads
    tests = {
        "hot path": trips and one.hot / trips > 1.25 * other.hot + 32,
        "spills": a.spill_bytes > 1.25 * b.spill_bytes + 64,
        "occupancy": a.resident <= 0.75 * b.resident and a.resident * a.threads < 1024,
        "barriers": trips and one.barriers / trips >= 1.5 * other.barriers + 2,
        "conflicts": both_ran and a.conflicts > max(1.5 * b.conflicts, a.passes / 5, 1000),
        "narrow": one.width < 0.6 * other.width,
        "unpipelined": trips and one.is_loop and other.copies and waits_for_loads,
        "matrix": rank(one.matrix) < rank(other.matrix),
        "serialised": a.serialised and not b.serialised,
    }
    return [name for name, holds in tests.items() if holds]


def _row(name: str, we: Figures, they: Figures) -> dict[str, str]:
    columns = {
        "instructions": "{0.reading.instructions}",
        "hot path": "{0.reading.hot}",
        "registers": "{0.registers}",
        "spill B": "{0.spill_bytes}",
        "resident": "{0.resident}",
        "barriers": "{0.reading.barriers}",
        "conflicts": "{0.conflicts}",
    }
    cells = {title: f"{x.format(we)} / {x.format(they)}" for title, x in columns.items()}
    cells["conflicts"], trips = cells["conflicts"].replace("None", "-"), unrolling(we, they)
    if trips != 1:
        cells["hot path"] += f" x {trips:g}" if trips else ", one a loop"
    sides = {"behind": deficits(we, they), "ahead": deficits(they, we)}
    return {"kernel": name} | cells | {side: ", ".join(ways) for side, ways in sides.items()}


def report(
    target: str, ours: Mapping[str, Figures | str], theirs: Mapping[str, Figures | str]
) -> None:
    """Print a row for each kernel that both compilers take, and then the means."""
    sides = {OURS: ours, "Triton": theirs}
    pairs = {
        name: (we, theirs[name])
        for name, we in ours.items()
        if isinstance(we, Figures) and isinstance(theirs.get(name), Figures)
    }
    print(f"{target}: each cell is blockdsl / Triton\n")
    print_table(rows := [_row(name, *pair) for name, pair in pairs.items()])
    for compiler, results in sides.items():
        for name, result in results.items():
            if remark := f"refused: {result}" if isinstance(result, str) else result.note:
                print(f"{name}, by {compiler}, {' '.join(remark.split())[:160]}")
    ratios = {
        "hot path": lambda a, b: (n := unrolling(a, b)) and a.reading.hot / n / b.reading.hot,
        "instructions": lambda a, b: a.reading.instructions / b.reading.instructions,
        "registers": lambda a, b: a.registers / b.registers,
        "resident programs": lambda a, b: max(a.resident, 1) / max(b.resident, 1),
        "compile time": lambda a, b: a.seconds / b.seconds,
    }
    found = {key: [x for pair in pairs.values() if (x := f(*pair))] for key, f in ratios.items()}
    means = [f"{key} {statistics.geometric_mean(x):.2f}" for key, x in found.items() if x]
    behind, ahead = (sum(bool(row[side]) for row in rows) for side in ("behind", "ahead"))
    refused = sum(isinstance(they, Figures) for name, they in theirs.items() if name not in pairs)
    print(f"Geometric means over Triton's, of {len(pairs)} kernels: {', '.join(means)}.")
    print(f"Clearly behind on {behind}, ahead on {ahead}; {refused} refused.\n", flush=True)


def main(names: list[str], targets: list[str] | None, no_simulate: bool) -> None:
    known = {name: list(members) for name, members in SETS.items()}
    known |= {name: [name] for members in SETS.values() for name in members}
    chosen = list(
        dict.fromkeys(x for name in choose(names or USUAL_SETS, known) for x in known[name])
    )
    for target in choose(targets or USUAL_TARGETS, TARGETS):
        ours, theirs = (measure(x, target, chosen, not no_simulate) for x in (OURS, "Triton"))
        report(target, ours, theirs)
