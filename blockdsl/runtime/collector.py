"""Holds back Python's cycle collector while a kernel compiles.

A compilation makes enough objects to set off full collections. Each of those visits every object of
the process, which takes longer than most compilations once PyTorch is loaded.

It raises the first threshold rather than calling `gc.disable`. Another thread may change the
collector's settings meanwhile, and only a threshold shows that it has.
"""

from __future__ import annotations

import contextlib
import gc
import os
import sys
from collections.abc import Iterator

_RAISED = 250_007  # objects from one collection to the next; a number that nobody else would set
_usual = 0  # the threshold that it replaces


@contextlib.contextmanager
def paused_collector() -> Iterator[None]:
    """Make collections rare in a `with` block, unless they are already."""
    global _usual
    if not 0 < (threshold := gc.get_threshold()[0]) < _RAISED:
        yield
        return
    _usual = threshold
    try:
        gc.set_threshold(_RAISED)
        yield
    finally:
        _resume()


def _resume() -> None:
    if gc.get_threshold()[0] == _RAISED:
        gc.set_threshold(_usual)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_resume)  # The compiling thread may not be in the child.
