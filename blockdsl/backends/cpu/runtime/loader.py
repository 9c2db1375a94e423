"""The JIT linker, which loads object code into this process: the thread pool, and each kernel."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import sys
from typing import Any

from blockdsl import forks
from blockdsl.backends.cpu.runtime import linux, threads
from blockdsl.backends.cpu.runtime.abi import Pool
from blockdsl.backends.llvm.machine import llvm

_word = ctypes.c_int64
_LAUNCH = ctypes.PYFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 2, *[_word] * 3, ctypes.c_void_p)
_numbers = itertools.count()
_starting = forks.lock()
_pool: NativePool | None = None


@functools.cache
def _linker() -> Any:
    linker = llvm().create_lljit_compiler(use_jit_link=True)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(linker))  # Workers outlive the interpreter.
    return linker


def load(code: bytes, *exports: str, **imports: Any) -> Any:
    """Link `code`. The result maps `exports` to addresses; dropping it frees the code."""
    builder = llvm().JITLibraryBuilder().add_object_img(code).add_current_process()
    for name in exports:
        builder.export_symbol(name)
    for name, function in imports.items():
        builder.import_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)
    return builder.link(_linker(), f"blockdsl{next(_numbers)}")


class NativePool:
    """The loaded thread pool. `launch` calls the C function of abi.py, which is at `address`."""

    def __init__(self, code: bytes) -> None:
        if sys.platform == "win32":
            yield_core = ctypes.windll.kernel32.SwitchToThread
        else:
            yield_core = ctypes.CDLL(None).sched_yield
        clock = (
            "PyTime_MonotonicRaw" if sys.version_info >= (3, 13) else "_PyTime_GetMonotonicClock"
        )
        read_clock = getattr(ctypes.pythonapi, clock)
        library = load(code, "launch", "pool", yield_core=yield_core, read_clock=read_clock)
        self.address: int = library["launch"]
        self.launch = _LAUNCH(self.address)
        self.words = (_word * Pool.WORDS).from_address(library["pool"])
        library.detach()
        self._surveyor = self._survey  # one object, whose address the pool holds
        self._reset()
        if sys.platform != "win32":
            os.register_at_fork(before=self._end_team, after_in_child=self._reset)

    def _end_team(self) -> None:
        """Keep PyTorch in a forked child from waiting for threads that a launch has started."""
        if self.words[Pool.USED_TEAM]:
            linux.end_openmp_team()

    def _reset(self) -> None:
        """Clear the pool. A forked child must not wait for its parent's workers or locks."""
        ctypes.memset(self.words, 0, ctypes.sizeof(self.words))
        self.words[Pool.CORES] = os.cpu_count() or 1
        self._settings = threads.read_settings()
        self._survey()

    def _survey(self) -> None:
        """Tell the pool how many threads it may use, and of PyTorch's if that has been imported.

        Until it has, a launch calls this again whenever the number of modules has changed.
        """
        words, modules, counter = self.words, len(sys.modules), threads.pytorch_counter()
        if counter is not None:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(counter))
            if openmp := linux.openmp():
                words[Pool.OPENMP : Pool.OPENMP + len(openmp)] = list(openmp)
            words[Pool.FOLLOWS], words[Pool.COUNTER] = not self._settings.fixed, id(counter)
        words[Pool.THREADS], words[Pool.MODULES] = self._settings.most(bool(counter)), modules
        words[Pool.SURVEY] = 0 if counter else id(self._surveyor)


def native_pool(code: bytes) -> NativePool:
    """Return the process's pool, loading it from `code` the first time.

    Each binary brings that code (`pool_code`), so that a process with a warm cache need not compile
    it.
    """
    global _pool
    if _pool is None:
        with _starting:
            _pool = _pool or NativePool(code)
    return _pool
