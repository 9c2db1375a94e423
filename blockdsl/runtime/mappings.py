"""Whether host memory may also be mapped elsewhere: in another process, or at another address.

Two maps of one file are one memory under two addresses, so they count as overlapping, and an atomic
on either must hold between processes. What NumPy or PyTorch has allocated is private. For memory
that they only wrap, the operating system is asked.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import weakref
from typing import Any

# Bits of a page's entry in Linux's /proc/self/pagemap.
_PRESENT = 1 << 63
_FILE_OR_SHARED = 1 << 61

_known: dict[int, tuple[weakref.ref[Any], int, bool]] = {}  # by the owner's id


def is_shared(owner: Any, low: int, high: int) -> bool:
    """Return whether these bytes may be shared. `owner` keeps them mapped as they are."""
    key = id(owner)
    if (known := _known.get(key)) is not None and known[1] == low:
        return known[2]
    shared = low < high and _page_is_shared(low)
    with contextlib.suppress(TypeError):  # an owner that has no weak references is asked each time
        _known[key] = weakref.ref(owner, functools.partial(_known.pop, key)), low, shared
    return shared


def _page_is_shared(address: int) -> bool:
    """Ask Linux about a page. Where the system does not say, return the safe answer, True."""
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as pages:
            ctypes.string_at(address, 1)  # only a page that is present has flags
            pages.seek(address // mmap.PAGESIZE * 8)
            entry = int.from_bytes(pages.read(8), "little")
    except OSError:
        return True
    return entry & (_PRESENT | _FILE_OR_SHARED) != _PRESENT
