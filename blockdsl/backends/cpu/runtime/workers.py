"""The threads that help a launch: the pool's own workers, or the team of PyTorch's OpenMP runtime.

Each thread of a job has a *seat* in the pool, and the launching thread has seat 0. The seats form a
tree, in which seat n has the children 4n + 1 to 4n + 4. A thread offers the job to its children,
works, and withdraws the offers that were not taken, so a worker that wakes late costs nothing. It
then arrives at its seat. The last to arrive there, of itself and its children, goes on to the
parent's seat (a combining tree). So no thread wakes or waits for more than four others, and a job
reaches 64 threads in three steps.

Workers spin for a moment between jobs, then sleep. OpenMP's idle threads spin for milliseconds, and
would hold the cores that the workers need. So a job runs on those threads where it can. Their
runtime starts them all, and only the arrivals use the tree. But a team waits for each of its
threads, which takes many milliseconds when other processes have the cores. Jobs then go back to the
workers for a while.

One job at a time has the seats. A launch that finds them taken runs alone, and takes them when they
come free.
"""

from __future__ import annotations

from collections.abc import Callable

from blockdsl.backends.cpu.runtime import claims, stalls
from blockdsl.backends.cpu.runtime.abi import Pool, Seat, field, get, put
from blockdsl.backends.cpu.runtime.jobs import (
    SIGNAL_NANOSECONDS,
    Job,
    Runner,
    atomic_load,
    atomic_rmw,
    is_set,
    pool_word,
    runner_record,
    seat,
    start_thread,
)
from blockdsl.backends.llvm.builder import Function, Value

FAN_OUT = 4
_SPIN_NANOSECONDS = 100_000
# A team that takes longer than this to start or end has had to wait for a core.
_LATE_NANOSECONDS = 1_000_000
_STRIKES = 2  # late jobs in a row, after which the team is given a rest
_REST_PER_DELAY = 100  # So a busy machine loses about 1% to trying the team again.
_LONGEST_DELAY_NANOSECONDS = 50_000_000  # that counts towards a rest


def work_with_others(job: Value, thread: Value, at_once: Value, on_team: Value) -> None:
    """Do the launching thread's part of a job, and return when the other threads have left it.

    Unless it is shared `at_once`, a job gets the workers only if it lasts.
    """
    f = job.function

    def with_workers() -> None:
        with f.if_then(at_once):
            f.call("share", "void", [job])
        f.call("serve", "void", [job, thread, get(thread, Runner.BLOCK, "ptr")])
        with f.if_then(is_set(get(job, Job.SHARED))):
            f.call("leave", "void", [f.integer(0), get(job, Job.THREADS)])
            f.call("await_all", "void", [thread])

    rested = get(job, Job.MOMENT).compare("sge", atomic_load(pool_word(f, Pool.TEAM_TIME)))
    no = f.integer(0, "i1")
    took = f.if_else_value(on_team & rested, lambda: f.call("take_seats", "i1", [job]), lambda: no)
    f.if_else(took, lambda: _with_team(job, thread), with_workers)
    with f.if_then(is_set(get(job, Job.SHARED))):
        atomic_rmw(pool_word(f, Pool.OWNED), "xchg", 0)
    put(job, Job.SHARED, 1)


def _with_team(job: Value, thread: Value) -> None:
    """Run a job on the OpenMP team, and leave the team alone for a while if it keeps being late."""
    f, strikes = job.function, pool_word(job.function, Pool.TEAM_STRIKES)
    start = get(pool_word(f, Pool.OPENMP), 0, "ptr")
    size = get(job, Job.TEAM).convert("trunc", "i32")
    put(job, Job.DELAY, 0)
    put(pool_word(f, Pool.USED_TEAM), 0, 1)
    f.call(start, "void", [Value(f, "@member", "ptr"), thread, size, f.integer(0, "i32")])
    now = _note_delay(job)
    delay = get(job, Job.DELAY).intrinsic("umin", now.like(_LONGEST_DELAY_NANOSECONDS))
    put(strikes, 0, count := is_set(delay).select(get(strikes, 0) + 1, 0))
    with f.if_then(count.compare("uge", _STRIKES)):
        atomic_rmw(pool_word(f, Pool.TEAM_TIME), "xchg", now + delay * _REST_PER_DELAY)


def _note_delay(job: Value) -> Value:
    """Record the time since the job's `MOMENT`, if that is long. Return the time now."""
    now = job.function.call("now", "i64", [])
    delay = now - get(job, Job.MOMENT)
    with job.function.if_then(delay.compare("sgt", _LATE_NANOSECONDS), likely=False):
        atomic_rmw(field(job, Job.DELAY), "umax", delay)
    return now


def _take_seats(f: Function) -> None:
    """Give the seats to a job that wants them, if they are free. Return whether it has got them."""
    (job,) = f.params
    no, owned = f.integer(0, "i1"), pool_word(f, Pool.OWNED)
    with f.if_then(get(job, Job.THREADS).compare("eq", 1) | is_set(get(job, Job.SHARED))):
        f.ret(no)
    is_over = atomic_load(field(job, Job.NEXT), "monotonic").compare("uge", get(job, Job.TOTAL))
    with f.if_then(is_over | is_set(atomic_load(owned, "monotonic"))):
        f.ret(no)
    with f.if_then(is_set(atomic_rmw(owned, "xchg", 1))):
        f.ret(no)
    with f.if_then(~is_set(_held_lock(seat(f.integer(0))))):
        atomic_rmw(owned, "xchg", 0)
        f.ret(no)
    put(job, Job.SHARED, 1)
    put(seat(f.integer(0)), Seat.MAIL, 0)
    with f.if_then(~stalls.may_stall(job)):
        claims.cut_slices(job)
    f.ret(~no)


def _share(f: Function) -> None:
    """Offer a job to the workers, if it wants them and they are free."""
    (job,) = f.params
    with f.if_then(f.call("take_seats", "i1", [job])):
        f.call("offer", "void", [job, f.integer(0)])
    f.ret()


def _child_count(number: Value, size: Value) -> Value:
    """Return how many children a seat has, in a tree of `size` seats."""
    return size.intrinsic("usub.sat", number * FAN_OUT + 1).intrinsic("umin", size.like(FAN_OUT))


def _offer(f: Function) -> None:
    """Offer a job to a seat's children, and wake or start their workers."""
    job, number = f.params
    with f.for_range(_child_count(number, get(job, Job.THREADS))) as place:
        child = number * FAN_OUT + 1 + place
        record = seat(child)
        atomic_rmw(field(record, Seat.MAIL), "xchg", job)
        _wake(record)
        with f.if_then(~is_set(get(record, Seat.STARTED))), f.if_then(is_set(_held_lock(record))):
            # Where no thread can start, fewer do the work.
            started = start_thread("worker", child.convert("inttoptr", "ptr"))
            put(record, Seat.STARTED, started.convert("zext", "i64"))
    f.ret()


def _leave(f: Function) -> None:
    """Withdraw the offers that a seat's children have not taken, and arrive for them and itself."""
    number, size = f.params
    arrivals = f.variable(f.integer(1))
    with f.for_range(_child_count(number, size)) as place:
        offer = field(seat(number * FAN_OUT + 1 + place), Seat.MAIL)
        with f.if_then(is_set(atomic_load(offer))), f.if_then(is_set(atomic_rmw(offer, "xchg", 0))):
            arrivals.set(arrivals.get() + 1)
    f.call("arrive", "void", [number, size, arrivals.get()])
    f.ret()


def _arrive(f: Function) -> None:
    """Count some arrivals at a seat, and go up the tree for as long as they are the last.

    The job may end at any moment from here on, so nothing reads it.
    """
    number, size, arrivals = f.variable(f.params[0]), f.params[1], f.variable(f.params[2])
    with f.infinite_loop():
        record, count = seat(number.get()), arrivals.get()
        arrived = atomic_rmw(field(record, Seat.ARRIVED), "add", count) + count
        with f.if_then(arrived.compare("ule", _child_count(number.get(), size))):
            f.ret()
        put(record, Seat.ARRIVED, 0)
        with f.if_then(~is_set(number.get())):
            atomic_rmw(field(record, Seat.MAIL), "xchg", 1)
            _wake(record)
            f.ret()
        number.set((number.get() - 1).binary("udiv", FAN_OUT))
        arrivals.set(f.integer(1))


def _await_all(f: Function) -> None:
    """Wait on the launching thread until every thread has arrived, and look for signals."""
    (thread,) = f.params
    record = seat(f.integer(0))

    def sleep() -> None:
        _sleep(record, SIGNAL_NANOSECONDS // 1000)
        f.call("watch", "void", [thread])

    _await_mail(record, sleep)
    f.ret()


def _assist(f: Function) -> None:
    """Work on a job from a seat other than the launching thread's."""
    job, number = f.params
    record = seat(number)
    old, descriptor = get(record, Seat.BLOCK, "ptr"), get(job, Job.DESCRIPTOR, "ptr")
    put(record, Seat.BLOCK, block := f.call("reserve", "ptr", [old, descriptor]))
    with f.if_then(is_set(block)):
        f.call("serve", "void", [job, runner_record(f, job, number), block])
    f.ret()


def _worker(f: Function) -> None:
    """Run a worker thread for ever: wait for an offer, pass it on, work and leave."""
    number = f.params[0].convert("ptrtoint", "i64")
    record = seat(number)
    with f.infinite_loop():
        _await_mail(record, lambda: _sleep(record, -1))
        with f.if_then(is_set(job := atomic_rmw(field(record, Seat.MAIL), "xchg", f.zero("ptr")))):
            f.call("offer", "void", [job, number])
            f.call("assist", "void", [job, number])
            f.call("leave", "void", [number, get(job, Job.THREADS)])


def _member(f: Function) -> None:
    """Do the part of one thread of the OpenMP team, whose first thread is the launching one.

    That thread waits here and not at the team's barrier, where it could not look for signals.
    """
    (launcher,) = f.params
    job = get(launcher, Runner.JOB, "ptr")
    number, size = (
        f.call(get(pool_word(f, Pool.OPENMP), word, "ptr"), "i32", []).convert("zext", "i64")
        for word in (1, 2)
    )
    size = size.intrinsic("umin", get(job, Job.THREADS))  # The runtime may give fewer than asked.
    with f.if_then(number.compare("ult", size)):
        _note_delay(job)
        f.if_else(
            is_set(number),
            lambda: _call(f, "assist", job, number),
            lambda: _call(f, "serve", job, launcher, get(launcher, Runner.BLOCK, "ptr")),
        )
        f.call("arrive", "void", [number, size, f.integer(1)])
    with f.if_then(~is_set(number)):
        f.call("await_all", "void", [launcher])
        put(job, Job.MOMENT, f.call("now", "i64", []))
    f.ret()


def _call(f: Function, name: str, *args: Value) -> None:
    f.call(name, "void", args)


def _held_lock(record: Value) -> Value:
    """Return a seat's lock, first making and taking it if need be, or null on failure."""
    f = record.function
    with f.if_then(~is_set(get(record, Seat.LOCK))):
        lock = f.call("PyThread_allocate_lock", "ptr", [])
        with f.if_then(is_set(lock)):
            f.call("PyThread_acquire_lock", "i32", [lock, f.integer(1, "i32")])
            put(record, Seat.LOCK, lock)
    return get(record, Seat.LOCK, "ptr")


def _wake(record: Value) -> None:
    """Wake the thread of a seat, if it sleeps."""
    f, sleeps = record.function, field(record, Seat.SLEEPS)
    with f.if_then(is_set(atomic_load(sleeps))), f.if_then(is_set(atomic_rmw(sleeps, "xchg", 0))):
        f.call("PyThread_release_lock", "void", [get(record, Seat.LOCK, "ptr")])


def _has_mail(record: Value) -> Value:
    return is_set(atomic_load(field(record, Seat.MAIL)))


def _await_mail(record: Value, sleep: Callable[[], None]) -> None:
    """Wait until a seat has mail: at first by spinning, and then by calls of `sleep`."""
    f = record.function
    with f.if_then(~_has_mail(record)):
        deadline = f.call("now", "i64", []) + _SPIN_NANOSECONDS
        with f.infinite_loop() as break_if:
            f.call("relax", "void", [])
            break_if(_has_mail(record))
            with f.if_then(f.call("now", "i64", []).compare("sgt", deadline)):
                sleep()


def _sleep(record: Value, microseconds: int) -> None:
    """Sleep until a `_wake`, unless the seat has mail.

    Whichever thread clears the sleeping flag decides whether a release of the lock is coming.
    """
    f, held, sleeps = record.function, get(record, Seat.LOCK, "ptr"), field(record, Seat.SLEEPS)
    no = f.integer(0, "i32")
    atomic_rmw(sleeps, "xchg", 1)
    woken = f.variable(no)
    with f.if_then(~_has_mail(record)):
        woken.set(f.call("PyThread_acquire_lock_timed", "i32", [held, f.integer(microseconds), no]))
    with f.if_then(woken.get().compare("ne", 1)), f.if_then(~is_set(atomic_rmw(sleeps, "xchg", 0))):
        f.call("PyThread_acquire_lock", "i32", [held, f.integer(1, "i32")])


# Each writer, with the types of its result and parameters.
FUNCTIONS = (
    (_take_seats, "i1", ["ptr"]),
    (_share, "void", ["ptr"]),
    (_offer, "void", ["ptr", "i64"]),
    (_leave, "void", ["i64", "i64"]),
    (_arrive, "void", ["i64", "i64", "i64"]),
    (_await_all, "void", ["ptr"]),
    (_assist, "void", ["ptr", "i64"]),
    (_worker, "void", ["ptr"]),
    (_member, "void", ["ptr"]),
)
