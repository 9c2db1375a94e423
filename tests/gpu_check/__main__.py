"""The steps of `make gpu-check`, the most informative first.

This process imports only the standard library, so that nothing it checks can break it.
"""

import argparse
import os
import shutil
import sys
from pathlib import Path

from tests.gpu_check.steps import Step, run_steps

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
LIMIT, REHEARSAL_LIMIT = 530, 1500  # seconds
SANITIZERS = ("memcheck", "racecheck", "synccheck")
# Each of these would send launches elsewhere than to the GPU, or change what is timed.
UNSET = ("BLOCKDSL_BACKEND", "BLOCKDSL_CHECK", "BLOCKDSL_VERIFY", "TRITON_INTERPRET")


def sanitize(tool, program):
    if (sanitizer := shutil.which("compute-sanitizer")) is None:
        return None
    options = [f"--tool={tool}", "--error-exitcode=1", "--print-limit=10"]
    # The bindings ask the driver for functions that it may lack. One bad kernel must not end all.
    options += ["--report-api-errors=no", "--destroy-on-device-error=kernel"]
    return [sanitizer, *options, *program]


def steps(backend, folder, rehearse):
    python = [sys.executable, "-m", *["tests.gpu_check.rehearsal"] * rehearse]
    selftest = [*python, "blockdsl.tools.cli", "selftest", "--backend", backend]
    selftest += ["--json", str(folder / "selftest.json"), *["--quick"] * rehearse]
    workloads = [*python, "tests.gpu_check.workloads", backend]
    timed = ["--log", str(folder / "timings.jsonl"), *["--small"] * rehearse]

    def benchmark(*args):
        return [*python, "benchmarks", *args]

    return [
        Step(
            "device",
            20,
            [*python, "tests.gpu_check.device", backend],
            "^Python|NVRM|CPU|driver",
            needed=True,
        ),
        Step("selftest", 90, selftest, r"^All \d+| (FAILED|HUNG|CRASHED|UNUSED) "),
        Step(
            "tests",
            100,
            [*python, "tests.gpu_check.kernel_tests", backend],
            r"^(\d+ passed,|FAILED|HUNG|CRASHED|ERROR) ",
            {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OPENBLAS_NUM_THREADS": "1"},
        ),
        *(
            Step(tool, 20, sanitize(tool, workloads), "SUMMARY", unsupported="Device not supported")
            for tool in SANITIZERS
            if backend == "cuda"
        ),
        Step("workloads", 80, benchmark("gpu", *timed), r"ceilings|^\||against"),
        Step("liger", 50, benchmark("gpu", "--liger", *timed), r"^Speed against"),
        Step("ops", 100, benchmark("ops", "--device", "cuda", *timed), r"^Speed against"),
        Step("launch", 30, benchmark("overhead", "gpu_launch", "--rounds", "1"), r"^\|"),
    ]


def seconds(text):
    if not 0 < float(text) <= 86400:
        raise ValueError(text)
    return float(text)


def main():
    parser = argparse.ArgumentParser("python -m tests.gpu_check", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="STEP", help="run only these (default: all)")
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu-check", metavar="FOLDER")
    parser.add_argument("--backend", choices=("cuda", "hip"), default="cuda")
    parser.add_argument("--limit", type=seconds, metavar="S", help=f"default: {LIMIT} seconds")
    parser.add_argument("--rehearse", action="store_true", help="small, on a stand-in for an H100")
    options = parser.parse_args()
    if options.rehearse and options.backend != "cuda":
        parser.error("the rehearsal's stand-in is an NVIDIA GPU")
    folder = options.out.resolve()
    os.chdir(ROOT)
    for name in UNSET:
        os.environ.pop(name, None)
    stand_ins = [str(HERE / "bin")] * options.rehearse
    search = [*stand_ins, os.environ.get("PATH", os.defpath), "/usr/local/cuda/bin"]
    os.environ.update(PATH=os.pathsep.join(search), PYTHONUNBUFFERED="1")
    known = steps(options.backend, folder, options.rehearse)
    if unknown := set(options.names).difference(step.name for step in known):
        parser.error(f"{', '.join(unknown)}: choose from {', '.join(step.name for step in known)}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder for the results: {error}")
    chosen = [x for x in known if x.needed or x.name in options.names or not options.names]
    limit = options.limit or (REHEARSAL_LIMIT if options.rehearse else LIMIT)
    sys.exit(0 if run_steps(chosen, limit, folder) else 1)


if __name__ == "__main__":
    main()
