"""What the interpreter does beyond giving each op its value, which tests/language covers."""

import contextlib
import textwrap
import tracemalloc

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from tests.kernel_files import load_module


@pytest.fixture(autouse=True)
def interpreted():
    with blockdsl.use_backend("interpreter"):
        yield


def test_a_long_kernel_holds_only_the_blocks_that_it_still_needs():
    @blockdsl.kernel
    def count(x, trips, BLOCK: bl.constexpr):
        i = bl.arange(0, BLOCK)
        v = bl.load(x + i)
        first = v + 1
        for _ in range(trips):
            for _ in bl.static_range(200):
                v += first
        bl.store(x + i, v)

    x = np.zeros(1 << 16, np.int32)
    count[(1,)](x, 0, BLOCK=x.size)
    tracemalloc.start()
    count[(1,)](x, 2, BLOCK=x.size)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (x == 400).all() and peak < 40 * x.nbytes


@blockdsl.kernel
def count_down(turn, order):
    pid = bl.program_id(0)
    while bl.atomic_add(turn, 0) != pid:
        pass
    bl.store(order + bl.atomic_add(order, 1) + 1, pid)
    bl.atomic_add(turn, -1)


def test_a_program_may_wait_for_a_later_one():
    order = np.zeros(5, np.int32)
    count_down[(4,)](np.int32([3]), order)
    assert order.tolist() == [4, 3, 2, 1, 0]


def test_a_wait_that_nothing_can_end_is_a_fault():
    with pytest.raises(blockdsl.KernelFault, match=r"deadlock: program \(2, 0, 0\)") as caught:
        count_down[(4,)](np.int32([1]), np.zeros(5, np.int32))
    assert "while bl.atomic_add(turn, 0) != pid" in str(caught.value)


# Each waits for `flags[0]` to be `pid`. The deadlock is to be reported at the first `while`.
SPINS = {
    "counting": "while bl.atomic_load(flags) != pid:\n    n += 1\nbl.atomic_max(flags + 2, n)",
    "counting in memory": "while bl.atomic_load(flags) != pid:\n    bl.atomic_add(flags + 2, 1)",
    "storing its count": (
        "while bl.atomic_load(flags) != pid:\n    n += 1\n    bl.store(counts + pid, n)"
    ),
    "backing off": (
        "while bl.atomic_load(flags) != pid:\n    n, idle = bl.minimum(2 * n + 1, 40), 0\n"
        "    while idle < n:\n        idle += 1"
    ),
    "looking around": ("while (bl.atomic_load(flags + n) != pid) | (n > 0):\n    n = (n + 1) % 3"),
    "under a lock": (
        "while n == 0:\n    while bl.atomic_cas(flags + 1, 0, 1) != 0:\n        pass\n"
        "    n = (bl.atomic_load(flags) == pid).to(bl.int32)\n    bl.atomic_xchg(flags + 1, 0)"
    ),
    "polling": "bl.atomic_poll(flags, pid)",
    "polling in stretches": ("while not bl.atomic_poll(flags, pid, timeout_ns=40):\n    n += 1"),
    "volatile": "while bl.load(flags, volatile=True) != pid:\n    n += 1",
}


def take_turns(tmp_path, spin, first):
    body = f"pid, n = bl.program_id(0), 0\n{spin}\n"
    body += "bl.store(order + bl.atomic_add(order, 1) + 1, pid)\nbl.atomic_add(flags, -1)\n"
    text = "@blockdsl.kernel\ndef k(flags, counts, order):\n" + textwrap.indent(body, "    ")
    flags, counts, order = np.int32([first, 0, 0]), np.zeros(3, np.int32), np.zeros(4, np.int32)
    load_module(tmp_path, text).k[3](flags, counts, order, launch_cooperative_grid=True)
    return order.tolist()


@pytest.mark.parametrize("checking", [contextlib.nullcontext, blockdsl.check])
@pytest.mark.parametrize("name", SPINS)
def test_any_spin_gives_way_and_none_hangs(name, checking, tmp_path):
    with checking():
        assert take_turns(tmp_path, SPINS[name], 2) == [3, 2, 1, 0]
        with pytest.raises(blockdsl.KernelFault, match=r"user.py:6: deadlock: program \(2, 0, 0"):
            take_turns(tmp_path, SPINS[name], 1)


@pytest.mark.parametrize("form", ["limit", "carried", "memory", "rival"])
def test_a_wait_that_a_count_will_end_is_no_deadlock(form):
    @blockdsl.kernel
    def patient(flag, count, FORM: bl.constexpr):
        n = 0
        while (bl.atomic_load(flag) == 0) & (n < 100 if FORM == "limit" else True):
            n += 1
            if FORM == "carried" and n == 100:
                bl.atomic_xchg(flag, 1)
            if FORM == "memory" and bl.atomic_add(count, 1) == 100:
                bl.atomic_xchg(flag, 1)
            if FORM == "rival":
                if bl.program_id(0) == 0:
                    bl.atomic_add(count, 1)
                elif bl.atomic_load(count) > 100:
                    bl.atomic_xchg(flag, 1)
        bl.atomic_add(flag + 1, 1)

    flag = np.zeros(2, np.int32)
    patient[2](flag, np.zeros(1, np.int32), form)
    assert flag.tolist() == [form != "limit", 2]
