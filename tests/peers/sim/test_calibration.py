"""Triton's PTX is right on hardware, so it must be right here, and fault when it is damaged."""

import functools
import re

import ml_dtypes
import numpy as np
import pytest
from triton.tools.ragged_tma import create_ragged_descriptor

from benchmarks import machine_code
from benchmarks.triton_build import Tensor, build, descriptor, workloads
from blockdsl.errors import KernelFault
from tests.peers.sim import descriptor_kernels, feature_kernels
from tests.peers.sim.launches import Launch

# For each kind of synchronisation: its instructions, and what must be said when they are gone.
KINDS = {
    "barrier": (r"bar\.sync", "race|no initialised mbarrier"),
    "cp.async wait": (r"cp\.async\.wait_group", "still being written"),
    "wgmma wait": (r"wgmma\.wait_group", "still in flight|still being read"),
    "wgmma commit": (r"wgmma\.commit_group", "still in flight|still being read"),
    "wgmma fence": (r"wgmma\.fence", "`wgmma.fence` is missing"),
    "proxy fence": (r"fence\.proxy\.async", "outside the async proxy"),
    "mbarrier wait": (r"mbarrier\.try_wait[^;]*;\s*@!\w+ bra", "still being written"),
    "mbarrier arrival": (r"mbarrier\.arrive\.expect_tx", "deadlock"),
    "bulk wait": (r"cp\.async\.bulk\.wait_group", "still being read|still reading"),
    "bulk commit": (r"cp\.async\.bulk\.commit_group", "still being read|still reading"),
    "tensor map fence": (r"fence\.proxy\.tensormap", "needs a `fence.proxy.tensormap`"),
    "warp barrier": (r"bar\.warp\.sync", "race"),
}
HOPPER = ("barrier", "wgmma wait", "wgmma commit", "wgmma fence", "proxy fence")
BULK = ("mbarrier wait", "mbarrier arrival", "bulk wait", "bulk commit")


def simulate(built, grid, without=None):
    ptx = built.asm["ptx"]
    if without:
        ptx, removed = re.subn(rf"(@!?%p\d+\s+)?{KINDS[without][0]}[^;]*;", "", ptx)
        assert removed
    return Launch(built, "sm_90a", grid).run(ptx)


def assert_faults(built, grid, without):
    with pytest.raises(KernelFault, match=KINDS[without][1]):
        simulate(built, grid, without)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("name", workloads().SMALL)
def test_workload_is_right_and_needs_each_kind_of_synchronisation(name, target):
    case = workloads().SMALL[name]()
    built = build(case.kernel, case.args, case.meta, target)
    simulate(built, case.grid)
    case.check()
    present = [kind for kind, (text, _) in KINDS.items() if re.search(text, built.asm["ptx"])]
    if name in ("matmul-aligned-f16", "attention-causal-f16"):
        assert {"cp.async wait", *(HOPPER if target == "sm_90a" else ())} <= set(present)
    for kind in present:
        assert_faults(built, case.grid, kind)


@functools.cache
def product_by_descriptors(made_in_kernel, side, depth, num_warps):
    rng, (m, n, k) = np.random.default_rng(0), (144, 168, 336)
    a, b = (rng.integers(-2, 3, shape).astype(np.float16) for shape in ((m, k), (k, n)))
    out = np.zeros((m, n), np.float16)
    meta = {"BM": side, "BN": side, "BK": depth, "num_warps": num_warps}
    if made_in_kernel:
        kernel, args = descriptor_kernels.matmul_making_descriptors, (a, b, out, m, n, k)
    else:
        boxes = (side, depth), (depth, side), (side, side)
        kernel, args = descriptor_kernels.matmul, (*map(descriptor, (a, b, out), boxes), k)
    return build(kernel, args, meta, "sm_90a"), (-(-m // side),), out, a.astype(int) @ b.astype(int)


@pytest.mark.parametrize(
    "form", [(False, 64, 64, 4), (False, 128, 32, 8), (False, 64, 16, 4), (True, 64, 64, 4)]
)
def test_descriptor_product_is_exact(form):
    built, grid, out, expected = product_by_descriptors(*form)
    out[:] = np.nan
    simulate(built, grid)
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("kind", HOPPER + BULK)
def test_descriptor_product_needs(kind):
    assert_faults(*product_by_descriptors(False, 128, 32, 8)[:2], kind)


@pytest.mark.parametrize("kind", ["tensor map fence", "warp barrier"])
def test_descriptors_made_in_the_kernel_need(kind):
    assert_faults(*product_by_descriptors(True, 64, 64, 4)[:2], kind)


def test_descriptor_reduction():
    x = np.arange(40 * 32, dtype=np.float32).reshape(40, 32)
    out = np.ones((16, 32), np.float32)
    args = descriptor(x, (16, 32)), descriptor(out, (16, 32))
    simulate(build(descriptor_kernels.add_rows, args, {"ROWS": 16}, "sm_90a"), (3,))
    np.testing.assert_array_equal(out, 1 + np.pad(x, ((0, 8), (0, 0))).reshape(3, 16, 32).sum(0))


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a", "sm_120"])
def test_ragged_descriptors_wrap_their_addresses(target):
    x, ends = np.arange(40 * 32, dtype=np.float32).reshape(40, 32), np.array([0, 3, 19, 30], "i4")
    out, expected = np.zeros_like(x), np.zeros_like(x)
    args = [create_ragged_descriptor(Tensor(each), (16, 32)) for each in (x, out)]
    simulate(build(descriptor_kernels.add_sums, (*args, ends), {}, target), (3,))
    for rows in map(slice, ends, ends[1:]):
        expected[rows] = x[rows] + x[rows].sum(0)
    np.testing.assert_array_equal(out, expected)


def test_a_fault_names_the_line_of_tritons_kernel():
    case = workloads().SMALL["add"]()
    x, y, out, n = case.args
    built = build(case.kernel, (x, y[:-1].copy(), out, n), case.meta, "sm_80")
    with pytest.raises(
        KernelFault, match=r"kernels.py:\d+: load out of bounds: offset 5000"
    ) as info:
        simulate(built, case.grid)
    assert "bl.load(y" in str(info.value)


@pytest.mark.parametrize(
    ("target", "dtype", "accumulator", "layout", "step", "instruction"),
    [
        ("sm_80", ml_dtypes.bfloat16, "f4", "FF", 32, "m16n8k16.row.col.f32.bf16"),
        ("sm_80", "f2", "f2", "CC", 32, "m16n8k16.row.col.f16"),
        ("sm_80", "i1", "i4", "CF", 64, "m16n8k32.row.col.satfinite.s32.s8"),
        ("sm_80", "f8", "f8", "CC", 16, "m8n8k4.row.col.f64"),
        ("sm_89", ml_dtypes.float8_e4m3fn, "f4", "CC", 32, "m16n8k32.row.col.f32.e4m3"),
        ("sm_90a", "f8", "f8", "CF", 16, "row.col.f64"),
        ("sm_90a", "f2", "f2", "FC", 16, "m64n32k16.f16.f16"),
        ("sm_90a", ml_dtypes.bfloat16, "f4", "FF", 32, "m64n32k16.f32.bf16"),
        ("sm_90a", "f4", "f4", "CF", 16, "m64n32k8.f32.tf32"),
        ("sm_90a", "i1", "i4", "CF", 32, "m64n32k32.s32.s8"),
        ("sm_90a", ml_dtypes.float8_e5m2, "f4", "CC", 64, "m64n32k32.f32.e5m2"),
    ],
)
def test_product_is_exact(target, dtype, accumulator, layout, step, instruction):
    rng, shapes = np.random.default_rng(0), ((64, 256), (256, 32))
    a, b = (rng.integers(-2, 3, s).astype(dtype, order=o) for s, o in zip(shapes, layout))
    out = np.zeros((64, 32), accumulator)
    strides = [step // x.itemsize for x in (a, b) for step in x.strides]
    meta = {"N": 32, "K": 256, "STEP": step}
    built = build(feature_kernels.product, (a, b, out, *strides), meta, target)
    assert instruction in built.asm["ptx"]
    simulate(built, (1,))
    np.testing.assert_array_equal(out, a.astype(float) @ b.astype(float))


def test_tritons_fp8_promotion_counts_on_the_assembler_to_wait():
    """Its PTX adds a wgmma's result with no wait between, which the manual leaves undefined.

    `ptxas` puts the waits in. With those, the code is right here too.
    """
    a, out = np.ones((64, 256), ml_dtypes.float8_e4m3fn), np.zeros((64, 64), np.float32)
    built = build(feature_kernels.promoted_product, (a, a.copy(), out), {}, "sm_90a")
    with pytest.raises(KernelFault, match="register of a wgmma that is still in flight"):
        simulate(built, (1,))
    order = re.findall(r"QGMMA|WARPGROUP.DEPBAR", machine_code.disassemble(built.asm["cubin"]))
    assert order[:4] == ["QGMMA", "WARPGROUP.DEPBAR"] * 2
    fence, commit, wait = (
        f"wgmma.{x}.sync.aligned" for x in ("fence", "commit_group", "wait_group")
    )
    waited = re.sub(
        r"wgmma.mma_async[^;]*;", rf"{fence}; \g<0> {commit}; {wait} 0;", built.asm["ptx"]
    )
    Launch(built, "sm_90a", (1,)).run(waited)
    assert (out == 256).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_libdevice_is_as_accurate_as_on_hardware(dtype):
    rng = np.random.default_rng(0)
    x = (rng.standard_normal(128) * 10.0 ** rng.integers(-3, 30, 128)).astype(dtype)
    out, wide = np.zeros((4, 128), dtype), x.astype(np.float64)
    simulate(build(feature_kernels.functions, (x, out), {"N": 128}, "sm_80"), (1,))
    want = np.array([np.sin(wide), np.tanh(wide), np.log(np.abs(wide)), np.cbrt(wide)], dtype)
    np.testing.assert_array_max_ulp(out, want, 3)


def test_sort_histogram_and_argmax():
    x = np.random.default_rng(0).integers(0, 64, 256, np.int32)
    ordered, counts, peak = (np.zeros(size, np.int32) for size in (256, 64, 1))
    args = x, ordered, counts, peak
    simulate(build(feature_kernels.sort_and_count, args, {"N": 256}, "sm_90a"), (1,))
    np.testing.assert_array_equal(ordered, np.sort(x))
    np.testing.assert_array_equal(counts, np.bincount(x, minlength=64))
    assert peak[0] == x.argmax()


def test_spin_lock():
    lock, total = np.zeros(1, np.int32), np.zeros(128, np.int32)
    built = build(feature_kernels.add_under_lock, (lock, total), {}, "sm_80")
    simulate(built, (70,))
    assert (total == sum(range(70))).all()
    lock[0] = 1
    with pytest.raises(KernelFault, match="deadlock"):
        simulate(built, (70,))


def test_print_and_assert(capsys):
    x = np.array([1.5, 2.5], np.float32)
    built = build(feature_kernels.print_and_assert, (x,), {"debug": True, "num_warps": 1}, "sm_80")
    with pytest.raises(KernelFault, match=r"assertion failed in program \(1, 0, 0\): too large"):
        simulate(built, (2,))
    assert "pid (1, 0, 0) idx () value: 2.500000\n" in capsys.readouterr().out
