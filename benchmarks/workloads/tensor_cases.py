"""The workloads on PyTorch tensors, with inputs and float64 references made on their own device."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks import ceilings, peers
from benchmarks.workloads import cases

# The least tolerance for a result of each type: four times its rounding error.
ROUNDING = {torch.float16: 2**-9, torch.bfloat16: 2**-6, torch.float32: 2**-22}
CASES = cases.GPU


@dataclasses.dataclass
class TensorCase:
    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    meta: dict[str, Any]
    outputs: tuple[torch.Tensor, ...]  # the arguments that the kernel writes
    formula: Callable[..., Any]  # PyTorch's way from the arguments to the outputs' values
    tolerance: float = 2e-5
    flops: int = 0
    moved: int = 0  # bytes; by default, each tensor's once

    def __post_init__(self) -> None:
        self.moved = self.moved or sum(x.nbytes for x in self.args if torch.is_tensor(x))

    def reference(self) -> tuple[torch.Tensor, ...]:
        """Return what one launch from the present state must leave in the outputs."""
        wide = [x.double() if _is_real(x) else x for x in self.args]
        results = self.formula(*wide)
        return results if isinstance(results, tuple) else (results,)

    def excess(self, expected: tuple[torch.Tensor, ...]) -> float:
        """Return the outputs' worst error over its bound, which is at most 1 if they are right.

        An error is relative to its value plus the mean size in its row. The largest value would
        be no measure for a softmax, or for the gradient of a cross-entropy.
        """
        worst = []
        for got, want in zip(self.outputs, expected, strict=True):
            scale = want.abs() + want.abs().mean(-1, keepdim=True) + torch.finfo(want.dtype).tiny
            errors = (got.double() - want).abs() / scale
            bound = max(self.tolerance, ROUNDING[got.dtype])
            worst.append(errors.nan_to_num(nan=torch.inf).max().item() / bound)
        return max(worst)


def _is_real(x: Any) -> bool:
    return torch.is_tensor(x) and x.is_floating_point()


def _attention(q, k, v, *rest, meta):
    """In float64 PyTorch keeps all the scores, so it gets one head at a time."""
    groups = zip(*(x.split(1 if q.dtype == torch.float64 else len(q)) for x in (q, k, v)))
    results = [peers.Torch.attention(*heads, *rest, meta=meta) for heads in groups]
    return torch.cat(results) if len(results) > 1 else results[0]


def build(name: str, device: str, small: bool) -> TensorCase:
    def torch_type(dtype: Any) -> torch.dtype:
        return getattr(torch, np.dtype(dtype).name)

    def noise(shape: Any, dtype: Any) -> torch.Tensor:
        return torch.randn(shape, dtype=torch_type(dtype), device=device)

    def poison(shape: Any, dtype: Any) -> torch.Tensor:
        return torch.empty(shape, dtype=torch_type(dtype), device=device).fill_(torch.nan)

    with mock.patch.multiple(cases, noise=noise, poison=poison):
        case = (cases.GPU_SMALL if small else cases.GPU)[name]()
    args, out = peers.tensors(case, device)
    peer = _attention if name == "attention" else getattr(peers.Torch, name)
    formula, flops = functools.partial(peer, meta=case.meta), ceilings.flops(case)
    launch = case.kernel, case.grid, tuple(args), case.meta
    return TensorCase(*launch, (out,), formula, case.tolerance, flops)
