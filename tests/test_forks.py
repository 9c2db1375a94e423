"""A child can compile and launch, wherever another thread of its parent was at the fork."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="has no fork")

SCRIPT = """
import os, queue, signal, sys, threading, time
import numpy as np
import blockdsl
import blockdsl.language as bl
from blockdsl import forks

@blockdsl.kernel
def add(x, trips, STEP: bl.constexpr):
    for _ in range(trips):
        bl.atomic_add(x + bl.arange(0, 1024), STEP)

x, ours = np.zeros(1024, "f"), forks.lock()
places, seen = queue.SimpleQueue(), set()

def pause(place):
    if threading.current_thread() is thread and place not in seen:
        seen.add(place)
        places.put(place)
        time.sleep(0.1)

def on_call(frame, event, arg):
    if event == "call" and frame.f_code.co_name == "object_code":
        pause("cached_property")
    elif event == "call" and frame.f_globals["__name__"] == "blockdsl.backends.cpu.codegen.program":
        pause("import")
    elif event == "call" and frame.f_code.co_qualname == "NativePool.__init__":
        pause("loader")

def work():
    sys.setprofile(on_call)
    add[4](x, 2, 1)
    sys.setprofile(None)
    import llvmlite.binding
    llvmlite.binding.ffi.register_lock_callback(lambda: pause("llvm"), lambda: None)
    add[4](x, 2, 2)
    with ours:
        pause("lock")
    threading.Timer(0.05, places.put, ["launch"]).start()
    add[4](x, 2**30 + 2, 2)

(thread := threading.Thread(target=work, daemon=True)).start()
place = None
while place != "launch":
    place = places.get(timeout=60)
    if os.fork() == 0:
        signal.alarm(60)
        x[:] = 0
        with ours:
            add[4](x, 2, 3)
        os.write(1, f"{place if (x == 24).all() else 'wrong'} ".encode())
        break
os._exit(0)
"""


def test_a_child_compiles_and_launches(tmp_path):
    (script := tmp_path / "forking.py").write_text(SCRIPT)
    settings = {"BLOCKDSL_BACKEND": "cpu", "BLOCKDSL_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, script], env=os.environ | settings, capture_output=True, text=True
    )
    wanted = ["cached_property", "import", "launch", "llvm", "loader", "lock"]
    assert sorted(done.stdout.split()) == wanted, done.stderr
