"""Pauses Python's cycle collector while a kernel compiles.

A compilation makes enough objects to set off full collections. Each of those visits every object of
the process, which takes longer than most compilations once PyTorch is loaded.
"""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import threading
from collections.abc import Iterator

_pausing: set[int] = set()  # the thread that has turned the collector off, if any has


@contextlib.contextmanager
def paused_collector() -> Iterator[None]:
    """Turn the collector off in a `with` block, unless it is off already."""
    if not gc.isenabled():
        yield
        return
    thread = threading.get_ident()
    try:
        _pausing.add(thread)
        gc.disable()
        yield
    finally:
        gc.enable()
        _pausing.discard(thread)


def _resume_in_child() -> None:
    """The thread that would have turned it on again is not in a forked child."""
    if _pausing:
        _pausing.clear()
        gc.enable()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_resume_in_child)
