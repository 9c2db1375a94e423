import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from blockdsl.backends.amd import CHIPS
from blockdsl.backends.amd.link import assembly
from blockdsl.backends.amd.render import render
from blockdsl.backends.options import Options
from blockdsl.gpu.ir.registers import shfl_bfly, thread_id
from blockdsl.gpu.ir.thread_ops import GlobalAccess, ThreadOp
from blockdsl.ir.dtypes import PointerType, i32, u1
from blockdsl.ir.ops import Access, Op, Param
from blockdsl.ir.uop import VOID, Graph, Program, Type, UOp, const, region
from blockdsl.sim import run_amdgpu
from tests.backends.amd import kernels


@pytest.mark.parametrize("target", ["gfx942", "gfx950", "gfx1100"])
def test_every_butterfly_mask(target):
    chip = CHIPS[target]
    size = chip.wave_size
    with Graph().active() as graph:
        out, thread = UOp(Op.PARAM, Type(PointerType(i32)), (), Param(0, "out")), thread_id()
        stores = [
            UOp(
                ThreadOp.STORE,
                VOID,
                (out.index(thread), const(True, u1), shfl_bfly(thread, mask)),
                GlobalAccess((8 * size * (mask - 1),), Access(), None),
            )
            for mask in range(1, size)
        ]
        program = Program("k", (out,), region([], stores), graph)
    llir, got = (
        render(program, "k", chip, 2 * size, Options(), None),
        np.zeros((size - 1, 2 * size), "i4"),
    )
    run_amdgpu(llir, [got], target=target, grid=1, threads=2 * size)
    np.testing.assert_array_equal(got, np.arange(1, size)[:, None] ^ np.arange(2 * size))
    assert ("ds_" in assembly(llir, target)) == (not chip.rdna)


@blockdsl.kernel
def folds(x, peak, running):
    i = bl.arange(0, 512)
    values = bl.load(x + i)
    bl.store(peak, bl.max(values))
    bl.store(running + i, bl.cumsum(values, dtype=values.dtype))


@pytest.mark.parametrize("dtype", ["i1", "i2", "f4", "i8", "f8"])
@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
def test_lanes_exchange_values_of_every_width(target, dtype):
    x = np.random.default_rng(0).integers(-99, 99, 512).astype(dtype)
    x *= 2**33 + 1 if x.itemsize == 8 else 1
    peak, running = np.zeros(1, dtype), np.zeros(512, dtype)
    kernels.launch(target, folds, x, peak, running)
    assert peak == x.max()
    np.testing.assert_array_equal(running, x.cumsum(dtype=dtype))


@blockdsl.kernel
def shares(x, y):
    i = bl.arange(0, 64)
    bl.store(y + i, bl.load(x + i) * bl.sum(bl.load(x + i) * bl.load(y + i)))


def test_a_sum_across_lanes_does_not_fuse_with_a_product():
    """Each lane would leave a different product unrounded, and lanes would disagree on the sum."""
    x, y = np.zeros((2, 64), np.float32)
    code = shares.compile(x, y, target="gfx942", num_warps=1).asm["amdgcn"]
    assert "v_add_f32" in code and "v_fma" not in code


@blockdsl.kernel
def counters(out):
    before = bl.extra.hip.memrealtime()
    bl.store(out, bl.extra.hip.smid())
    bl.store(out + 1, bl.extra.hip.memrealtime() - before)


@pytest.mark.parametrize(
    "target, unit, clock",
    [
        ("gfx942", "HW_ID, 8, 8", "s_memrealtime"),
        ("gfx1100", "HW_ID1, 10, 4", "MSG_RTN_GET_REALTIME"),
        ("gfx1201", "HW_ID1, 10, 4", "MSG_RTN_GET_REALTIME"),
    ],
)
def test_the_compute_unit_and_the_clock(target, unit, clock):
    out = np.full(2, -1)
    with blockdsl.use_backend(f"sim:{target}"):
        text = counters[1](out).asm["amdgcn"]
    assert out[0] == 0 < out[1] and unit in text and clock in text
    with pytest.raises(blockdsl.CompilationError, match="memrealtime.*AMD"):
        counters.compile(out, target="sm_80")
