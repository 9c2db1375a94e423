"""The thread pool, and the process around it."""

import gc
import os
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from blockdsl.backends.base import HOST, Buffer
from blockdsl.backends.cpu.runtime.threads import thread_count
from blockdsl.backends.llvm.machine import Machine


@blockdsl.kernel
def count_visits(visits, iterations):
    x, y, z = bl.program_id(0), bl.program_id(1), bl.program_id(2)
    for _ in range(iterations):
        bl.atomic_add(visits + (z * bl.num_programs(1) + y) * bl.num_programs(0) + x, 1)


@pytest.mark.parametrize("grid", [(1, 1, 1), (2, 1, 1), (7, 11, 13), (1, 5000, 3)])
def test_each_program_runs_once(grid):
    visits = np.zeros(np.prod(grid), "int32")
    count_visits[grid](visits, 3)
    assert (visits == 3).all()


def test_launches_from_eight_threads():
    def launch_often(size):
        visits = np.zeros(size, "int32")
        for _ in range(200):
            count_visits[(size,)](visits, 2)
        return set(visits.tolist())

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(launch_often, range(100, 900, 100))) == [{400}] * 8


@blockdsl.kernel
def take_turns(turn, order, failing):
    me = bl.program_id(0)
    while bl.atomic_add(turn, 0) != me:
        pass
    bl.device_assert(me != failing, "not this one")
    bl.store(order + me, bl.atomic_add(turn, 1))


def test_a_program_may_wait_for_an_earlier_one():
    order = np.zeros(50, "int32")
    take_turns[(50,)](np.zeros(1, "int32"), order, -1)
    assert order.tolist() == list(range(50))


def test_a_fault_frees_the_programs_that_wait_for_it():
    with pytest.raises(blockdsl.KernelFault, match=r"program \(20, 0, 0\): not this one"):
        take_turns[(50,)](np.zeros(1, "int32"), np.zeros(50, "int32"), 20)


def test_the_first_faulting_program_is_the_one_reported():
    for _ in range(20):
        with pytest.raises(blockdsl.KernelFault, match=r"offset 3000 .* program \(0, 3, 0\)"):
            count_visits[(1000, 9)](np.zeros(3000, "int32"), 2)


@blockdsl.kernel
def slowest_first(x, iterations):
    total = 0.0
    for _ in range(iterations * (1 - bl.program_id(0))):
        total = total * 0.5 + 1
    bl.store(x + 1, total)


def test_a_later_fault_does_not_cut_short_an_earlier_program():
    with pytest.raises(blockdsl.KernelFault, match=r"program \(0, 0, 0\)"):
        slowest_first[(2,)](np.zeros(1, "float32"), 20_000_000)


@blockdsl.kernel
def pieces_of_rows(x, cols):
    row = bl.program_id(2) * bl.num_programs(0) + bl.program_id(0)
    at = x + row * cols + bl.program_id(1) * 64 + bl.arange(0, 64)
    bl.store(at, bl.load(at) + 1)


def test_programs_follow_memory_but_faults_follow_the_grid():
    x = np.zeros((3, 70, 50 * 64), "float32")
    assert pieces_of_rows[(70, 50, 3)](x, 50 * 64).binary.fastest_axis == 1
    assert (x == 1).all()
    with pytest.raises(blockdsl.KernelFault, match=r"program \(69, 1, 0\)"):
        pieces_of_rows[(70, 50)](np.zeros(70 * 64, "float32"), 64)


@blockdsl.kernel
def shout(x):
    bl.device_print("väl", bl.load(x + bl.program_id(0) * 2 + bl.arange(0, 2)))


def test_workers_print_to_sys_stdout(capsys):
    shout[(40,)](np.arange(80, dtype="float16"))
    wanted = [f"pid ({i // 2}, 0, 0) idx ({i % 2}) väl {i:f}" for i in range(80)]
    assert sorted(capsys.readouterr().out.replace(":", "").splitlines()) == sorted(wanted)


@pytest.mark.parametrize("error", [KeyboardInterrupt, BrokenPipeError])
def test_what_a_print_raises_ends_the_launch(monkeypatch, error):
    stdout = mock.Mock(**{"write.side_effect": error})
    monkeypatch.setattr(sys, "stdout", stdout)
    for _ in range(3):  # the last is a fast launch
        with pytest.raises(error):
            shout[(50_000,)](np.zeros(100_000, "float16"))
    assert stdout.write.call_count <= 3 * thread_count()


@pytest.mark.parametrize("text", ["0", "two", "-1", "99999"])
def test_a_bad_thread_count_is_refused(monkeypatch, text):
    monkeypatch.setenv("BLOCKDSL_NUM_THREADS", text)
    with pytest.raises(ValueError, match="BLOCKDSL_NUM_THREADS"):
        thread_count()


def test_a_pickled_binary_runs_without_compiling_and_frees_its_code(monkeypatch):
    visits = np.zeros(4, "int32")
    data = pickle.dumps(count_visits.compile(visits, 5).binary)
    monkeypatch.delattr(Machine, "optimize")
    binary, address = pickle.loads(data), visits.ctypes.data
    buffer = Buffer(address, bl.int32, address, address + 16, HOST, True, visits)
    binary.launch((4, 1, 1), [buffer, 5], HOST)
    assert visits.tolist() == [5] * 4
    library = weakref.ref(binary.loaded.library)
    del binary
    gc.collect()
    assert library() is None


PROCESS = """
import os, resource, signal, threading, time
import numpy as np
import blockdsl
import blockdsl.language as bl

@blockdsl.kernel
def spin(flag, out, iterations, nested=1):
    total = 0.0
    for _ in range(nested):
        for _ in range(nested):
            for _ in range(iterations):
                total = total * 0.5 + 1
    while bl.load(flag, volatile=True) != 0:
        pass
    bl.store(out + bl.program_id(0) % 64, total)

def works():
    out = np.zeros(64, "f")
    spin[(64,)](np.zeros(1, "i"), out, 1000)
    return (out == 2).all()

def threads():
    return len(os.listdir("/proc/self/task"))

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
before = threads()
assert works() and threads() == before + 2

for grid, flag, *counts in [(2**31 - 1, 0, 1000), (3, 0, 2**40), (3, 1, 1000), (3, 0, 4000, 4000)]:
    args = np.full(1, flag, "i"), np.zeros(64, "f"), *counts
    spin.compile(*args)
    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        spin[(grid,)](*args)
        time.sleep(60)
    except KeyboardInterrupt:
        assert works()
print("interrupted")

if (child := os.fork()) == 0:
    os._exit(0 if works() and threads() == 3 else 1)
assert os.waitpid(child, 0)[1] == 0 and works()
print("forked")

args = np.zeros(1, "i"), np.zeros(64, "f"), 2
peaks = []
for alone in (1000, 1_000_000):
    for _ in range(30_000):
        spin[(4,)](*args)
    for _ in range(alone):
        spin[(1,)](*args)
    peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
assert peaks[1] - peaks[0] < 256, peaks
print("flat")

time.sleep(0.05)
start = time.process_time()
time.sleep(0.2)
assert time.process_time() - start < 0.02
print("idle")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_the_process_survives_ctrl_c_and_fork_and_then_rests(tmp_path):
    script = tmp_path / "process.py"
    script.write_text(PROCESS)
    settings = {"BLOCKDSL_NUM_THREADS": "3", "BLOCKDSL_BACKEND": "cpu", "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, script], env=os.environ | settings, capture_output=True, timeout=100
    )
    assert (done.stdout.split(), done.returncode) == (
        [b"interrupted", b"forked", b"flat", b"idle"],
        0,
    ), done.stderr.decode()
