"""Copies of host arrays in a GPU's memory, for `use_backend("cuda")` and `use_backend("hip")`.

Whole allocations are copied, and those that overlap on the host share one copy. A copy keeps its
address modulo `ALIGNMENT`, so code that was specialised for the host arrays is right for it too.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from blockdsl.backends.base import Argument, Buffer, Device

if TYPE_CHECKING:
    from blockdsl.backends.gpu_driver import Driver

ALIGNMENT = 256


def spans(buffers: Iterable[Buffer]) -> list[range]:
    """The addresses behind `buffers`, as ranges that do not overlap."""
    merged: list[range] = []
    for low, high in sorted((buffer.low, buffer.high) for buffer in buffers):
        if merged and low < merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(high, merged[-1].stop))
        else:
            merged.append(range(low, high))
    return merged


@contextlib.contextmanager
def staged(driver: Driver, args: Sequence[Argument], device: Device) -> Iterator[list[Argument]]:
    """`args`, with each host buffer moved to `device`.

    If the body and the work that it queued succeed, the writable buffers are copied back.
    """
    buffers = [arg for arg in args if isinstance(arg, Buffer)]
    shifts: dict[range, int] = {}

    def shift(low: int, high: int) -> int:
        return next(by for span, by in shifts.items() if span.start <= low and high <= span.stop)

    def moved(buffer: Buffer) -> Buffer:
        by = shift(buffer.low, buffer.high)
        low, high = buffer.low + by, buffer.high + by
        return buffer._replace(address=buffer.address + by, low=low, high=high, device=device)

    with contextlib.ExitStack() as memory:
        for span in spans(buffers):
            block = memory.enter_context(driver.scratch(len(span) + ALIGNMENT, device))
            start = block + (span.start - block) % ALIGNMENT
            shifts[span] = start - span.start
            driver.upload(start, span.start, len(span), device)
        yield [moved(arg) if isinstance(arg, Buffer) else arg for arg in args]
        driver.synchronize(device)
        for span in spans(buffer for buffer in buffers if buffer.writable):
            start = span.start + shift(span.start, span.stop)
            driver.download(span.start, start, len(span), device)
