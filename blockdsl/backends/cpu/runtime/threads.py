"""How many threads a launch may use.

BLOCKDSL_NUM_THREADS decides, if it is set. Otherwise a launch has as many as PyTorch does, or
without PyTorch as many as OMP_NUM_THREADS says, but never more than the available cores.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import NamedTuple

from blockdsl.backends.cpu.runtime import linux
from blockdsl.backends.cpu.runtime.abi import MAX_THREADS


class Settings(NamedTuple):
    """What the environment says. `fixed` and `openmp` are 0 if their variables are not set."""

    fixed: int
    openmp: int
    cores: int

    def most(self, has_pytorch: bool) -> int:
        """Return the limit on a launch's threads. PyTorch obeys OMP_NUM_THREADS for us."""
        asked = 0 if has_pytorch else self.openmp
        return self.fixed or min(self.cores, asked or MAX_THREADS, MAX_THREADS)


def read_settings() -> Settings:
    text = os.environ.get("BLOCKDSL_NUM_THREADS")
    if text and not (text.isdecimal() and 1 <= int(text) <= MAX_THREADS):
        raise ValueError(f"BLOCKDSL_NUM_THREADS is {text!r}, not a number from 1 to {MAX_THREADS}")
    # This variable lists a number for each level of nesting. OpenMP ignores any other text.
    openmp = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return Settings(
        int(text or 0), int(openmp) if openmp.isdecimal() else 0, linux.available_cores()
    )


def pytorch_counter() -> Callable[[], int] | None:
    """Return `torch.get_num_threads`, if the process has imported PyTorch."""
    return getattr(sys.modules.get("torch"), "get_num_threads", None)


def thread_count() -> int:
    """Return how many threads a large launch from this thread would use."""
    settings, counter = read_settings(), pytorch_counter()
    most = settings.most(counter is not None)
    return min(most, counter()) if counter and not settings.fixed else most
