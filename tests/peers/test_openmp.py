"""A launch follows PyTorch's number of threads, and runs on its OpenMP team."""

import os
import subprocess
import sys

import pytest

from blockdsl.backends.cpu.runtime import linux

KERNELS = """
import numpy as np
import blockdsl
import blockdsl.language as bl

@blockdsl.kernel
def count(x, iterations):
    at = x + bl.program_id(0) * 1024 + bl.arange(0, 1024)
    for _ in range(iterations * bl.program_id(0) + 1):
        bl.store(at, bl.load(at) + 1)

@blockdsl.kernel
def meet(x, arrived):
    bl.atomic_add(arrived, 1)
    while bl.atomic_add(arrived, 0) < bl.num_programs(0):
        pass
    bl.store(x + bl.program_id(0) * 4096 + bl.arange(0, 4096), 1)

def works(_=None, programs=256):
    x = np.zeros(programs * 1024, "f")
    for _ in range(5):
        count[programs](x, 0)
    return (x == 5).all()
"""

PROCESS = """
import os, signal, sys, threading, time
from concurrent.futures import ThreadPoolExecutor

def threads():
    return len(os.listdir("/proc/self/task"))

def in_child(check):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(0 if check() else 1)
    assert os.waitpid(child, 0)[1] == 0

def launches():
    import kernels
    return kernels.works() and threads() == 2

if sys.argv[1] == "fork first":
    import torch
    torch.set_num_threads(2)
    torch.ones(1 << 20).exp()
    in_child(launches)
    sys.exit()

from kernels import *
assert works(programs=1) and threads() == 1
import torch
before = threads()
torch.set_num_threads(1)
assert works() and threads() == before
torch.set_num_threads(2)
before = threads()
count[256](np.zeros(256 * 1024, "f"), 0)  # Later ones may start a worker, on a busy machine.
assert threads() == before + 1
if sys.argv[1] == "fork before PyTorch works":
    in_child(lambda: torch.ones(1 << 20).sum() == 1 << 20)
    assert works() and torch.ones(1 << 20).sum() == 1 << 20
    sys.exit()
torch.ones(1 << 20).exp()
assert threads() == before + 1  # It is the same thread.

meet[40](x := np.zeros(40 * 4096, "f"), np.zeros(1, "i"))
assert x.all()

signal.signal(signal.SIGINT, signal.default_int_handler)
count.compile(x, 2**40)
for programs in (2, 40):  # With two, the launching thread is soon left to wait.
    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        count[programs](x, 2**40)
        sys.exit("not interrupted")
    except KeyboardInterrupt:
        assert works()

in_child(launches)
with ThreadPoolExecutor(4) as others:
    assert all(others.map(works, range(12)))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
@pytest.mark.skipif(linux.available_cores() < 2, reason="needs two cores")
@pytest.mark.parametrize("order", ["launch first", "fork first", "fork before PyTorch works"])
def test_a_process_that_uses_both(tmp_path, order):
    (tmp_path / "kernels.py").write_text(KERNELS)
    (tmp_path / "process.py").write_text(PROCESS)
    settings = {name: text for name, text in os.environ.items() if "NUM_THREADS" not in name}
    settings |= {"BLOCKDSL_BACKEND": "cpu", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, tmp_path / "process.py", order]
    done = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
