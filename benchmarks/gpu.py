"""`python -m benchmarks gpu`: the workloads on a GPU, beside Triton on the same source and PyTorch.

PyTorch's `matmul` is cuBLAS. Every contender reads the same tensors, has its result checked, and
then is timed by `blockdsl.testing.do_bench`, which empties the cache before each call. The
ceilings are a large copy and a large fp16 product, both through PyTorch.
"""

import functools
import sys
from typing import NamedTuple

import torch
import triton

from benchmarks import ceilings, peers, timing, triton_build
from benchmarks.report import OURS, Failures, Timing, Work, choose, in_milliseconds, print_timings
from benchmarks.workloads import cases

ROUNDS = 3


class Ceilings(NamedTuple):
    bandwidth: float
    flops: float


def measure_ceilings(device: str, side: int = 8192) -> Ceilings:
    source, target = torch.randn(2, 8, side, side, dtype=torch.float16, device=device)
    runs = {
        "copy": lambda: target.copy_(source),
        "product": lambda: torch.matmul(source[0], source[1], out=target[0]),
    }
    seconds = timing.race_on_gpu(runs, 1)
    return Ceilings(2 * source.nbytes / seconds["copy"], 2 * side**3 / seconds["product"])


def measure(name: str, case: cases.Case, device: str, most: Ceilings) -> Timing:
    args, out = peers.tensors(case, device)
    kernel_name = case.kernel.__name__
    theirs = getattr(triton_build.workloads().kernels, kernel_name)
    contenders = {
        OURS: functools.partial(case.kernel[case.grid], *args, **case.meta),
        "Triton": functools.partial(theirs[case.grid], *args, **case.meta),
        "PyTorch": functools.partial(getattr(peers.Torch, kernel_name), *args, meta=case.meta),
    }
    peers.check_results(case, out, contenders)
    times = timing.race_on_gpu(contenders, ROUNDS)
    if flops := ceilings.flops(case):
        return Timing(name, times, Work(flops, most.flops, "FLOP"))
    return Timing(name, times, Work(ceilings.bytes_moved(case), most.bandwidth, "B"))


def main(names: list[str]) -> None:
    names = choose(names, cases.GPU)
    if not torch.cuda.is_available():
        raise SystemExit(
            "PyTorch sees no GPU. `python -m benchmarks static` compares the code without one."
        )
    most = measure_ceilings("cuda")
    print(
        f"{torch.cuda.get_device_name()}; Triton {triton.__version__}, "
        f"PyTorch {torch.__version__}; ceilings {most.bandwidth / 1e9:.0f} GB/s and "
        f"{most.flops / 1e12:.0f} TFLOP/s\n",
        flush=True,
    )
    timings, failures = [], Failures()
    for name in names:
        with failures.noted(name):
            timings.append(measure(name, cases.GPU[name](), "cuda", most))
            # The float64 references take minutes in all, so a run that is cut short still shows.
            print(name, in_milliseconds(timings[-1].seconds), file=sys.stderr, flush=True)
    if timings:
        print_timings(timings, rival="Triton")
    for each in timings:
        if each.name == "matmul":
            print(f"matmul against PyTorch's BLAS: {each.speed_against('PyTorch'):.2f}.")
    failures.exit_if_any()
