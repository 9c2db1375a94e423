"""Running a kernel on copies of its arrays: on a GPU for host arrays, and the reverse.

Whole allocations are copied, and those that overlap share one copy. A copy keeps its address
modulo `ALIGNMENT`, so code that was specialised for the originals is right for it too.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

from blockdsl.backends.base import Argument, Buffer, Device
from blockdsl.backends.device.driver import Driver

ALIGNMENT = 256


def buffers_in(args: Iterable[Argument]) -> list[Buffer]:
    return [arg for arg in args if isinstance(arg, Buffer)]


def spans(buffers: Iterable[Buffer]) -> list[range]:
    """Return the addresses behind `buffers`, as ranges that do not overlap."""
    merged: list[range] = []
    for low, high in sorted((buffer.low, buffer.high) for buffer in buffers):
        if merged and low < merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(high, merged[-1].stop))
        else:
            merged.append(range(low, high))
    return merged


class Copies:
    """A place on `device` for each of `originals`. Whoever makes it moves the bytes."""

    def __init__(
        self, originals: Iterable[range], allocate: Callable[[int], int], device: Device
    ) -> None:
        self.device = device
        self.places: list[tuple[range, int]] = []
        for span in originals:
            block = allocate(len(span) + ALIGNMENT)
            self.places.append((span, block + (span.start - block) % ALIGNMENT))

    def shift(self, low: int, high: int) -> int | None:
        """Return how far those bytes are from their copy, or None if they have none."""
        around = ((s, start) for s, start in self.places if s.start <= low and high <= s.stop)
        return next((start - span.start for span, start in around), None)

    def substitute(self, arg: Argument) -> Argument:
        if not isinstance(arg, Buffer) or (by := self.shift(arg.low, arg.high)) is None:
            return arg
        low, high = arg.low + by, arg.high + by
        return arg._replace(address=arg.address + by, low=low, high=high, device=self.device)


@contextlib.contextmanager
def staged(driver: Driver, args: Sequence[Argument], device: Device) -> Iterator[list[Argument]]:
    """Give `args`, with each host buffer copied to `device`.

    If the body and the work that it queued succeed, the writable buffers are copied back.
    """
    buffers = buffers_in(args)
    if not all(x.has_known_size for x in buffers):
        raise ValueError(
            f"an argument is a bare address, so its memory cannot be copied to {device}. "
            "Pass the array itself."
        )
    with contextlib.ExitStack() as memory:
        copies = Copies(
            spans(buffers), lambda size: memory.enter_context(driver.scratch(size, device)), device
        )
        for span, start in copies.places:
            driver.upload(start, span.start, len(span), device)
        yield list(map(copies.substitute, args))
        driver.synchronize(device)
        for span in spans(buffer for buffer in buffers if buffer.writable):
            by = copies.shift(span.start, span.stop)
            assert by is not None
            driver.download(span.start, span.start + by, len(span), device)
