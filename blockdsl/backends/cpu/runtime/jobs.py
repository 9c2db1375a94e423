"""The records of a launch and of its threads, and atomics on them, for pool.py and stalls.py."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator

from blockdsl.backends.cpu.runtime.abi import Pool, Thread, field, get, put
from blockdsl.backends.llvm.builder import Function, Value


class Job(enum.IntEnum):
    """The words of one launch. The record lies on the launching thread's stack."""

    DESCRIPTOR = 0
    ARGUMENTS = 1
    GRID_X = 2
    GRID_Y = 3
    GRID_Z = 4
    TOTAL = 5  # the number of programs
    LIMIT = 6  # no program from this one on is started
    RUN = 7  # the most programs that are claimed at once
    FAULT = 8  # a pointer to the `abi.Fault`
    RETURNED = 9  # the first thread in a sorted list of those that have given programs back
    RAISED = 10  # whether a Python exception has ended the launch
    SHARED = 11  # whether the job has the gate, or no longer wants it
    SHARES = 12  # the remaining programs are claimed in at least this many parts
    EXCEPTION = 13  # the exception's type, value and traceback, once RAISED is set
    NEXT = 16  # the first program that is not claimed, in a cache line of its own
    LOCK = 24  # a spin lock on the fault, the RETURNED list and the ballot
    BALLOT = 25  # the words of stalls.py
    WORDS = 40


class Runner(enum.IntEnum):
    """The words of a thread that works on a job. They follow those of `abi.Thread`."""

    JOB = len(Thread)
    STATE = JOB + 1  # the launcher's Python thread state while it has released the GIL, else 0
    DEADLINE = JOB + 2  # when it next looks for signals
    PROGRAM = JOB + 3  # the number of the program that it is running
    END = JOB + 4  # the end of the run of programs that it has claimed
    VOTER = JOB + 5  # the words of stalls.py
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


def runner_record(f: Function, job: Value) -> Value:
    """Allocate and fill the `abi.Thread` and `Runner` words of the calling thread."""
    thread = f.alloca(f"[{Runner.WORDS:d} x i64]")
    for axis in range(3):
        put(thread, Thread.GRID_X + axis, get(job, Job.GRID_X + axis))
    for word in (Thread.PRINT, Thread.POLL, Thread.WAIT):
        put(thread, word, Value(f, f"@{word.name.lower()}", "ptr"))
    put(thread, Thread.LOCKS, pool_word(f, Pool.LOCKS))
    put(thread, Runner.JOB, job)
    put(thread, Runner.STATE, 0)
    return thread
