"""Times contenders so that none of them is disturbed by the one before it."""

import contextlib
import ctypes
import itertools
import math
import os
import platform
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from blockdsl.testing import do_bench
from blockdsl.tools.isolation import cores

TURN_SECONDS = 0.1
HOPELESS = 3  # a contender this many times slower than two others gets no more turns
SLOW_SECONDS = 0.3  # nor does one whose single call takes so long, where they alternate
THREADED = ("BLOCKDSL", "OMP", "OPENBLAS", "MKL", "NUMBA")
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from <malloc.h>


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.processor())} ({platform.machine()}), {cores()} cores"


def keep_freed_memory(huge_pages: bool = True) -> None:
    """glibc unmaps large blocks when they are freed, so a peer would fault its result in afresh."""
    if huge_pages:  # for PyTorch, as NumPy has them
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def restart_with_threads(count: int) -> None:
    """Run this command again, unless every library has been told to use `count` threads.

    OpenBLAS reads its variable when NumPy is imported, which is before any argument is parsed.
    """
    wanted = {f"{library}_NUM_THREADS": str(count) for library in THREADED}
    if not wanted.items() <= os.environ.items():
        sys.stdout.flush()
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | wanted)


def settle() -> None:
    """Wait until this process's idle threads have stopped spinning: OpenBLAS's do for 0.1 s."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return


@contextlib.contextmanager
def pinned() -> Iterator[None]:
    """On Linux, give this thread one core and deal the rest out to the process's other threads.

    Left alone, a worker often wakes on the core of the thread that woke it. One that waits by
    spinning, as OpenMP's do, then loses a time slice in every call: 8 ms for a 2 ms softmax.
    A library starts its workers one after another, so each of them gets a core of its own.
    """
    if sys.platform != "linux" or cores() == 1:
        yield
        return
    allowed, this = sorted(os.sched_getaffinity(0)), threading.get_native_id()
    others = sorted(set(map(int, os.listdir("/proc/self/task"))) - {this})
    places = {this: allowed[0], **dict(zip(others, itertools.cycle(allowed[1:])))}

    def confine(thread: int, to: list[int]) -> None:
        with contextlib.suppress(ProcessLookupError):  # it has ended
            os.sched_setaffinity(thread, to)

    for thread, core in places.items():
        confine(thread, [core])
    try:
        yield
    finally:
        for thread in places:
            confine(thread, allowed)


def turn(run: Callable[[], object]) -> float:
    """The shortest of some calls, after one that wakes the contender's threads."""
    settle()
    run()
    times: list[float] = []
    while len(times) < 2 or sum(times) < TURN_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def race(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each contender's shortest call. They take turns, so a slow spell hits them all alike."""
    for run in contenders.values():
        run()  # starts its threads while they can still see every core
    best = dict.fromkeys(contenders, math.inf)
    with pinned():
        for played, (name, run) in itertools.product(range(rounds), contenders.items()):
            if played < 2 or sum(best[name] > HOPELESS * other for other in best.values()) < 2:
                best[name] = min(best[name], turn(run))
    return best


def alternate(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Each contender's shortest call, with no pause between theirs. A call returns its seconds."""
    best = dict.fromkeys(contenders, math.inf)
    for played, (name, run) in itertools.product(range(rounds), contenders.items()):
        is_hopeless = sum(best[name] > HOPELESS * other for other in best.values()) >= 2
        if played < 2 or name == next(iter(best)) or not (is_hopeless or best[name] > SLOW_SECONDS):
            best[name] = min(best[name], run())
    return best


def race_on_gpu(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each contender's median seconds, from an empty cache. They take turns, as a GPU warms up."""
    turns = [
        {name: do_bench(run, return_mode="median") / 1e3 for name, run in contenders.items()}
        for _ in range(rounds)
    ]
    return {name: statistics.median(each[name] for each in turns) for name in contenders}
