"""Which Python functions a launch runs."""

import os
import sys
from pathlib import Path

import blockdsl

PACKAGE = f"{Path(blockdsl.__file__).parent}{os.sep}"
SIMULATOR = f"{PACKAGE}sim{os.sep}"


def python_calls(work):
    """Return the names of the package's functions that `work` calls, but for the simulator's."""
    calls = []

    def note(frame, event, _):
        path = frame.f_code.co_filename
        if event == "call" and path.startswith(PACKAGE) and not path.startswith(SIMULATOR):
            calls.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return calls


def is_native(work):
    return python_calls(work) == ["__getitem__"]
