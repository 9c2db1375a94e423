"""`python -m benchmarks corpus`: other people's kernels on the CPU, with the tiles of a GPU.

`liger` is Liger-Kernel, unmodified, through the drop-in. `idiom` has kernels as people write them
for Triton. Each result is checked, and then the contenders alternate call by call, as a program's
launches do with its PyTorch operations. One thread is timed by its CPU time, and more by the clock.
"""

import fnmatch
import functools
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from tqdm import tqdm

import blockdsl
from benchmarks import timing
from benchmarks.corpora import attention, counting, images, liger, products, small_programs
from benchmarks.corpora.case import BF16, CASES, F16, Case, Function
from benchmarks.report import OURS, Timing, UnknownName, print_timings
from blockdsl import compat
from blockdsl.tools.isolation import CheckFailed

CORPORA = products, attention, counting, small_programs, images, liger  # which fill `CASES`

Tensors = list[torch.Tensor]


def _tensors(result: Any) -> Tensors:
    parts = result if isinstance(result, tuple | list) else [result]
    return [torch.as_tensor(part) for part in parts if part is not None]


@functools.lru_cache(4)
def _seed(shape: torch.Size) -> torch.Tensor:
    return torch.randn(shape).bfloat16().float()


def call(case: Case, function: Function, widen: bool = False) -> tuple[float, Tensors]:
    """Return the seconds that one call takes, and its results, gradients included."""

    def prepared(x: Any) -> Any:
        if not (torch.is_tensor(x) and x.is_floating_point()):
            return x
        x = x.float() if widen and x.itemsize < 4 else x
        return (x.clone() if case.fresh else x.detach()).requires_grad_(case.backward)

    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    inputs = [prepared(x) for x in case.inputs]
    start = clock()
    result = function(*inputs)
    seconds, results = clock() - start, _tensors(case.compared(result))
    if case.backward:
        outputs, results = results, [y.detach().clone() for y in results]
        seeds = [_seed(y.shape).to(y.dtype, copy=True) for y in outputs]
        leaves = [x for x in inputs if torch.is_tensor(x) and x.requires_grad]
        start = clock()
        results += _tensors(torch.autograd.grad(outputs, leaves, seeds, allow_unused=True))
        seconds += clock() - start
    return seconds, results


def _error(got: Tensors, wanted: Tensors) -> float:
    """Return the largest relative error, in the 2-norm, of any result."""
    flat = [[x.detach().float().flatten() for x in side] for side in (got, wanted)]
    pairs = zip(*flat, strict=True)
    return max(float(((a - b).norm() / (b.norm() + 1e-30)).nan_to_num(1e9)) for a, b in pairs)


def contenders(case: Case, with_compile: bool) -> dict[str, Callable[[], float]]:
    """Return a timed call of each contender that is right. If ours is wrong, raise."""
    reference = next(iter(case.peers.values()))
    wanted = call(case, reference, widen=True)[1]
    narrow = any(getattr(x, "dtype", None) in (BF16, F16) for x in case.inputs)
    tolerance = case.tolerance or (3e-2 if narrow else 1e-3)
    functions = {OURS: case.ours, **case.peers}
    if with_compile:
        torch.compiler.reset()
        functions["torch.compile"] = torch.compile(reference, dynamic=False)
    found = {}
    for name, function in functions.items():
        error = 0 if function is reference else _error(call(case, function)[1], wanted)
        if error <= tolerance:
            found[name] = lambda function=function: call(case, function)[0]
        elif name == OURS:
            raise CheckFailed(f"the result is wrong, by a relative error of {error:.3g}")
        else:
            print(f"    {name} is wrong, and is left out", flush=True)
    return found


def measure(name: str, with_compile: bool, rounds: int) -> Timing:
    torch.manual_seed(0)
    with blockdsl.use_backend("cpu"):
        return Timing(name, timing.alternate(contenders(CASES[name](), with_compile), rounds))


def matching(patterns: Sequence[str]) -> list[str]:
    """Return the cases that are, or lie under, any of these shell patterns."""
    found: dict[str, None] = {}
    for pattern in patterns or ["*"]:
        if not (own := [x for x in CASES if fnmatch.fnmatch(f"{x}/", f"{pattern.rstrip('/')}/*")]):
            stems = dict.fromkeys("/".join(name.split("/")[:2]) for name in CASES)
            raise UnknownName(f"{pattern}: choose from idiom, liger, {', '.join(stems)}")
        found |= dict.fromkeys(own)
    return list(found)


def main(names: list[str], threads: int, with_compile: bool, rounds: int) -> None:
    names = matching(names)
    timing.restart_with_threads(threads)
    timing.keep_freed_memory(huge_pages=False)
    compat.install()
    print(f"{timing.machine()}; threads: {threads}; PyTorch {torch.__version__}\n", flush=True)
    for corpus, own in itertools.groupby(sorted(names), lambda name: name.partition("/")[0]):
        # In this process, since a forked one would not share PyTorch's OpenMP threads.
        timings = [measure(name, with_compile, rounds) for name in tqdm(list(own), disable=None)]
        print_timings(timings)
        ratios = [each.speed_against(each.fastest_peer) for each in timings]
        lose, far = (sum(ratio < bound for ratio in ratios) for bound in (1, 0.5))
        print(f"Of {len(ratios)} cases of {corpus}, {lose} lose, and {far} are under 0.5.\n")
