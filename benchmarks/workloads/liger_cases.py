"""Tensors, launches and PyTorch's formulas for liger_kernels.py, at the sizes of Llama 3 8B."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from benchmarks.workloads import liger_kernels as kernels
from benchmarks.workloads.cases import cdiv, pow2
from benchmarks.workloads.tensor_cases import TensorCase

EPS = 1e-6


class Model(NamedTuple):
    device: str
    tokens: int = 8192
    hidden: int = 4096
    intermediate: int = 14336
    vocabulary: int = 128256

    def noise(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device)

    def poison(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.full(shape, torch.nan, dtype=dtype, device=self.device)

    def words(self, count: int) -> torch.Tensor:
        return torch.randint(self.vocabulary, (count,), device=self.device)


SMALL = {"tokens": 8, "vocabulary": 33024}  # with the same blocks


def wide_rows(cols: int, most: int = 32768) -> dict[str, int]:
    """Return the block and the warps for a row."""
    block = min(pow2(cols), most)
    return {"BLOCK": block, "num_warps": 32 if block >= 32768 else 16 if block >= 8192 else 8}


def rms_norm(model: Model) -> TensorCase:
    def formula(x, gain, *rest):
        scales = torch.rsqrt(x.square().mean(1) + EPS)
        return x * scales[:, None] * gain, scales

    rows, cols = model.tokens, model.hidden
    outputs = model.poison(rows, cols), model.poison(rows, dtype=torch.float32)
    args = model.noise(rows, cols), model.noise(cols), *outputs, cols, EPS
    return TensorCase(kernels.rms_norm, (rows,), args, wide_rows(cols), outputs, formula)


def rms_norm_backward(model: Model) -> TensorCase:
    def formula(grad, x, gain, scales, *rest):
        scales = scales[:, None].to(x.dtype)
        normed, pulled = x * scales, grad * gain
        dx = scales * (pulled - normed * (pulled * normed).mean(1, keepdim=True))
        return dx, (grad * normed).view(programs, -1, cols).sum(1)

    rows, cols, programs = model.tokens, model.hidden, min(128, model.tokens // 4)
    grad, x = model.noise(rows, cols), model.noise(rows, cols)
    scales = torch.rsqrt(x.float().square().mean(1) + EPS)
    outputs = model.poison(rows, cols), model.poison(programs, cols, dtype=torch.float32)
    args = grad, x, model.noise(cols), scales, *outputs, rows // programs, cols
    kernel = kernels.rms_norm_backward
    return TensorCase(kernel, (programs,), args, wide_rows(cols), outputs, formula)


def gated(model: Model, kernel: Any, activation: Callable[[Any], Any]) -> TensorCase:
    def formula(gate, up, *rest):
        return activation(gate) * up

    rows, cols = model.tokens, model.intermediate
    out = model.poison(rows, cols)
    args = model.noise(rows, cols), model.noise(rows, cols), out, cols
    return TensorCase(kernel, (rows,), args, wide_rows(cols), (out,), formula)


def swiglu(model: Model) -> TensorCase:
    return gated(model, kernels.swiglu, functional.silu)


def geglu(model: Model) -> TensorCase:
    return gated(model, kernels.geglu, lambda x: functional.gelu(x, approximate="tanh"))


def swiglu_backward(model: Model) -> TensorCase:
    def formula(grad, gate, up, *rest):
        return torch.ops.aten.silu_backward(grad * up, gate), grad * functional.silu(gate)

    rows, cols = model.tokens, model.intermediate
    grad, gate, up = (model.noise(rows, cols) for _ in range(3))
    args = grad, gate, up, cols
    return TensorCase(kernels.swiglu_backward, (rows,), args, wide_rows(cols), (gate, up), formula)


def rope(model: Model) -> TensorCase:
    def formula(q, k, cos, sin):
        cos, sin = cos[:, None], sin[:, None]
        halves = q.chunk(2, -1), k.chunk(2, -1)
        return tuple(torch.cat((a * cos - b * sin, b * cos + a * sin), -1) for a, b in halves)

    heads = model.hidden // 128
    q, k = (model.noise(model.tokens, count, 128) for count in (heads, heads // 4))
    angles = 3 * model.noise(model.tokens, 64)
    args, meta = (q, k, angles.cos(), angles.sin()), {"Q_HEADS": heads, "K_HEADS": heads // 4}
    return TensorCase(kernels.rope, (model.tokens,), args, meta | {"HALF": 64}, (q, k), formula)


def cross_entropy_with_gradient(model: Model) -> TensorCase:
    def formula(logits, labels, *rest):
        leaf = logits.detach().requires_grad_()
        losses = functional.cross_entropy(leaf, labels, reduction="none")
        return *torch.autograd.grad(losses.sum(), leaf), losses.detach()

    rows, cols = model.tokens // 4, model.vocabulary
    logits, labels = model.noise(rows, cols), model.words(rows)
    labels[::16] = -100
    losses = model.poison(rows, dtype=torch.float32)
    kernel, args = kernels.cross_entropy_with_gradient, (logits, labels, losses, cols)
    return TensorCase(kernel, (rows,), args, wide_rows(cols), (logits, losses), formula)


def kl_divergence(model: Model) -> TensorCase:
    def formula(guess, truth, *rest):
        return functional.kl_div(guess, truth, reduction="none", log_target=True).sum(1)

    rows, cols = model.tokens // 4, model.vocabulary
    losses = model.poison(rows, dtype=torch.float32)
    args = *(model.noise(rows, cols).log_softmax(1) for _ in range(2)), losses, cols
    meta = wide_rows(cols, most=16384)
    return TensorCase(kernels.kl_divergence, (rows,), args, meta, (losses,), formula)


def embedding(model: Model) -> TensorCase:
    def formula(table, tokens, *rest):
        return functional.embedding(tokens, table)

    rows, cols = model.tokens, model.hidden
    out = model.poison(rows, cols)
    model = model._replace(vocabulary=min(model.vocabulary, 16 * rows))
    args = model.noise(model.vocabulary, cols), model.words(rows), out, rows, cols
    grid, meta = (cdiv(rows, 128), cdiv(cols, 128)), {"ROWS": 128, "COLS": 128}
    return TensorCase(kernels.embedding, grid, args, meta, (out,), formula, moved=2 * out.nbytes)


CASES = {
    build.__name__: build
    for build in (
        rms_norm,
        rms_norm_backward,
        swiglu,
        swiglu_backward,
        geglu,
        rope,
        cross_entropy_with_gradient,
        kl_divergence,
        embedding,
    )
}


def build(name: str, device: str, small: bool) -> TensorCase:
    return CASES[name](Model(device, **SMALL if small else {}))
