"""Flat indices, gathers and scatters, wide division and histograms: forms and values."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from blockdsl.backends.cpu.ops import CpuOp
from blockdsl.backends.cpu.target import CPUS
from blockdsl.ir.ops import Op
from tests.backends.cpu.stages import after, arrays, nodes

random = np.random.default_rng(0)


def forms(kernel, *args, op=Op.LOAD):
    """Return the ops of the pointers of a kernel's block accesses, under any guard."""
    accesses = nodes(after("lower_accesses", kernel, *args), op)
    pointers = [x.operand("pointer") for x in accesses]
    return [x.src[1].op if x.op is CpuOp.GUARDED else x.op for x in pointers]


@blockdsl.kernel
def window(x, y, size):
    i = bl.program_id(0) * 64 + bl.arange(0, 64)
    row, col = i // size, i % size
    total = bl.zeros((64,), bl.int32)
    for down in range(-1, 2):
        inside = (row + down >= 0) & (row + down < size) & (col + down >= 0) & (col + down < size)
        total += bl.load(x + (row + down) * size + col + down, inside, 0)
    bl.store(y + row * size + col, total, row < size)


def test_quotients_that_cancel_leave_strides_and_a_test_of_the_row_leaves_a_box():
    program = after("lower_accesses", window, *arrays(2, "int32"), 13)
    assert not nodes(program, Op.FOR)
    assert forms(window, *arrays(2, "int32"), 13) == [CpuOp.STRIDED] * 3
    (store,) = nodes(program, Op.STORE)
    assert store.operand("mask").operand("usual").op is CpuOp.BOX


def test_an_unrolled_window_is_one_nest_whose_checks_materialize_nothing():
    assert not after("plan_fusion", window, *arrays(2, "int32"), 13).plan.materialized


def test_a_window_over_a_flat_index(processor):
    kernel = blockdsl.kernel(window.fn)
    for size in (2, 13, 30):
        x, y = random.integers(99, size=(2, size, size), dtype="int32")
        kernel[(blockdsl.cdiv(x.size, 64),)](x, y, size)
        padded = np.pad(x, 1)
        np.testing.assert_array_equal(y, padded[:-2, :-2] + x + padded[2:, 2:])


@blockdsl.kernel
def pad(x, y, size, total, shift, INDEX: bl.constexpr):
    i = bl.program_id(0).to(INDEX) * 128 + bl.arange(0, 128)
    plane, row, col = i // (size + 2) // 5, i // (size + 2) % 5 - 1, i % (size + 2) - 1
    inside = (i < total) & (row >= 0) & (row < 3) & (col >= 0) & (col < size)
    bl.store(y + i, bl.load(x + shift + (plane * 3 + row) * size + col, inside, 7), i < total)


@pytest.mark.parametrize("index", [bl.int32, bl.int64])
def test_rows_of_another_pitch_are_found_at_run_time(index):
    program = after("plan_fusion", pad, *arrays(2), 56, 999, 0, index)
    (load,) = nodes(program, Op.LOAD)
    assert load.operand("pointer").op is CpuOp.RUNS and nodes(program, CpuOp.SPAN)
    assert len(nodes(program, CpuOp.ANY_RUN)) == 1 and not program.plan.materialized


@pytest.mark.parametrize("dtype, index", [("float32", bl.int64), ("int8", bl.int32)])
def test_padding_with_rows_of_any_length(processor, dtype, index):
    kernel = blockdsl.kernel(pad.fn, do_not_specialize=["size", "total"])
    for size in (2, 5, 6, 7, 14, 15, 30, 57, 126, 300):
        x = random.integers(99, size=(3, 3, size)).astype(dtype)
        y = np.zeros((3, 5, size + 2), dtype)
        kernel[(blockdsl.cdiv(y.size, 128),)](x, y, size, y.size, 0, index)
        np.testing.assert_array_equal(y, np.pad(x, ((0, 0), (1, 1), (1, 1)), constant_values=7))


@pytest.mark.parametrize("size, shift", [(57, 2), (57, -2), (3, 2)])
def test_a_stray_run_faults_in_the_interpreters_words(size, shift):
    messages = []
    for backend in ("interpreter", "cpu"):
        x, y = np.zeros((3, 3, size), "float32"), np.zeros((3, 5, size + 2), "float32")
        with blockdsl.use_backend(backend), pytest.raises(blockdsl.KernelFault) as caught:
            pad[(blockdsl.cdiv(y.size, 128),)](x, y, size, y.size, shift, bl.int64)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


@blockdsl.kernel
def rows(x, picks, y, n, first, WIDTH: bl.constexpr):
    """An embedding and a bias by row, summed, and stored with a pitch."""
    i = first + bl.arange(0, 256)
    width = WIDTH or n
    row, col = i // width, i % width
    found = bl.load(x + 500 + bl.load(picks + 300 + row) * 7 + col) + bl.load(x + 300 + row)
    bl.store(y + 400 + row * (width + 1) + col, found + bl.sum(found, 0), i >= 0)


@pytest.mark.parametrize(
    "width, form", [(0, CpuOp.RUNS), (23, CpuOp.RUNS), (8, CpuOp.STRIDED), (3, Op.INDEX)]
)
def test_the_form_depends_on_a_constant_divisor(width, form):
    args = (*arrays(3, "int32"), 23, 16, width)
    assert forms(rows, *args, op=Op.STORE) == [form]


def test_runs_through_loaded_rows_from_negative_and_wrapping_indices(agree):
    x, picks = random.integers(40, size=(2, 2000), dtype="int32")
    assert forms(rows, x, picks, x.copy(), 23, 16, 0) == [CpuOp.RUNS] * 3
    agree(rows, (1,), x, picks, np.zeros(1000, "int32"), 23, -35, 0)
    agree(rows, (1,), x, picks, np.zeros(1000, "int32"), 0, 32, 8)
    agree(wraps, (1,), x, np.zeros(64, "int32"), 2**31 - 29, 23)


@blockdsl.kernel
def wraps(x, y, first, n):
    i = bl.arange(0, 64)
    bl.store(
        y + i, bl.load(x + 900 + (first + i) // n % 9 * 50 + (first + i) % n, (first + i) % n < 9)
    )


@blockdsl.kernel
def take(x, picks, y, z):
    i = bl.program_id(0) * 64 + bl.arange(0, 64)
    pick = bl.load(picks + i)
    value = bl.load(x + pick, pick >= 0, 5)
    bl.store(y + i, value)
    bl.store(z + pick, value + 1, pick >= 0)


def test_a_gather_makes_its_check_in_its_own_nest():
    plan = after("plan_fusion", take, *arrays(4, "int32")).plan
    ((load, fault),) = plan.checks.items()
    assert plan.nests[load].check is fault and fault not in plan.nests


@pytest.mark.parametrize(
    "dtype, index",
    [("float32", "int32"), ("float32", "int64"), ("int64", "int32"), ("int8", "int64")],
)
def test_masked_gathers_and_scatters(agree, processor, dtype, index):
    picks = np.where(random.random(128) < 0.4, -(1 << 30), random.permutation(128)).astype(index)
    x = random.integers(99, size=128).astype(dtype)
    agree(take, (2,), x, picks, np.zeros_like(x), np.zeros_like(x))


@pytest.mark.parametrize("name", ["avx2", "neon"])
def test_no_masked_access_is_left_for_llvm_to_split_into_branches(monkeypatch, name):
    monkeypatch.setenv("BLOCKDSL_CPU", name)
    x, y, z = arrays(3, "int16")
    text = blockdsl.kernel(take.fn).compile(x, *arrays(1, "int32"), y, z).binary.llir
    assert "llvm.masked" not in text


@pytest.mark.parametrize("name", CPUS)
def test_runs_and_gathers_compile_for_every_processor(monkeypatch, name):
    monkeypatch.setenv("BLOCKDSL_CPU", name)
    x, y, z = arrays(3)
    assert blockdsl.kernel(take.fn).compile(x, *arrays(1, "int32"), y, z).asm["object"]
    assert blockdsl.kernel(pad.fn).compile(x, y, 56, 999, 0, bl.int64).asm["object"]


def test_a_gather_faults_at_its_first_stray_lane_before_anything_is_stored():
    x, y, z = np.ones(64, "int32"), *arrays(2, "int32")
    picks = np.arange(64, dtype="int32")
    picks[[41, 50]] = 64, 70
    with pytest.raises(blockdsl.KernelFault, match="offset 64 of `x`"):
        take[(1,)](x, picks, y, z)
    assert not y.any()


@blockdsl.kernel
def head(x, y, n):
    i = bl.arange(0, 32)
    bl.store(y + i, bl.load(x + i, i < n, 9))


@pytest.mark.skipif(sys.platform != "linux", reason="calls mprotect")
def test_a_masked_load_of_bytes_stays_on_the_pages_of_its_lanes(processor):
    pages, y = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), "int8"), np.zeros(32, "int8")
    usable, barred = np.split(pages, 2)
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(barred.ctypes.data), mmap.PAGESIZE, 0)
    usable[:], kernel = 1, blockdsl.kernel(head.fn)
    for n in (2, 3, 8, 11):
        kernel[(1,)](usable[-n:], y, n)
        assert y.tolist() == [1] * n + [9] * (32 - n)


@blockdsl.kernel
def divide(a, b, out):
    i = bl.program_id(0) * 8 + bl.arange(0, 8)
    x, y = bl.load(a + i), bl.load(b + i)
    bl.store(out + 3 * i, x // y)
    bl.store(out + 3 * i + 1, x % y)
    bl.store(out + 3 * i + 2, x // 7)


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_wide_division_is_exact_at_multiples_and_at_its_limit(agree, processor, dtype):
    b = 1 + (random.integers(1 << 50, size=256) >> random.integers(50, size=256))
    a = np.maximum(random.integers(1 << 50, size=256) // b * b - np.arange(256) % 2, 0)
    a[:8], b[:8] = (1 << 50) - 1, [1, 2, 3, 7, 49, (1 << 50) - 1, 1 << 50, 1 << 25]
    a[8:40:8], b[40:64:8] = [1 << 50, -5, -(1 << 63), (1 << 63) - 1], [0, -1, (1 << 50) + 1]
    agree(divide, (32,), a.astype(dtype), b.astype(dtype), np.zeros(768, dtype))


@blockdsl.kernel
def digits(out, first, a, b):
    lane = bl.arange(0, 256)
    i = first + lane
    bl.store(out + lane, i % a)
    bl.store(out + 256 + lane, i // a % b)
    bl.store(out + 512 + lane, i // a // b)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_flat_index_divides_exactly_in_fp32(dtype):
    out, top = np.zeros(768, dtype), int(np.iinfo(dtype).max)
    kernel = blockdsl.kernel(digits.fn, do_not_specialize=["first", "a", "b"])
    assert nodes(after("divide_flat_indices", kernel, out, top, 3, 5), Op.FDIV)
    far = top // 3
    cases = [(far, a, 3) for a in (1, 2, 3, 7, 49, 255, 256, 257, 10**9)]
    cases += [
        (far // 10**8 * 10**8 - 9, 10**8, 1),
        (top - 255, 41, 2),
        (top - 9, 41, 2),
        (-far, 7, 5),
    ]
    for first, a, b in cases:
        kernel[(1,)](out, first, a, b)
        i = np.array(first, dtype) + np.arange(256, dtype=dtype)
        rows = (i - np.fmod(i, a)) // a
        wanted = np.fmod(i, a), np.fmod(rows, b), (rows - np.fmod(rows, b)) // b
        np.testing.assert_array_equal(out, np.concatenate(wanted))


@blockdsl.kernel
def count(x, counts, n):
    i = bl.arange(0, 256)
    bl.store(counts + bl.arange(0, 64), bl.histogram(bl.load(x + i, i < n, 3), 64, i != 5))


def test_a_histogram_counts_without_sorting(processor):
    x, counts = random.integers(-9, 200, 250, "int32"), np.zeros(64, "int32")
    kernel = blockdsl.kernel(count.fn)
    kernel[(1,)](x, counts, 250)
    kept = np.append(np.delete(x, 5), [3] * 6)
    np.testing.assert_array_equal(counts, np.bincount(kept[kept >= 0])[:64])
    program = after("plan_fusion", count, x, counts, 250)
    assert [program.plan.materialized] == [set(nodes(program, Op.HISTOGRAM))]


@blockdsl.kernel
def moments(x, y, out):
    i = bl.arange(0, 4)[:, None] * 64 + bl.arange(0, 64)[None, :]
    v = bl.load(x + i)
    total, peak = bl.sum(v, 1), bl.max(v * v, 1)
    bl.store(out + bl.arange(0, 4), total + peak + bl.sum(v - total[:, None], 1))
    bl.store(y + i, v + 1)
    bl.store(out + 4 + bl.arange(0, 4), bl.sum(v * bl.load(y + i), 1))


def test_reductions_merge_unless_one_needs_another_or_a_later_load(agree):
    program = after("merge_reductions", moments, *arrays(3, "int32"))
    assert sorted(len(x.operands("blocks")) for x in nodes(program, Op.REDUCE)) == [1, 1, 2]
    agree(moments, (1,), random.integers(-9, 9, 256, "int32"), *arrays(2, "int32"))


@blockdsl.kernel
def gemv(w, y, k):
    tile = w + bl.arange(0, 8)[:, None] * k + bl.arange(0, 64)[None, :]
    total = bl.zeros((8, 64), bl.float32)
    for start in range(0, k, 64):
        total += bl.load(tile + start)
    bl.store(y + bl.arange(0, 8), bl.sum(total, 1))


def test_a_loop_that_only_updates_a_tile_prefetches():
    program = after("plan_fusion", gemv, *arrays(2), 4096)
    (loop,) = nodes(program, Op.FOR)
    (copy,) = program.plan.exit_copies[loop.body]
    assert [block.shape for block in copy.prefetches] == [(8, 64)]
