"""What the thread pool asks of Linux: the cores that it may use, and the process's OpenMP runtime.

On another system, each function gives the answer that assumes nothing.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_PROCESS = Path("/proc/self")
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags of a task
_OMP_PAUSE_SOFT = 1


class OpenMp(NamedTuple):
    """The addresses of an OpenMP runtime's functions. LLVM's and Intel's have GNU's names too."""

    GOMP_parallel: int
    omp_get_thread_num: int
    omp_get_num_threads: int


def available_cores() -> int:
    """Return how many cores the process can keep busy, by its affinity and its CPU quota."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    cores = len(os.sched_getaffinity(0))
    return min(cores, cpu_quota(_PROCESS) or cores)


@functools.cache
def cpu_quota(process: Path) -> int | None:
    """Return the tightest quota of a process's cgroups, rounded up to whole cores, if it has one.

    `process` is its folder in /proc.
    """
    quotas = []
    for folder in _cgroups(process):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # version 2, and 1
            with contextlib.suppress(OSError, ValueError):  # no such file, or the quota is "max"
                quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                quotas += [math.ceil(quota / period)] if quota > 0 and period > 0 else []
    return min(quotas, default=None)


def _cgroups(process: Path) -> Iterator[Path]:
    """Yield the folder of each cgroup that may limit a process's CPU time, and of its ancestors."""
    try:
        groups, mounts = (os.fsdecode((process / n).read_bytes()) for n in ("cgroup", "mountinfo"))
    except OSError:
        return
    paths = {}  # by the type of file system
    for controllers, path in re.findall(r"(?m)^\d+:([^:\n]*):(.*)$", groups):
        if not controllers or "cpu" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    mount = r"(?m)^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$"
    for root, point, kind, options in re.findall(mount, mounts):
        if kind in paths and (kind == "cgroup2" or "cpu" in options.split(",")):
            # A container has its own cgroup mounted, and may be told a path outside that mount.
            root, path = _unescaped(root), paths[kind]
            inner = path.relative_to(root) if path.is_relative_to(root) else Path()
            inner = Path() if ".." in inner.parts else inner
            yield from (Path(_unescaped(point), each) for each in (inner, *inner.parents))


def _unescaped(text: str) -> str:
    """Return a path from `mountinfo`, which writes spaces and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), text)


def openmp() -> OpenMp | None:
    """Return the OpenMP runtime that the process has loaded globally, as PyTorch does.

    A forked process has none. GNU's would wait there for ever, for the threads of the parent.
    """
    if sys.platform != "linux" or _may_be_forked():
        return None
    found = [getattr(ctypes.CDLL(None), name, None) for name in OpenMp._fields]
    addresses = [ctypes.cast(each, ctypes.c_void_p).value or 0 for each in found if each]
    return OpenMp(*addresses) if len(addresses) == len(found) else None


def end_openmp_team() -> None:
    """End the calling thread's idle OpenMP threads. The next parallel region starts new ones."""
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):  # from OpenMP 5.0
        pause(_OMP_PAUSE_SOFT)


def _may_be_forked() -> bool:
    """Return whether this process may be a fork, even one from before blockdsl was imported."""
    try:
        flags = int((_PROCESS / "stat").read_bytes().rpartition(b")")[2].split()[6])
    except OSError:
        return True
    return flags == 0 or bool(flags & _FORKED_WITHOUT_EXEC)  # Some sandboxes report no flags.
