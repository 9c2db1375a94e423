"""Neighbouring programs that run in one loop, or as one merged program."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from blockdsl.backends.base import HOST, Buffer
from blockdsl.backends.cpu.compile import MERGED_PASSES, Context, compile_for
from blockdsl.backends.cpu.ops import CpuOp
from blockdsl.backends.cpu.runtime.abi import Pool
from blockdsl.backends.cpu.target import CPUS, runnable
from blockdsl.backends.options import Merge, Options
from blockdsl.ir.ops import Op
from blockdsl.passes.driver import Trace, run_passes
from blockdsl.runtime import cache
from tests.backends.cpu.stages import nodes

random = np.random.default_rng(0)


def numbers(*shape):
    return random.integers(-9, 9, shape).astype("float32")


def merged(name, kernel, *args, size):
    """Return the program of a group as the pass `name` leaves it."""
    compiled = kernel.compile(*args)
    context = Context(CPUS["avx2"], Options(merge=compiled.binary.grouping.merge(size)))
    passes = MERGED_PASSES[: [step.name for step in MERGED_PASSES].index(name) + 1]
    return run_passes(compiled.program, passes, context, Trace(verify=True))


@blockdsl.kernel
def double(x, y, n, BLOCK: bl.constexpr):
    for start in range(bl.program_id(0) * BLOCK, n, bl.num_programs(0) * BLOCK):
        i = start + bl.arange(0, BLOCK)
        bl.store(y + i, 2 * bl.load(x + i, i < n), i < n)


@pytest.mark.parametrize("block", [1, 2])
def test_small_blocks_are_merged_once_a_launch_is_large(block):
    kernel, x, y = blockdsl.kernel(double.fn), numbers(40_003), numbers(40_003)
    for _ in range(3):
        binary = kernel[3](x, y, 99, block).binary
    assert binary.loops and not binary.groups
    assert kernel[3001](x, y, x.size, block).binary is binary  # a fast launch
    assert binary.groups and (y == 2 * x).all()


def test_threads_that_need_the_merged_code_at_once_get_the_same(monkeypatch):
    monkeypatch.setattr(cache, "load", lambda key: None)
    binary = blockdsl.kernel(double.fn).compile(numbers(9), numbers(9), 9, 1).binary

    def compile_merged(_):
        made = binary.recompile(merge=binary.grouping.merge(16))
        return made.llir, made.sites

    interval = sys.getswitchinterval()
    try:
        sys.setswitchinterval(1e-5)
        with ThreadPoolExecutor(4) as threads:
            together = set(threads.map(compile_merged, range(8)))
    finally:
        sys.setswitchinterval(interval)
    assert together == {compile_merged(0)}


@pytest.mark.parametrize("n", [-1, 13, 50, 163, 200])
def test_a_grid_stride_loop_in_place_runs_each_iteration_once(n):
    x = numbers(201)
    wanted = np.concatenate([2 * x[: max(n, 0)], x[max(n, 0) :]])
    assert double[50](x, x, n, 1, merge_programs=8).binary.groups
    assert (x == wanted).all()


def test_a_group_of_small_blocks_has_one_run_of_memory_and_one_box():
    program = merged("lower_accesses", double, numbers(9), numbers(9), 9, 16, size=4)
    (store,) = nodes(program, Op.STORE)
    pointer = store.operand("pointer")
    assert (pointer.op, pointer.shape) == (CpuOp.STRIDED, (64,)) and pointer.src[1].is_const(1)
    assert {box.shape for box in nodes(program, CpuOp.BOX)} == {(64,)}
    assert not any(node.shape for node in nodes(program, Op.IDIV))  # the group has one trip count


@blockdsl.kernel
def running_sums(x, y, n, COLUMNS: bl.constexpr):
    columns = bl.program_id(1) * COLUMNS + bl.arange(0, COLUMNS)
    at = (bl.program_id(0) * 32 + bl.arange(0, 32))[:, None] * n + columns[None, :]
    bl.store(y + at, bl.cumsum(bl.load(x + at), 0))


@pytest.mark.parametrize(("columns", "shape"), [(1, (32, 1, 8)), (4, (32, 8, 4))])
def test_columns_go_across_the_lanes(columns, shape):
    x, y = numbers(3, 32, 37 * columns), numbers(3, 32, 37 * columns)
    running_sums[3, 37](x, y, 37 * columns, columns, merge_programs=8)
    assert (y == x.cumsum(1)).all()
    (scan,) = nodes(merged("merge_programs", running_sums, x, y, 37, columns, size=8), Op.SCAN)
    assert scan.src[0].shape == shape


@blockdsl.kernel
def branching(x, y, total, n):
    p = bl.program_id(0)
    if p >= n:
        return
    value, steps = bl.load(x + p).to(bl.int32) + 10, 0
    while value != 1:
        value = 3 * value + 1 if value % 2 else value // 2
        steps += 1
    at, last = x, 0.0
    for _ in range(p % 5):
        last += bl.load(at + p % 3)
        at += 2
    if steps > 9:
        bl.device_assert(steps > 9)
        at = x + p
        bl.atomic_add(total, 1)
    bl.atomic_add(total + 1, 1)
    bl.store(y + p, steps + last + bl.load(at))


def test_programs_of_a_group_go_their_own_ways(agree, processor):
    args = numbers(50), numbers(50), np.zeros(2, "int32"), 41
    assert branching.compile(*args, merge_programs=16).binary.grouping.sizes == (16,)
    agree(branching, 53, *args, merge_programs=16)


@pytest.mark.parametrize("name", ["avx512", "neon"])
def test_merged_code_compiles_for_other_processors(name):
    program = running_sums.compile(numbers(9), numbers(9), 9, 1).program
    options = Options(merge=Merge(1, 16, 0, True))
    binary = compile_for(program, CPUS[name], options, Trace(verify=True))
    assert binary.code and f"<{CPUS[name].lanes()} x float>" in binary.llir


@blockdsl.kernel
def two_stores(x, y, z, places, bad):
    p = bl.program_id(0)
    bl.store(y + p, bl.load(x + p) + 1)
    bl.store(z + bl.load(places + p), 1.0)
    bl.device_assert(p != bad, "this one")


@pytest.mark.parametrize("in_place", [False, True])
def test_a_fault_names_the_first_program_and_its_line(in_place):
    x, z, places = np.zeros(40, "float32"), np.zeros(40, "float32"), np.arange(40, dtype="int32")
    y, places[[21, 23, 38]] = x if in_place else x.copy(), [77, 88, 99]
    for bad, message in (
        (-1, r"(?s)offset 77 of `z`.* program \(21, 0, 0\).*bl.store\(z"),
        (18, r"(?s)program \(18, 0, 0\): this one.*device_assert"),  # later in the group's code
    ):
        y[:] = 0
        with pytest.raises(blockdsl.KernelFault, match=message):
            two_stores[40](x, y, z, places, bad, merge_programs=8)
        assert (y[:19] == 1).all() and y.max() == 1  # no write is made twice
    binary = two_stores.compile(x, y, z, places, 18, merge_programs=8).binary
    assert binary.groups and binary.grouping.repeatable != in_place


def test_a_fault_in_a_loop_over_programs_names_its_program():
    with pytest.raises(blockdsl.KernelFault, match=r"offset 2961 .* program \(2, 16, 0\)"):
        running_sums[3, 37](numbers(2961), numbers(9999), 31, 1, merge_programs=1)


@blockdsl.kernel
def unmergeable(x, counter, WHY: bl.constexpr):
    p = bl.program_id(0)
    if WHY == "waits":
        while bl.load(counter) != p:
            pass
        bl.store(counter, p + 1)
    elif WHY == "uses an atomic's result":
        bl.store(x + p, bl.atomic_add(counter, 1))
    elif WHY == "an address is overwritten":
        bl.store(x + bl.load(x + p), 0)
    elif WHY == "counts without atomics":
        bl.store(counter + bl.load(x + p), bl.load(counter + bl.load(x + p)) + 1)
    elif WHY == "sums without atomics":
        bl.store(counter, bl.load(counter) + bl.load(x + p))
    elif WHY == "prints":
        bl.device_print("p", p)
    else:
        bl.store(x + p, bl.load(counter, volatile=WHY == "volatile"))


@pytest.mark.parametrize(
    "why",
    [
        "waits",
        "uses an atomic's result",
        "an address is overwritten",
        "counts without atomics",
        "sums without atomics",
        "prints",
        "volatile",
        "",
    ],
)
def test_what_may_not_be_merged(why):
    arrays = np.zeros((9,), "int32"), np.zeros(1, "int32")
    assert (unmergeable.compile(*arrays, why, merge_programs=4).binary.grouping is None) == bool(
        why
    )


@blockdsl.kernel
def then(a1, b1, a2, b2):
    return a1 * a2, b1 * a2 + b2


@blockdsl.kernel
def along_rows(x, y, WHAT: bl.constexpr):
    i = bl.program_id(0) * 64 + bl.arange(0, 64)
    row = bl.load(x + i)
    if WHAT == "recurrence":
        row = bl.associative_scan((row, row + 1), 0, then)[1]
    bl.store(y + i, bl.sort(row) if WHAT == "sort" else bl.cumsum(row) if WHAT == "sums" else row)


@pytest.mark.parametrize("what", ["sort", "recurrence", "sums"])
def test_rows_go_across_the_lanes_if_that_saves_shuffles(what, agree):
    x = numbers(19, 64).astype("int32")
    grouping = along_rows.compile(x, x.copy(), what).binary.grouping
    assert grouping is None if what == "sums" else grouping.inner_axes == 0
    if grouping:
        agree(along_rows, 19, x, x.copy(), what, merge_programs=8)


def test_programs_that_fill_a_vector_are_merged_only_if_every_core_has_work():
    x = numbers(2, 32, 16 * 600)
    binary = blockdsl.kernel(running_sums.fn).compile(x, y := x.copy(), x.shape[2], 16).binary
    words, args = binary.pool.words, [buffer_of(x), buffer_of(y), x.shape[2]]
    own = words[Pool.CORES]
    try:
        for cores, sizes in (128, []), (64, [4]):
            words[Pool.CORES] = cores
            binary.launch((2, 600, 1), args, HOST)
            assert list(binary.groups) == sizes and (y == x.cumsum(1)).all()
    finally:
        words[Pool.CORES] = own


@blockdsl.kernel
def centre(x, y, n):
    i = bl.arange(0, 16)
    row = bl.load(x + bl.program_id(0) * n + i, i < n, -99)
    bl.store(y + bl.program_id(0) * n + i, row - bl.max(row), i < n)


@pytest.mark.parametrize("n", [10, 16])
def test_small_ragged_rows_are_gathered_where_masks_are_slow(n, processor):
    x, y = numbers(21, n), numbers(21, n)
    grouping = centre[21](x, y, n, merge_programs=8).binary.grouping
    assert (y == x - x.max(1, keepdims=True)).all()
    assert grouping.gathers == (n == 10 and not processor.cheap_masks)
    (store,) = nodes(merged("lower_accesses", centre, x, y, n, size=8), Op.STORE)
    assert store.operand("pointer").shape == ((16, 8) if grouping.gathers else (8, 16))
    with pytest.raises(blockdsl.KernelFault, match=rf"offset {11 * n + 3} .* program \(11, 0, 0\)"):
        centre[21](x, numbers(11 * n + 3), n, merge_programs=8)


@blockdsl.kernel
def negate_tiles(x, y, m, n):
    rows = bl.program_id(0) * 4 + bl.arange(0, 4)[:, None]
    columns = bl.program_id(1) * 64 + bl.arange(0, 64)[None, :]
    on = (rows < m) & (columns < n)
    bl.store(y + rows * n + columns, -bl.load(x + rows * n + columns, on), on)


def test_tiles_that_only_stream_get_long_rows():
    x, y = numbers(7, 2000), numbers(7, 2000)
    assert negate_tiles.compile(x, y, 7, 2000).binary.grouping[:2] == (1, (16,))
    (store,) = nodes(merged("lower_accesses", negate_tiles, x, y, 7, 2000, size=16), Op.STORE)
    assert store.operand("pointer").shape == (4, 1024)
    negate_tiles[2, 32](x, y, 7, 2000, merge_programs=16)
    assert (y == -x).all()


@blockdsl.kernel
def inexact(x, y, n, pitch, scale, FORM: bl.constexpr):
    p, i = bl.program_id(0), bl.arange(0, 16)
    if FORM == "scalar":  # One product is the same in every program.
        total = scale * scale + bl.load(x + p)
        for row in range(3):
            total = (total + bl.load(x + row * pitch + p)) * scale
        bl.store(y + p, total + bl.exp(scale))
    elif FORM == "column":
        column = bl.load(x + i * pitch + p)
        bl.store(y + i * pitch + p, bl.cumsum(column, reverse=True) + bl.sum(column * column))
    else:
        row = bl.load(x + p * pitch + i, i < n)
        if FORM == "recurrence":
            row = bl.associative_scan((row, row * scale), 0, then)[1]
        bl.store(y + p * pitch + i, row / bl.sum(bl.exp(row)), i < n)


@pytest.mark.parametrize("form", ["scalar", "column", "ragged row", "recurrence"])
def test_a_program_gives_the_same_bits_in_any_grid(form, monkeypatch):
    monkeypatch.setenv("BLOCKDSL_CPU", "avx2" if "avx2" in runnable() else "")
    count, by_columns = 5003, form in ("scalar", "column")
    seeds = random.standard_normal((7, 16), "float32")
    rows = np.resize(seeds, (count, 16))  # so each of the seven is in groups, and in the tail
    x, results = np.ascontiguousarray(rows.T if by_columns else rows), []
    for grid in (1, 7, count):
        y = np.zeros_like(x)
        binary = inexact[grid](x, y, 13, x.shape[1], 1.2345, form).binary
        results.append((y.T if by_columns else y)[:grid].view("int32"))
    assert binary.groups and results[0].any()
    assert (results[1][0] == results[0]).all()
    assert (results[2] == np.resize(results[1], (count, 16))).all()


def buffer_of(x):
    return Buffer(x.ctypes.data, bl.float32, x.ctypes.data, x.ctypes.data + x.nbytes, HOST, True, x)


def test_long_rows_are_left_alone():
    assert double.compile(numbers(9), numbers(9), 9, 1024).binary.grouping is None


@pytest.mark.parametrize("size", [0, 3, 2048, -1, "4"])
def test_a_bad_size_is_refused(size):
    with pytest.raises(ValueError, match="merge_programs must be"):
        double[1](numbers(9), numbers(9), 9, 1, merge_programs=size)
