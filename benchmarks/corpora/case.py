"""What a case of a corpus is, and how a module registers one."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import torch

F32, BF16, F16, I8 = torch.float32, torch.bfloat16, torch.float16, torch.int8
SPECIAL = "PyTorch special"  # a peer that is a narrower or more specialised op of PyTorch's

Function = Callable[..., Any]
Tile = tuple[int, ...]


class Case(NamedTuple):
    """`ours` and each peer take `inputs`. The first peer, run in fp32, is the reference."""

    inputs: tuple[Any, ...]
    ours: Function
    peers: dict[str, Function]
    backward: bool = False
    fresh: bool = False  # `ours` overwrites its inputs, so every call gets copies
    compared: Function = lambda result: result
    tolerance: float | None = None


CASES: dict[str, Callable[[], Case]] = {}


def registered(corpus: str, /, **variants: tuple[Any, ...]) -> Callable[[Function], Function]:
    """Register `function(*arguments)` as CORPUS/FUNCTION/VARIANT, for each variant."""

    def register(function: Function) -> Function:
        for name, arguments in (variants or {"": ()}).items():
            title = f"{corpus}/{function.__name__}/{name}".rstrip("/")
            CASES[title] = functools.partial(function, *arguments)
        return function

    return register


idiom = functools.partial(registered, "idiom")


def randn(*shape: int, dtype: torch.dtype = F32) -> torch.Tensor:
    return torch.randn(shape).to(dtype)


def jitted(function: Function) -> dict[str, Function]:
    """Return a Numba peer that takes tensors."""
    parallel = torch.get_num_threads() > 1
    compiled = numba.njit(function, fastmath=True, error_model="numpy", parallel=parallel)
    return {"Numba": lambda *inputs: compiled(*(x.numpy() for x in inputs))}
