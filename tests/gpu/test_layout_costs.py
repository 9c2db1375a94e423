"""The layouts that the cost search picks, and the passes that keep loads and registers few."""

import itertools
import random

import ml_dtypes
import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from blockdsl.gpu.ir.layout_ops import LayoutOp
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.gpu.layouts.linear import axis_bases
from blockdsl.gpu.layouts.min_cut import MinCut
from blockdsl.ir.ops import Op
from blockdsl.ir.traverse import toposort
from tests.gpu.products import small_integers
from tests.gpu.stages import after, effects

F16, F32, BF16 = np.float16, np.float32, ml_dtypes.bfloat16


def run(target, kernel, *args, **options):
    with blockdsl.use_backend(f"sim:{target}"):
        return kernel[1](*args, **options)


def bank_conflicts(kernel, *args, **options):
    binary = kernel.compile(*args, target="sm_90a", **options).binary
    return binary.simulate((1, 1, 1), kernel._bind(args, options)[0].values).total.bank_conflicts


def laid_out(target, kernel, *args, **options):
    return toposort([after("schedule_for_registers", kernel, args, target, **options)[0].body])


def having(nodes, op):
    return [node for node in nodes if node.op is op]


def staged(nodes):
    return [node for node in having(nodes, LayoutOp.CONVERT_LAYOUT) if node.arg.staging]


@blockdsl.kernel
def tile(base, ROWS: bl.constexpr, COLUMNS: bl.constexpr):
    return base + bl.arange(0, ROWS)[:, None] * COLUMNS + bl.arange(0, COLUMNS)[None, :]


def test_a_minimum_cut_takes_the_smallest_of_the_cheapest_subsets():
    rng = random.Random(0)
    for _ in range(100):
        costs = [rng.randint(-9, 9) for _ in range(6)]
        edges = [(*rng.sample(range(6), 2), rng.randint(0, 9)) for _ in range(9)]
        cut = MinCut()
        for vertex, cost in enumerate(costs):
            cut.taking(vertex, cost)
        for edge in edges:
            cut.taking_without(*edge)
        subsets = [set(x) for size in range(7) for x in itertools.combinations(range(6), size)]
        totals = [
            sum(costs[a] for a in x) + sum(cost for a, b, cost in edges if a in x and b not in x)
            for x in subsets
        ]
        assert cut.solve() == subsets[totals.index(min(totals))]


@blockdsl.kernel
def add_turned(x, y, out, FORM: bl.constexpr):
    turned, straight = bl.load(tile(x, 64, 64).T), bl.load(tile(y, 64, 64))
    if FORM == "turned first":
        total = turned + straight
    elif FORM == "turned last":
        total = straight + turned
    else:  # The narrow block is the one to convert.
        total = (turned * 2).to(bl.float16).to(bl.float32) * 0.5 + straight
    bl.store(tile(out, 64, 64), total)


@pytest.mark.parametrize("form", ["turned first", "turned last", "narrowed"])
def test_one_conversion_is_enough_in_any_order_of_operands(form):
    x, y, out = (small_integers((64, 64), F32, seed) for seed in range(3))
    run("sm_80", add_turned, x, y, out, form)
    np.testing.assert_array_equal(out, x.T + y)
    [conversion] = having(laid_out("sm_80", add_turned, x, y, out, form), LayoutOp.CONVERT_LAYOUT)
    assert conversion.dtype.itemsize == (2 if form == "narrowed" else 4)


@blockdsl.kernel
def gated(keys, gates, values, out, steps):
    acc = bl.zeros((64, 64), bl.float32)
    for step in range(steps):
        at = step * 4096
        left = bl.load(tile(keys + at, 64, 64).T) * bl.load(tile(gates + at, 64, 64).T)
        acc = bl.dot(left.to(bl.bfloat16), bl.load(tile(values + at, 64, 64)), acc)
    bl.store(tile(out, 64, 64), acc)


def test_arithmetic_on_tiles_that_came_by_tma_meets_few_bank_conflicts():
    keys, values = (small_integers((128, 64), BF16, seed) for seed in range(2))
    gates, out = small_integers((128, 64), F32, 2), np.zeros((64, 64), F32)
    assert bank_conflicts(gated, keys, gates, values, out, 2) <= 512
    np.testing.assert_array_equal(out, (keys.astype(F32) * gates).T @ values.astype(F32))
    assert not staged(laid_out("sm_90a", gated, keys, gates, values, out, 2))


@blockdsl.kernel
def tf32_product(a, b, out, steps):
    acc = bl.zeros((64, 64), bl.float32)
    for step in range(steps):
        right = bl.load(tile(b + step * 4096, 64, 64)).to(bl.float32)
        acc = bl.dot(bl.load(tile(a + step * 4096, 64, 64)), right, acc, input_precision="tf32")
    bl.store(tile(out, 64, 64), acc)


def test_an_operand_that_is_transposed_for_wgmma_meets_few_bank_conflicts():
    a, b = small_integers((2, 64, 64), F32), small_integers((2, 64, 64), F16, 1)
    out = np.zeros((64, 64), F32)
    assert bank_conflicts(tf32_product, a, b, out, 2) <= 512
    np.testing.assert_array_equal(out, (a @ b).sum(0))


@blockdsl.kernel
def rescaled(a, b, scales, out, group):
    columns = bl.load(scales + bl.arange(0, 128) // group * 3)
    product = bl.dot(bl.load(tile(a, 64, 16)), bl.load(tile(b, 16, 128)))
    bl.store(tile(out, 64, 128), product * columns[None, :])


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
@pytest.mark.parametrize("group", [1, 3, 32])
def test_the_scales_of_a_dots_columns_are_loaded_once(group, target):
    a, b = small_integers((64, 16), F16), small_integers((16, 128), F16)
    scales, out = small_integers((384,), F32), np.zeros((64, 128), F32)
    run(target, rescaled, a, b, scales, out, group)
    np.testing.assert_array_equal(out, a @ b * scales[np.arange(128) // group * 3])
    loads = having(laid_out(target, rescaled, a, b, scales, out, group), LayoutOp.LOAD)
    [load] = (load for load in loads if len(load.shape) == 1)
    assert load.arg.masks.length <= (4 if target == "gfx942" and group == 32 else 1)
    assert load.numel == (8 if group == 32 else 128)


@blockdsl.kernel
def unpacking(a, packed, scales, out, limit):
    k, n = bl.arange(0, 64)[:, None], bl.arange(0, 64)[None, :]
    codes = bl.load(packed + n * 32 + k // 2, k < limit, 0) >> (k % 2 * 4) & 15
    weights = codes.to(bl.float16) * bl.load(scales + n + k // 32 * 64)
    bl.store(tile(out, 64, 64), bl.dot(bl.load(tile(a, 64, 64)), weights))


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
@pytest.mark.parametrize("limit", [48, 47])
def test_packed_weights_are_loaded_once_and_in_vectors(limit, target):
    a, scales = small_integers((64, 64), F16), small_integers((2, 64), F16)
    packed, out = small_integers((64, 32), np.uint8), np.zeros((64, 64), F32)
    args = a, packed, scales, out, limit
    run(target, unpacking, *args)
    codes = np.stack([packed & 15, packed >> 4], 2).reshape(64, 64).T
    codes[limit:] = 0
    np.testing.assert_array_equal(out, a.astype(F32) @ (codes * scales.repeat(32, 0)))
    loads = {
        load.shape: load.arg for load in having(laid_out(target, unpacking, *args), LayoutOp.LOAD)
    }
    if limit == 48:  # An odd limit masks off half of a byte, so then the load keeps its shape.
        assert loads[32, 64].masks.length <= 2
    assert (2, 64) in loads and ((32, 64) in loads) == (limit == 48)


def test_a_false_hint_of_constancy_shrinks_no_load():
    @blockdsl.kernel
    def copy(x, out):
        i = bl.arange(0, 128)
        bl.store(out + i, bl.load(x + bl.max_constancy(i * 3, 4)))

    x, out = np.arange(384, dtype=F32), np.zeros(128, F32)
    run("sm_80", copy, x, out)
    np.testing.assert_array_equal(out, x[::3])


@blockdsl.kernel
def attend(q, k, v, out, steps):
    queries, acc = bl.load(tile(q, 128, 128)), bl.zeros((128, 128), bl.float32)
    for step in range(steps):
        scores = bl.dot(queries, bl.load(tile(k + step * 16384, 128, 128)).T)
        weights = (scores - bl.max(scores, 1)[:, None]).to(bl.float16)
        acc = bl.dot(weights, bl.load(tile(v + step * 16384, 128, 128)), acc)
    bl.store(tile(out, 128, 128), acc)


@pytest.mark.parametrize("warps", [4, 8])
def test_chained_dots_keep_each_row_in_one_warp(warps):
    x, out = np.zeros((128, 128), F16), np.zeros((128, 128), F32)
    nodes = laid_out("sm_80", attend, x, x.copy(), x.copy(), out, 5, num_warps=warps)
    for dot in having(nodes, LayoutOp.DOT):
        assert set(dot.type.layout.warps) <= set(axis_bases(dot.shape, 0))
    assert not any(reduce.arg.exchange for reduce in having(nodes, Op.REDUCE))


@blockdsl.kernel
def gradients(h, dh, a, b, out, total):
    state, change = bl.load(tile(h, 128, 128)), bl.load(tile(dh, 128, 128))
    overlap = bl.sum((state * change).to(bl.float32))
    first, second = bl.load(tile(a, 64, 128)), bl.load(tile(b, 64, 128))
    bl.store(tile(out, 64, 128), bl.dot(first, state))
    bl.store(tile(out + 8192, 64, 128), bl.dot(second, state))
    bl.store(tile(out + 16384, 64, 128), bl.dot(second, change))
    bl.store(total, overlap)


def test_large_operands_leave_their_registers_early():
    h, dh, a, b = (small_integers((n, 128), F16, i) for i, n in enumerate((128, 128, 64, 64)))
    out, total = np.zeros((3, 64, 128), F32), np.zeros(1, F32)
    args = h, dh, a, b, out, total
    ptx = run("sm_80", gradients, *args).asm["ptx"]
    h, dh, a, b = (x.astype(F32) for x in (h, dh, a, b))
    np.testing.assert_array_equal(out, [a @ h, b @ h, b @ dh])
    assert total == (h * dh).sum()
    # The sum does not wait for its store, and so keeps neither operand live.
    assert ptx.index("shfl") < ptx.rindex("mma")
    # No fragment of the right operands waits in registers for a second dot.
    mmas = effects(after("order_shared", gradients, args, "sm_80")[0].body, ThreadOp.MMA)
    assert len({mma.operand("b") for mma in mmas}) == len(mmas)
    # Operands go through shared memory as they were loaded, and as the MMAs take them.
    assert "prmt" not in ptx and "ldmatrix" in ptx


@blockdsl.kernel
def centre_rows(x, out):
    block = bl.load(tile(x, 4, 1024))
    bl.store(tile(out, 4, 1024), bl.cumsum(block - bl.max(block, 1)[:, None], 1))


def test_warps_take_whole_rows_if_that_saves_their_barriers():
    x, out = small_integers((4, 1024), F32), np.zeros((4, 1024), F32)
    assert run("sm_80", centre_rows, x, out).binary.shared_bytes == 0
    np.testing.assert_array_equal(out, (x - x.max(1, keepdims=True)).cumsum(1))
