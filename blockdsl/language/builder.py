"""The IR builder: it collects the effects (loads, stores, loops) of the kernel being compiled."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple, Protocol

from blockdsl.errors import CompilationError
from blockdsl.ir.uop import UOp


class Modes(NamedTuple):
    """The launch options that change what the language's functions build."""

    debug: bool = False
    sanitize_overflow: bool = False
    default_dot_input_precision: str | None = None


DEFAULT_MODES = Modes()


@dataclasses.dataclass(frozen=True)
class GPUTarget:
    """The target as a kernel sees it, in the form that Triton uses.

    `backend` is "cuda", "hip" or "cpu". `arch` is like 90 for "cuda", and like "gfx942" for "hip".
    """

    backend: str
    arch: int | str
    warp_size: int


class TargetInfo(Protocol):
    """What a kernel can know of the target that it is compiled for."""

    @property
    def name(self) -> str: ...
    @property
    def description(self) -> GPUTarget: ...
    @property
    def is_interpreted(self) -> bool: ...


class Builder:
    """Holds the effects of the region being built, and the kernel's target and options."""

    def __init__(self, target: TargetInfo, num_warps: int, modes: Modes = DEFAULT_MODES) -> None:
        self.target, self.num_warps, self.modes = target, num_warps, modes
        self.effects: list[UOp] = []
        # The pending `static_print`s. They run only if this compilation's result is used.
        self.prints: list[Callable[[], None]] = []

    def getenv(self, name: str) -> str | None:
        """Read an environment variable that the kernel's code depends on."""
        return os.environ.get(name)

    @contextlib.contextmanager
    def active(self) -> Iterator[Builder]:
        token = _builder.set(self)
        try:
            yield self
        finally:
            _builder.reset(token)


_builder: ContextVar[Builder] = ContextVar("builder")


def is_compiling() -> bool:
    return _builder.get(None) is not None


def current_builder() -> Builder:
    try:
        return _builder.get()
    except LookupError:
        raise CompilationError(
            "this can only be called inside a kernel",
            "Launch a kernel with a grid, as in `kernel[grid](...)`.",
        ) from None


def emit(effect: UOp) -> UOp:
    """Append an effect to the region being built."""
    current_builder().effects.append(effect)
    return effect


@contextlib.contextmanager
def collect_effects() -> Iterator[list[UOp]]:
    """Collect the effects emitted inside the `with` block in a list, to make a new region."""
    builder = current_builder()
    outer, builder.effects = builder.effects, []
    try:
        yield builder.effects
    finally:
        builder.effects = outer
