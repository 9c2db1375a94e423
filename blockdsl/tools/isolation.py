"""Runs jobs in worker processes, so that a hang, a crash or a sticky GPU fault costs one job.

The caller must not have used a GPU itself: a process that is forked from it could not.
"""

from __future__ import annotations

import collections
import multiprocessing
import multiprocessing.connection
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from blockdsl.errors import DeviceError, KernelError

FRAMES_SHOWN = 4  # of a traceback

Job = TypeVar("Job")


class Outcome(NamedTuple):
    status: str  # "passed", "failed", "crashed", "hung", or that of a `CheckFailed`
    value: Any  # what the job returned if it passed, and else a description of the failure
    seconds: float


class CheckFailed(Exception):
    """A job's verdict, which is reported without a traceback."""

    status = "failed"


class WorkerSpent(Exception):
    """A job has passed, but has left its process unfit for another."""


def cores() -> int:
    """Return how many processors this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _describe(error: Exception) -> str:
    """Describe an error in a first line. Only an unexpected one brings its traceback."""
    text = "".join(traceback.format_exception_only(error)).partition(": ")[2].strip()
    if isinstance(error, CheckFailed | KernelError | DeviceError):
        return text
    frames = traceback.format_tb(error.__traceback__, limit=-FRAMES_SHOWN)
    return f"{type(error).__name__}: {text}\n{''.join(frames).rstrip()}"


def _exit_with_parent() -> None:
    """End when the parent does, since a job that hangs may be holding a GPU."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _serve(work: Callable[[Any], Any], connection: Any) -> None:
    """Run the jobs that arrive, until one fails."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets Ctrl-C too, and ends its workers
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    while True:
        try:
            connection.send(("passed", work(connection.recv()), True))
        except WorkerSpent:
            connection.send(("passed", None, False))
            return
        except Exception as error:
            status = error.status if isinstance(error, CheckFailed) else "failed"
            connection.send((status, _describe(error), False))
            return


class _Worker:
    job: Any
    started: float
    is_fit: bool  # for another job

    def __init__(self, work: Callable[[Any], Any]) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.Process(target=_serve, args=(work, theirs), daemon=True)
        self.process.start()
        theirs.close()

    def begin(self, job: Any) -> None:
        self.job, self.started, self.is_fit = job, time.monotonic(), False
        self.connection.send(job)

    def outcome(self, timeout: float) -> Outcome | None:
        """Return how the job ended, or None while it runs within its time."""
        seconds = time.monotonic() - self.started
        if not self.connection.poll():
            hung = Outcome("hung", f"it had not ended after {timeout:g} s", seconds)
            return hung if seconds >= timeout else None
        try:
            status, value, self.is_fit = self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            code = self.process.exitcode or 0
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            return Outcome("crashed", f"its process ended: {cause}", seconds)
        return Outcome(status, value, seconds)

    def stop(self) -> None:
        self.process.kill()
        self.connection.close()


def run_isolated(
    work: Callable[[Job], Any], jobs: collections.deque[Job], workers: int, timeout: float
) -> Iterator[tuple[Job, Outcome]]:
    """Yield each job with the outcome of `work(job)`, as they end.

    The caller may add to `jobs` or remove from it between results. A worker whose job does not
    pass is replaced, since its GPU context may be lost.
    """
    idle: list[_Worker] = []
    busy: list[_Worker] = []
    try:
        while jobs or busy:
            while jobs and len(busy) < workers:
                busy.append(idle.pop() if idle else _Worker(work))
                busy[-1].begin(jobs.popleft())
            patience = busy[0].started + timeout - time.monotonic()
            multiprocessing.connection.wait([each.connection for each in busy], max(patience, 0))
            for worker in busy.copy():
                if (outcome := worker.outcome(timeout)) is not None:
                    busy.remove(worker)
                    if worker.is_fit:
                        idle.append(worker)
                    else:
                        worker.stop()
                    yield worker.job, outcome
    finally:
        for worker in idle + busy:
            worker.stop()


def call_isolated(work: Callable[[Job], Any], job: Job, timeout: float) -> Any:
    """Return `work(job)`, computed in a worker. Any failure there is a `DeviceError` here."""
    ((_, outcome),) = run_isolated(work, collections.deque([job]), 1, timeout)
    if outcome.status != "passed":
        raise DeviceError(outcome.value)
    return outcome.value
