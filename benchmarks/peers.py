"""Each workload as a PyTorch user and a NumPy user would best write it.

A peer takes the kernel's own arguments and returns its result. `meta` holds the constexprs.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from benchmarks.workloads.cases import Case


class Torch:
    """These allocate their results; the benchmarks see to it that allocation is warm."""

    def add(x, y, out, n, meta):
        return x + y

    def bias_gelu(x, bias, out, cols, meta):
        return torch.ops.aten.gelu_(x + bias)

    def softmax(x, out, cols, meta):
        return torch.softmax(x, 1)

    def layer_norm(x, gain, bias, out, cols, eps, meta):
        return functional.layer_norm(x, (cols,), gain, bias, eps)

    def cross_entropy(logits, labels, out, cols, meta):
        return functional.cross_entropy(logits, labels, reduction="none")

    def transpose(x, out, rows, cols, meta):
        return x.t().contiguous()

    def cumsum(x, out, cols, meta):
        return torch.cumsum(x, 1)

    def scatter_add(x, slots, out, cols, meta):
        return out.index_add_(0, slots, x)

    def matmul(a, b, *rest, meta):
        return a @ b

    def attention(q, k, v, out, length, scale, meta):
        return functional.scaled_dot_product_attention(
            q[None], k[None], v[None], is_causal=meta["CAUSAL"], scale=scale
        )[0]

    def stencil(x, out, rows, cols, meta):
        total = x[:-2, 1:-1] + x[2:, 1:-1]
        total += x[1:-1, :-2]
        total += x[1:-1, 2:]
        return total.sub_(x[1:-1, 1:-1], alpha=4)

    def column_sum(x, out, rows, cols, meta):
        return x.sum(0)

    def argmax(x, out, cols, meta):
        return x.argmax(1)

    def swiglu(x, out, cols, meta):
        return functional.silu(x[:, :cols]).mul_(x[:, cols:])

    def linear(x, weight, bias, *rest, meta):
        return functional.linear(x, weight, bias)


class NumPy:
    """NumPy has no `erf`, and so no `bias_gelu`."""

    def add(x, y, out, n, meta):
        return np.add(x, y, out=out)

    def softmax(x, out, cols, meta):
        np.subtract(x, x.max(-1, keepdims=True), out=out)
        np.exp(out, out=out)
        out *= 1 / out.sum(-1, keepdims=True)
        return out

    def layer_norm(x, gain, bias, out, cols, eps, meta):
        np.subtract(x, x.mean(1, keepdims=True), out=out)
        out *= 1 / np.sqrt(np.einsum("ij,ij->i", out, out) / cols + eps)[:, None]
        out *= gain
        out += bias
        return out

    def cross_entropy(logits, labels, out, cols, meta):
        shifted = logits - logits.max(1, keepdims=True)
        chosen = shifted[np.arange(len(labels)), labels]
        return np.log(np.exp(shifted, out=shifted).sum(1)) - chosen

    def transpose(x, out, rows, cols, meta):
        np.copyto(out, x.T)
        return out

    def cumsum(x, out, cols, meta):
        return np.cumsum(x, 1, out=out)

    def scatter_add(x, slots, out, cols, meta):
        np.add.at(out, slots, x)
        return out

    def matmul(a, b, out, *rest, meta):
        return np.matmul(a, b, out=out)

    def attention(q, k, v, out, length, scale, meta):
        unseen = np.triu(np.full((length, length), -np.inf, q.dtype), 1) if meta["CAUSAL"] else 0
        for head in range(len(q)):
            scores = (q[head] * scale) @ k[head].T
            scores += unseen
            np.matmul(NumPy.softmax(scores, scores, length, meta), v[head], out=out[head])
        return out

    def stencil(x, out, rows, cols, meta):
        np.multiply(x[1:-1, 1:-1], -4, out=out)
        for neighbours in x[:-2, 1:-1], x[2:, 1:-1], x[1:-1, :-2], x[1:-1, 2:]:
            out += neighbours
        return out

    def column_sum(x, out, rows, cols, meta):
        return x.sum(0, out=out)

    def argmax(x, out, cols, meta):
        return x.argmax(1, out=out)

    def swiglu(x, out, cols, meta):
        np.exp(np.negative(x[:, :cols], out=out), out=out)
        out += 1
        np.divide(x[:, :cols], out, out=out)
        out *= x[:, cols:]
        return out

    def linear(x, weight, bias, out, *rest, meta):
        np.matmul(x, weight.T, out=out)
        out += bias
        return out


def tensors(case: Case, device: str) -> tuple[list[Any], torch.Tensor]:
    """The case's arguments for PyTorch, and the output among them. The CPU's share its memory."""
    args = [torch.from_numpy(a).to(device) if isinstance(a, np.ndarray) else a for a in case.args]
    return args, next(new for new, old in zip(args, case.args) if old is case.out)


def check_results(case: Case, out: torch.Tensor, contenders: dict[str, Callable[[], Any]]) -> None:
    """Run each contender from the output's first state, and hold it to the case's tolerance."""
    expected, first_state = functools.cache(case.expected), out.clone()
    for name, run in contenders.items():
        out.copy_(first_state)
        result = run()
        result = result if isinstance(result, np.ndarray | torch.Tensor) else out
        result = torch.as_tensor(result).cpu().numpy()
        try:
            dataclasses.replace(case, out=result, expected=expected).check()
        except AssertionError as error:
            raise AssertionError(
                f"{name} gave a wrong result for {case.kernel.__name__}"
            ) from error
