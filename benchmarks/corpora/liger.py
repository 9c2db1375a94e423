"""Liger-Kernel at the shapes of an 8B language model. `train` is forward and backward."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.corpora.case import BF16, F32, Case, Function, randn, registered

ROWS, HIDDEN, FFN, VOCABULARY = 256, 4096, 14336, 128256
modes = registered(
    "liger", fp32=(F32, False), fp32_train=(F32, True), bf16=(BF16, False), bf16_train=(BF16, True)
)
training = registered("liger", fp32_train=(F32, True), bf16_train=(BF16, True))


@functools.cache
def library() -> Any:
    """Import Liger-Kernel, which must not happen before the drop-in is installed."""
    return importlib.import_module("liger_kernel.transformers.functional")


def pair(ours: Function, peer: Function, inputs: Sequence[Tensor], backward: bool) -> Case:
    return Case(tuple(inputs), ours, {"PyTorch": peer}, backward, fresh=True)


def hidden(dtype: torch.dtype, blocks: int, vectors: int) -> list[Tensor]:
    shapes = [(ROWS, HIDDEN)] * blocks + [(HIDDEN,)] * vectors
    return [randn(*shape, dtype=dtype) for shape in shapes]


def distributions(dtype: torch.dtype, count: int) -> list[Tensor]:
    return [randn(16, VOCABULARY).log_softmax(-1).to(dtype) for _ in range(count)]


@modes
def rms_norm(dtype: torch.dtype, backward: bool) -> Case:
    def peer(x: Tensor, w: Tensor) -> Any:
        return functional.rms_norm(x, w.shape, w, 1e-6)

    return pair(
        lambda x, w: library().liger_rms_norm(x, w, 1e-6), peer, hidden(dtype, 1, 1), backward
    )


@training
def add_rms_norm(dtype: torch.dtype, backward: bool) -> Case:
    def peer(x: Tensor, r: Tensor, w: Tensor) -> Any:
        return functional.rms_norm(total := x + r, w.shape, w, 1e-6), total

    return pair(
        lambda *a: library().liger_fused_add_rms_norm(*a, 1e-6), peer, hidden(dtype, 2, 1), backward
    )


@modes
def layer_norm(dtype: torch.dtype, backward: bool) -> Case:
    def peer(x: Tensor, w: Tensor, b: Tensor) -> Any:
        return functional.layer_norm(x, w.shape, w, b)

    return pair(
        lambda *a: library().liger_layer_norm(*a, 1e-5), peer, hidden(dtype, 1, 2), backward
    )


@modes
def rope(dtype: torch.dtype, backward: bool) -> Case:
    angle = randn(1, ROWS, 64).repeat(1, 1, 2)
    cos, sin = angle.cos().to(dtype), angle.sin().to(dtype)

    def peer(*tensors: Tensor) -> Any:
        return [x * cos + torch.cat([-x[..., 64:], x[..., :64]], -1) * sin for x in tensors]

    inputs = [randn(1, ROWS, heads, 128, dtype=dtype).transpose(1, 2) for heads in (32, 8)]
    return pair(lambda q, k: library().liger_rope(q, k, cos, sin), peer, inputs, backward)


@modes
def swiglu(dtype: torch.dtype, backward: bool) -> Case:
    inputs = [randn(64, FFN, dtype=dtype) for _ in "ab"]
    return pair(library().liger_swiglu, lambda a, b: functional.silu(a) * b, inputs, backward)


@modes
def geglu(dtype: torch.dtype, backward: bool) -> Case:
    inputs = [randn(64, FFN, dtype=dtype) for _ in "ab"]
    return pair(
        library().liger_geglu,
        lambda a, b: functional.gelu(a, approximate="tanh") * b,
        inputs,
        backward,
    )


@modes
def cross_entropy(dtype: torch.dtype, backward: bool) -> Case:
    labels = torch.randint(VOCABULARY, (16,))
    inputs = randn(16, VOCABULARY, dtype=dtype), labels
    return pair(
        library().liger_cross_entropy, lambda x, y: functional.cross_entropy(x, y), inputs, backward
    )


@training
def kl_div(dtype: torch.dtype, backward: bool) -> Case:
    x, y = distributions(dtype, 2)
    target = y.exp()

    def ours(x: Tensor) -> Any:
        return library().liger_kl_div(x, target, reduction="batchmean")

    return pair(
        ours,
        lambda x: functional.kl_div(x, target.to(x.dtype), reduction="batchmean"),
        [x],
        backward,
    )


@training
def jsd(dtype: torch.dtype, backward: bool) -> Case:
    x, y = distributions(dtype, 2)

    def peer(x: Tensor) -> Any:
        a, b = x.float(), y.float()
        p, q = a.exp(), b.exp()
        mean = ((p + q) / 2).log()
        return (p * (a - mean) + q * (b - mean)).sum() / (2 * len(x))

    return pair(lambda x: library().liger_jsd(x, y), peer, [x], backward)


@training
def tvd(dtype: torch.dtype, backward: bool) -> Case:
    x, y = (x.exp() for x in distributions(dtype, 2))

    def ours(x: Tensor) -> Any:
        return library().liger_tvd(x, y, reduction="batchmean")

    return pair(ours, lambda x: (x - y).abs().sum() / (2 * len(x)), [x], backward)


@modes
def softmax(dtype: torch.dtype, backward: bool) -> Case:
    return pair(library().liger_softmax, lambda x: x.softmax(-1), hidden(dtype, 1, 0), backward)


@modes
def group_norm(dtype: torch.dtype, backward: bool) -> Case:
    inputs = [randn(*shape, dtype=dtype) for shape in [(2, 640, 1024), (640,), (640,)]]

    def ours(x: Tensor, w: Tensor, b: Tensor) -> Any:
        return library().liger_group_norm(x, w, b, 640, 32, 1e-5)

    return pair(ours, lambda x, w, b: functional.group_norm(x, 32, w, b), inputs, backward)


@modes
def embedding(dtype: torch.dtype, backward: bool) -> Case:
    from liger_kernel.ops.experimental.embedding import LigerEmbeddingFunction

    inputs = randn(4096, 1024, dtype=dtype), torch.randint(4096, (1024,))
    return pair(
        LigerEmbeddingFunction.apply, lambda w, i: functional.embedding(i, w), inputs, backward
    )


@training
def relu_squared(dtype: torch.dtype, backward: bool) -> Case:
    inputs = [randn(64, FFN, dtype=dtype)]
    return pair(library().liger_relu_squared, lambda x: x.relu().square(), inputs, backward)
