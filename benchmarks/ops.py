"""`python -m benchmarks ops`: `blockdsl.ops` beside PyTorch, both called on the same tensors.

The CPU runs fp32. A GPU runs fp16 on larger batches, against cuBLAS, cuDNN and PyTorch's fused
attention. A time on the CPU includes the call's Python and the allocation of its result; a GPU
hides those behind earlier work, as it does in a model. Every tile is the heuristic's. PyTorch gets
the layouts that suit it: channels last, and weights as `linear` has.
"""

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from benchmarks import isolated, timing
from benchmarks.cpu import keep_freed_memory
from benchmarks.report import OURS, Timing, Work, choose, in_milliseconds, print_table
from blockdsl import ops
from blockdsl.tools.isolation import CheckFailed, call_isolated

Sizes = tuple[int, ...]

# Rows, columns and depth, and whether `b` is stored as the weight of a linear layer is.
SQUARE = [(n, n, n, False) for n in (256, 512, 1024, 2048)]
THIN = [(1, 4096, 4096, True), (16, 4096, 4096, True), (4096, 16, 1024, False)]
THIN += [(64, 64, 16384, False), (2048, 2048, 64, False)]
TRANSFORMER = [(1024, 2304, 768, True), (1024, 3072, 768, True), (1024, 768, 3072, True)]
TRANSFORMER += [(197, 768, 768, True), (256, 4096, 4096, True)]

# Each distinct layer of ResNet-50: the image's side, channels, filters, the filter's side, stride.
RESNET = [
    (224, 3, 64, 7, 2),
    *((56, 64, 64, 1, 1), (56, 64, 64, 3, 1), (56, 64, 256, 1, 1), (56, 256, 64, 1, 1)),
    *(
        layer
        for side, width in ((56, 128), (28, 256), (14, 512))
        for layer in (
            (side, 2 * width, width, 1, 1),
            (side, width, width, 3, 2),
            (side, 2 * width, 4 * width, 1, 2),
            (side // 2, width, 4 * width, 1, 1),
            (side // 2, 4 * width, width, 1, 1),
            (side // 2, width, width, 3, 1),
        )
    ),
]

# Batch, heads, key heads, length, dim, causal.
ATTENTION = [
    (2, 12, 12, 512, 64, False),
    (1, 12, 12, 1024, 64, True),
    (1, 8, 2, 1024, 128, True),
    (4, 12, 12, 197, 64, False),
]

# Rows and columns.
ROWS = [(2048, 1024), (1024, 4096), (128, 32000)]


class Setting(NamedTuple):
    machine: str
    device: str
    dtype: torch.dtype
    growth: int  # of a batch
    small: bool

    def random(self, *shape: int, scale: float = 1) -> torch.Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype) * scale


Pair = tuple[Callable[[], Any], Callable[[], Any]]  # our call, and PyTorch's


class Case(NamedTuple):
    name: str
    amount: float
    unit: str  # "FLOP" or "B"
    build: Callable[[], Pair]  # which makes the tensors, and so runs in the worker


def gemm(setting: Setting, m: int, n: int, k: int, transposed: bool, fused: bool) -> Pair:
    a, bias, shape = setting.random(m, k), setting.random(n), (n, k) if transposed else (k, n)
    b = setting.random(*shape, scale=k**-0.5)
    b = b.T if transposed else b
    if not fused:
        return lambda: ops.gemm(a, b), lambda: torch.mm(a, b)
    return (
        lambda: ops.gemm(a, b, bias=bias, activation="gelu"),
        lambda: torch.ops.aten.gelu_(torch.addmm(bias, a, b)),
    )


def gemms(setting: Setting, fused: bool) -> Iterator[Case]:
    large = [(n, n, n, False) for n in (8192, 4096) if setting.device != "cpu"]
    grown = [(m * setting.growth, *rest) for m, *rest in TRANSFORMER]
    shapes = [(128, 256, 256, fused)] if setting.small else large + grown + SQUARE + THIN
    for m, n, k, transposed in shapes:
        build = functools.partial(gemm, setting, m, n, k, transposed, fused)
        yield Case(f"{m} x {n} x {k}{', b transposed' * transposed}", 2 * m * n * k, "FLOP", build)


def torch_conv2d(x: torch.Tensor, w: torch.Tensor, **geometry: int) -> torch.Tensor:
    y = functional.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), **geometry)
    return y.permute(0, 2, 3, 1)


def convolution(setting: Setting, image: Sizes, filters: Sizes, stride: int) -> Pair:
    x, w = setting.random(*image), setting.random(*filters, scale=math.prod(filters[1:]) ** -0.5)
    geometry = {"stride": stride, "padding": filters[1] // 2}
    return lambda: ops.conv2d(x, w, **geometry), lambda: torch_conv2d(x, w, **geometry)


def convolutions(setting: Setting) -> Iterator[Case]:
    images, layers = (1, [(8, 64, 64, 3, 1)]) if setting.small else (8 * setting.growth, RESNET)
    for side, channels, filters, taps, stride in layers:
        x, w = (images, side, side, channels), (filters, taps, taps, channels)
        name = f"{' x '.join(map(str, x))} to {filters}, {taps} x {taps} / {stride}"
        flops = 2 * images * (side // stride) ** 2 * math.prod(w)
        yield Case(name, flops, "FLOP", functools.partial(convolution, setting, x, w, stride))


def attention(setting: Setting, shape: Sizes, key_heads: int, causal: bool, backward: bool) -> Pair:
    batch, heads, length, dim = shape
    q, k, v, grad = (
        setting.random(batch, count, length, dim).requires_grad_(backward)
        for count in (heads, key_heads, key_heads, heads)
    )
    fused = functional.scaled_dot_product_attention
    ours = functools.partial(ops.attention, q, k, v, causal=causal)
    theirs = functools.partial(fused, q, k, v, is_causal=causal, enable_gqa=heads != key_heads)
    if not backward:
        return ours, theirs
    gradients = functools.partial(torch.autograd.grad, retain_graph=True)
    return tuple(functools.partial(gradients, run(), (q, k, v), grad) for run in (ours, theirs))


def attentions(setting: Setting, backward: bool) -> Iterator[Case]:
    shapes = [(1, 2, 1, 144, 64, True)] if setting.small else ATTENTION
    for batch, heads, key_heads, length, dim, causal in shapes:
        shape = batch * setting.growth, heads, length, dim
        name = f"{shape[0]} x {heads}/{key_heads} heads x {length} x {dim}{', causal' * causal}"
        flops = (10 if backward else 4) * math.prod(shape) * length / (1 + causal)
        build = functools.partial(attention, setting, shape, key_heads, causal, backward)
        yield Case(name, flops, "FLOP", build)


def row_op(setting: Setting, name: str, rows: int, columns: int) -> Pair:
    x, gain, bias = setting.random(rows, columns), setting.random(columns), setting.random(columns)
    labels = torch.randint(columns, (rows,), device=setting.device)
    return {
        "softmax": (lambda: ops.softmax(x), lambda: torch.softmax(x, -1)),
        "layer_norm": (
            lambda: ops.layer_norm(x, gain, bias),
            lambda: functional.layer_norm(x, (columns,), gain, bias),
        ),
        "rms_norm": (
            lambda: ops.rms_norm(x, gain),
            lambda: functional.rms_norm(x, (columns,), gain, 1e-5),
        ),
        "cross_entropy": (
            lambda: ops.cross_entropy(x, labels, reduction="none"),
            lambda: functional.cross_entropy(x, labels, reduction="none"),
        ),
    }[name]


def row_ops(setting: Setting) -> Iterator[Case]:
    passes = {"softmax": 2, "layer_norm": 2, "rms_norm": 2, "cross_entropy": 1}  # over the rows
    for (rows, columns), name in itertools.product([(4, 1024)] if setting.small else ROWS, passes):
        rows *= setting.growth
        moved = passes[name] * rows * columns * setting.dtype.itemsize
        build = functools.partial(row_op, setting, name, rows, columns)
        yield Case(f"{name} of {rows} x {columns}", moved, "B", build)


GROUPS: dict[str, Callable[[Setting], Iterator[Case]]] = {
    "gemm": functools.partial(gemms, fused=False),
    "gemm_bias_gelu": functools.partial(gemms, fused=True),
    "conv2d": convolutions,
    "attention": functools.partial(attentions, backward=False),
    "attention_backward": functools.partial(attentions, backward=True),
    "rows": row_ops,
}


def find_setting(device: str | None, small: bool) -> Setting:
    if device == "cuda" and not torch.cuda.is_available():
        raise CheckFailed("PyTorch sees no GPU.")
    if device == "cpu" or not torch.cuda.is_available():
        return Setting(timing.machine(), "cpu", torch.float32, 1, small)
    return Setting(torch.cuda.get_device_name(), "cuda", torch.float16, 1 if small else 8, small)


def check(ours: Any, theirs: Any, tolerance: float) -> None:
    """Compare the results. Small values, such as a softmax's, get a smaller absolute tolerance."""
    pairs = zip(ours, theirs, strict=True) if isinstance(theirs, tuple) else [(ours, theirs)]
    for got, want in pairs:
        floor = tolerance * min(1, 20 * want.detach().float().abs().mean().item())
        torch.testing.assert_close(got, want, rtol=tolerance, atol=floor)


def measure(name: str, case: Case, setting: Setting, rounds: int) -> Timing:
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    if setting.device == "cpu":
        keep_freed_memory()
    ours, theirs = case.build()
    check(ours(), theirs(), 1e-4 if setting.dtype == torch.float32 else 2e-2)
    race = timing.race if setting.device == "cpu" else timing.race_on_gpu
    seconds = race({OURS: ours, "PyTorch": theirs}, rounds)
    return Timing(name, seconds, Work(case.amount, None, case.unit))


def print_group(group: str, timings: dict[str, Timing]) -> dict[str, str]:
    """Print a group's table, and return its row of the summary."""
    ratios = {name: each.speed_against("PyTorch") for name, each in timings.items()}
    print_table(
        {group: name, **in_milliseconds(each.seconds), "ratio": f"{ratios[name]:.2f}"}
        | {f"G{each.work.unit}/s": f"{each.work.amount / each.seconds[OURS] / 1e9:.0f}"}
        for name, each in timings.items()
    )
    mean, lowest = statistics.geometric_mean(ratios.values()), min(ratios.values())
    return {"group": group, "geometric mean": f"{mean:.2f}", "lowest": f"{lowest:.2f}"}


def main(names: list[str], device: str | None, rounds: int, small: bool, log: Path | None) -> None:
    names = choose(names, GROUPS)
    setting = call_isolated(functools.partial(find_setting, device), small, isolated.CASE_SECONDS)
    print(f"{setting.machine}; PyTorch {torch.__version__}; {setting.dtype}\n", flush=True)
    groups = {
        name: {f"{name}, {case.name}": case for case in GROUPS[name](setting)} for name in names
    }
    # The groups take turns, so that a run that is cut short has figures for each.
    turns = itertools.zip_longest(*(cases.items() for cases in groups.values()))
    jobs = {
        title: functools.partial(measure, title, case, setting, rounds)
        for title, case in filter(None, itertools.chain.from_iterable(turns))
    }
    results = isolated.measure_each(jobs, "ops", log)
    summary = []
    for group, cases in groups.items():
        timed = {cases[title].name: x for title, x in results.timings.items() if title in cases}
        summary += [print_group(group, timed)] if timed else []
    if summary:
        print_table(summary)
        means = ", ".join(f"{row['group']} {row['geometric mean']}" for row in summary)
        print(f"Speed against PyTorch: {means}.")
    results.exit_unless_complete()
