"""The lock under which a block's atomics are plain loads and stores.

That is safe only while every other atomic on the same memory waits for the lock too. The compiler
can see to that within a kernel, but not between kernels. So the pool counts the launches that have
atomics, and a launch is *sole* from its start until a second one starts. The newcomer ends that
under the lock, so no plain update is under way when its own atomics begin.

Whoever holds this lock waits for nothing else.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterator

from blockdsl.backends.cpu.runtime.abi import Atomics, Descriptor, Pool, field, get
from blockdsl.backends.cpu.runtime.jobs import (
    Job,
    atomic_load,
    atomic_rmw,
    descriptor_word,
    is_set,
    pool_word,
)
from blockdsl.backends.llvm.builder import Value

ALWAYS_LOCKED = 2  # Up to this many threads, a launch takes the lock for any block of atomics.
_SPINS = 1024  # before a thread that waits for the lock yields its core


class Word(enum.IntEnum):
    """The words from `Pool.ATOMICS` on."""

    LOCK = 0
    LAUNCHES = 1  # that are running, and have atomics
    SOLE = 2  # how many threads the sole launch has, or 0 if there is none


def acquire(words: Value, yield_core: Callable[[], object]) -> None:
    f, lock = words.function, field(words, Word.LOCK)
    spins = f.variable(f.integer(0))
    with f.infinite_loop() as break_if:
        break_if(~is_set(atomic_rmw(lock, "xchg", 1)))
        with f.infinite_loop() as stop_waiting_if:
            stop_waiting_if(~is_set(atomic_load(lock, "monotonic")))
            spins.set(spins.get() + 1)
            with f.if_then(~is_set(spins.get() & (_SPINS - 1)), likely=False):
                yield_core()


def release(words: Value) -> None:
    _store(words, Word.LOCK, words.function.integer(0))


def sole_threads(words: Value) -> Value:
    """Return `Word.SOLE`. While a launch runs, that can change only once, to 0."""
    return atomic_load(field(words, Word.SOLE), "monotonic")


def useful_threads(job: Value, threads: Value) -> Value:
    """Return `threads`, or 1 if they would only take turns, and pass cache lines back and forth."""
    is_serial = descriptor_word(job, Descriptor.ATOMICS).compare("eq", Atomics.MOST)
    return (is_serial & threads.compare("ule", ALWAYS_LOCKED)).select(threads.like(1), threads)


@contextlib.contextmanager
def counted(job: Value) -> Iterator[None]:
    """Enclose the running of a job, which is counted if its kernel has atomics."""
    f, threads = job.function, get(job, Job.THREADS)
    words, has_atomics = (
        pool_word(f, Pool.ATOMICS),
        is_set(descriptor_word(job, Descriptor.ATOMICS)),
    )
    # Merged and single programs have different code, which may not agree on using the lock.
    agrees = threads.compare("ule", 1) | get(job, Job.GROUP).compare("eq", 1)
    with f.if_then(has_atomics):
        acquire(words, lambda: f.call("yield_core", "i32", []))
        is_first = ~is_set(atomic_rmw(field(words, Word.LAUNCHES), "add", 1))
        _store(
            words, Word.SOLE, (is_first & agrees).select(threads.intrinsic("umax", f.integer(1)), 0)
        )
        release(words)
    yield
    # A launch that a fork has carried into a child finds the count cleared.
    with f.if_then(has_atomics & is_set(atomic_load(field(words, Word.LAUNCHES)))):
        atomic_rmw(field(words, Word.LAUNCHES), "sub", 1)


def _store(words: Value, word: Word, value: Value) -> None:
    words.function.emit_void(f"store atomic {value}, {field(words, word)} release, align 8")
