"""Which Python functions a launch runs."""

import sys
from pathlib import Path

import blockdsl

PACKAGE = Path(blockdsl.__file__).parent


def python_calls(work):
    """Return the names of the package's functions that `work` calls, but for the simulator's."""
    calls = []

    def note(frame, event, _):
        path = Path(frame.f_code.co_filename)
        if event == "call" and PACKAGE in path.parents and PACKAGE / "sim" not in path.parents:
            calls.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return calls


def is_native(work):
    return python_calls(work) == ["__getitem__"]
