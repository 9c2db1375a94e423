"""What the interpreter does beyond giving each op its value, which tests/language covers."""

import tracemalloc

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl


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
