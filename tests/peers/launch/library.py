"""Builds and loads a shared library whose functions are Python callables."""

import ctypes
import functools
import inspect
import subprocess
import tempfile
import traceback
from pathlib import Path

UNKNOWN_ERROR = 999
_callbacks = []  # native code holds their addresses


class Refused(Exception):
    """Makes the call in progress return a status."""

    def __init__(self, status):
        self.status = status


def address_of(function):
    """A C function that returns a status. `function`'s annotations are its parameters' ctypes."""

    @functools.wraps(function)
    def guarded(*args):
        try:
            function(*args)
        except Refused as refusal:
            return refusal.status
        except Exception:
            traceback.print_exc()
            return UNKNOWN_ERROR
        return 0

    types = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]
    _callbacks.append(ctypes.CFUNCTYPE(ctypes.c_int, *types)(guarded))
    return ctypes.cast(_callbacks[-1], ctypes.c_void_p).value


def load(soname, functions):
    """After this, `dlopen(soname)` in this process gives a library that exports `functions`."""
    lines = []
    for name, function in functions.items():
        # Every parameter is an integer or a pointer, so it can be handed on as a machine word.
        names = [f"a{i}" for i in range(len(inspect.signature(function).parameters))]
        declared = ", ".join(f"long {each}" for each in names) or "void"
        callee = f"((int (*)({declared})){address_of(function):#x})"
        lines.append(f"int {name}({declared}) {{ return {callee}({', '.join(names)}); }}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, soname)
        command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{soname}", "-xc", "-", "-o", path]
        subprocess.run(command, input="\n".join(lines), text=True, check=True)
        ctypes.CDLL(str(path))
