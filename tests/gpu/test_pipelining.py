"""Pipelined loops: every trip count, each way that a tile can arrive, and the switches."""

import re

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from benchmarks.workloads import cases
from blockdsl.backends.nvidia.binary import PtxBinary
from tests.gpu.products import matmul, multiply, small_integers

TILE = (64, 32, 32)
ROUTES = {
    "registers": ("sm_75", {}, "ld.global.v4"),
    "cp.async": ("sm_80", {}, "cp.async.cg"),
    "cp.async for wgmma": ("sm_90a", {"tma": False}, "fence.proxy.async"),
    "tma": ("sm_90a", {}, "cp.async.bulk.tensor"),
    "tma for mma.sync": ("sm_90a", {"wgmma": False}, "cp.async.bulk.tensor"),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("stages", [2, 4])
def test_none_one_and_few_iterations(route, stages):
    target, options, sign = ROUTES[route]
    for depth in (0, 16, 32, 64, 112, 288):
        built = multiply(target, "fp16", TILE, sizes=(80, 32, depth), num_stages=stages, **options)
        assert sign in built.asm["ptx"]


@pytest.mark.parametrize(
    "option, gone",
    [("wgmma", "wgmma"), ("tma", "cp.async.bulk"), ("async_copy", "mbarrier")],
)
def test_each_feature_has_its_switch(option, gone):
    assert gone in multiply("sm_90a", "fp16", TILE).asm["ptx"]
    assert gone not in multiply("sm_90a", "fp16", TILE, **{option: False}).asm["ptx"]


@pytest.mark.parametrize(
    "dtype, options, in_loop",
    [
        ("fp16", {}, 0),
        ("fp16", {"wgmma": False}, 1),
        ("fp16", {"tma": False}, 1),
        ("fp32", {"precision": "ieee"}, 1),
    ],
)
def test_a_loop_has_a_proxy_fence_only_if_threads_touch_its_tiles(dtype, options, in_loop):
    ptx = multiply("sm_90a", dtype, TILE, **options).asm["ptx"]
    loops = [body for _, body in re.findall(r"(?s)(?=(\$L\d+):(.*)bra.uni \1;)", ptx)]
    [main] = [body for body in loops if "mma" in body or "fma" in body]
    assert main.count("fence.proxy.async") == in_loop


def test_one_stage_or_no_copies_is_not_pipelined():
    assert "cp.async" not in multiply("sm_80", "fp16", TILE, num_stages=1).asm["ptx"]
    assert "cp.async" not in multiply("sm_80", "fp16", TILE, async_copy=False).asm["ptx"]


def test_a_wgmma_stays_in_flight_into_the_next_iteration():
    ptx = multiply("sm_90a", "fp16", TILE).asm["ptx"]
    assert ptx.index("wgmma.wait_group.sync.aligned 1") < ptx.index("wait_group.sync.aligned 0")


@pytest.mark.parametrize("length", [16, 64, 208])
@pytest.mark.parametrize("options", [{}, {"tma": False}, {"overlap": False}, {"num_stages": 2}])
def test_two_dots_overlap(length, options):
    case = cases.attention(2, length, 32, np.float16, 64, 32, causal=True, **options)
    with blockdsl.use_backend("sim:sm_90a"):
        built = case.kernel[case.grid](*case.args, **case.meta)
    case.check()
    overlaps = "wgmma.wait_group.sync.aligned 1" in built.asm["ptx"]
    assert overlaps == ("overlap" not in options)


@pytest.mark.parametrize("turned", ["", "ab"])
@pytest.mark.parametrize(
    "sizes, uses_tma", [((72, 40, 200), True), ((72, 40, 8), True), ((70, 44, 201), False)]
)
def test_the_launch_checks_the_alignment_that_compiling_cannot(
    sizes, uses_tma, turned, monkeypatch
):
    chosen, variant = [], PtxBinary.variant
    monkeypatch.setattr(
        PtxBinary, "variant", lambda *args: chosen.append(variant(*args)) or chosen[-1]
    )
    multiply("sm_90a", "fp16", TILE, sizes=sizes, turned=turned)
    assert ["cp.async.bulk" in binary.ptx for binary, _ in chosen] == [uses_tma]


@blockdsl.kernel
def prefix_product(a, b, out, K, stride, SIZE: bl.constexpr):
    i, acc = bl.arange(0, SIZE), bl.zeros((SIZE, SIZE), bl.float32)
    for start in range(0, stride, SIZE):
        at, inside = i[:, None] * stride + start + i[None, :], start + i[None, :] < K
        acc = bl.dot(bl.load(a + at, mask=inside), bl.load(b + at, mask=inside).T, acc)
    bl.store(out + i[:, None] * SIZE + i[None, :], acc)


@pytest.mark.parametrize("K", [-5, 3, 64, 67, 127, 190, 500])
def test_a_tma_load_is_clipped_at_any_column(K):
    a, b = (small_integers((64, 192), np.float16, seed) for seed in range(2))
    out, kept = np.zeros((64, 64), np.float32), slice(max(K, 0))
    with blockdsl.use_backend("sim:sm_90a"):
        assert "mbarrier" in prefix_product[1](a, b, out, K, 192, 64).asm["ptx"]
    np.testing.assert_array_equal(out, a[:, kept].astype(float) @ b[:, kept].T.astype(float))


def test_a_stride_that_no_tensor_map_takes_falls_back_to_cp_async():
    a, b = small_integers((64, 96), np.float16)[::-1], small_integers((96, 32), np.float16)
    out = np.zeros((64, 32), np.float32)
    with blockdsl.use_backend("sim:sm_90a"):
        built = matmul[1, 1](a, b, out, 64, 32, 96, -96, 1, 32, 1, *TILE, "tf32")
    assert built.binary.tensor_maps and "cp.async.cg" in built.binary.fallback.ptx
    np.testing.assert_array_equal(out, a.astype(float) @ b.astype(float))


@blockdsl.kernel
def described(a, b, out, M, N, K, shift, SIZE: bl.constexpr):
    left = bl.make_tensor_descriptor(a, [M, K], [K, 1], [SIZE, SIZE])
    right = bl.make_tensor_descriptor(b, [N, K], [K, 1], [SIZE, SIZE])
    result = bl.make_tensor_descriptor(out, [M, N], [N, 1], [SIZE, SIZE])
    m, n = bl.program_id(0) * SIZE, bl.program_id(1) * SIZE
    acc = bl.zeros((SIZE, SIZE), bl.float32)
    for k in range(0, K, SIZE):
        acc = bl.dot(left.load([m + shift, k]), right.load([n, k]).T, acc)
    result.store([m, n], acc)


@pytest.mark.parametrize("sizes", [(80, 48, 144), (70, 44, 136), (5, 12, 8)])
@pytest.mark.parametrize("shift", [0, -3, 7])
def test_descriptors_use_tma(sizes, shift):
    M, N, K = sizes
    a, b = small_integers((M, K), np.float16), small_integers((N, K), np.float16, 1)
    out = np.zeros((M, N), np.float32)
    with blockdsl.use_backend("sim:sm_90a"):
        built = described[2, 1](a, b, out, M, N, K, shift, 64)
    moved = np.pad(a.astype(float), ((8, 8), (0, 0)))[8 + shift :][:M]
    np.testing.assert_array_equal(out, moved @ b.T.astype(float))
    assert len(built.binary.tensor_maps) == 3 and "cp.async.c" not in built.asm["ptx"]


@blockdsl.kernel
def doubled(x, out, M, N, SIZE: bl.constexpr):
    source = bl.make_tensor_descriptor(x, [M, N], [N, 1], [SIZE, SIZE])
    target = bl.make_tensor_descriptor(out, [M, N], [N, 1], [SIZE, SIZE])
    corner = [bl.program_id(0) * SIZE, bl.program_id(1) * SIZE]
    target.store(corner, source.load(corner) * 2)


@pytest.mark.parametrize("columns, maps", [(72, 2), (80, 0)])
def test_a_lone_descriptor_takes_the_widest_way(columns, maps):
    x = small_integers((70, columns), np.float16)
    out = np.zeros_like(x)
    with blockdsl.use_backend("sim:sm_90a"):
        built = doubled[2, 2](x, out, *x.shape, 64)
    np.testing.assert_array_equal(out, x * 2)
    assert len(built.binary.tensor_maps) == maps and not built.binary.notes


@blockdsl.kernel
def paged(q, pages, table, out, count, tiles, SIZE: bl.constexpr):
    """Addresses come from a load and from a carried value, in a loop inside another."""
    at = bl.arange(0, SIZE)[:, None] * SIZE + bl.arange(0, SIZE)[None, :]
    for tile in range(tiles):
        queries = bl.load(q + tile * SIZE * SIZE + at)
        acc, entry = bl.zeros((SIZE, SIZE), bl.float32), tile
        for _ in range(count):
            acc = bl.dot(queries, bl.load(pages + bl.load(table + entry) * SIZE * SIZE + at), acc)
            entry = (entry * 3 + 1) % 7
        bl.store(out + tile * SIZE * SIZE + at, acc)


@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_90a"])
def test_indirect_tiles_in_a_persistent_loop(target):
    q, pages = small_integers((2, 64, 64), np.float16), small_integers((5, 64, 64), np.float16)
    table, out = np.array([4, 0, 3, 1, 1, 2, 0], np.int32), np.zeros((2, 64, 64), np.float32)
    with blockdsl.use_backend(f"sim:{target}"):
        built = paged[1](q, pages, table, out, 5, 2, 64)
    for tile, entries in enumerate([(0, 1, 4, 6, 5), (1, 4, 6, 5, 2)]):
        expected = q[tile].astype(float) @ pages[table[list(entries)]].astype(float).sum(0)
        np.testing.assert_array_equal(out[tile], expected)
    assert ("cp.async" in built.asm["ptx"]) == (target != "sm_75")


@blockdsl.kernel
def recurrence(x, count, SIZE: bl.constexpr):
    at = bl.arange(0, SIZE)[:, None] * SIZE + bl.arange(0, SIZE)[None, :]
    for step in range(count):
        tile = bl.load(x + step * SIZE * SIZE + at)
        bl.store(x + (step + 1) * SIZE * SIZE + at, bl.dot(tile, tile))


def test_a_load_of_what_the_loop_writes_stays_in_its_iteration():
    x = np.zeros((4, 16, 16), np.float32)
    x[0] = np.roll(np.eye(16), 1, 0)
    with blockdsl.use_backend("sim:sm_80"):
        built = recurrence[1](x, 3, 16)
    np.testing.assert_array_equal(x[3], np.roll(np.eye(16), 8, 0))
    assert any("may write what it reads" in note.text for note in built.binary.notes)


@blockdsl.kernel
def guarded(x, out, limit):
    at = bl.arange(0, 64)[:, None] * 64 + bl.arange(0, 64)[None, :]
    bl.device_assert(limit > 0, "no room")
    bl.store(out + at, bl.dot(bl.load(x + at), bl.load(x + at)))


@pytest.mark.parametrize("debug", [False, True])
def test_an_assertion_beside_a_dot_makes_no_call_unless_debugging(debug):
    x, out = np.ones((64, 64), np.float16), np.zeros((64, 64), np.float32)
    with blockdsl.use_backend("sim:sm_90a"):
        assert ("call" in guarded[1](x, out, 5, debug=debug).asm["ptx"].split()) == debug
        with pytest.raises(blockdsl.KernelFault, match="assertion failed.*no room"):
            guarded[1](x, out, -5, debug=debug)


@pytest.mark.parametrize("depth, slots", [(64, 2), (128, 1)])
def test_stages_are_dropped_as_far_as_needed(depth, slots):
    x = np.zeros((16, 16), np.float16)
    args = (x, x, np.zeros((16, 16), np.float32), *[16] * 3, 16, 1, 16, 1, 128, 256, depth, "tf32")
    fitted = matmul.compile(*args, target="sm_86", num_warps=8, num_stages=6).binary
    assert fitted.shared_bytes == 96 << 10 and "cp.async" in fitted.ptx
    assert any(f"keeps {slots} of" in note.text for note in fitted.notes)


@blockdsl.kernel
def two_phases(a, b, out, count):
    """The second phase's buffers take the bytes through which the first stored its result."""
    at = bl.arange(0, 64)[:, None] * 64 + bl.arange(0, 64)[None, :]
    for phase in range(2):
        acc = bl.load(a + at).T.to(bl.float32)
        for k in range(count):
            acc = bl.dot(bl.load(a + k * 4096 + at), bl.load(b + k * 4096 + at), acc)
        bl.store(out + phase * 4096 + at, acc)


def test_tma_reuses_the_bytes_of_other_buffers_after_a_fence():
    a, b = (small_integers((4, 64, 64), np.float16, seed) for seed in range(2))
    out = np.zeros((2, 64, 64), np.float32)
    with blockdsl.use_backend("sim:sm_90a"):
        built = two_phases[1](a, b, out, 4, num_stages=4)  # Any more memory would cost occupancy.
    np.testing.assert_array_equal(out, [a[0].T + (a.astype(float) @ b).sum(0)] * 2)
    buffers, result = 64 << 10, 16 << 10
    assert built.binary.tensor_maps and built.binary.shared_bytes < buffers + result
