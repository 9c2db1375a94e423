"""The thread pool that runs a grid's programs. It is native code, written here as LLVM IR.

This file has the launch itself, and the calls by which a program reaches the pool. The launching
thread works too. workers.py brings in the other threads, claims.py shares out the programs, and
stalls.py lets a program wait for a later one. Threads, locks and memory come from CPython's C API.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from blockdsl.backends.cpu.runtime import abi, atomic_lock, claims, stalls, workers
from blockdsl.backends.cpu.runtime.abi import Descriptor, Pool, Status, field, get, put
from blockdsl.backends.cpu.runtime.jobs import (
    SIGNAL_NANOSECONDS,
    Job,
    Runner,
    atomic_load,
    atomic_rmw,
    descriptor_word,
    free,
    group_words,
    is_set,
    pool_word,
    runner_record,
)
from blockdsl.backends.llvm.builder import Function, Module, Value
from blockdsl.backends.llvm.machine import generic_object_code

_ALONE_CYCLES = 20_000  # Less work than this is done before another thread could help.
_ALONE_NANOSECONDS = 4_000
_TEAM_NANOSECONDS = 50_000  # A shorter launch cannot afford to wait for a team's slowest thread.
_THREAD_CYCLES = 5_000  # the least work for which a worker is woken
# What is left over of a row runs singly. Where that is much slower, any size of group but the
# smallest must fit in a row so many times.
_GROUPS_IN_A_ROW = 32
_GROUPS_FOR_A_CORE = 4
_COUNTED_PROGRAMS = 1 << 22  # More add nothing to an estimate of work, which must not overflow.


@functools.cache
def pool_code(triple: str) -> bytes:
    return generic_object_code(pool_source(triple), triple)


def pool_source(triple: str) -> str:
    """Return the pool's LLVM IR. It imports CPython's functions, `yield_core` and `read_clock`.

    The Python function `_name` writes the native function `name`, and its docstring describes that
    native function.
    """
    module = Module()
    module.lines.append(f"@pool = global [{Pool.WORDS:d} x i64] zeroinitializer, align 128")
    writers: list[tuple[Callable[[Function], None], str, list[str]]] = [
        (_launch, "i32", ["ptr", "ptr", "i64", "i64", "i64", "ptr"]),
        (_serve, "void", ["ptr", "ptr", "ptr"]),
        (_watch, "void", ["ptr"]),
        (_poll, "i32", ["ptr", "i32"]),
        (_print, "void", ["ptr", "i64", "ptr", "i32", "i32", "i32"]),
        (_abandon, "void", ["ptr"]),
        (_reserve, "ptr", ["ptr", "ptr"]),
        (_now, "i64", []),
        *claims.FUNCTIONS,
        *workers.FUNCTIONS,
        *stalls.FUNCTIONS,
    ]
    for write, result, params in writers:
        write(module.define(write.__name__[1:], result, params, attributes="nounwind"))
    f = module.define("relax", "void", [], "internal")
    if triple.startswith("x86"):
        f.call("llvm.x86.sse2.pause", "void", [])
    f.ret()
    return str(module)


def _now(f: Function) -> None:
    """Return the time in nanoseconds. CPython's clock returns it, or from 3.13 on stores it."""
    stored = f.variable(f.integer(0))
    returned = f.call("read_clock", "i64", [stored.slot])
    f.ret(is_set(stored.get()).select(stored.get(), returned))


def _reserve(f: Function) -> None:
    """Return a block of memory with room for a kernel's scratch, or null if memory has run out.

    The block is `old` if that is large enough. It starts with its size, and a few words that are
    free.
    """
    old, descriptor = f.params
    size = get(descriptor, Descriptor.SCRATCH_BYTES) + 2 * abi.CACHE_LINE
    with f.if_then(is_set(old)), f.if_then(get(old, 0).compare("uge", size)):
        f.ret(old)
    free(old)
    block = f.call("PyMem_RawMalloc", "ptr", [size])
    with f.if_then(is_set(block)):
        put(block, 0, size)
    f.ret(block)


def _or_raise(result: Value) -> Value:
    """Return the result of a call into Python. If that has raised, so does the launch."""
    f = result.function
    with f.if_then(~is_set(result), likely=False):
        f.ret(f.integer(Status.RAISED, "i32"))
    return result


def _call_python(function: Value) -> Value:
    return _or_raise(function.function.call("PyObject_CallNoArgs", "ptr", [function]))


def _highest_bit(number: Value) -> Value:
    f = number.function
    return f.integer(1 << 63) >> f.call("llvm.ctlz.i64", "i64", [number, f.integer(1, "i1")])


def _work_of(job: Value, cycles: Value) -> Value:
    total = get(job, Job.TOTAL)
    return total.intrinsic("umin", total.like(_COUNTED_PROGRAMS)) * cycles


def _choose_groups(job: Value) -> Value:
    """Decide whether a job's programs are merged, and return the estimate of one's cycles."""
    f, cycles = job.function, job.function.variable(descriptor_word(job, Descriptor.CYCLES))
    put(job, Job.AXIS, axis := descriptor_word(job, Descriptor.FASTEST_AXIS))
    put(job, Job.GROUP, 1)
    sizes = descriptor_word(job, Descriptor.GROUP_SIZES)
    pays = _work_of(job, cycles.get()).compare("uge", descriptor_word(job, Descriptor.GROUP_WORK))
    with f.if_then(is_set(sizes) & pays):
        width = get(job.gep(axis, "i64"), Job.GRID_X)
        cores = get(pool_word(f, Pool.CORES), 0)
        affordable = get(job, Job.TOTAL).binary("udiv", cores * _GROUPS_FOR_A_CORE)
        is_sparing = is_set(descriptor_word(job, Descriptor.GROUP_SPARING))
        in_a_row = is_sparing.select(f.integer(1), _GROUPS_IN_A_ROW)
        most = width.binary("udiv", in_a_row).intrinsic("umin", affordable)
        smallest = sizes & (sizes.like(0) - sizes)
        size = _highest_bit(smallest | (sizes & (_highest_bit(most | 1) * 2 - 1)))
        words = group_words(job, size)
        with f.if_then(
            size.compare("ule", width) & (size.compare("ule", affordable) | ~is_sparing)
        ):
            with f.if_then(~is_set(get(words, 0)), likely=False):
                merger = get(get(job, Job.DESCRIPTOR, "ptr"), Descriptor.MERGER, "ptr")
                number = f.call("PyLong_FromSsize_t", "ptr", [size])
                answer = f.call("PyObject_CallOneArg", "ptr", [merger, _or_raise(number)])
                f.call("Py_DecRef", "void", [number])
                f.call("Py_DecRef", "void", [_or_raise(answer)])
            put(job, Job.GROUP, size)
            cycles.set(get(words, 1))
    return cycles.get()


def _count_threads(job: Value) -> Value:
    """Return how many threads a job may have, and note whether they are an OpenMP team."""
    f = job.function
    with f.if_then(is_set(survey := get(pool_word(f, Pool.SURVEY), 0, "ptr"))):
        modules = f.call("PyDict_Size", "i64", [f.call("PyImport_GetModuleDict", "ptr", [])])
        with f.if_then(modules.compare("ne", get(pool_word(f, Pool.MODULES), 0)), likely=False):
            f.call("Py_DecRef", "void", [_call_python(survey)])
    threads = f.variable(most := get(pool_word(f, Pool.THREADS), 0))
    counter = get(pool_word(f, Pool.COUNTER), 0, "ptr")
    with f.if_then(is_set(counter) & most.compare("ugt", 1)):
        theirs = f.call("PyLong_AsSsize_t", "i64", [answer := _call_python(counter)])
        f.call("Py_DecRef", "void", [answer])
        with f.if_then(theirs.compare("eq", -1)), f.if_then(is_set(_error(f))):
            f.ret(f.integer(Status.RAISED, "i32"))
        with f.if_then(is_set(get(pool_word(f, Pool.FOLLOWS), 0)) & theirs.compare("sgt", 0)):
            threads.set(most.intrinsic("umin", theirs))
        # A team of another size would make the runtime end or start threads at every launch.
        has_team = is_set(get(pool_word(f, Pool.OPENMP), 0)) & theirs.compare("eq", threads.get())
        put(job, Job.TEAM, has_team.select(theirs, 0))
    return threads.get()


def _error(f: Function) -> Value:
    return f.call("PyErr_Occurred", "ptr", [])


def _launch(f: Function) -> None:
    """Run a grid, and return a `Status`. This is the C function that abi.py describes."""
    descriptor, arguments, *grid, fault = f.params
    plane, depth = ((grid[0] * grid[1]).convert("zext", "i128"), grid[2].convert("zext", "i128"))
    total = (plane * depth).intrinsic("umin", plane.like(1 << 62)).convert("trunc", "i64")
    job = f.alloca(f"[{Job.WORDS:d} x i64], align 64")
    fields: dict[Job, Value | int] = {
        Job.DESCRIPTOR: descriptor,
        Job.ARGUMENTS: arguments,
        **dict(zip((Job.GRID_X, Job.GRID_Y, Job.GRID_Z), grid)),
        Job.TOTAL: total,
        Job.LIMIT: total,
        Job.FAULT: fault,
        Job.THREADS: 1,
        **dict.fromkeys((Job.LOCK, Job.RETURNED, Job.RAISED, Job.SHARED, Job.TEAM), 0),
    }
    for word, value in fields.items():
        put(job, word, value)
    work = _work_of(job, cycles := _choose_groups(job))
    is_bounded = ~is_set(get(descriptor, Descriptor.UNBOUNDED))
    looks_tiny = work.compare("ult", _ALONE_CYCLES)
    tiny = looks_tiny & is_bounded
    with f.if_then(~tiny & total.compare("ugt", get(job, Job.GROUP))):
        groups = (total - 1).binary("udiv", get(job, Job.GROUP)) + 1
        threads = atomic_lock.useful_threads(job, _count_threads(job).intrinsic("umin", groups))
        worthwhile = threads.intrinsic("umin", work.binary("udiv", _THREAD_CYCLES))
        are_asleep = is_bounded & ~is_set(get(job, Job.TEAM))
        put(job, Job.THREADS, are_asleep.select(worthwhile, threads))
    claims.open_claims(job, cycles, get(job, Job.THREADS))

    spare = atomic_rmw(pool_word(f, Pool.SPARE_SCRATCH), "xchg", f.zero("ptr"))
    block = f.call("reserve", "ptr", [spare, descriptor])
    with f.if_then(~is_set(block), likely=False):
        f.call("PyErr_NoMemory", "ptr", [])
        f.ret(f.integer(Status.RAISED, "i32"))
    thread = runner_record(f, job, 0)

    def alone() -> None:
        f.call("work", "void", [job, thread, block])

    def without_the_gil() -> None:
        put(thread, Runner.BLOCK, block)
        put(thread, Runner.STATE, f.call("PyEval_SaveThread", "ptr", []))
        put(job, Job.MOMENT, now := f.call("now", "i64", []))
        put(thread, Runner.DEADLINE, now + SIGNAL_NANOSECONDS)
        stalls.open_ballot(job)
        # The estimate says little about a kernel with loops, so its last such launch is the guide.
        last_time = field(descriptor, Descriptor.LAST_TIME)
        is_unsure = looks_tiny & get(job, Job.THREADS).compare("ugt", 1) & ~stalls.may_stall(job)
        last = atomic_load(last_time, "monotonic")
        at_once = ~is_unsure | (last - 1).compare("uge", _ALONE_NANOSECONDS)
        is_long = ~looks_tiny | last.compare("ugt", _TEAM_NANOSECONDS)
        workers.work_with_others(job, thread, at_once, is_set(get(job, Job.TEAM)) & is_long)
        with f.if_then(is_unsure):
            taken = f.call("now", "i64", []) - now
            f.emit_void(f"store atomic {taken}, {last_time} monotonic, align 8")
        stalls.await_helpers(job, thread)
        f.call("PyEval_RestoreThread", "void", [get(thread, Runner.STATE, "ptr")])

    with atomic_lock.counted(job):
        f.if_else(tiny, alone, without_the_gil)
    free(atomic_rmw(pool_word(f, Pool.SPARE_SCRATCH), "xchg", block))
    with f.if_then(is_set(get(job, Job.RAISED)), likely=False):
        f.call("PyErr_Restore", "void", [get(job, Job.EXCEPTION + n, "ptr") for n in range(3)])
        f.ret(f.integer(Status.RAISED, "i32"))
    f.ret(get(job, Job.LIMIT).compare("ult", total).convert("zext", "i32"))


def _serve(f: Function) -> None:
    """Do a thread's part of a job."""
    with f.if_then(stalls.may_stall(f.params[0]), likely=False):
        f.call("attend", "void", [*f.params, f.integer(1)])
        f.ret()
    f.call("work", "void", f.params)
    f.ret()


def _watch(f: Function) -> None:
    """Do the launching thread's periodic work: try to get the workers, and run signal handlers."""
    (thread,) = f.params
    job, now = get(thread, Runner.JOB, "ptr"), f.call("now", "i64", [])
    with f.if_then((now - get(job, Job.MOMENT)).compare("sgt", _ALONE_NANOSECONDS)):
        f.call("share", "void", [job])
    with f.if_then(now.compare("slt", get(thread, Runner.DEADLINE)) | is_set(get(job, Job.RAISED))):
        f.ret()
    f.call("PyEval_RestoreThread", "void", [get(thread, Runner.STATE, "ptr")])
    with f.if_then(is_set(f.call("PyErr_CheckSignals", "i32", []))):
        f.call("abandon", "void", [job])
    put(thread, Runner.STATE, f.call("PyEval_SaveThread", "ptr", []))
    put(thread, Runner.DEADLINE, f.call("now", "i64", []) + SIGNAL_NANOSECONDS)
    f.ret()


def _abandon(f: Function) -> None:
    """Stop a launch, and hand this thread's Python exception to it. The GIL is held."""
    (job,) = f.params
    with f.if_then(is_set(atomic_rmw(field(job, Job.RAISED), "xchg", 1))):
        f.call("PyErr_Clear", "void", [])  # the first exception is the one reported
        f.ret()
    f.call("PyErr_Fetch", "void", [field(job, Job.EXCEPTION + n) for n in range(3)])
    atomic_rmw(field(job, Job.LIMIT), "xchg", 0)
    f.ret()


def _print(f: Function) -> None:
    """Call the kernel's printer. A ctypes callback would swallow its exceptions, and Ctrl-C."""
    thread, site, scratch, *program = f.params
    job = get(thread, Runner.JOB, "ptr")
    with f.if_then(is_set(atomic_load(field(job, Job.RAISED)))):
        f.ret()
    values = [site, scratch, *(each.convert("zext", "i64") for each in program)]
    words = f.alloca(f"[{len(values)} x i64]")
    for word, value in enumerate(values):
        put(words, word, value)
    printer = get(get(job, Job.DESCRIPTOR, "ptr"), Descriptor.PRINTER, "ptr")
    state = f.call("PyGILState_Ensure", "i32", [])
    packed = f.call("PyBytes_FromStringAndSize", "ptr", [words, f.integer(8 * len(values))])
    with f.if_then(is_set(packed)):
        f.call("Py_DecRef", "void", [f.call("PyObject_CallOneArg", "ptr", [printer, packed])])
        f.call("Py_DecRef", "void", [packed])
    with f.if_then(is_set(_error(f))):
        f.call("abandon", "void", [job])
    f.call("PyGILState_Release", "void", [state])
    f.ret()


def _poll(f: Function) -> None:
    """Return whether the calling program must stop. This is `abi.Thread.POLL`.

    A program that comes before a fault goes on, since it may have an earlier fault to report. A
    waiting program stops, since it may wait for a lock that the faulted program holds.
    """
    thread, waiting = f.params
    with f.if_then(is_set(get(thread, Runner.STATE))):
        f.call("watch", "void", [thread])
    with f.if_then(is_set(waiting)):
        f.call("yield_core", "i32", [])
    job = get(thread, Runner.JOB, "ptr")
    limit = atomic_load(field(job, Job.LIMIT))
    with f.if_then(limit.compare("eq", get(job, Job.TOTAL)), likely=True):
        f.ret(f.integer(0, "i32"))
    is_after = limit.compare("ule", f.call("number", "i64", [thread]))
    f.ret((is_set(waiting) | is_after).convert("zext", "i32"))
