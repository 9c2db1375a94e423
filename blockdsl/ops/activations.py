"""The activation functions of the GEMM epilogue, and a registry of them by name.

A PyTorch operator can take a string but not a function, so a user's activation gets a name too.
"""

from __future__ import annotations

import itertools

import blockdsl.language as bl
from blockdsl.errors import checked_name
from blockdsl.ops.views import Block
from blockdsl.runtime.kernel import Kernel, kernel


@kernel
def relu(x: Block) -> Block:
    return bl.where(x <= 0, 0, x)  # `maximum` would drop a NaN


@kernel
def gelu(x: Block) -> Block:
    return 0.5 * x * (1 + bl.erf(x * 0.5**0.5))


@kernel
def sigmoid(x: Block) -> Block:
    return bl.sigmoid(x)


@kernel
def silu(x: Block) -> Block:
    return x * bl.sigmoid(x)


@kernel
def hardswish(x: Block) -> Block:
    return bl.where(x <= -3, 0, bl.where(x >= 3, x, x * (x + 3) * (1 / 6)))


_BUILT_IN = {each.__name__: each for each in (relu, gelu, sigmoid, silu, hardswish)}
_BY_NAME = dict(_BUILT_IN)
_NAMES = {function: name for name, function in _BY_NAME.items()}
_numbers = itertools.count()


def name_of(argument: str, activation: object) -> str:
    """Check the activation that was passed as `argument`, and return its name in the registry."""
    if isinstance(activation, Kernel):
        name = _NAMES.setdefault(activation, f"{activation.__name__}#{next(_numbers)}")
        # Never removed, because a traced graph or a backward pass may hold only the name.
        _BY_NAME[name] = activation
        return name
    if not isinstance(activation, str):
        raise TypeError(
            f"`{argument}` is {activation!r}, but must be a name or a `@blockdsl.kernel` function"
        )
    return checked_name(activation, f"`{argument}`", list(_BUILT_IN))


def named(name: str | None) -> Kernel | None:
    """Return the activation to which `name_of` gave `name`."""
    return None if name is None else _BY_NAME[name]
