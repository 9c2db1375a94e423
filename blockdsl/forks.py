"""What lets a forked child compile and launch, whatever its parent's other threads were doing.

The child has only the thread that forked, so a lock that another thread held stays held. Our own
locks are made free in the child. An import or a call into LLVM cannot be taken up half way, so the
fork waits for it to end; neither runs any code of the user's.
"""

from __future__ import annotations

import _imp
import contextlib
import functools
import os
import sys
import threading
import time
import traceback
import weakref
from types import FrameType
from typing import Any, Self, TypeVar, overload

_T = TypeVar("_T")

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_held_across_fork = contextlib.ExitStack()


def lock() -> threading.RLock:
    """Return a reentrant lock that is free in a forked child, unless the forking thread has it."""
    _locks.add(made := threading.RLock())
    return made


class cached_property(functools.cached_property[_T]):
    """`functools.cached_property` without Python 3.11's lock, which all instances share.

    Two threads may both compute the value. Both get the one that was stored first.
    """

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> _T: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        return vars(instance).setdefault(str(self.attrname), self.func(instance))


def _imports_for_us(innermost: FrameType) -> bool:
    """Return whether a thread is inside an import that this package has started."""
    importing = False
    for frame, _ in traceback.walk_stack(innermost):
        importing |= frame.f_code.co_name == "_find_and_load"
        if importing and frame.f_globals.get("__name__", "").partition(".")[0] == __package__:
            return True
    return False


def _before_fork() -> None:
    _imp.acquire_lock()  # No thread can begin an import while this is held.
    while any(
        thread != threading.get_ident() and _imports_for_us(frame)
        for thread, frame in sys._current_frames().items()
    ):
        _imp.release_lock()
        time.sleep(0.001)
        _imp.acquire_lock()
    _held_across_fork.callback(_imp.release_lock)
    if llvm := getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None):
        _held_across_fork.enter_context(llvm._lock)


def _after_fork() -> None:
    _held_across_fork.pop_all().close()  # Another thread may be waiting to fill the stack again.


def _in_child() -> None:
    _after_fork()
    for each in _locks:
        if each.acquire(blocking=False):
            each.release()
        else:
            each._at_fork_reinit()


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
