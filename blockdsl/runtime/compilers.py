"""Compiles several kernels at once, in helper processes. Threads could not: the passes are Python.

A helper is a new interpreter, since a fork is not safe in a process that has threads or a GPU. It
gets the front end's UOps, so it runs none of the user's code. The caller compiles too, and does
whatever a helper does not deliver. So a helper that is slow to start, or dies, only costs time.
"""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
import types
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, Self

from blockdsl.backends.target import target_named
from blockdsl.errors import CompilationError
from blockdsl.ir.flattening import flattened
from blockdsl.passes.driver import Trace
from blockdsl.runtime import cache
from blockdsl.runtime.compiled import Built, CompiledKernel, build

MOST_HELPERS = 8  # Each takes about 100 MiB.
_LEAST_PATIENCE = 2  # seconds; a helper also gets as long as the caller has worked on the batch
_START = (
    "import sys; sys.path[:] = sys.argv[1:]; from blockdsl.runtime.compilers import serve; serve()"
)

_OUR_PACKAGES = {"blockdsl", "numpy", "ml_dtypes", *sys.stdlib_module_names}

_Job = tuple[bytes, Future[Built | CompilationError | None]]


class _Pickler(pickle.Pickler):
    """Refuses an object of the user's, such as a `StrEnum`, whose module a helper would import."""

    def reducer_override(self, value: Any) -> Any:
        owner = value if isinstance(value, type | types.FunctionType) else type(value)
        if str(owner.__module__).partition(".")[0] not in _OUR_PACKAGES:
            raise pickle.PicklingError(owner)
        return NotImplemented


def _request(kernel: CompiledKernel) -> bytes:
    toolchain, file = target_named(kernel.target).toolchain(), io.BytesIO()
    _Pickler(file).dump((flattened(kernel.program), kernel.target, toolchain, kernel.options))
    return file.getvalue()


class Compilers(contextlib.AbstractContextManager["Compilers"]):
    """Up to `count` helpers, which start with the first batch and end with the `with` block."""

    def __init__(self, count: int) -> None:
        # A frozen or embedding program has no interpreter to start, and a dump belongs here.
        is_python = os.path.basename(sys.executable or "").lower().startswith("python")
        may_start = is_python and not hasattr(sys, "frozen") and not Trace.from_environment().dump
        self.count = min(count, MOST_HELPERS) if may_start else 0
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._helpers: list[tuple[subprocess.Popen[bytes], threading.Thread]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process, _thread in self._helpers:
            process.kill()
            self._jobs.put(None)
        for process, thread in self._helpers:
            thread.join()
            with contextlib.suppress(OSError), process:  # which closes its pipes, and waits
                pass

    def compile(self, kernels: Sequence[CompiledKernel]) -> None:
        """Give each postponed kernel its code, or the error that refuses it."""
        kernels = [kernel for kernel in dict.fromkeys(kernels) if not kernel.load()]
        self._start(min(self.count, len(kernels) - 1))
        futures: dict[CompiledKernel, Future[Built | CompilationError | None]] = {}
        for kernel in kernels:
            futures[kernel] = Future()
            with contextlib.suppress(pickle.PicklingError):
                self._jobs.put((_request(kernel), futures[kernel]))
        start = time.perf_counter()
        for kernel in reversed(kernels):  # The helpers go forwards.
            if futures[kernel].cancel():
                kernel.attempt()
        patience = _LEAST_PATIENCE + time.perf_counter() - start
        for kernel, future in futures.items():
            with contextlib.suppress(TimeoutError):
                if not future.cancelled() and (outcome := future.result(patience)) is not None:
                    kernel.adopt(outcome)

    def _start(self, wanted: int) -> None:
        command = [sys.executable, "-c", _START, *(x for x in sys.path if isinstance(x, str))]
        settings = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
        pipe = subprocess.PIPE
        with contextlib.suppress(OSError):  # Where none can start, the caller does the work.
            while len(self._helpers) < wanted:
                process = subprocess.Popen(
                    command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=settings
                )
                thread = threading.Thread(target=self._feed, args=(process,), daemon=True)
                try:
                    thread.start()
                except RuntimeError:  # There are too many threads, or Python is shutting down.
                    with process:
                        process.kill()
                    return
                self._helpers.append((process, thread))

    def _feed(self, process: subprocess.Popen[bytes]) -> None:
        """Pass jobs to a helper once it is ready, if it has the same source as this process."""
        assert process.stdin and process.stdout
        if process.stdout.read(len(cache.version())) != cache.version():
            return
        if sys.platform != "win32":  # A program may have made a write to a dead helper fatal.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
        with contextlib.suppress(OSError), process.stdin:  # Closing it may write too.
            while (job := self._jobs.get()) is not None:
                request, future = job
                if future.set_running_or_notify_cancel():
                    try:
                        process.stdin.write(request)
                        process.stdin.flush()
                        future.set_result(pickle.load(process.stdout))
                    except (OSError, EOFError, pickle.UnpicklingError):
                        future.set_result(None)
                        return


def serve() -> None:
    """Be a helper: compile what arrives on stdin. Any error but a refusal ends the process."""
    requests, replies = sys.stdin.buffer, sys.stdout.buffer
    replies.write(cache.version())
    while True:
        replies.flush()
        program, name, toolchain, options = pickle.load(requests)
        if (target := target_named(name)).toolchain() != toolchain:
            return  # Linux may grant AMX to one process and not to another.
        outcome: Built | CompilationError
        try:
            trace = Trace.from_environment()
            outcome = build(program.restored(), target, options, trace)
            outcome.binary.finish()
        except CompilationError as refusal:
            outcome = refusal
        replies.write(pickle.dumps(outcome))
