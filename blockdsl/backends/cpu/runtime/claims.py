"""How the threads of a job claim its programs, and call the kernel on them.

A program's *position* is its place in the order in which programs are run: grid order, unless
another axis goes fastest. Each thread has a *slice* of the positions, and claims runs from its
front. The runs shrink as the slice does (guided self-scheduling). A thread whose slice is used up
claims from the next one that is not (work stealing). So a thread works through neighbouring
programs, and has a counter to itself until the end is near.

A job whose programs may wait has one slice for all its threads. Its lowest unfinished program is
then always running, which lets a program wait for an earlier one.
"""

from __future__ import annotations

from typing import NamedTuple

from blockdsl.backends.cpu.runtime import abi
from blockdsl.backends.cpu.runtime.abi import (
    Descriptor,
    Fault,
    Outcome,
    Pool,
    Seat,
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
    descriptor_word,
    group_words,
    is_set,
    locked,
    log2,
    pool_word,
    seat,
)
from blockdsl.backends.llvm.builder import Function, Value, Variable

_RUN_CYCLES = 100_000  # the most work that is claimed at once
_SHORTEST_RUN_CYCLES = 5_000  # Less work than this is not worth a claim.
_SHARES_PER_THREAD = 4  # A run is at most this fraction of what its thread has left.
_HIGHEST_BASE = 1 << 62


def open_claims(job: Value, cycles: Value, threads: Value) -> None:
    """Give a new job one slice. `cycles` is the estimate of a program's time."""
    f, group = job.function, get(job, Job.GROUP)
    longest = f.integer(_RUN_CYCLES).binary("udiv", cycles)
    least = f.integer(_SHORTEST_RUN_CYCLES).binary("udiv", cycles)
    least = is_set(descriptor_word(job, Descriptor.UNBOUNDED)).select(f.integer(0), least)
    put(job, Job.RUN, longest.intrinsic("umax", group))
    put(job, Job.LEAST_RUN, least.intrinsic("umax", group))
    put(job, Job.SHARES, threads.compare("eq", 1).select(threads, threads * _SHARES_PER_THREAD))
    put(job, Job.LENGTH, get(job, Job.TOTAL))
    for word in (Job.SLICES, Job.START, Job.BASE, Job.NEXT):
        put(job, word, 0)


def cut_slices(job: Value) -> None:
    """Divide the unclaimed programs among the threads of a job that has just taken the pool.

    The seats' counters are not cleared, which would take a store for each thread. They count from
    the job's base instead, which is above any count of an earlier job.
    """
    f, threads, total = job.function, get(job, Job.THREADS), get(job, Job.TOTAL)
    next_base = pool_word(f, Pool.BASE)
    with f.if_then(get(next_base, 0).compare("uge", _HIGHEST_BASE), likely=False):
        put(next_base, 0, 0)
        with f.for_range(abi.MAX_THREADS) as number:
            put(seat(number), Seat.NEXT, 0)
    start = get(job, Job.NEXT).intrinsic("umin", total)
    length = (total - start + threads - 1).binary("udiv", threads)
    put(job, Job.SLICES, threads)
    put(job, Job.START, start)
    put(job, Job.LENGTH, length)
    put(job, Job.SHARES, _SHARES_PER_THREAD)
    put(job, Job.BASE, base := get(next_base, 0))
    put(next_base, 0, base + length + threads * get(job, Job.RUN))  # Each thread may overshoot.


def _claim(job: Value, thread: Value, emptied: Variable, horizon: Value) -> list[Value]:
    """Claim a run below `horizon`, and return its start and end, or else leave the function.

    `emptied` counts the slices, from the thread's own on, that have nothing more for it.
    """
    f = job.function
    taken = f.if_else_value(
        is_set(atomic_load(field(job, Job.RETURNED))),
        lambda: f.call("take_back", "i64", [job]),
        lambda: f.integer(-1),
        likely=False,
    )
    first, end = f.variable(taken), f.variable(taken + 1)
    with f.if_then(taken.compare("eq", -1), likely=True), f.infinite_loop() as break_if:
        is_cut = is_set(get(job, Job.SLICES))
        slices = is_cut.select(get(job, Job.SLICES), 1)
        with f.if_then(emptied.get().compare("eq", slices)):
            f.ret()
        number = get(thread, Runner.SEAT) + emptied.get()
        number = is_cut.select(number.intrinsic("umin", number - slices), 0)  # modulo `slices`
        counter = is_cut.select(field(seat(number), Seat.NEXT), field(job, Job.NEXT))
        base, length = get(job, Job.BASE), get(job, Job.LENGTH)
        start = get(job, Job.START) + number * length
        stop = (start + length).intrinsic("umin", get(job, Job.TOTAL))
        seen = atomic_load(counter, "monotonic")
        unclaimed = start + seen.intrinsic("usub.sat", base)
        with f.if_then(unclaimed.compare("ult", stop.intrinsic("umin", horizon))):
            with f.if_then(seen.compare("ult", base)):
                atomic_rmw(counter, "umax", base)
            run = (stop - unclaimed).binary("udiv", get(job, Job.SHARES))
            run = run.intrinsic("umax", get(job, Job.LEAST_RUN))
            run = run.intrinsic("umin", get(job, Job.RUN))
            first.set(start + atomic_rmw(counter, "add", run) - base)
            end.set((first.get() + run).intrinsic("umin", stop))
            break_if(first.get().compare("ult", stop))
        emptied.set(emptied.get() + 1)
    return [first.get(), end.get()]


class _Program(NamedTuple):
    """A program of a job. `ids` has the fastest axis first, and the other two in their order."""

    ids: list[Value]
    grid_ids: list[Value]  # x, y and z
    number: Value  # in grid order
    lowest_later: Value  # No program at a later position has a number below this.


def _width(job: Value) -> Value:
    """Return the size of the grid's fastest axis."""
    return get(job.gep(get(job, Job.AXIS), "i64"), Job.GRID_X)


def _program_at(job: Value, position: Value) -> _Program:
    width, height = get(job, Job.GRID_X), get(job, Job.GRID_Y)
    is_x, is_y, is_z = (get(job, Job.AXIS).compare("eq", axis) for axis in range(3))
    rows, middle_size = position.binary("udiv", _width(job)), is_x.select(height, width)
    fast = position - rows * _width(job)
    middle, slow = rows.binary("urem", middle_size), rows.binary("udiv", middle_size)
    x, z = is_x.select(fast, middle), is_z.select(fast, slow)
    y = is_y.select(fast, is_x.select(middle, slow))
    number = (z * height + y) * width + x
    lowest_later = number - is_x.select(fast.like(0), fast * is_y.select(width, width * height))
    return _Program([fast, middle, slow], [x, y, z], number, lowest_later)


def _number(f: Function) -> None:
    """Return the number in grid order of the program that a thread is running."""
    (thread,) = f.params
    position = get(thread, Runner.POSITION) + get(thread, Thread.INDEX) * get(thread, Runner.STEP)
    f.ret(_program_at(get(thread, Runner.JOB, "ptr"), position).number)


def _grouped_width(job: Value) -> Value:
    """Return how many programs at the start of each row are in whole groups."""
    group = get(job, Job.GROUP)
    return group.compare("eq", 1).select(group.like(0), _width(job) & (group.like(0) - group))


def _aligned(job: Value, position: Value) -> Value:
    """Round a position up to the start of a group: a run has the groups that start in it."""
    group = get(job, Job.GROUP)

    def rounded() -> Value:
        place = position.binary("urem", _width(job))
        gap = (place.like(0) - place) & (group - 1)
        return position + place.compare("ult", _grouped_width(job)).select(gap, 0)

    return job.function.if_else_value(group.compare("eq", 1), lambda: position, rounded)


def _work(f: Function) -> None:
    """Claim programs and run them, until none is left or the launch is stopped."""
    job, thread, block = f.params
    misalignment = block.convert("ptrtoint", "i64") & (abi.CACHE_LINE - 1)
    put(thread, Runner.SCRATCH, block.gep(f.integer(2 * abi.CACHE_LINE) - misalignment))
    total, group = get(job, Job.TOTAL), get(job, Job.GROUP)
    emptied, horizon = f.variable(f.integer(0)), f.variable(total)
    with f.infinite_loop():
        first, end = (_aligned(job, x) for x in _claim(job, thread, emptied, horizon.get()))
        put(thread, Runner.END, end)
        position = f.variable(first)
        with f.infinite_loop() as break_if:
            here = position.get()
            break_if(here.compare("uge", get(thread, Runner.END)))
            program = _program_at(job, here)
            limit = atomic_load(field(job, Job.LIMIT), "monotonic")
            with f.if_then(program.lowest_later.compare("uge", limit), likely=False):
                horizon.set(here.intrinsic("umin", horizon.get()))
                break_if(f.integer(1, "i1"))
            left, rest_of_row = get(thread, Runner.END) - here, _width(job) - program.ids[0]
            groupable = _grouped_width(job).intrinsic("usub.sat", program.ids[0])
            is_healthy = limit.compare("eq", total)
            in_groups = is_healthy & is_set(groupable)
            loops = is_healthy & is_set(descriptor_word(job, Descriptor.LOOPS))
            singles = group.compare("eq", 1).select(left, left.intrinsic("umin", rest_of_row))
            count = in_groups.select(left.intrinsic("umin", groupable), loops.select(singles, 1))
            args = [thread, here, count, in_groups.select(group, 1)]
            done = f.variable(rest_of_row)  # Along a row, the numbers only grow.
            with f.if_then(program.number.compare("ult", limit), likely=True):
                done.set(f.call("run", "i64", args))
            position.set(here + done.get())
        with f.if_then(is_set(get(thread, Runner.STATE))):
            f.call("watch", "void", [thread])


def _call(f: Function) -> None:
    """Call the kernel on `count` programs or groups of `step`, and return its `Outcome`."""
    thread, position, count, step = f.params
    job, is_single = get(thread, Runner.JOB, "ptr"), step.compare("eq", 1)
    with f.if_then(step.compare("ne", get(thread, Runner.STEP))):
        put(thread, Thread.KEPT, 0)  # The other function has used the scratch memory.
    put(thread, Runner.POSITION, position)
    put(thread, Runner.STEP, step)
    put(thread, Thread.INDEX, 0)
    program, shift = _program_at(job, position), log2(step)
    group_ids = [program.ids[0] >> shift, *program.ids[1:]]
    numbers = [*map(is_single.select, program.grid_ids, group_ids), count >> shift]
    single = field(get(job, Job.DESCRIPTOR, "ptr"), Descriptor.PROGRAM)
    kernel = get(is_single.select(single, group_words(job, step)), 0, "ptr")
    args = [get(job, Job.ARGUMENTS, "ptr"), thread, get(thread, Runner.SCRATCH, "ptr")]
    outcome = f.call(kernel, "i32", [*args, *(x.convert("trunc", "i32") for x in numbers)])
    with f.if_then(outcome.compare("ne", Outcome.DONE), likely=False):
        put(thread, Thread.KEPT, 0)  # What it keeps may be half written.
    f.ret(outcome)


def _run(f: Function) -> None:
    """Run `count` programs in groups of `step`. Return how many have run, faulted or stopped."""
    thread, position, count, step = f.params
    outcome = f.call("call", "i32", f.params)
    with f.if_then(outcome.compare("eq", Outcome.DONE), likely=True):
        f.ret(count)
    before = get(thread, Thread.INDEX) * step
    with f.if_then(outcome.compare("eq", Outcome.FAULT)):
        f.if_else(
            step.compare("eq", 1),
            lambda: _record_fault(thread),
            lambda: _replay(thread, position + before, step),
        )
    f.ret(before + step)


def _replay(thread: Value, first: Value, size: Value) -> None:
    """Run a group's programs again one by one, to find the first that faults and where it does.

    If the group has made a write that may not be repeated, the replay makes none.
    """
    f, one = thread.function, thread.function.integer(1)
    put(thread, Thread.DRY, wrote := get(thread, Thread.WROTE))
    put(thread, Thread.SITE, get(thread, Thread.SITE) | (size << abi.SITE_BITS))
    done, outcome = f.variable(f.integer(0)), f.variable(f.integer(Outcome.DONE, "i32"))
    with f.infinite_loop() as break_if:
        outcome.set(f.call("call", "i32", [thread, first + done.get(), one, one]))
        done.set(done.get() + 1)
        break_if(outcome.get().compare("ne", Outcome.DONE) | done.get().compare("eq", size))
    # Where an offset overflows, a group may fault and no program does. If the replay was dry, its
    # work is still undone, so the group's own fault stands.
    is_undone = is_set(wrote) & outcome.get().compare("eq", Outcome.DONE)
    with f.if_then(is_undone):
        put(thread, Runner.POSITION, first)
    with f.if_then(is_undone | outcome.get().compare("eq", Outcome.FAULT)):
        _record_fault(thread)
    put(thread, Thread.DRY, 0)


def _record_fault(thread: Value) -> None:
    """Record a program's fault, unless an earlier one has. Earlier programs still run."""
    f, job = thread.function, get(thread, Runner.JOB, "ptr")
    program = f.call("number", "i64", [thread])
    with (
        locked(job),
        f.if_then(program.compare("ult", atomic_rmw(field(job, Job.LIMIT), "umin", program))),
    ):
        fault = get(job, Job.FAULT, "ptr")
        put(fault, Fault.SITE, get(thread, Thread.SITE))
        put(fault, Fault.DETAIL, get(thread, Thread.DETAIL))
        put(fault, Fault.PROGRAM, program)


# Each writer, with the types of its result and parameters.
FUNCTIONS = (
    (_work, "void", ["ptr", "ptr", "ptr"]),
    (_run, "i64", ["ptr", "i64", "i64", "i64"]),
    (_call, "i32", ["ptr", "i64", "i64", "i64"]),
    (_number, "i64", ["ptr"]),
)
