"""`python -m benchmarks ops`: `blockdsl.ops` beside PyTorch, both called on the same tensors.

The CPU runs fp32. A GPU runs fp16 on larger batches, against cuBLAS, cuDNN and PyTorch's fused
attention. A time on the CPU includes the call's Python and the allocation of its result; a GPU
hides those behind earlier work, as it does in a model. Every tile is the heuristic's. PyTorch gets
the layouts that suit it: channels last, and weights as `linear` has.
"""

import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from benchmarks import timing
from benchmarks.cpu import keep_freed_memory
from benchmarks.report import OURS, Failures, choose, in_milliseconds, print_table
from blockdsl import ops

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


class Setting(NamedTuple):
    device: str
    dtype: torch.dtype
    growth: int  # of a batch

    def random(self, *shape: int, scale: float = 1) -> torch.Tensor:
        return torch.randn(shape, device=self.device, dtype=self.dtype) * scale


class Case(NamedTuple):
    name: str
    flops: float
    ours: Callable[[], Any]
    theirs: Callable[[], Any]


def gemms(setting: Setting, fused: bool) -> Iterator[Case]:
    large = [(n, n, n, False) for n in (4096, 8192) if setting.device != "cpu"]
    grown = [(m * setting.growth, *rest) for m, *rest in TRANSFORMER]
    for m, n, k, transposed in SQUARE + large + THIN + grown:
        a, bias, shape = setting.random(m, k), setting.random(n), (n, k) if transposed else (k, n)
        b = setting.random(*shape, scale=k**-0.5)
        b = b.T if transposed else b
        ours, theirs = functools.partial(ops.gemm, a, b), functools.partial(torch.mm, a, b)
        if fused:
            ours = functools.partial(ours, bias=bias, activation="gelu")
            theirs = functools.partial(linear_gelu, a, b, bias)
        yield Case(f"{m} x {n} x {k}{', b transposed' * transposed}", 2 * m * n * k, ours, theirs)


def linear_gelu(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return torch.ops.aten.gelu_(torch.addmm(bias, a, b))


def torch_conv2d(x: torch.Tensor, w: torch.Tensor, **geometry: int) -> torch.Tensor:
    y = functional.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), **geometry)
    return y.permute(0, 2, 3, 1)


def convolutions(setting: Setting) -> Iterator[Case]:
    images = 8 * setting.growth
    for side, channels, filters, taps, stride in RESNET:
        depth, geometry = taps * taps * channels, {"stride": stride, "padding": taps // 2}
        x = setting.random(images, side, side, channels)
        w = setting.random(filters, taps, taps, channels, scale=depth**-0.5)
        yield Case(
            f"{images} x {side} x {side} x {channels} to {filters}, {taps} x {taps} / {stride}",
            2 * images * (side // stride) ** 2 * filters * depth,
            *(functools.partial(conv, x, w, **geometry) for conv in (ops.conv2d, torch_conv2d)),
        )


def attentions(setting: Setting, backward: bool) -> Iterator[Case]:
    for batch, heads, key_heads, length, dim, causal in ATTENTION:
        batch *= setting.growth
        q, k, v, grad = (
            setting.random(batch, count, length, dim).requires_grad_(backward)
            for count in (heads, key_heads, key_heads, heads)
        )
        theirs = functional.scaled_dot_product_attention
        runs = [
            functools.partial(ops.attention, q, k, v, causal=causal),
            functools.partial(theirs, q, k, v, is_causal=causal, enable_gqa=heads != key_heads),
        ]
        if backward:
            gradients = functools.partial(torch.autograd.grad, retain_graph=True)
            runs = [functools.partial(gradients, run(), (q, k, v), grad) for run in runs]
        name = f"{batch} x {heads}/{key_heads} heads x {length} x {dim}{', causal' * causal}"
        flops = (10 if backward else 4) * batch * heads * length**2 * dim / (1 + causal)
        yield Case(name, flops, *runs)


GROUPS: dict[str, Callable[[Setting], Iterator[Case]]] = {
    "gemm": functools.partial(gemms, fused=False),
    "gemm_bias_gelu": functools.partial(gemms, fused=True),
    "conv2d": convolutions,
    "attention": functools.partial(attentions, backward=False),
    "attention_backward": functools.partial(attentions, backward=True),
}


def measure(case: Case, setting: Setting, rounds: int) -> dict[str, float]:
    tolerance = 1e-4 if setting.dtype == torch.float32 else 2e-2
    torch.testing.assert_close(case.ours(), case.theirs(), rtol=tolerance, atol=tolerance)
    contenders = {OURS: case.ours, "PyTorch": case.theirs}
    race = timing.race if setting.device == "cpu" else timing.race_on_gpu
    return race(contenders, rounds)


def run_group(name: str, setting: Setting, rounds: int, failures: Failures) -> list[float]:
    """Print a group's table, and give each case's speed against PyTorch."""
    rows, ratios = [], []
    with failures.noted(name):  # making a case may run its forward pass
        for case in GROUPS[name](setting):
            with failures.noted(f"{name} of {case.name}"):
                seconds = measure(case, setting, rounds)
                ratios.append(seconds["PyTorch"] / seconds[OURS])
                rate = case.flops / seconds[OURS] / 1e9
                speeds = {"ratio": f"{ratios[-1]:.2f}", "GFLOP/s": f"{rate:.0f}"}
                rows.append({name: case.name} | in_milliseconds(seconds) | speeds)
    print_table(rows)
    return ratios


def main(names: list[str], device: str | None, rounds: int) -> None:
    names = choose(names, GROUPS)
    if device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("PyTorch sees no GPU.")
    if device == "cpu" or not torch.cuda.is_available():
        setting, machine = Setting("cpu", torch.float32, 1), timing.machine()
        keep_freed_memory()
    else:
        setting, machine = Setting("cuda", torch.float16, 8), torch.cuda.get_device_name()
        torch.backends.cudnn.benchmark = True
    print(f"{machine}; PyTorch {torch.__version__}; {setting.dtype}\n", flush=True)
    torch.manual_seed(0)
    summary, failures = [], Failures()
    for name in names:
        if ratios := run_group(name, setting, rounds, failures):
            mean, lowest = f"{statistics.geometric_mean(ratios):.2f}", f"{min(ratios):.2f}"
            summary.append({"group": name, "geometric mean": mean, "lowest": lowest})
    print("Speed against PyTorch:\n")
    print_table(summary)
    failures.exit_if_any()
