"""Tuning copies only what a launch touches, and short memory never fails the launch."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import blockdsl
import blockdsl.language as bl
from blockdsl.runtime import scratch, timing, trial

ROWS, WIDTH = 512, 1024  # a row of int32 is one chunk


@pytest.fixture
def copied(monkeypatch):
    """The sizes of the copies that the trials make."""
    sizes, copy = [], scratch.Place.copy
    monkeypatch.setattr(scratch.Place, "copy", lambda *a: (sizes.append(a[-1]), copy(*a)))
    monkeypatch.setattr(trial, "COPIED_WHOLE", 1 << 16)
    monkeypatch.setattr(timing, "MOST_REPEATS", 2)
    with blockdsl.use_backend("cpu"):
        yield sizes


def tune(kernel):
    configs = [blockdsl.Config({"W": width}) for width in (16, 64)]
    return blockdsl.autotune(configs, [], cache_results=False)(kernel)


@blockdsl.kernel
def add_to_rows(cache, slots, count, W: bl.constexpr):
    row = bl.load(slots + bl.program_id(0))
    if row >= 0:
        at = cache + row * WIDTH + bl.arange(0, W)
        for _ in range(WIDTH // W):
            bl.store(at, bl.load(at) + bl.load(at - WIDTH))
            at += W
    bl.atomic_add(count, 1)


@pytest.mark.parametrize("slots", [[400, -1, 3, 200], [-1]])
def test_scattered_rows_are_all_that_is_copied(slots, copied):
    cache, count = np.ones((ROWS, WIDTH), np.int32), np.zeros(1, np.int32)
    tuned = tune(add_to_rows)
    tuned[len(slots)](cache[1:], np.array(slots, np.int32), count)
    assert_array_equal(cache.mean(1), [1 + (row - 1 in slots and row > 0) for row in range(ROWS)])
    assert count[0] == len(slots) and len(tuned.configs_timings) == 2
    assert max(copied) < 4 * cache[0].nbytes


def test_the_copy_has_what_the_kernel_reads_too(copied):
    @blockdsl.kernel
    def fetch(x, W: bl.constexpr):
        far = bl.load(x + 300_000 + bl.arange(0, W))
        bl.device_assert(far == 300_000 + bl.arange(0, W))
        bl.store(x + bl.arange(0, W), far)

    x = np.arange(ROWS * WIDTH, dtype=np.int32)
    tune(fetch)[1](x[:1])
    assert x[0] == 300_000 and max(copied) < x.nbytes // 10


def test_addresses_that_depend_on_what_is_written_get_a_whole_copy(copied):
    @blockdsl.kernel
    def push(queue, tail, W: bl.constexpr):
        bl.atomic_add(queue + bl.atomic_add(tail, 1) * WIDTH, 1)

    queue, tail = np.zeros((ROWS, WIDTH), np.int32), np.zeros(1, np.int32)
    tune(push)[100](queue, tail)
    assert_array_equal(queue[:, 0], np.arange(ROWS) < 100)
    assert max(copied) == queue.nbytes


def test_a_stray_access_is_reported_with_the_arrays_true_size(copied):
    cache, count = np.ones((ROWS, WIDTH), np.int32), np.zeros(1, np.int32)
    with pytest.raises(blockdsl.KernelFault, match=f"offsets 0 to {cache.size - 1}"):
        tune(add_to_rows)[2](cache, np.array([5, 2 * ROWS], np.int32), count)
    assert (cache == 1).all()


def test_a_memory_map_larger_than_memory_is_tuned_on(copied, tmp_path):
    cache = np.memmap(tmp_path / "sparse", np.int32, "w+", shape=(2**24, WIDTH))  # 64 GiB
    cache[[4, 2**24 - 2]], count = 1, np.zeros(1, np.int32)
    tuned = tune(add_to_rows)
    tuned[2](cache, np.array([5, 2**24 - 1], np.int32), count)
    assert cache[5, 0] == cache[-1, -1] == 1 and len(tuned.configs_timings) == 2


def test_short_memory_leaves_the_launch_untuned_and_right(copied, monkeypatch):
    monkeypatch.setattr(scratch, "free_host_bytes", lambda: 1000)
    cache, count = np.ones((ROWS, WIDTH), np.int32), np.zeros(1, np.int32)
    with pytest.warns(RuntimeWarning, match="add_to_rows is not tuned, since memory"):
        tune(add_to_rows)[1](cache, np.array([5], np.int32), count)
    assert cache.sum() == cache.size + WIDTH and count[0] == 1
