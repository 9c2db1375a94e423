"""Addressing, aliasing, bounds checks and atomics."""

import ctypes
import mmap
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from blockdsl.backends.cpu.runtime.abi import Atomics


@blockdsl.kernel
def copy_tile(x, out, rows, cols, down, across, WRAP: bl.constexpr):
    r = bl.program_id(0) * 32 + bl.arange(0, 32)[:, None]
    c = bl.program_id(1) * 32 + bl.arange(0, 32)[None, :]
    inside = (r < rows) & (c < cols)
    if WRAP:
        tile = bl.load(x + r % rows * down + c % cols * across)
    else:
        tile = bl.load(x + r * down + c * across, mask=inside)
    bl.store(out + r * cols + c, tile, mask=inside)


@pytest.mark.parametrize("wrap", [False, True])
@pytest.mark.parametrize("view", ["rows", "columns", "backwards"])
def test_tiles_of_views(processor, view, wrap):
    whole = np.arange(90 * 90, dtype="float32").reshape(90, 90)
    x = {"rows": whole[:, 3:], "columns": whole.T[:45], "backwards": whole[::-1, ::-2]}[view]
    out = np.zeros(x.shape, "float32")
    steps = [stride // 4 for stride in x.strides]
    blockdsl.kernel(copy_tile.fn)[(3, 3)](x, out, *x.shape, *steps, wrap)
    np.testing.assert_array_equal(out, x)


@blockdsl.kernel
def patterns(x, picks, out, n):
    i = bl.arange(0, 64)
    rows = bl.load(picks + bl.arange(0, 4))
    gathered = bl.load(x + rows[:, None] * 3 + bl.arange(0, 16)[None, :])
    total = bl.reshape(gathered, (64,)) + bl.load(x + 3 * i) + bl.load(x + 99 - i, mask=i < n)
    total += bl.load(x + i // n * 50 + i % n) + bl.load(x + bl.load(picks + i), mask=i % 3 == 0)
    bl.store(out + 2 * (63 - i), total, mask=i >= 5)


def test_strided_reversed_piecewise_and_gathered(agree, processor):
    x, picks = np.arange(200, dtype="int32") ** 2, np.arange(64) * 37 % 60
    agree(patterns, (1,), x, picks, np.zeros(128, "int32"), 37)


@blockdsl.kernel
def moved(x, out, SHIFT: bl.constexpr, STEP: bl.constexpr):
    i = bl.arange(0, 256)
    bl.store(out + SHIFT + i * STEP, bl.load(x + i * STEP) + 1)


@pytest.mark.parametrize("shift, step", [(0, 1), (1, 1), (17, 1), (0, 0)])
def test_a_load_ends_before_a_store_to_the_same_array(agree, shift, step):
    x = np.arange(300, dtype="float32")
    agree(moved, (1,), x, x, shift, step)


@blockdsl.kernel
def smooth(u, source, target, pitch, rows):
    at = bl.arange(0, 8)[:, None] * pitch + bl.arange(0, 32)[None, :]
    inside = bl.arange(0, 8)[:, None] < rows
    total = bl.zeros((8, 32), bl.int32)
    for iteration in range(2):
        here = bl.load(u + source + at, mask=inside, other=3)
        bl.store(
            u + target + at + iteration, here + bl.load(u + source + at + 1, mask=inside) + total
        )
        total = here


@pytest.mark.parametrize("pitch, rows", [(40, 8), (40, 5), (-40, 8)])
def test_views_of_one_array_at_every_distance(pitch, rows):
    for target in (400, 686, 687, 688, 689, 999, 1000, 1001, 1033, 1311, 1312, 1313, 1600):
        results = []
        for backend in ("interpreter", "cpu"):
            results.append(np.arange(2000, dtype="int32") ** 2)
            with blockdsl.use_backend(backend):
                smooth[(1,)](results[-1], 1000, target, pitch, rows)
        np.testing.assert_array_equal(*results)


def test_an_update_in_place_needs_no_scratch():
    x = np.zeros(300, "float32")
    assert moved.compile(x, x, 0, 1).binary.scratch_bytes == 0
    assert moved.compile(x, x, 1, 1).binary.scratch_bytes == 1024


@blockdsl.kernel
def stray(x, picks, out, shift, stride, KIND: bl.constexpr):
    i = bl.program_id(0) * 32 + bl.arange(0, 32)
    if KIND == "unused lanes":
        bl.store(out + i, bl.load(x + shift + i), mask=i < 5)
    elif KIND == "store":
        bl.store(x + shift + i * stride, 1.0)
    elif KIND == "gather":
        bl.store(out + i, bl.load(x + shift + bl.load(picks + i)))
    elif KIND == "rows":
        at = shift + bl.load(picks + i)[:, None] + bl.arange(0, 4)[None, :]
        bl.store(out + i, bl.sum(bl.load(x + at), 1))
    elif KIND == "wrapped":
        bl.store(out + i, bl.load(x + shift + i % stride))
    elif KIND == "atomic":
        bl.atomic_add(x + shift + i, 1.0)
    elif KIND == "cast":
        bl.store((x + shift).to(bl.pointer_type(bl.int8)) + i * stride, 1)
    else:
        bl.store(out, bl.load(x + shift))


@pytest.mark.parametrize(
    "kind, shift, stride",
    [
        ("unused lanes", 40, 1),
        ("store", -2, 1),
        ("store", 0, 2),
        ("gather", 40, 1),
        ("rows", 35, 1),
        ("wrapped", 60, 50),
        ("atomic", 37, 1),
        ("cast", 98, 1),
        ("scalar", 100, 1),
    ],
)
def test_a_stray_access_faults_in_the_interpreters_words(kind, shift, stride):
    messages = []
    for backend in ("interpreter", "cpu"):
        memory = bytearray(1200)
        x = np.frombuffer(memoryview(memory)[400:800], "float32")
        with blockdsl.use_backend(backend), pytest.raises(blockdsl.KernelFault) as caught:
            stray[(2,)](x, np.arange(64), np.zeros(64, "float32"), shift, stride, kind)
        messages.append(str(caught.value))
        assert not any(memory[:400] + memory[800:])
    assert messages[0] == messages[1]


def test_a_stride_that_wraps_back_into_the_array_faults():
    x = np.zeros(100, "float32")
    with pytest.raises(blockdsl.KernelFault, match=f"offset {1 << 59} of `x`"):
        stray[(1,)](x, np.arange(64), np.zeros(64, "float32"), 0, 1 << 59, "store")


@blockdsl.kernel
def firsts_of_pairs(x, out, n):
    i = bl.arange(0, 64)
    wanted = bl.join(bl.full((64,), True, bl.int1), i < n)
    first, _ = bl.split(bl.load(x + i[:, None] * 3 + bl.arange(0, 2), mask=wanted))
    bl.store(out + i, first)


@pytest.mark.skipif(sys.platform != "linux", reason="calls mprotect")
def test_a_masked_neighbour_on_the_next_page_is_not_read(processor):
    pages, out = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), "int32"), np.zeros(64, "int32")
    usable, barred = np.split(pages, 2)
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(barred.ctypes.data), mmap.PAGESIZE, 0)
    x = usable[-(63 * 3 + 1) :]
    x[:] = np.arange(x.size)
    blockdsl.kernel(firsts_of_pairs.fn)[(1,)](x, out, 63)
    np.testing.assert_array_equal(out, x[::3])


@blockdsl.kernel
def far_rows(x, out, pitch, DTYPE: bl.constexpr):
    at = bl.arange(0, 4)[:, None].to(DTYPE) * pitch.to(DTYPE) + bl.arange(0, 16)[None, :].to(DTYPE)
    bl.store(out + bl.arange(0, 4), bl.sum(bl.load(x + at), 1))


@pytest.mark.parametrize("dtype", [bl.int64, bl.uint32])
def test_offsets_past_two_to_the_31(dtype):
    pitch, out = 2**30 + 5, np.zeros(4, "int32")
    x = np.zeros(3 * pitch + 16, "int8")  # of which four pages are ever touched
    x[::pitch] = 1, 2, 3, 4
    far_rows[(1,)](x, out, pitch, dtype)
    assert out.tolist() == [1, 2, 3, 4]
    with pytest.raises(blockdsl.KernelFault, match=f"offset {x.size} of `x`"):
        far_rows[(1,)](x, out, pitch + 1, dtype)


def test_checks_can_be_turned_off():
    args = np.zeros(100, "float32"), np.arange(64), np.zeros(64, "float32"), 0, 1, "gather"
    assert stray.compile(*args).binary.sites
    assert not stray.compile(*args, bounds_check=False).binary.sites


@blockdsl.kernel
def accumulate(out, olds, n, SPREAD: bl.constexpr, MIXED: bl.constexpr):
    i = bl.arange(0, 2048)
    old = bl.atomic_add(out + i * SPREAD % 2048, 1.0, mask=i < n)
    bl.store(olds + bl.program_id(0) * 2048 + i, old)
    if MIXED:
        bl.atomic_max(out + i, -1.0)


@pytest.mark.parametrize(
    "dtype, spread, mixed",
    [
        ("float32", 1, False),
        ("float32", 3, False),
        ("float64", 1, True),
        (ml_dtypes.bfloat16, 1, False),
    ],
)
def test_float_adds_each_take_effect_once(dtype, spread, mixed):
    out, olds = np.zeros(2051, dtype)[3:], np.zeros((200, 2048), dtype)
    accumulate[(200,)](out, olds, 2040, spread, mixed)
    assert (out[np.arange(2040) * spread % 2048] == 200).all() and np.count_nonzero(out) == 2040
    assert (np.sort(olds[:, :2040].astype(float), 0) == np.arange(200)[:, None]).all()
    assert not olds[:, 2040:].any()


@blockdsl.kernel
def add_often(x, iterations, HOW: bl.constexpr):
    at = (bl.load(x).to(bl.pointer_type(bl.float32)) if HOW == "table" else x) + bl.arange(0, 16)
    for _ in range(iterations):
        if HOW == "swap":
            bl.atomic_add(at, bl.atomic_xchg(at, 0.0) + 1)
        else:
            bl.atomic_add(at, 1.0, scope="sys" if HOW == "sys" else "gpu")


def at_once(*launches):
    for x, how in launches:
        add_often.compile(x, 100_000, how)
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda each: add_often[1](each[0], 100_000, each[1]), launches))


@pytest.mark.parametrize("how", ["plain", "table"])
def test_float_adds_through_two_mappings_of_one_file_lose_nothing(tmp_path, how):
    """The locks go by address, so they help here no more than they do between processes."""
    np.zeros(16, "float32").tofile(file := tmp_path / "sums")
    views = [np.memmap(file, "float32") for _ in range(2)]
    at_once(*[(np.array([x.ctypes.data]) if how == "table" else x, how) for x in views])
    assert (views[0] == 200_000).all()


def test_a_float_add_is_atomic_with_another_launchs_exchange():
    x = np.zeros(16, "float32")
    at_once((x, "plain"), (x, "swap"))
    assert (x == 200_000).all()


def test_only_an_add_that_the_locks_cover_goes_without_a_compare_and_swap():
    x = np.zeros(16, "float32")
    assert "cmpxchg" not in add_often.compile(x, 2, "plain").asm["llir"]
    assert "cmpxchg" in add_often.compile(x, 2, "sys").asm["llir"]


@blockdsl.kernel
def tally(x, counts, olds, iterations, HOW: bl.constexpr):
    i = bl.arange(0, 64)
    for _ in range(iterations):
        if HOW == "one at a time":
            bl.atomic_add(counts + 3, 1)
        else:
            at = counts + (i if HOW == "rows" else bl.load(x + i))
            bl.store(olds + bl.program_id(0) * 64 + i, bl.atomic_add(at, 1, i != 9))
        if HOW == "both":
            bl.atomic_add(counts + 3, 1)


@pytest.mark.parametrize("dtype", ["int32", "float32", "uint64"])
def test_a_blocks_atomics_under_one_lock_each_take_effect_once(processor, dtype):
    x, counts, olds = (
        np.arange(64, dtype="int32") % 4,
        np.zeros(64, dtype),
        np.zeros((200, 64), dtype),
    )
    blockdsl.kernel(tally.fn)[(200,)](x, counts, olds, 1, "scattered")
    assert counts[:5].tolist() == [3200, 3000, 3200, 3200, 0] and not olds[:, 9].any()
    np.testing.assert_array_equal(np.sort(olds[:, ::4], None), np.arange(3200))


@pytest.mark.parametrize("how, each", [("scattered", 16), ("rows", 1)])
def test_plain_updates_end_when_another_launch_with_atomics_starts(how, each):
    x, counts, olds = (
        np.arange(64, dtype="int32") % 4,
        np.zeros(64, "int32"),
        np.zeros(128, "int32"),
    )
    for kind in (how, "one at a time"):
        tally.compile(x, counts, olds, 30_000, kind)

    def often():
        for _ in range(100):
            tally[(1,)](x, counts, olds, 3_008, "one at a time")

    with ThreadPoolExecutor() as threads:
        launches = [
            threads.submit(tally[(2,)], x, counts, olds, 30_000, how),
            threads.submit(often),
        ]
        for launch in launches:
            launch.result()
    assert counts[3] == 60_000 * each + 300_800


def test_the_lock_is_only_for_an_array_whose_every_atomic_can_take_it():
    def has_lock(how):
        args = (np.zeros(64, "int32") for _ in range(3))
        return "atomicrmw xchg" in tally.compile(*args, 2, how).binary.llir

    assert has_lock("rows") and has_lock("scattered")
    assert not has_lock("both") and not has_lock("one at a time")


@blockdsl.kernel
def poll_while_another_stores(flags, done, n, WIDTH: bl.constexpr):
    at = flags + bl.arange(0, WIDTH)
    if bl.program_id(0) == 0:
        poll: bl.constexpr = (
            bl.atomic_add if flags.dtype.element_ty.is_floating() else bl.atomic_max
        )
        while (bl.min(poll(at, 0)) < n) & (bl.atomic_load(done) == 0):
            pass
    else:
        for _ in range(n):
            bl.store(at, bl.load(at, volatile=True) + 1)
        bl.atomic_store(done, 1)


@pytest.mark.parametrize("dtype, width", [("int32", 256), ("float32", 256), ("float32", 1)])
def test_an_atomic_that_polls_a_flag_undoes_no_store(dtype, width):
    flags, done, n = np.zeros(width, dtype), np.zeros(1, "int32"), 1_000_000
    code = poll_while_another_stores[2](flags, done, n, width).binary.llir
    assert (flags == n).all()
    assert "cmpxchg" in code if dtype == "float32" else "atomicrmw xchg" not in code


@blockdsl.kernel
def add_rows(x, out, SLOW: bl.constexpr):
    i = bl.arange(0, 256)
    row = bl.load(x + i)
    bl.atomic_add(out + i, bl.exp(row) if SLOW else row)


def test_a_kernel_that_only_adds_atomically_is_known_to_be_serial():
    x, out = np.zeros(256, "float32"), np.zeros(256, "float32")
    assert add_rows.compile(x, out, False).binary.atomics is Atomics.MOST
    assert add_rows.compile(x, out, True).binary.atomics is Atomics.SOME
    assert moved.compile(x, out, 0, 1).binary.atomics is Atomics.NONE
