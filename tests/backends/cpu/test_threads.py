"""How many threads a launch has, and what they share."""

import collections
import ctypes
import os
import re
import sys
import threading
import types

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from blockdsl.backends.cpu import target
from blockdsl.backends.cpu.runtime import abi, linux, loader, pool, threads, workers
from blockdsl.backends.llvm.machine import generic_object_code


@pytest.mark.parametrize(
    ("own", "openmp", "pytorch", "wanted"),
    [
        ("", "", None, 8),
        ("", "3", None, 3),
        ("", " 3, 2", None, 3),
        ("", "many", None, 8),
        ("", "0", None, 8),
        ("", "20", None, 8),
        ("", "1", 5, 5),
        ("", "", 20, 8),
        ("12", "3", 5, 12),
    ],
)
def test_the_number_of_threads(monkeypatch, own, openmp, pytorch, wanted):
    monkeypatch.setattr(linux, "available_cores", lambda: 8)
    monkeypatch.setenv("BLOCKDSL_NUM_THREADS", own)
    monkeypatch.setenv("OMP_NUM_THREADS", openmp)
    torch = pytorch and types.SimpleNamespace(get_num_threads=lambda: pytorch)
    monkeypatch.setitem(sys.modules, "torch", torch)
    assert threads.thread_count() == wanted


V1, V2 = "cgroup cgroup rw,cpu,cpuacct", "cgroup2 cgroup2 rw"
V1_FILES = {"cpu.cfs_quota_us": "250000\n", "cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("group", "root", "system", "files", "wanted"),
    [
        ("0::/", "/", V2, {"cpu.max": "150000 100000\n"}, 2),
        ("0::/", "/", V2, {"cpu.max": "max 100000\n"}, None),
        ("0::/a/b", "/", V2, {"a/cpu.max": "50000 100000", "a/b/cpu.max": "400000 100000"}, 1),
        ("0::/../other", "/", V2, {"cpu.max": "400000 100000"}, 4),
        ("4:cpu,cpuacct:/docker/x", "/docker/x", V1, V1_FILES, 3),
        ("4:cpu,cpuacct:/", "/", V1, V1_FILES | {"cpu.cfs_quota_us": "-1\n"}, None),
        ("4:cpuset:/", "/", "cgroup cgroup rw,cpuset", V1_FILES, None),
    ],
)
def test_a_containers_quota(tmp_path, monkeypatch, group, root, system, files, wanted):
    for name, text in files.items():
        (file := tmp_path / "c groups" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    (tmp_path / "cgroup").write_text(f"9:memory:/elsewhere\n{group}\n")
    mount = f"37 36 0:33 {root} {tmp_path}/c\\040groups rw,relatime shared:9 - {system}\n"
    (tmp_path / "mountinfo").write_text(f"1 0 8:1 / / rw - ext4 /dev/sda rw\n{mount}")
    assert linux.cpu_quota(tmp_path) == wanted
    if sys.platform == "linux":
        monkeypatch.setattr(linux, "_PROCESS", tmp_path)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
        assert linux.available_cores() == (wanted or 64)


LOG_LENGTH = 1 << 16
CLOCK, WAKE = 1, 2  # in the log, where an atomic has its address
NOTE = f"""
define void @note(ptr %what) {{
  %count = atomicrmw add ptr inttoptr (i64 LOG to ptr), i64 1 seq_cst
  %wrapped = urem i64 %count, {LOG_LENGTH}
  %row = getelementptr [2 x i64], ptr inttoptr (i64 LOG to ptr), i64 %wrapped
  %first = getelementptr i64, ptr %row, i64 2
  %second = getelementptr i64, ptr %row, i64 3
  %thread = call i64 @PyThread_get_thread_ident()
  store i64 %thread, ptr %first
  store ptr %what, ptr %second
  ret void
}}
declare i64 @PyThread_get_thread_ident()
"""
LOG = np.zeros((LOG_LENGTH + 1, 2), "uint64")  # The workers outlive the tests.


@pytest.fixture(scope="module")
def logged_pool():
    """A pool of 64 threads that logs each atomic update, wake-up and reading of the clock."""
    triple = target.host().machine.triple
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workers, "_SPIN_NANOSECONDS", 0)
        text = pool.pool_source(triple)
    for pattern, what in (
        (r".*(?:atomicrmw \w+|cmpxchg) ptr (?P<address>[^,]+),", r"\g<address>"),
        (r".*call .*@PyThread_(release_lock|start_new_thread)", f"inttoptr (i64 {WAKE} to ptr)"),
        (r".*call .*@read_clock", f"inttoptr (i64 {CLOCK} to ptr)"),
    ):
        text, found = re.subn(pattern, rf"  call void @note(ptr {what})\n\g<0>", text)
        assert found
    code = generic_object_code(text + NOTE.replace("LOG", str(LOG.ctypes.data)), triple)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BLOCKDSL_NUM_THREADS", "64")
        return loader.NativePool(code)


def logged(launch):
    LOG[0] = 0
    launch()
    assert LOG[0, 0] < LOG_LENGTH
    return LOG[1 : int(LOG[0, 0]) + 1].tolist()


@blockdsl.kernel
def fill_in_a_loop(x, n):
    for start in range(bl.program_id(0) * 16, n, bl.num_programs(0) * 16):
        bl.store(x + start + bl.arange(0, 16), 1)


def test_the_clock_is_not_read_after_each_program(logged_pool, monkeypatch):
    x = np.zeros(16 << 16, "int8")
    binary = fill_in_a_loop.compile(x, x.size, merge_programs=1).binary
    monkeypatch.setitem(vars(binary), "pool", logged_pool)
    log = logged(lambda: fill_in_a_loop[1 << 16](x, x.size, merge_programs=1))
    assert x.all() and 0 < sum(what == CLOCK for _, what in log) < (1 << 16) // 32


@blockdsl.kernel
def halve(x, iterations):
    total = 0.0
    for _ in range(iterations):
        total = total * 0.5 + 1
    bl.store(x + bl.program_id(0), total)


def test_a_launch_that_was_short_gets_the_workers_once_it_lasts(logged_pool, monkeypatch):
    binary = halve.compile(x := np.zeros(9, "float32"), 2).binary
    monkeypatch.setitem(vars(binary), "pool", logged_pool)
    binary.loaded.descriptor[abi.Descriptor.LAST_TIME] = 1
    log = logged(lambda: halve[9](x, 1_000_001))
    seats = ctypes.addressof(logged_pool.words) + 8 * abi.Pool.SEATS
    offer = seats + 8 * (abi.Seat.WORDS + abi.Seat.MAIL)
    events = [what for _, what in log]
    assert (x == 2).all() and events[: events.index(offer)].count(CLOCK) >= 2
    assert binary.loaded.descriptor[abi.Descriptor.LAST_TIME] > 1


@blockdsl.kernel
def visit(visits, allowed, AXIS: bl.constexpr):
    """Memory follows `AXIS`, so that is the axis along which programs are merged."""
    first: bl.constexpr = (AXIS + 1) % 3
    second: bl.constexpr = (AXIS + 2) % 3
    row = bl.program_id(first) * bl.num_programs(second) + bl.program_id(second)
    at = row * bl.num_programs(AXIS) + bl.program_id(AXIS)
    bl.store(visits + at, bl.load(visits + at) + 1)
    bl.device_assert(bl.load(allowed + at) != 0)


@pytest.mark.parametrize("axis", range(3))
def test_many_threads_run_each_program_once_and_report_the_first_fault(
    logged_pool, monkeypatch, axis
):
    random, order = np.random.default_rng(axis), [(axis + 1) % 3, (axis + 2) % 3, axis]
    binary = visit.compile(*[np.zeros(1, "int32") for _ in "ab"], axis, merge_programs=8).binary
    monkeypatch.setitem(vars(binary), "pool", logged_pool)
    for _ in range(20):
        grid = tuple(random.integers(1, 70, 3).tolist())
        visits = np.zeros([grid[each] for each in order], "int32")
        visit[grid](visits, allowed := np.ones_like(visits), axis, merge_programs=8)
        assert (visits == 1).all()
        allowed.flat[random.integers(0, allowed.size, 3)] = 0
        z, y, x = np.argwhere(allowed.transpose(np.argsort(order)).T == 0)[0]
        with pytest.raises(blockdsl.KernelFault, match=rf"program \({x}, {y}, {z}\)"):
            visit[grid](visits, allowed, axis, merge_programs=8)
        assert visits.max() == 2
    assert binary.groups and binary.grouping.axis == axis


def test_nothing_is_serial_at_64_threads(logged_pool):
    """A barrier in each call of the kernel makes the threads go at one pace, as 64 cores would."""
    barrier, runs = threading.Barrier(64, timeout=60), collections.defaultdict(list)

    @ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 3, *[ctypes.c_int32] * 4)
    def program(arguments, thread, scratch, x, y, z, count):
        runs[threading.get_ident()] += range(x, x + count)
        barrier.wait()
        return abi.Outcome.DONE

    descriptor, fault = np.zeros(abi.Descriptor.WORDS, "uint64"), np.zeros(len(abi.Fault), "uint64")
    descriptor[abi.Descriptor.PROGRAM] = ctypes.cast(program, ctypes.c_void_p).value
    descriptor[[abi.Descriptor.CYCLES, abi.Descriptor.LOOPS]] = 1000, 1
    words = descriptor.ctypes.data, None, 64 * 50, 1, 1, fault.ctypes.data
    for _ in ("the workers start", "they wake"):
        runs.clear()
        log = logged(lambda: logged_pool.launch(*words))
        assert sorted(runs.values()) == np.arange(64 * 50).reshape(64, 50).tolist()
        wakes = collections.Counter(thread for thread, what in log if what == WAKE)
        assert max(wakes.values(), default=0) <= workers.FAN_OUT + 1
        writers = {(thread, what // abi.CACHE_LINE) for thread, what in log if what > WAKE}
        sharers = collections.Counter(line for _, line in writers)
        assert len(sharers) >= 64 and max(sharers.values()) <= workers.FAN_OUT + 1
