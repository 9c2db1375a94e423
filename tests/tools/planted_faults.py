"""Runs the self-test with faults planted in the PTX that the compiler makes.

python -m tests.tools.planted_faults "stale tile,lost lane" --backend sim:sm_80
"""

import json
import re
import subprocess
import sys
import threading
from pathlib import Path

from blockdsl import sim
from blockdsl.backends import nvidia
from blockdsl.tools import cli

ROOT = Path(__file__).parents[2]
ENDLESS = "// never ends"
FAULTS = {  # a pattern, and what replaces it
    "lost lane": (r"(shfl\.sync\.bfly\.b32 [^,]+, [^,]+), 1,", r"\1, 2,"),
    "stale tile": (r"cp\.async\.wait_(group \d+|all);", ""),
    "negated operand": (r"(wgmma\.mma_async\S*\.f32\.f16\.f16[^;]*), 1, 1,", r"\1, -1, 1,"),
    "unfenced store": (r"fence\.proxy\.async\S*;", ""),
    "lost update": (r"(red\.relaxed\.gpu\.global)\.add\.u32", r"\1.max.s32"),
    "stray store": (r"(st\.global\.wt\S* \[\S+?)\]", r"\1+1048576]"),
    "endless wait": (r"(atom\S*\.cas\.b32[^;]*;)", rf"\1 {ENDLESS}"),
    "no vectors": (r"\.global\.v4", ".global.v2"),
}


def plant(names):
    compile_program, run_ptx = nvidia.compile_program, sim.run_ptx

    def compile_with_faults(*args):
        binary = compile_program(*args)
        for name in names:
            binary.ptx = re.sub(*FAULTS[name], binary.ptx)
        return binary

    def run_or_hang(ptx, *args, **keywords):
        if ENDLESS in ptx:  # the simulator would report a true deadlock, which a GPU does not
            threading.Event().wait()
        return run_ptx(ptx, *args, **keywords)

    nvidia.compile_program, sim.run_ptx = compile_with_faults, run_or_hang


def selftest(folder, *args, faults=(), features=()):
    """Return the finished process, and the features in its JSON file by name."""
    report = folder / "report.json"
    chosen = [word for name in features for word in ("--feature", name)]
    command = [sys.executable, "-m", __name__, ",".join(faults), "--json", report, *args, *chosen]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    document = json.loads(report.read_text())
    assert document["passed"] == (done.returncode == 0)
    return done, {feature["name"]: feature for feature in document["features"]}


def failures(features):
    return {name: each["status"] for name, each in features.items() if each["status"] != "passed"}


if __name__ == "__main__":
    for kind in {"cuda", "hip"}.intersection(sys.argv):
        __import__(f"tests.peers.launch.stand_in_{kind}")
    sys.modules.update(pytest=None, torch=None)  # the self-test must need neither
    plant(list(filter(None, sys.argv[1].split(","))))
    cli.main(["selftest", *sys.argv[2:]])
