"""Conversions, reductions, scans and barriers, on layouts that few kernels would reach."""

import random

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from blockdsl import sim
from blockdsl.backends.nvidia import CHIPS
from blockdsl.backends.nvidia.compile import NVIDIA_PASSES, NvidiaContext
from blockdsl.backends.nvidia.render import render
from blockdsl.backends.options import Options
from blockdsl.gpu.ir.registers import Fragment, const_vector, indices, thread_id
from blockdsl.gpu.ir.thread_ops import AliasInfo, GlobalAccess, ThreadOp
from blockdsl.gpu.layouts.conversion import (
    plan_conversion,
    plan_reduce_exchange,
    plan_scan_exchange,
    reaches,
    through_shared_memory,
)
from blockdsl.gpu.layouts.linear import Layout, bits
from blockdsl.gpu.lower.convert_layout import convert_layout
from blockdsl.gpu.lower.reduce_scan import ReduceScan
from blockdsl.ir import dtypes
from blockdsl.ir.ops import Access, Combine, Op, Param
from blockdsl.ir.uop import VOID, Graph, Program, Type, UOp, const, region
from blockdsl.passes.driver import Trace, run_passes

THREADS = 128
AFTER_LOWERING = NVIDIA_PASSES[[step.name for step in NVIDIA_PASSES].index("order_shared") :]


def run_threads(make, dtype, target):
    """Each thread's registers of the array that `make(chip)` gives, and the PTX."""
    context, graph = NvidiaContext(CHIPS[target], Options()), Graph()
    with graph.active():
        value = make(context.chip)
        count = value.numel
        out = UOp(Op.PARAM, Type(dtypes.PointerType(value.dtype)), (), Param(0, "out"))
        pointers = out.index(thread_id() * count + const_vector(range(count)))
        how = GlobalAccess((0,) * count, Access(), AliasInfo(frozenset([0]), Layout((), ()), False))
        store = UOp(
            ThreadOp.STORE, VOID, (pointers, const(True, dtypes.u1, value.shape), value), how
        )
        program = Program("threads", (out,), region([], [store]), graph)
    program = run_passes(program, AFTER_LOWERING, context, Trace(verify=True))
    ptx, result = (
        render(program, context.chip, context.options, 0),
        np.zeros((THREADS, count), dtype),
    )
    sim.run_ptx(ptx, [result], grid=1, threads=THREADS, shared_bytes=context.shared_bytes)
    return result, ptx


def scrambled(rng, index_bits, like=None, keep=0):
    """Of every element, with replicas. It shares its last `keep` thread bases with `like`."""
    kept = like.threads[7 - keep :] if like else ()
    free = [bit for bit in bits(index_bits) if bit not in kept]
    free += [0] * max(rng.randrange(2), 7 - keep - len(free))
    rng.shuffle(free)
    threads = (*free[: 7 - keep], *kept)
    return Layout(tuple(bit for bit in free[7 - keep :] if bit), threads[:5], threads[5:])


def elements(layout):
    return np.array([[layout.element(r, t) for r in range(layout.length)] for t in range(THREADS)])


@pytest.mark.parametrize("seed", range(60))
def test_any_layout_converts_to_any_other(seed):
    rng = random.Random(seed)
    index_bits, keep = rng.randint(0, 11), rng.choice([0, 2, 6, 7])
    dtype = rng.choice([np.int8, np.int16, np.int32, np.int64])
    source = scrambled(rng, index_bits)
    wanted = scrambled(rng, index_bits, source, keep)
    if rng.random() < 0.3:
        wanted = wanted.shifted(rng.randrange(1 << index_bits))

    def converted(chip):
        values = (indices(source) % 251).cast(dtypes.to_dtype(dtype))
        plan = plan_conversion(source, wanted, values.dtype.itemsize, chip)
        if plan.staging and seed % 2:
            size = max(16, plan.staging.shared.size // 4)
            plan = through_shared_memory(source, wanted, values.dtype.itemsize, chip, False, size)
            assert plan.staging.shared.size <= size or plan.staging.load.layout.length == 1
        assert reaches(plan, source, wanted)
        return convert_layout(Fragment(values, source), wanted, plan)

    result, ptx = run_threads(converted, dtype, rng.choice(["sm_80", "sm_90a"]))
    np.testing.assert_array_equal(result, (elements(wanted) % 251).astype(dtype))
    if keep == 7 and not wanted.origin:
        assert "shfl" not in ptx and "bar.sync" not in ptx


@pytest.mark.parametrize("origin", [0, 1 | 8, 4 | 16])
@pytest.mark.parametrize(
    "lanes, shuffles", [((4, 1, 16, 32, 64), 2), ((1, 4, 16, 32, 64), 4), ((4, 1, 2, 32, 64), 3)]
)
def test_a_register_bit_and_a_lane_bit_swap_with_one_shuffle_a_register(lanes, shuffles, origin):
    source = Layout((1, 2), (4, 8, 16, 32, 64), (128, 256))
    wanted = Layout(tuple(bit for bit in bits(7) if bit not in lanes), lanes, (128, 256), origin)

    def converted(chip):
        plan = plan_conversion(source, wanted, 4, chip)
        assert plan.cost.shuffles == shuffles
        return convert_layout(Fragment(indices(source), source), wanted, plan)

    result, ptx = run_threads(converted, np.int32, "sm_80")
    np.testing.assert_array_equal(result, elements(wanted))
    assert shuffles <= ptx.count("shfl") <= (4 if origin else shuffles)


@pytest.mark.parametrize("seed", range(40))
def test_reductions_and_scans_along_any_bits_keep_their_order(seed):
    """The combiner composes the maps `x -> a * x + b`, so it does not commute."""
    rng = random.Random(seed)
    index_bits, reverse = rng.randint(1, 11), rng.random() < 0.5
    low = rng.randrange(index_bits)
    length = rng.randint(1, index_bits - low)
    layout, axis = scrambled(rng, index_bits), bits(length, 1 << low)

    def combined(op, combine, starts):
        def make(chip):
            args = [UOp(Op.ARG, Type(dtypes.i32)) for _ in range(2 * len(starts))]
            plan = plan_scan_exchange if op is Op.SCAN else plan_reduce_exchange
            arg = Combine(0, reverse, plan(layout, axis, [4] * len(starts), chip))
            emitter = ReduceScan(UOp(op, VOID, (region(args, [], combine(*args)),), arg), chip)
            values = [indices(layout) * 2 + start for start in starts]
            if op is Op.SCAN:
                return emitter.scan(values, layout, axis)[0][-1]
            return emitter.reduce(values, layout, axis)[0]

        return run_threads(make, np.int32, "sm_80")[0]

    block = np.arange(1 << index_bits, dtype=np.int32).reshape(-1, 1 << length, 1 << low) * 2
    sums = np.broadcast_to(block.sum(1, keepdims=True), block.shape).ravel()
    found = combined(Op.REDUCE, lambda a, b: [a + b], [0])
    np.testing.assert_array_equal(found, sums[elements(layout.without(axis))])
    scanned, before = block + 5, 0
    for at in range(1 << length)[:: -1 if reverse else 1]:
        before = scanned[:, at] = (block[:, at] + 3) * before + scanned[:, at]
    found = combined(Op.SCAN, lambda a, b, c, d: [a * c, c * b + d], [3, 5])
    np.testing.assert_array_equal(found, scanned.ravel()[elements(layout)])


@pytest.mark.parametrize("warps", [(0, 0), (256, 512)])
def test_lanes_share_the_reduction_of_several_rows(warps):
    layout, axis = Layout((1, 2, 4), bits(5, 8), warps), bits(5, 8) + tuple(filter(None, warps))

    def make(chip):
        args = [UOp(Op.ARG, Type(dtypes.i32)) for _ in range(2)]
        arg = Combine(0, False, plan_reduce_exchange(layout, axis, [4], chip))
        node = UOp(Op.REDUCE, VOID, (region(args, [], [args[0] + args[1]]),), arg)
        return ReduceScan(node, chip).reduce([indices(layout)], layout, axis)[0]

    result, ptx = run_threads(make, np.int32, "sm_75")
    sums = np.arange(8 << len(axis)).reshape(-1, 8).sum(0)
    np.testing.assert_array_equal(result, np.tile(sums, (THREADS, 1)))
    assert ptx.count("shfl") == 9 + 8  # A butterfly takes 40 within the warp.


@blockdsl.kernel
def bump(x, SIZE: bl.constexpr):
    at = bl.arange(0, SIZE)
    bl.store(x + at, bl.load(x + at) + 1)
    bl.store(x + at, bl.load(x + at) * 2)


@pytest.mark.parametrize("size, barriers", [(1, 3), (32, 3), (512, 0)])
def test_only_replicated_loads_need_barriers_against_stores(size, barriers):
    x = np.arange(size, dtype=np.int32)
    binary = bump.compile(x, size, target="sm_80").binary
    sim.run_ptx(binary.ptx, [x], grid=1, threads=binary.threads, races=True)
    np.testing.assert_array_equal(x, (np.arange(size) + 1) * 2)
    assert binary.ptx.count("bar.sync") == barriers


@blockdsl.kernel
def turn(x, out, SIZE: bl.constexpr):
    at = bl.arange(0, SIZE)[:, None] * SIZE + bl.arange(0, SIZE)[None, :]
    bl.store(out + at, bl.trans(bl.load(x + at)))


def test_a_block_larger_than_shared_memory_moves_in_rounds():
    x = np.arange(256 * 256, dtype=np.int32).reshape(256, 256)
    out = np.zeros_like(x)
    with blockdsl.use_backend("sim:sm_75"):
        built = turn[1](x, out, 256, num_warps=16)
    np.testing.assert_array_equal(out, x.T)
    assert built.binary.shared_bytes == 64 << 10


def test_too_many_threads_are_refused():
    with pytest.raises(blockdsl.OutOfResources, match="2048 threads.*1024"):
        NvidiaContext(CHIPS["sm_80"], Options(num_warps=64))


@blockdsl.kernel
def keep_the_peak(x, tile, scale, shift):
    i = bl.program_id(0) * 64 + bl.arange(0, 64)
    scaled = bl.load(x + i) * scale
    score = scaled + shift
    at = i[:, None] * 16 + bl.arange(0, 16)[None, :]
    kept = bl.where(score == bl.max(score), scaled, 0)
    bl.store(tile + at, kept[:, None] + bl.load(tile + at))


def test_a_sum_that_is_computed_in_two_layouts_rounds_alike():
    x = np.random.default_rng(0).permutation(50 * 64).reshape(50, 64).astype(np.float32) + 1
    tile = np.zeros((50, 64, 16), np.float32)
    with blockdsl.use_backend("sim:sm_80"):
        keep_the_peak[50](x, tile, 1.1, 0.3)
    np.testing.assert_array_equal(tile[:, :, 0] != 0, x == x.max(1)[:, None])


@blockdsl.kernel
def bump_then_reverse(x, out):
    i = bl.arange(0, 512)
    bl.inline_asm_elementwise("red.global.add.u32 [$1], 1;", "=r,l", [x + i], bl.int32, False, 1)
    bl.store(out + i, bl.load(x + 511 - i))


def test_a_barrier_follows_impure_assembly_that_has_a_pointer():
    x = np.zeros(512, np.int32)
    ptx = bump_then_reverse.compile(x, x.copy(), target="sm_80").asm["ptx"]
    assert ptx.rindex("red.global") < ptx.index("bar.sync") < ptx.index("ld.global")
