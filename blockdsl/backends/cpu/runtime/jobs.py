"""The records of a launch and of its threads, and atomics on them, for the pool's native code."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator

from blockdsl.backends.cpu.runtime.abi import Descriptor, Pool, Seat, Thread, field, get, put
from blockdsl.backends.llvm.builder import Function, Value

SIGNAL_NANOSECONDS = 50_000_000  # from one look for signals to the next


class Job(enum.IntEnum):
    """The words of one launch. The record lies on the launching thread's stack."""

    DESCRIPTOR = 0
    ARGUMENTS = 1
    GRID_X = 2
    GRID_Y = 3
    GRID_Z = 4
    TOTAL = 5  # the number of programs
    LIMIT = 6  # no program from this one on is started
    FAULT = 7  # a pointer to the `abi.Fault`
    AXIS = 8  # the axis of the grid that goes fastest
    GROUP = 9  # how many programs along it are merged, or 1
    THREADS = 10  # how many threads the job wants
    TEAM = 11  # the size of the OpenMP team that it may run on, or 0
    SHARED = 12  # whether the job has the pool's seats, or no longer wants them
    RETURNED = 13  # the first thread in a sorted list of those that have given programs back
    RAISED = 14  # whether a Python exception has ended the launch
    EXCEPTION = 15  # the exception's type, value and traceback, once RAISED is set
    RUN = 18  # the most programs that are claimed at once
    LEAST_RUN = 19
    SHARES = 20  # the rest of a slice is claimed in at least this many parts
    SLICES = 21  # how many seats have a slice, or 0 if the job has one slice, with the counter NEXT
    START = 22  # the position at which the first slice starts
    LENGTH = 23  # of each slice
    BASE = 24  # the value of a slice's counter that stands for its start
    MOMENT = 25  # when the job began, and then when its threads had all left it
    DELAY = 26  # the longest that its team took to start or end, if that was long
    NEXT = 32  # in a cache line of its own
    LOCK = 40  # a spin lock on the fault, the RETURNED list and the ballot
    BALLOT = 41  # the words of stalls.py
    WORDS = 56


class Runner(enum.IntEnum):
    """The words of a thread that works on a job. They follow those of `abi.Thread`."""

    JOB = len(Thread)
    SEAT = JOB + 1
    STATE = JOB + 2  # the launcher's Python thread state while it has released the GIL, else 0
    DEADLINE = JOB + 3  # when it next looks for signals
    BLOCK = JOB + 4  # the launcher's block of memory
    SCRATCH = JOB + 5
    POSITION = JOB + 6  # of the first program of the kernel's current call
    STEP = JOB + 7  # how many programs that call runs at a time
    END = JOB + 8  # the end of the run of programs that it has claimed
    VOTER = JOB + 9  # the words of stalls.py
    WORDS = VOTER + 7


def atomic_load(word: Value, ordering: str = "seq_cst") -> Value:
    return word.function.emit("i64", 1, f"load atomic i64, {word} {ordering}, align 8")


def atomic_rmw(word: Value, operation: str, value: Value | int) -> Value:
    """Change a word atomically, and return its old value."""
    operand = word.function.integer(0).like(value)
    return word.function.emit(operand.type, 1, f"atomicrmw {operation} {word}, {operand} seq_cst")


def is_set(value: Value) -> Value:
    return value.compare("ne", value.function.zero(value.element))


def pool_word(f: Function, word: Pool) -> Value:
    return field(Value(f, "@pool", "ptr"), word)


def seat(number: Value) -> Value:
    """Return the `abi.Seat` of that number."""
    return pool_word(number.function, Pool.SEATS).gep(number * Seat.WORDS, "i64")


def descriptor_word(job: Value, word: Descriptor) -> Value:
    return get(get(job, Job.DESCRIPTOR, "ptr"), word)


def log2(power: Value) -> Value:
    return power.function.call("llvm.cttz.i64", "i64", [power, power.function.integer(1, "i1")])


def group_words(job: Value, size: Value) -> Value:
    """Return the address of the descriptor's two words for groups of this size."""
    groups = field(get(job, Job.DESCRIPTOR, "ptr"), Descriptor.GROUPS)
    return groups.gep(log2(size) * 2, "i64")


@contextlib.contextmanager
def locked(job: Value) -> Iterator[None]:
    """Enclose code that holds the job's lock.

    A thread yields while it waits, since a job may have many more threads than there are cores.
    """
    f, lock = job.function, field(job, Job.LOCK)
    with f.infinite_loop() as break_if:
        break_if(~is_set(atomic_rmw(lock, "xchg", 1)))
        f.call("yield_core", "i32", [])
    yield
    atomic_rmw(lock, "xchg", 0)


def start_thread(entry: str, argument: Value) -> Value:
    """Run a native function on a new thread. Return whether the system allowed one."""
    f = argument.function
    # An unsigned long, so 32 bits on Windows.
    ident = f.call("PyThread_start_new_thread", "i32", [Value(f, f"@{entry}", "ptr"), argument])
    return ident.compare("ne", -1)


def free(block: Value) -> None:
    block.function.call("PyMem_RawFree", "void", [block])


def runner_record(f: Function, job: Value, seat: Value | int) -> Value:
    """Allocate and fill the `abi.Thread` and `Runner` words of the calling thread."""
    thread = f.alloca(f"[{Runner.WORDS:d} x i64]")
    for axis in range(3):
        put(thread, Thread.GRID_X + axis, get(job, Job.GRID_X + axis))
    for word in (Thread.PRINT, Thread.POLL, Thread.WAIT):
        put(thread, word, Value(f, f"@{word.name.lower()}", "ptr"))
    put(thread, Thread.LOCKS, pool_word(f, Pool.LOCKS))
    put(thread, Runner.JOB, job)
    put(thread, Runner.SEAT, seat)
    for zero in (
        Runner.STATE,
        Runner.POSITION,
        Runner.STEP,
        Thread.INDEX,
        Thread.WROTE,
        Thread.DRY,
    ):
        put(thread, zero, 0)
    return thread
