"""`python -m benchmarks gpu`: kernels on a GPU, beside Triton on the same source and PyTorch.

PyTorch's `matmul` is cuBLAS. Every contender reads the same tensors. Ours and Triton's results are
checked against PyTorch's in float64, and then each is timed by `blockdsl.testing.do_bench`, which
empties the cache before each call. The ceilings are a large copy and a large fp16 product.
"""

import functools
import inspect
import re
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

from benchmarks import isolated, timing, triton_build
from benchmarks.report import OURS, Timing, Work, choose, print_timings
from benchmarks.workloads import liger_cases, tensor_cases
from benchmarks.workloads.tensor_cases import TensorCase
from blockdsl.runtime.compiled import CompiledKernel
from blockdsl.tools.isolation import CheckFailed, call_isolated

ROUNDS = 3
SUITES = {"workloads": tensor_cases, "liger": liger_cases}
INSTRUCTIONS = {
    "wgmma": r"wgmma\.mma_async",
    "mma": r"\bmma\.sync",
    "TMA": r"cp\.async\.bulk\.tensor",
    "cp.async": r"cp\.async\.c[ag]",
    "16-byte loads": r"ld\.global\S*\.v(4\.[bf]32|2\.[bf]64)",
}
# What the code that ran must use, by target. Without, its time would be that of another path.
TUNED = {
    "sm_90a": {
        "softmax": {"16-byte loads"},
        "matmul": {"wgmma", "TMA"},
        "attention": {"wgmma", "TMA"},
    }
}


class Machine(NamedTuple):
    name: str
    bandwidth: float
    flops: float


def measure_machine(small: bool) -> Machine:
    if not torch.cuda.is_available():
        raise CheckFailed(
            "PyTorch sees no GPU. `python -m benchmarks static` compares the code without one."
        )
    side = 64 if small else 8192
    source, target = torch.randn(2, 8, side, side, dtype=torch.float16, device="cuda")
    runs = {
        "copy": lambda: target.copy_(source),
        "product": lambda: torch.matmul(source[0], source[1], out=target[0]),
    }
    seconds = timing.race_on_gpu(runs, 1)
    rates = 2 * source.nbytes / seconds["copy"], 2 * side**3 / seconds["product"]
    return Machine(torch.cuda.get_device_name(), *rates)


def checker(case: TensorCase) -> Callable[[Callable[[], Any]], Any]:
    """Return a function that launches from the case's present state, and checks the outputs."""
    first_state = [out.clone() for out in case.outputs]
    expected = case.reference()

    def check(launch: Callable[[], Any]) -> Any:
        for out, first in zip(case.outputs, first_state):
            out.copy_(first)
        compiled = launch()
        if (excess := case.excess(expected)) > 1:
            raise CheckFailed(f"the result is wrong: an error is {excess:.3g} times its bound")
        return compiled

    return check


def instructions_run(compiled: CompiledKernel) -> list[str]:
    """Return the notable instructions of the version of a kernel that its launches took."""
    binary: Any = compiled.binary
    if "ptx" not in compiled.asm:
        return []
    ptx = (binary.fallback if binary.fallback_launches else binary).ptx
    return [name for name, pattern in INSTRUCTIONS.items() if re.search(pattern, ptx)]


def measure(suite: str, name: str, small: bool, machine: Machine) -> Timing:
    torch.manual_seed(0)
    case = SUITES[suite].build(name, "cuda", small)
    check, problems = checker(case), []
    contenders = {OURS: functools.partial(case.kernel[case.grid], *case.args, **case.meta)}
    compiled = check(contenders[OURS])
    try:
        source = triton_build.load_kernels(inspect.getfile(case.kernel.fn))
        theirs = functools.partial(getattr(source, name)[case.grid], *case.args, **case.meta)
        check(theirs)
        contenders["Triton"] = theirs
    except Exception as error:  # our own time is worth having all the same
        problems += [f"under Triton: {''.join(traceback.format_exception_only(error)).strip()}"]
    contenders["PyTorch"] = functools.partial(case.formula, *case.args)
    del check
    torch.cuda.empty_cache()  # of the references, since the timer allocates outside PyTorch
    seconds = timing.race_on_gpu(contenders, 1 if small else ROUNDS)
    uses = instructions_run(compiled)
    if missing := TUNED.get(compiled.target, {}).get(name, set()).difference(uses):
        problems += [f"it ran without {' and '.join(sorted(missing))}"]
    work = Work(case.flops, machine.flops, "FLOP")
    if not case.flops:
        work = Work(case.moved, machine.bandwidth, "B")
    return Timing(name, seconds, work, tuple(uses), "; ".join(problems))


def main(names: list[str], liger: bool, small: bool, log: Path | None) -> None:
    suite = "liger" if liger else "workloads"
    names = choose(names, SUITES[suite].CASES)
    machine = call_isolated(measure_machine, small, isolated.CASE_SECONDS)
    print(
        f"{machine.name}; Triton {triton.__version__}, PyTorch {torch.__version__}; ceilings "
        f"{machine.bandwidth / 1e9:.0f} GB/s and {machine.flops / 1e12:.0f} TFLOP/s\n",
        flush=True,
    )
    cases = {name: functools.partial(measure, suite, name, small, machine) for name in names}
    results = isolated.measure_each(cases, suite, log)
    if "matmul" in results.timings:
        ratio = results.timings["matmul"].speed_against("PyTorch")
        print(f"matmul against PyTorch's BLAS: {ratio:.2f}.\n")
    if rivalled := [each for each in results.timings.values() if "Triton" in each.seconds]:
        print_timings(rivalled, rival="Triton")
    results.exit_unless_complete()
