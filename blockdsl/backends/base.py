"""What the runtime asks of a back end.

A back end's package has a function `compile_program(program, target, options, trace)` that takes
the front end's block UOps, runs its own pass table and returns a `Binary`.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from blockdsl.ir.dtypes import DType
from blockdsl.passes.driver import Trace

Grid = tuple[int, int, int]  # each size is from 1 to 2**31 - 1


class Device(NamedTuple):
    kind: str  # "cpu", "cuda" or "hip"
    ordinal: int = 0

    def __str__(self) -> str:
        return self.kind if self.kind == "cpu" else f"{self.kind}:{self.ordinal}"


HOST = Device("cpu")


class Buffer(NamedTuple):
    """An array argument. The allocation behind it is the bytes from `low` up to `high`."""

    address: int
    dtype: DType  # of its elements
    low: int
    high: int
    device: Device
    writable: bool
    owner: Any  # keeps the memory alive
    shared: bool = False  # another process, or another address in this one, may map the memory
    stream: int | None = None  # the GPU stream on which its library queues work on it

    @property
    def has_known_size(self) -> bool:
        """Whether it is more than a bare address, whose allocation is all of memory."""
        return self.low > 0 or self.high == 0


Argument = Buffer | bool | int | float


class Listings(Mapping[str, Any]):
    """A kernel's code by kind ("ptx", "cubin", ...), each made when it is first asked for."""

    def __init__(self, **makers: Callable[[], str | bytes]) -> None:
        self._makers = makers
        self._made: dict[str, str | bytes] = {}

    def __getitem__(self, kind: str) -> Any:
        if kind not in self._made:
            self._made[kind] = self._makers[kind]()
        return self._made[kind]

    def __contains__(self, kind: object) -> bool:
        return kind in self._makers

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)


class Binary(abc.ABC):
    """Generated code for one specialisation on one target.

    It is plain data that pickles, with no UOps, so that it can be kept on disk; what it loads into
    the process or a device is made at the first launch, and left out of its pickled state.
    """

    # Compiles the same UOps with the options that its keywords change, for code that only some
    # launches need. The runtime sets it, and it is not pickled.
    recompile: Callable[..., Binary] | None = None

    @abc.abstractmethod
    def listings(self) -> dict[str, Callable[[], str | bytes]]:
        """Return a function for each kind of code that this target has, which makes it."""

    def dumps(self) -> dict[str, Callable[[Trace], str]]:
        """Return a function for each dump of the IR, which makes it from a compilation's trace."""
        return {}

    def finish(self) -> bool:
        """Do what only a launch on a device needs, and say whether the pickled state has grown."""
        return False

    @abc.abstractmethod
    def launch(self, grid: Grid, args: Sequence[Argument], device: Device) -> None:
        """Run on `device`, where all the buffers are. There is one argument for each PARAM."""
