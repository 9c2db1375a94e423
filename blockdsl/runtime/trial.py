"""One launch, rehearsed: compiled and timed with no effect on the caller's arrays.

The compiler knows which arguments a kernel may write. A trial runs on copies of those, and each
repeat starts from their present contents. So an accumulator is never added to twice, a lock is
always found free, and a fault or an interrupt leaves nothing to restore.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from blockdsl.backends import staging
from blockdsl.backends.base import HOST, Argument, Buffer, Device, Grid
from blockdsl.passes.raw_pointers import makes_raw_pointers
from blockdsl.runtime import targets
from blockdsl.runtime.compiled import CompiledKernel
from blockdsl.runtime.kernel import Kernel
from blockdsl.runtime.options import resolve_grid
from blockdsl.runtime.specialize import Call
from blockdsl.runtime.timing import Work


class Rehearsal(NamedTuple):
    launch: Work
    reset: Work
    device: Device
    stream: int


class Trial:
    """What `launcher.run(*args, **kwargs)` would launch, where `launcher` wraps `kernel`."""

    grid: Grid
    compiled: CompiledKernel

    def __init__(
        self, launcher: Any, kernel: Kernel, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        grid = kwargs["grid"]

        def observe(named: dict[str, Any]) -> int:
            """A grid function sees the final arguments, and an empty grid runs nothing."""
            self.grid = resolve_grid(grid, named)
            self.call = Call(kernel, kernel.params, [named[name] for name in kernel.arg_names])
            return 0

        self.compiled = launcher.run(*args, **{**kwargs, "grid": observe, "warmup": False})
        self.route = targets.route_for(self.call.device())

    @property
    def fingerprint(self) -> Hashable:
        """Equal for trials that run the same code on the same grid."""
        asm = self.compiled.asm
        return asm["ptx" if "ptx" in asm else "llir"], self.grid

    def is_postponed(self) -> bool:
        """Whether only this launch cannot be timed: it is empty, or a graph is being captured."""
        device = self.route.device
        if not all(self.grid):
            return True
        if device == HOST:
            return False
        driver = targets.gpu_driver(device)
        return driver.is_capturing(driver.stream_for(device, self.call.values), device)

    def hazard(self) -> str | None:
        """Why copies could not keep this kernel away from the caller's memory."""
        for position, buffer in self.call.buffers.items():
            if not staging.has_known_size(buffer):
                return f"the size of `{self.call.names[position]}` is unknown"
        if makes_raw_pointers(self.compiled.program):
            return "it makes pointers from data, so it may write anywhere"
        return None

    @contextlib.contextmanager
    def rehearsal(self) -> Iterator[Rehearsal]:
        """The launch on copies, which last for the `with` block, and how to refill them."""
        args, device, backend = self.call.values, self.route.device, self.route.backend
        scratch: Callable[[int], contextlib.AbstractContextManager[int]]
        copy: Callable[[int, int, int], object]
        with contextlib.ExitStack() as stack:
            if backend == "cpu":
                stream, scratch, copy = 0, _host_scratch, ctypes.memmove
            else:
                driver = targets.gpu_driver(Device(backend))
                if device == HOST:  # copy once, and nothing back, so that only the kernel is timed
                    device, frozen = Device(backend), list(map(_read_only, args))
                    args = stack.enter_context(staging.staged(driver, frozen, device))
                stream = driver.stream_for(device, args)
                scratch = functools.partial(driver.scratch, device=device)
                copy = functools.partial(driver.copy, stream=stream, device=device)
            written = self._written_spans(args)
            copies = staging.Copies(written, lambda n: stack.enter_context(scratch(n)), device)
            moved = list(map(copies.substitute, args))

            def reset() -> None:
                for span, start in copies.places:
                    copy(start, span.start, len(span))

            launch = functools.partial(self.compiled.binary.launch, self.grid, moved, device)
            yield Rehearsal(launch, reset, device, stream)

    def _written_spans(self, args: Sequence[Argument]) -> list[range]:
        """An array that overlaps a written one moves with it."""
        written = staging.buffers_in(args[at] for at in self.compiled.written_positions)
        spans = staging.spans(staging.buffers_in(args))
        return [span for span in spans if any(buffer.low in span for buffer in written)]


def _read_only(arg: Argument) -> Argument:
    return arg._replace(writable=False) if isinstance(arg, Buffer) else arg


@contextlib.contextmanager
def _host_scratch(size: int) -> Iterator[int]:
    memory = np.empty(size, np.uint8)
    yield memory.ctypes.data
