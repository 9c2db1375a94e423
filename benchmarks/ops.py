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

# The image's side, channels, groups, the filter's side, stride: MobileNetV2, ConvNeXt and ResNeXt.
GROUPED = [(56, 144, 144, 3, 1), (56, 144, 144, 3, 2), (14, 576, 576, 3, 1), (28, 192, 192, 7, 1)]
GROUPED += [(56, 128, 32, 3, 1), (14, 512, 32, 3, 1)]

# Rows, columns, depth and bits. PyTorch's int8 kernel has one scale for each column.
QUANTIZED = [(1, 4096, 4096, 4), (1, 14336, 4096, 4), (4, 4096, 4096, 4), (64, 4096, 4096, 4)]
QUANTIZED += [(1, 4096, 4096, 8), (64, 4096, 4096, 8)]
GROUP_SIZE = 128

# Sequences, heads, key heads, length and dim, in pages of PAGE tokens.
PAGED, PAGE = [(1, 32, 8, 4096, 128), (8, 32, 8, 1024, 128), (8, 12, 12, 512, 64)], 16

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
    geometry = {"stride": stride, "padding": filters[1] // 2, "groups": image[3] // filters[3]}
    return lambda: ops.conv2d(x, w, **geometry), lambda: torch_conv2d(x, w, **geometry)


def convolutions(setting: Setting) -> Iterator[Case]:
    images, layers = (1, [(8, 64, 64, 3, 1)]) if setting.small else (8 * setting.growth, RESNET)
    for side, channels, filters, taps, stride in layers:
        x, w = (images, side, side, channels), (filters, taps, taps, channels)
        name = f"{' x '.join(map(str, x))} to {filters}, {taps} x {taps} / {stride}"
        flops = 2 * images * (side // stride) ** 2 * math.prod(w)
        yield Case(name, flops, "FLOP", functools.partial(convolution, setting, x, w, stride))


def grouped_convolutions(setting: Setting) -> Iterator[Case]:
    images, layers = (1, [(8, 64, 64, 3, 1)]) if setting.small else (8 * setting.growth, GROUPED)
    for side, channels, groups, taps, stride in layers:
        x, w = (images, side, side, channels), (channels, taps, taps, channels // groups)
        name = f"{' x '.join(map(str, x))} in {groups} groups, {taps} x {taps} / {stride}"
        flops = 2 * images * (side // stride) ** 2 * math.prod(w)
        yield Case(name, flops, "FLOP", functools.partial(convolution, setting, x, w, stride))


def quantized(setting: Setting, m: int, n: int, k: int, bits: int) -> Pair:
    """The CPU's peers are PyTorch's own kernels, in bf16. A GPU's is the unquantised product."""
    setting = setting._replace(dtype=torch.bfloat16) if setting.device == "cpu" else setting
    a, w = setting.random(m, k), setting.random(k, n, scale=k**-0.5)
    codes, scales = ops.quantize(w, bits, GROUP_SIZE if bits == 4 else None)
    if setting.device != "cpu":
        theirs = functools.partial(torch.mm, a, ops.dequantize(codes, scales))
    elif bits == 8:
        codes = codes.T.contiguous().T
        theirs = functools.partial(torch._weight_int8pack_mm, a, codes.T, scales[0])
    else:
        nibbles = codes.T[..., None] >> 4 * torch.arange(8, dtype=torch.int32) & 15
        packed = torch._convert_weight_to_int4pack_for_cpu(nibbles.reshape(n, k).contiguous(), 1)
        both = torch.stack([scales, torch.zeros_like(scales)], -1)
        theirs = functools.partial(torch._weight_int4pack_mm_for_cpu, a, packed, GROUP_SIZE, both)
    return functools.partial(ops.quantized_gemm, a, codes, scales), theirs


def quantized_gemms(setting: Setting) -> Iterator[Case]:
    for m, n, k, bits in [(1, 64, 256, 4)] if setting.small else QUANTIZED:
        build = functools.partial(quantized, setting, m, n, k, bits)
        yield Case(f"{m} x {n} x {k}, int{bits}", 2 * m * n * k, "FLOP", build)


def masked_attention(setting: Setting, shape: Sizes, kind: str) -> Pair:
    (batch, heads, length, _), (q, k, v) = shape, setting.random(3, *shape)
    if kind == "mask":  # of the padding of each sequence
        lengths = torch.randint(length // 2, length, (batch, 1, 1, 1), device=setting.device)
        given = torch.arange(length, device=setting.device) < lengths
    else:
        given = setting.random(1, heads, length, length)
    ours = functools.partial(ops.attention, q, k, v, **{kind: given})
    return ours, functools.partial(functional.scaled_dot_product_attention, q, k, v, given)


def masked_attentions(setting: Setting) -> Iterator[Case]:
    shape = (1, 2, 144, 64) if setting.small else (2 * setting.growth, 12, 512, 64)
    for kind in "mask", "bias":
        build = functools.partial(masked_attention, setting, shape, kind)
        name = f"{' x '.join(map(str, shape))}, with a {kind}"
        yield Case(name, 4 * math.prod(shape) * shape[2], "FLOP", build)


def paged(setting: Setting, batch: int, heads: int, key_heads: int, length: int, dim: int) -> Pair:
    """PyTorch gathers each sequence's pages, and takes a group's heads as that many queries."""
    q, pages = setting.random(batch, heads, 1, dim), batch * length // PAGE
    caches = setting.random(2, pages, PAGE, key_heads, dim)
    table = torch.randperm(pages, device=setting.device).view(batch, -1)
    lengths = table.new_full((batch,), length)

    def theirs() -> torch.Tensor:
        gathered = (cache.index_select(0, table.flatten()) for cache in caches)
        k, v = (x.view(batch, length, key_heads, dim).transpose(1, 2) for x in gathered)
        out = functional.scaled_dot_product_attention(q.view(batch, key_heads, -1, dim), k, v)
        return out.reshape(q.shape)

    return functools.partial(
        ops.paged_attention, q, *caches.transpose(2, 3), table, lengths
    ), theirs


def paged_attentions(setting: Setting) -> Iterator[Case]:
    for batch, heads, key_heads, length, dim in [(1, 4, 2, 64, 64)] if setting.small else PAGED:
        batch *= setting.growth
        moved = 2 * batch * key_heads * length * dim * setting.dtype.itemsize
        build = functools.partial(paged, setting, batch, heads, key_heads, length, dim)
        yield Case(f"{batch} x {heads}/{key_heads} heads x {length} x {dim}", moved, "B", build)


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
    "grouped_conv2d": grouped_convolutions,
    "quantized_gemm": quantized_gemms,
    "attention": functools.partial(attentions, backward=False),
    "attention_backward": functools.partial(attentions, backward=True),
    "masked_attention": masked_attentions,
    "paged_attention": paged_attentions,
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
        timing.keep_freed_memory()
    ours, theirs = case.build()
    got = ours()
    is_wide = (got[0] if isinstance(got, tuple) else got).dtype == torch.float32
    check(got, theirs(), 1e-4 if is_wide else 2e-2)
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
