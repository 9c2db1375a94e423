"""What the passes on thread UOps make of masks, divisions, addresses and exponentials."""

import ml_dtypes
import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.ir.dtypes import i64
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.traverse import Schedule, toposort
from tests.gpu.stages import after, last_loop


def nodes(kernel, *args, until="simplify_threads"):
    return toposort([after(until, kernel, args, "sm_80")[0].body])


def run(kernel, *args, target="sm_80", grid=1):
    with blockdsl.use_backend(f"sim:{target}"):
        return kernel[grid](*args)


@blockdsl.kernel
def compare(out, cases):
    tile, limit = bl.load(cases + 2 * bl.program_id(0)), bl.load(cases + 2 * bl.program_id(0) + 1)
    i = tile * 1024 + bl.arange(0, 1024)
    tests = (i < limit) + 2 * (i <= limit) + 4 * (i > limit) + 8 * (i >= limit) + 16 * (i == limit)
    bl.store(out + bl.program_id(0) * 1024 + bl.arange(0, 1024), tests)


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_mask_compares_one_distance_with_constants(dtype, target):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    limits = [low, low + 515, -1, 0, 1, 514, 1023, 1024, high - 515, high]
    limits += [2**32, 2**32 + 3, -(2**32) + 3] * (dtype is np.int64)
    cases = np.array([(t, n) for t in (low >> 10, -1, 0, high >> 10) for n in limits], dtype)
    out = np.zeros((len(cases), 1024), np.int32)
    run(compare, out, cases, target=target, grid=len(cases))
    i, n = cases[:, :1] * 1024 + np.arange(1024, dtype=dtype), cases[:, 1:]
    np.testing.assert_array_equal(
        out, (i < n) + 2 * (i <= n) + 4 * (i > n) + 8 * (i >= n) + 16 * (i == n)
    )
    tests = [x for x in nodes(compare, out, cases) if x.op in (Op.CMPLT, Op.CMPLE) and x.shape]
    assert len(tests) >= 4
    assert all(ThreadOp.CONST_VECTOR in (x.src[0].op, x.src[1].op) for x in tests)


@blockdsl.kernel
def triangle(out):
    i, j = bl.arange(0, 32), bl.program_id(0).to(bl.int64) * 32 + bl.arange(0, 32)
    at = out + i[:, None] * 32 + i[None, :]
    bl.store(at, (j[:, None] < j[None, :]) + 2 * (j[:, None] == j[None, :]))


def test_a_common_first_index_cancels_so_that_32_bits_do():
    out = np.zeros((32, 32), np.int32)
    run(triangle, out)
    np.testing.assert_array_equal(out, np.triu(np.ones_like(out)) + np.eye(32))
    tests = [x for x in nodes(triangle, out) if x.op in Group.COMPARISON]
    assert tests and all(x.src[0].dtype is not i64 for x in tests)


@blockdsl.kernel
def first_columns(x):
    i = bl.arange(0, 2048)
    bl.store(x + i, 1, i < 1280)


def test_a_mask_is_constant_in_the_registers_where_no_thread_can_change_it():
    x = np.zeros(2048, np.int32)
    ptx = run(first_columns, x).asm["ptx"]
    np.testing.assert_array_equal(x, np.arange(2048) < 1280)
    assert ["@" in line for line in ptx.splitlines() if "st.global" in line] == [False, False, True]


@blockdsl.kernel
def divide(x, out, BY: bl.constexpr):
    i = bl.arange(0, 128)
    value = bl.load(x + i)
    bl.store(out + i, value // BY)
    bl.store(out + 128 + i, value % BY)


@pytest.mark.parametrize(
    "dtype, by", [(np.int32, 7), (np.int32, 2**31 - 1), (np.int64, 12), (np.int64, 2**40 + 1)]
)
def test_a_division_by_a_constant_is_a_multiplication(dtype, by):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x, out = np.random.default_rng(0).integers(low, high, 128, dtype), np.zeros((2, 128), dtype)
    x[:9] = low, low + 1, high, high // by * by, high // by * by - 1, -by, 1 - by, 0, by - 1
    ptx = run(divide, x, out, by).asm["ptx"]
    np.testing.assert_array_equal(out, [(x - np.fmod(x, by)) // by, np.fmod(x, by)])
    assert "div." not in ptx and "rem." not in ptx


@blockdsl.kernel
def take_apart(out, width):
    flat = bl.program_id(0).to(bl.int64)
    bl.store(out + flat, flat // width * 100 + flat % width)


@pytest.mark.parametrize(
    "width, want", [(3, [0, 1, 2, 100]), (0, [0, 1, 2, 3]), (-2, [0, 1, -100, -99])]
)
def test_a_quotient_and_remainder_of_widened_int32_are_one_32_bit_division(width, want):
    out = np.zeros(4, np.int64)
    ptx = run(take_apart, out, width, grid=4).asm["ptx"]
    assert out.tolist() == want
    assert (ptx.count("div."), ptx.count("div.s32"), ptx.count("rem.")) == (1, 1, 0)


@blockdsl.kernel
def add_rows(x, out, first, count, stride):
    column, total = bl.arange(0, 128), bl.zeros((128,), bl.int32)
    for repeat in range(2):
        start = first.to(bl.int64) + repeat
        for row in range(start, start + count):
            total += bl.load(x + row * stride + column)
    bl.store(out + column, total)


@pytest.mark.parametrize("count", [0, 3])
def test_a_loop_steps_a_64_bit_address_and_does_not_multiply(count):
    x, out = np.arange(8 * 130, dtype=np.int32).reshape(8, 130), np.ones(128, np.int32)
    run(add_rows, x, out, 2, count, 130)
    np.testing.assert_array_equal(out, (x[2 : 2 + count] + x[3 : 3 + count]).sum(0)[:128])
    program, _ = after("reduce_strength", add_rows, (x, out, 2, count, 130), "sm_80")
    inner = Schedule(program.body)[last_loop(program).body]
    assert [node.op for node in inner if node.dtype.bits == 64] == [Op.INDEX]


@blockdsl.kernel
def activations(x, out):
    i = bl.arange(0, 1024)
    value = bl.load(x + i)
    bl.store(out + i, bl.sigmoid(value))
    bl.store(out + 1024 + i, value / (1 + bl.exp(-value)))
    bl.store(out + 2048 + i, 1 + bl.exp(value))
    bl.store(out + 3072 + i, bl.exp(value))


def test_a_sigmoid_tests_no_range_and_keeps_its_subnormal_results():
    x, out = np.linspace(-140, 100, 1024, dtype=np.float32), np.zeros((4, 1024), np.float32)
    x[:4] = np.inf, np.nan, -88.5, 3e38
    ptx = run(activations, x, out).asm["ptx"]
    with np.errstate(all="ignore"):
        sigmoid, power = 1 / (1 + np.exp(-x)), np.exp(x)
        np.testing.assert_allclose(out, [sigmoid, x * sigmoid, 1 + power, power], 2e-5, 2e-45)
    on_amd = np.zeros_like(out)
    assert "fdiv" not in run(activations, x, on_amd, target="gfx942").asm["llir"]
    np.testing.assert_allclose(on_amd, out, 1e-6, 2e-45)
    assert 0 < out[0, 2] < 2.0**-126 and "div." not in ptx
    assert ptx.count("ex2.approx.ftz.f32") == ptx.count("ex2.approx.f32") == 8


@blockdsl.kernel
def residual(x, y, out, n):
    i = bl.arange(0, 1024)
    a, b = bl.load(x + i), bl.load(y + i)
    total = bl.where(i < n, (a.to(bl.float32) + b.to(bl.float32)).to(bl.bfloat16), a)
    bl.store(out + i, total.to(bl.float32))


def test_halves_are_added_and_selected_in_pairs_and_widened_by_one_instruction():
    x, y = np.random.default_rng(0).normal(size=(2, 1024)).astype(ml_dtypes.bfloat16)
    out = np.zeros(1024, np.float32)
    ptx = run(residual, x, y, out, 512).asm["ptx"]
    np.testing.assert_array_equal(out, np.where(np.arange(1024) < 512, x + y, x).astype(np.float32))
    assert ptx.count("fma.rn.bf16x2") == ptx.count("selp.b32") == ptx.count("0xffff0000") == 4
    assert "cvt" not in ptx


@blockdsl.kernel
def add_pages(x, pages, out, count, page_stride, row_stride):
    i, total = bl.arange(0, 512), bl.zeros((512,), bl.int32)
    for tile in range(count):
        page = bl.load(pages + tile).to(bl.int64)
        row = (tile * 512 + i) & 15
        total += bl.load(x + (page * page_stride + bl.program_id(0) + row * row_stride))
    bl.store(out + i, total)


def test_a_loop_adds_to_an_address_only_what_it_changes():
    x, out = np.arange(5 * 48, dtype=np.int32).reshape(5, 16, 3), np.zeros(512, np.int32)
    args = x, np.array([4, 1, 2], np.int32), out, 3, 48, 3
    run(add_pages, *args)
    np.testing.assert_array_equal(out, np.tile(x[[4, 1, 2], :, 0].sum(0), 32))
    program, _ = after("simplify_threads", add_pages, args, "sm_80")
    inner = Schedule(program.body)[last_loop(program).body]
    assert [node.op for node in inner if node.dtype is i64] == [Op.CAST, Op.MUL, Op.EXPAND]
    assert Op.AND not in [node.op for node in inner]


@blockdsl.kernel
def fold(x, out):
    block = bl.load(x + bl.arange(0, 32))
    bl.store(out, bl.sum(block))
    bl.store(out + 1, bl.max(block))
    bl.store(out + 2, bl.min(block))
    bl.store(out + 3, bl.xor_sum(block))


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_one_instruction_reduces_a_warps_integers(dtype):
    x, out = np.random.default_rng(0).integers(-99, 99, 32).astype(dtype), np.zeros(4, dtype)
    ptx = run(fold, x, out).asm["ptx"]
    assert out.tolist() == [x.sum(dtype=dtype), x.max(), x.min(), np.bitwise_xor.reduce(x)]
    assert ptx.count("redux.sync") == 4 and "shfl" not in ptx


@blockdsl.kernel
def quantize(x, out):
    i = bl.arange(0, 4)
    bl.store(out + i, bl.load(x + i).to(bl.int8))


def test_a_saturating_cast_to_a_byte_is_one_instruction():
    x, out = np.array([-1e9, -3.7, np.nan, 128], np.float32), np.ones(4, np.int8)
    ptx = run(quantize, x, out).asm["ptx"]
    assert out.tolist() == [-128, -3, 0, 127] and "min." not in ptx


@blockdsl.kernel
def add_columns(x, rows, out, count):
    i, j = bl.arange(0, 64), bl.arange(0, 32)
    starts, total = x + bl.load(rows + i)[:, None] * 64, bl.zeros((64, 32), bl.int32)
    for tile in range(count):
        total += bl.load(starts + tile * 32 + j)
    bl.store(out + i[:, None] * 32 + j, total)


def test_a_loop_moves_each_of_its_pointers_once():
    x, rows = np.arange(64 * 64, dtype=np.int32).reshape(64, 64), np.arange(64)[::-1].astype("i4")
    args = x, rows, np.zeros((64, 32), np.int32), 2
    run(add_columns, *args)
    np.testing.assert_array_equal(args[2], (x[:, :32] + x[:, 32:])[::-1])
    program, _ = after("simplify_threads", add_columns, args, "sm_80")
    assert [node.op for node in Schedule(program.body)[last_loop(program).body]].count(
        Op.INDEX
    ) == 1
