"""The ABI: how a compiled kernel is called. Every record here is an array of 8-byte words.

A launch is one C function, at `CpuBinary.pool.address`:

    int32 launch(word *descriptor, word *arguments, int64 x, int64 y, int64 z, word *fault)

Call it with the GIL held. It releases the GIL unless the work is tiny, and returns a `Status`.

`descriptor` is a `Descriptor`. `CpuBinary.descriptor` is its address, which is valid while the
binary lives. `arguments` holds each PARAM in order. A pointer takes three words: its address, then
the low and the high address of its allocation. An integer or bool is an int64 or uint64, and a
float of any dtype is a C double. `fault` is room for a `Fault`, which `CpuBinary.fault` turns into
an exception.

The pool calls the kernel for `count` programs from (x, y, z) on. It returns an `Outcome`, at the
first program that does not end as DONE. The count is 1 unless `Descriptor.LOOPS` is set.

    int32 program(word *arguments, word *thread, void *scratch, int32 x, y, z, int32 count)

The code for merged programs (passes/merge.py) is a second such function. For it, x and `count`
count groups along the merged axis, and y and z are the ids on the other two axes.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from blockdsl.backends.options import MAX_GROUP_SIZE, Merge
from blockdsl.errors import Location
from blockdsl.ir.dtypes import DType

if TYPE_CHECKING:
    from blockdsl.backends.llvm.builder import Value

ENTRY = "program"
CACHE_LINE = 64
MAX_THREADS = 1024
SITE_BITS = 32
LOCK_COUNT = 1024  # for float atomics, each in a cache line of its own
ATOMICS_AFTER_LOCKS = 8 * LOCK_COUNT  # words


class Status(enum.IntEnum):
    """How a launch ended."""

    DONE = 0
    FAULT = 1
    RAISED = 2  # a Python exception is set: a signal handler's, a print's, or MemoryError


class Outcome(enum.IntEnum):
    """How a program ended."""

    DONE = 0
    FAULT = 1  # with Thread.SITE and Thread.DETAIL set
    STOPPED = 2  # because Thread.POLL said so


class Activity(enum.IntEnum):
    """What a loop that may be waiting has done since its last report, from busy to idle."""

    BUSY = 0  # It has changed what such loops read, or the values that it carries.
    LISTENING = 1  # It has changed nothing, but the host or another process may end it.
    IDLE = 2


class Atomics(enum.IntEnum):
    """How much of a kernel's work is atomics."""

    NONE = 0
    SOME = 1
    MOST = 2  # and those can be done under the lock of atomic_lock.py


class Fault(enum.IntEnum):
    """The words in which a launch reports its first fault."""

    SITE = 0  # which of the kernel's checks failed; above SITE_BITS is any group's size
    DETAIL = 1  # the stray address; in a deadlock, the threads if programs are left to start, or 0
    PROGRAM = 2  # its number in grid order, x fastest


class Descriptor(enum.IntEnum):
    """What the pool knows of a kernel."""

    PROGRAM = 0  # the address of the kernel's function
    SCRATCH_BYTES = 1
    CYCLES = 2  # an estimate of one program's time, at least 1
    UNBOUNDED = 3  # 1 if the estimate may be far too low, or a program may wait for another
    PRINTER = 4  # the Python function that printing.py makes
    FASTEST_AXIS = 5  # the axis along which programs are run, and merged; 0 for grid order
    MOST_THREADS = 6  # the limit on the threads that stalls.py starts; 0 if no program can wait
    PATIENCE = 7  # nanoseconds before it starts threads while some programs are busy
    GRACE = 8  # nanoseconds for which all programs must be idle, to count as a deadlock
    LOOPS = 9  # 1 if the kernel's function takes several programs at once
    GROUP_SIZES = 10  # the sum of `Grouping.sizes`, which are powers of two
    GROUP_WORK = 11  # the least estimate of a launch's cycles at which its programs are merged
    MERGER = 12  # the Python function that compiles the code for a size, and fills in its words
    GROUP_SPARING = 13  # 1 if even the smallest size must leave groups enough for every core
    LAST_TIME = 14  # the nanoseconds of its last launch that looked tiny; the pool's own word
    ATOMICS = 15  # an `Atomics`
    # For each size, by its logarithm, the PROGRAM and the CYCLES for each program of the group.
    # They are 0 until a launch has needed that size.
    GROUPS = 16
    WORDS = GROUPS + 2 * MAX_GROUP_SIZE.bit_length()


class Thread(enum.IntEnum):
    """What a running program knows of its launch. The pool keeps more words after these."""

    GRID_X = 0
    GRID_Y = 1
    GRID_Z = 2
    SITE = 3
    DETAIL = 4
    PRINT = 5  # void (word *thread, int64 site, void *scratch, int32 x, int32 y, int32 z)
    LOCKS = 6  # the address of Pool.LOCKS
    POLL = 7  # int32 (word *thread, int32 waiting): whether to stop. `waiting` yields the core.
    WAIT = 8  # int32 (word *thread, int64 activity), with SITE set: an Outcome; DONE to go on
    INDEX = 9  # how many programs this call has finished
    KEPT = 10  # the kernel's own. It is 0 whenever scratch memory may not be as the kernel left it.
    WROTE = 11  # set by merged code: whether this group has made a write that may not be repeated
    DRY = 12  # whether to make every check, but no write


class Seat(enum.IntEnum):
    """The words that the pool has for each thread of a job, in two cache lines (see workers.py)."""

    MAIL = 0  # the job that is on offer; in seat 0, whether every thread has left the job
    LOCK = 1  # that the thread sleeps on while it waits for mail
    SLEEPS = 2
    STARTED = 3  # whether the seat has a worker
    BLOCK = 4  # the scratch memory
    NEXT = 8  # the counter of the seat's slice of the programs (see claims.py)
    ARRIVED = 9  # how many are done, of the seat's thread and its children
    WORDS = 16


class Pool(enum.IntEnum):
    """The words of the pool's record. loader.py sets CORES and those before OWNED."""

    THREADS = 0  # the most threads that a launch uses, the launching one included
    COUNTER = 1  # `torch.get_num_threads`, once PyTorch is imported
    FOLLOWS = 2  # whether a launch uses no more threads than that gives
    SURVEY = 3  # the Python function that sets these words, until PyTorch is imported
    MODULES = 4  # the size of `sys.modules` when that last ran
    OPENMP = 5  # the three functions of `linux.OpenMp`, or zeros
    OWNED = 8  # whether a launch has the seats
    BASE = 9  # from which the seats' counters will count in the next job
    SPARE_SCRATCH = 10  # the scratch memory of the last launching thread, kept for the next one
    TEAM_STRIKES = 11  # how many jobs in a row the OpenMP team has been late for
    TEAM_TIME = 12  # no job uses the team before this time
    CORES = 13  # of the machine, whatever the process may use
    USED_TEAM = 14  # whether any job has run on the OpenMP team
    SEATS = 16
    LOCKS = SEATS + Seat.WORDS * MAX_THREADS
    ATOMICS = LOCKS + ATOMICS_AFTER_LOCKS  # the words of atomic_lock.py
    WORDS = ATOMICS + 8


class Need(enum.Enum):
    """How much a kernel needs merging, which decides the launches that get it."""

    OPTIONAL = "in a large launch, if there are still groups enough for every core"
    LANES = "in any large launch, since a program alone leaves lanes empty"
    FORCED = "in any launch"


class Grouping(NamedTuple):
    """How a kernel's neighbouring programs may be merged. `options.Merge` explains the rest."""

    axis: int
    sizes: tuple[int, ...]  # A launch takes the largest that leaves few programs over.
    inner_axes: int
    repeatable: bool
    gathers: bool
    need: Need

    def merge(self, size: int) -> Merge:
        return Merge(self.axis, size, self.inner_axes, self.repeatable, self.gathers)


class Site(NamedTuple):
    """A fault site: an assertion, a wait, or an access through the PARAMs at `positions`."""

    kind: str  # "assert", "wait", "load", "store" or "atomic"
    positions: tuple[int, ...] = ()
    itemsize: int = 0  # of the accessed type, which a pointer cast may make differ from the PARAM's
    message: str = ""
    certain: bool = False  # only a program that is going to fault gets this far
    location: Location | None = None  # set only in a binary's table, since a FAULT node has its own


def first_words(params: Iterable[DType]) -> list[int]:
    """Return the word at which each PARAM starts in `arguments`, and then their total length."""
    return [0, *itertools.accumulate(3 if dtype.is_ptr() else 1 for dtype in params)]


def argument_format(params: Iterable[DType]) -> str:
    """Return the layout of `arguments`, as a format of the `struct` module."""
    codes = {"pointer": "QQQ", "float": "d", "signed": "q", "unsigned": "Q", "bool": "?7x"}
    return "".join(codes[dtype.kind] for dtype in params)


def field(record: Value, word: int) -> Value:
    """Emit the address of a record's word. `get` and `put` read and write that word."""
    return record.gep(int(word), "i64")


def get(record: Value, word: int, element: str = "i64") -> Value:
    return field(record, word).load(element, align=8)


def put(record: Value, word: int, value: Value | int) -> None:
    field(record, word).store(record.function.integer(0).like(value), align=8)
