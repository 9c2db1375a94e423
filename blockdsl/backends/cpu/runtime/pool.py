"""The thread pool that runs a grid's programs. It is native code, written here as LLVM IR.

The launching thread is a worker too. It publishes its job by opening the *gate*, a word that
workers watch, and starts on the programs. Idle workers see the gate open, join, and claim runs of
programs in grid order until none is left (guided self-scheduling). The launching thread then closes
the gate, and waits for the workers that joined. So a worker that wakes late costs nothing, and the
lowest unfinished program is always running, which lets a program wait for an earlier one.
passes/grid_order.py may choose another order, and stalls.py lets a program wait for a later one.

There is one gate. A launch that finds it in use runs alone, and takes it when it comes free.
Workers spin for a moment between jobs, then sleep. Threads, locks and memory come from CPython's C
API.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from blockdsl.backends.cpu.runtime import abi, stalls
from blockdsl.backends.cpu.runtime.abi import (
    Descriptor,
    Fault,
    Outcome,
    Pool,
    Status,
    Thread,
    field,
    get,
    put,
)
from blockdsl.backends.cpu.runtime.jobs import (
    Job,
    Runner,
    atomic_load,
    atomic_rmw,
    free,
    is_set,
    locked,
    pool_word,
    runner_record,
    start_thread,
)
from blockdsl.backends.llvm.builder import Function, Module, Value, Variable
from blockdsl.backends.llvm.machine import generic_object_code

_ALONE_CYCLES = 20_000  # Less work than this is done before another thread could help.
_RUN_CYCLES = 100_000  # the most work that is claimed at once
_SHARES_PER_THREAD = 4  # Runs shrink towards the end, so that the threads finish together.
_SPIN_NANOSECONDS = 100_000
_SIGNAL_NANOSECONDS = 50_000_000

# The gate's word counts the workers inside in its low bits, and the jobs so far in its high half.
_OPEN, _EPOCH = 1 << 31, 1 << 32


@functools.cache
def pool_code(triple: str) -> bytes:
    return generic_object_code(_source(triple), triple)


def _source(triple: str) -> str:
    """Return the pool's LLVM IR. It imports CPython's functions, `yield_core` and `read_clock`.

    The Python function `_name` writes the native function `name`, and its docstring describes that
    native function.
    """
    module = Module()
    module.lines.append(f"@pool = global [{Pool.WORDS:d} x i64] zeroinitializer, align 64")
    writers: list[tuple[Callable[[Function], None], str, list[str]]] = [
        (_launch, "i32", ["ptr", "ptr", "i64", "i64", "i64", "ptr"]),
        (_serve, "void", ["ptr", "ptr", "ptr"]),
        (_work, "void", ["ptr", "ptr", "ptr"]),
        (_stop_at, "void", ["ptr", "i64"]),
        (_watch, "void", ["ptr"]),
        (_poll, "i32", ["ptr", "i32"]),
        (_print, "void", ["ptr", "i64", "ptr", "i32", "i32", "i32"]),
        (_abandon, "void", ["ptr"]),
        (_share, "void", ["ptr"]),
        (_finish, "void", ["ptr"]),
        (_worker, "void", ["ptr"]),
        (_reserve, "ptr", ["ptr", "ptr"]),
        (_now, "i64", []),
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


def _launch(f: Function) -> None:
    """Run a grid, and return a `Status`. This is the C function that abi.py describes."""
    descriptor, arguments, *grid, fault = f.params
    null = f.zero("ptr")
    spare = atomic_rmw(pool_word(f, Pool.SPARE_SCRATCH), "xchg", null)
    block = f.call("reserve", "ptr", [spare, descriptor])
    with f.if_then(~is_set(block), likely=False):
        f.call("PyErr_NoMemory", "ptr", [])
        f.ret(f.integer(Status.RAISED, "i32"))

    plane, depth = ((grid[0] * grid[1]).convert("zext", "i128"), grid[2].convert("zext", "i128"))
    total = (plane * depth).intrinsic("umin", plane.like(1 << 62)).convert("trunc", "i64")
    cycles, unbounded = get(descriptor, Descriptor.CYCLES), get(descriptor, Descriptor.UNBOUNDED)
    modest = total.intrinsic("umin", total.like(_ALONE_CYCLES))
    tiny = (modest * cycles).compare("ult", _ALONE_CYCLES) & ~is_set(unbounded)
    run = f.integer(_RUN_CYCLES).binary("udiv", cycles)
    shares = tiny.select(f.integer(1), get(pool_word(f, Pool.THREADS), 0) * _SHARES_PER_THREAD)
    job = f.alloca(f"[{Job.WORDS:d} x i64], align 64")
    fields: dict[Job, Value | int] = {
        Job.DESCRIPTOR: descriptor,
        Job.ARGUMENTS: arguments,
        **dict(zip((Job.GRID_X, Job.GRID_Y, Job.GRID_Z), grid)),
        Job.TOTAL: total,
        Job.LIMIT: total,
        Job.RUN: run,
        Job.FAULT: fault,
        **dict.fromkeys((Job.LOCK, Job.RETURNED, Job.RAISED, Job.SHARED), 0),
        Job.SHARES: shares,
        Job.NEXT: 0,
    }
    for word, value in fields.items():
        put(job, word, value)
    thread = runner_record(f, job)

    with f.if_then(~tiny):
        put(thread, Runner.STATE, f.call("PyEval_SaveThread", "ptr", []))
        put(thread, Runner.DEADLINE, f.call("now", "i64", []) + _SIGNAL_NANOSECONDS)
        stalls.open_ballot(job)
        f.call("share", "void", [job])
    f.call("serve", "void", [job, thread, block])
    with f.if_then(~tiny):
        with f.if_then(is_set(get(job, Job.SHARED))):
            f.call("finish", "void", [thread])
        put(job, Job.SHARED, 1)
        stalls.await_helpers(job, thread)
        f.call("PyEval_RestoreThread", "void", [get(thread, Runner.STATE, "ptr")])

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


def _claim(job: Value) -> list[Value]:
    """Claim a run of programs, and return its start and end. Leave the function if none is left."""
    f, total = job.function, get(job, Job.TOTAL)
    taken = f.if_else_value(
        is_set(atomic_load(field(job, Job.RETURNED))),
        lambda: f.call("take_back", "i64", [job]),
        lambda: f.integer(-1),
        likely=False,
    )

    def fresh() -> list[Value]:
        left = total.intrinsic("usub.sat", atomic_load(field(job, Job.NEXT), "monotonic"))
        with f.if_then(left.compare("eq", 0)):
            f.ret()
        run = left.binary("udiv", get(job, Job.SHARES)).intrinsic("umin", get(job, Job.RUN))
        run = run.intrinsic("umax", run.like(1))
        first = atomic_rmw(field(job, Job.NEXT), "add", run)
        return [first, total.intrinsic("umin", first + run)]

    return f.if_else_values(taken.compare("eq", -1), fresh, lambda: [taken, taken + 1], likely=True)


def _work(f: Function) -> None:
    """Claim programs and run them, until none is left or the launch is stopped."""
    job, thread, block = f.params
    misalignment = block.convert("ptrtoint", "i64") & (abi.CACHE_LINE - 1)
    scratch = block.gep(f.integer(2 * abi.CACHE_LINE) - misalignment)
    descriptor = get(job, Job.DESCRIPTOR, "ptr")
    width, height = get(job, Job.GRID_X), get(job, Job.GRID_Y)
    swapped = is_set(get(descriptor, Descriptor.FASTEST_AXIS))
    sizes = [swapped.select(height, width), swapped.select(width, height)]
    watchful = is_set(get(thread, Runner.STATE))
    watches_each = watchful & is_set(get(descriptor, Descriptor.UNBOUNDED))
    program, arguments = get(descriptor, Descriptor.PROGRAM, "ptr"), get(job, Job.ARGUMENTS, "ptr")
    with f.infinite_loop():
        first, end = _claim(job)
        put(thread, Runner.END, end)
        position = f.variable(first)
        rows = first.binary("udiv", sizes[0])
        start = first.binary("urem", sizes[0]), rows.binary("urem", sizes[1])
        digits = [f.variable(digit) for digit in (*start, rows.binary("udiv", sizes[1]))]
        with f.infinite_loop() as break_if:
            break_if(position.get().compare("uge", get(thread, Runner.END)))
            position.set(position.get() + 1)
            fast, slow, z = (digit.get() for digit in digits)
            x, y = swapped.select(slow, fast), swapped.select(fast, slow)
            limit, plane = atomic_load(field(job, Job.LIMIT), "monotonic"), z * height * width
            number = plane + y * width + x
            # The least program number still to come.
            lowest_left = swapped.select(plane + x, number)
            with f.if_then(lowest_left.compare("uge", limit), likely=False):
                break_if(
                    is_set(atomic_load(field(job, Job.RETURNED)))
                )  # This thread may be in that list.
                f.ret()
            with f.if_then(number.compare("ult", limit), likely=True):
                put(thread, Runner.PROGRAM, number)
                args = [arguments, thread, scratch]
                args += [each.convert("trunc", "i32") for each in (x, y, z)]
                outcome = f.call(program, "i32", args)
                with f.if_then(outcome.compare("eq", Outcome.FAULT), likely=False):
                    f.call("stop_at", "void", [thread, number])
            _increment(digits, sizes)
            with f.if_then(watches_each, likely=False):
                f.call("watch", "void", [thread])
        with f.if_then(watchful & ~watches_each):
            f.call("watch", "void", [thread])


def _increment(digits: list[Variable], sizes: list[Value]) -> None:
    """Add 1 to a number whose digits, lowest first, stay below `sizes`."""
    digits[0].set(higher := digits[0].get() + 1)
    if sizes:
        with higher.function.if_then(higher.compare("eq", sizes[0])):
            digits[0].set(higher.like(0))
            _increment(digits[1:], sizes[1:])


def _stop_at(f: Function) -> None:
    """Record a program's fault, unless an earlier one has. Earlier programs still run."""
    thread, program = f.params
    job = get(thread, Runner.JOB, "ptr")
    with (
        locked(job),
        f.if_then(program.compare("ult", atomic_rmw(field(job, Job.LIMIT), "umin", program))),
    ):
        fault = get(job, Job.FAULT, "ptr")
        put(fault, Fault.SITE, get(thread, Thread.SITE))
        put(fault, Fault.DETAIL, get(thread, Thread.DETAIL))
        put(fault, Fault.PROGRAM, program)
    f.ret()


def _watch(f: Function) -> None:
    """Do the launching thread's periodic work: run signal handlers, and try to take the gate."""
    (thread,) = f.params
    job, now = get(thread, Runner.JOB, "ptr"), f.call("now", "i64", [])
    with f.if_then(now.compare("slt", get(thread, Runner.DEADLINE)) | is_set(get(job, Job.RAISED))):
        f.ret()
    f.call("PyEval_RestoreThread", "void", [get(thread, Runner.STATE, "ptr")])
    with f.if_then(is_set(f.call("PyErr_CheckSignals", "i32", []))):
        f.call("abandon", "void", [job])
    put(thread, Runner.STATE, f.call("PyEval_SaveThread", "ptr", []))
    put(thread, Runner.DEADLINE, f.call("now", "i64", []) + _SIGNAL_NANOSECONDS)
    f.call("share", "void", [job])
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
    with f.if_then(is_set(f.call("PyErr_Occurred", "ptr", []))):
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
    needed = is_set(waiting).select(get(job, Job.TOTAL), get(thread, Runner.PROGRAM) + 1)
    f.ret(atomic_load(field(job, Job.LIMIT)).compare("ult", needed).convert("zext", "i32"))


def _held_lock(f: Function, word: Value) -> Value:
    """Return the lock at `word`, first making and taking it if need be, or null on failure."""
    with f.if_then(~is_set(get(word, 0))):
        lock = f.call("PyThread_allocate_lock", "ptr", [])
        with f.if_then(is_set(lock)):
            f.call("PyThread_acquire_lock", "i32", [lock, f.integer(1, "i32")])
            put(word, 0, lock)
    return get(word, 0, "ptr")


def _wake(f: Function, lock: Value) -> None:
    """Wake the thread that sleeps on a lock, if the word after `lock` says that one does."""
    sleeps = field(lock, 1)
    with f.if_then(is_set(atomic_load(sleeps))), f.if_then(is_set(atomic_rmw(sleeps, "xchg", 0))):
        f.call("PyThread_release_lock", "void", [get(lock, 0, "ptr")])


def _share(f: Function) -> None:
    """Open the gate on a job, if it is free, and start or wake as many workers as can help."""
    (job,) = f.params
    threads = get(pool_word(f, Pool.THREADS), 0)
    wanted = threads.intrinsic("umin", get(job, Job.TOTAL)) - 1
    with f.if_then(wanted.compare("eq", 0) | is_set(get(job, Job.SHARED))):
        f.ret()
    with f.if_then(is_set(atomic_rmw(pool_word(f, Pool.OWNED), "xchg", 1))):
        f.ret()
    put(job, Job.SHARED, 1)
    put(pool_word(f, Pool.JOB), 0, job)
    atomic_rmw(pool_word(f, Pool.GATE), "add", _EPOCH + _OPEN)
    started = pool_word(f, Pool.STARTED)
    with (
        f.if_then(is_set(_held_lock(f, pool_word(f, Pool.FINISHED)))),
        f.for_range(wanted) as number,
    ):
        record = pool_word(f, Pool.WORKERS).gep(number * abi.CACHE_LINE)
        _wake(f, record)
        with (
            f.if_then(number.compare("eq", get(started, 0))),
            f.if_then(is_set(_held_lock(f, record))),
        ):
            # Where no thread can start, fewer do the work.
            put(started, 0, number + start_thread("worker", record).convert("zext", "i64"))
    f.ret()


def _spin_until(f: Function, ready: Callable[[], Value], sleep: Callable[[], None]) -> None:
    """Wait until `ready`: at first by spinning, and then by calls of `sleep`."""
    with f.if_then(~ready()):
        deadline = f.call("now", "i64", []) + _SPIN_NANOSECONDS
        with f.infinite_loop() as break_if:
            f.call("relax", "void", [])
            break_if(ready())
            with f.if_then(f.call("now", "i64", []).compare("sgt", deadline)):
                sleep()


def _finish(f: Function) -> None:
    """Close the gate, and wait for the workers inside."""
    (thread,) = f.params
    gate = pool_word(f, Pool.GATE)
    atomic_rmw(gate, "sub", _OPEN)

    def empty() -> Value:
        return (atomic_load(gate) & (_OPEN - 1)).compare("eq", 0)

    def sleep() -> None:
        _sleep(f, pool_word(f, Pool.FINISHED), empty, _SIGNAL_NANOSECONDS // 1000)
        f.call("watch", "void", [thread])

    _spin_until(f, empty, sleep)
    atomic_rmw(pool_word(f, Pool.OWNED), "xchg", 0)
    f.ret()


def _sleep(f: Function, lock: Value, ready: Callable[[], Value], microseconds: int) -> None:
    """Sleep until a `_wake`, unless `ready`.

    Whichever thread clears the sleeping flag decides whether a release of the lock is coming.
    """
    held, sleeps, no = get(lock, 0, "ptr"), field(lock, 1), f.integer(0, "i32")
    atomic_rmw(sleeps, "xchg", 1)
    woken = f.variable(no)
    with f.if_then(~ready()):
        woken.set(f.call("PyThread_acquire_lock_timed", "i32", [held, f.integer(microseconds), no]))
    with f.if_then(woken.get().compare("ne", 1)), f.if_then(~is_set(atomic_rmw(sleeps, "xchg", 0))):
        f.call("PyThread_acquire_lock", "i32", [held, f.integer(1, "i32")])


def _worker(f: Function) -> None:
    """Run a worker thread for ever: wait for a job that it has not served, join, work and leave."""
    (record,) = f.params
    gate, null = pool_word(f, Pool.GATE), f.zero("ptr")
    block, served, seen = f.variable(null), f.variable(f.integer(-1)), f.variable(f.integer(0))

    def has_news() -> Value:
        seen.set(state := atomic_load(gate))
        return is_set(state & _OPEN) & (state >> 32).compare("ne", served.get())

    with f.infinite_loop():
        _spin_until(f, has_news, lambda: _sleep(f, record, has_news, -1))
        state = seen.get()
        swap = f.emit("{i64, i1}", 1, f"cmpxchg {gate}, {state}, {state + 1} seq_cst seq_cst")
        with f.if_then(f.emit("i1", 1, f"extractvalue {swap}, 1")):
            served.set(state >> 32)
            job = get(pool_word(f, Pool.JOB), 0, "ptr")
            block.set(f.call("reserve", "ptr", [block.get(), get(job, Job.DESCRIPTOR, "ptr")]))
            with f.if_then(is_set(block.get())):
                f.call("serve", "void", [job, runner_record(f, job), block.get()])
            with f.if_then((atomic_rmw(gate, "sub", 1) & (_EPOCH - 1)).compare("eq", 1)):
                _wake(f, pool_word(f, Pool.FINISHED))
