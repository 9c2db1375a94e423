"""`cp.async`, mbarriers and TMA: their results, and each way to use them too early."""

import numpy as np
import pytest

from blockdsl.errors import KernelFault
from blockdsl.sim import TensorMap
from tests.sim.handwritten import aligned, result, run

WORDS = aligned(np.arange(1, 257, dtype=np.uint32))
LANE = np.arange(32)
OWN = "mad.lo.u32 %r1, %t, 4, %s; mad.wide.u32 %d0, %t, 4, %a0; setp.eq.u32 %p0, %t, 0;"
COPY = "cp.async.ca.shared.global [%r1+{0}], [%d0+{0}], 4; cp.async.commit_group;"
TWO_GROUPS = OWN + COPY.format(0) + COPY.format(128) + "cp.async.wait_group 1;"
INIT = OWN + "@%p0 mbarrier.init.shared.b64 [%s+2048], {}; bar.sync 0;"
EXPECT = "@%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%s+2048], {};"
BULK = "@%p0 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
BULK += "[%s+{0}], [%a0+{0}], 128, [%s+2048];"
LOADING = INIT.format(1) + EXPECT.format(128) + BULK.format(0)
READ = "ld.shared.u32 %r0, [%r1];"


def wait(parity, place="%s+2048"):
    return f"{{ W: mbarrier.try_wait.parity.shared.b64 %p7, [{place}], {parity}; @!%p7 bra W; }}"


def words(body, threads=32):
    return result(body, WORDS, threads=threads, shared=2064)


def test_a_wait_ends_only_the_older_groups():
    assert (words(TWO_GROUPS + READ) == LANE + 1).all()
    assert (
        words(TWO_GROUPS + "cp.async.wait_all; ld.shared.u32 %r0, [%r1+128];") == LANE + 33
    ).all()


def test_a_short_copy_fills_with_zeros_and_reads_no_further():
    body = """mad.lo.u32 %r1, %t, 16, %s; mad.wide.u32 %d0, %t, 16, %a0;
        mad.lo.s32 %r2, %t, -10, 16; max.s32 %r2, %r2, 0;
        cp.async.cg.shared.global [%r1], [%d0], 16, %r2; cp.async.wait_all;
        ld.shared.u32 %r0, [%r1+4];"""
    assert result(body, aligned(np.full(22, 1, "u1")), threads=3, shared=48).tolist() == [
        0x01010101,
        0x0101,
        0,
    ]


def test_a_copy_reads_its_source_as_late_as_it_may():
    body = OWN + COPY.format(0) + "st.global.u32 [%d0], 0; cp.async.wait_group 0;" + READ
    assert not result(body, WORDS.copy(), shared=128).any()


@pytest.mark.parametrize(
    "body",
    [
        LOADING + wait(0) + READ,
        INIT.format(1) + BULK.format(0) + wait(1) + EXPECT.format(128) + wait(0) + READ,
        INIT.format(32) + COPY.format(0)
        + "cp.async.mbarrier.arrive.noinc.shared.b64 [%s+2048];" + wait(0) + READ,
        INIT.format(32) + """xor.b32 %r2, %r1, 4; xor.b32 %r3, %t, 1; add.u32 %r3, %r3, 1;
            st.shared.u32 [%r2], %r3; mbarrier.arrive.shared.b64 %d1, [%s+2048];
            W: mbarrier.test_wait.shared.b64 %p1, [%s+2048], %d1; @!%p1 bra W;""" + READ,
    ],
)  # fmt: skip
def test_an_mbarrier_orders_what_came_before_its_phase_ended(body):
    assert (words(body) == LANE + 1).all()


PIPELINE = f"""setp.eq.u32 %p0, %t, 0; mov.u32 %r0, 0; mov.u32 %r4, 0;
    @%p0 mbarrier.init.shared.b64 [%s+2048], 1; @%p0 mbarrier.init.shared.b64 [%s+2056], 32;
    bar.sync 0; setp.ge.u32 %p1, %t, 32; @%p1 bra CONSUME; @!%p0 ret;
    PRODUCE: and.b32 %r5, %r4, 1; xor.b32 %r5, %r5, 1; {wait("%r5", "%s+2056")}
        fence.proxy.async; {EXPECT.format(128)} {BULK.format(0)} add.u64 %a0, %a0, 128;
        add.u32 %r4, %r4, 1; setp.lt.u32 %p1, %r4, 8; @%p1 bra PRODUCE; ret;
    CONSUME: and.b32 %r5, %r4, 1; {wait("%r5")} mad.lo.u32 %r1, %t, 4, %s;
        ld.shared.u32 %r2, [%r1+-128]; mbarrier.arrive.shared.b64 _, [%s+2056];
        add.u32 %r0, %r0, %r2; add.u32 %r4, %r4, 1; setp.lt.u32 %p1, %r4, 8; @%p1 bra CONSUME;"""


def test_a_producer_warp_feeds_a_consumer_warp():
    assert (words(PIPELINE, threads=64)[32:] == WORDS.reshape(8, 32).sum(axis=0)).all()
    read, arrive = "ld.shared.u32 %r2, [%r1+-128];", "mbarrier.arrive.shared.b64 _, [%s+2056];"
    with pytest.raises(KernelFault, match="race"):
        words(PIPELINE.replace(f"{read} {arrive}", f"{arrive} {read}"), threads=64)
    with pytest.raises(KernelFault, match="read outside the async proxy"):
        words(PIPELINE.replace("fence.proxy.async;", ""), threads=64)


STORE = (
    "@%p0 cp.async.bulk.global.shared::cta.bulk_group [%a1], [%s], 128; cp.async.bulk.commit_group;"
)
WRITE, FENCE, DONE = (
    "st.shared.u32 [%r1], %t;",
    "fence.proxy.async;",
    "cp.async.bulk.wait_group.read 0;",
)


@pytest.mark.parametrize("order", [FENCE + "bar.sync 0;", "bar.sync 0; @%p0 " + FENCE])
def test_a_proxy_fence_counts_on_either_side_of_the_barrier(order):
    out = aligned(np.zeros(32, np.uint32))
    run(OWN + WRITE + order + STORE + DONE, WORDS, out, shared=128)
    assert (out == LANE).all()


@pytest.mark.parametrize("read", [READ, "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%s];"])
@pytest.mark.parametrize(
    ("between", "is_enough"),
    [
        (FENCE + "bar.sync 0;", True),
        ("bar.sync 0; @%p0 " + FENCE, True),
        ("bar.sync 0;", False),
        ("@%p0 " + FENCE + "bar.sync 0;", False),
    ],
)
def test_a_bulk_copy_overwrites_what_was_read_only_after_a_fence(read, between, is_enough):
    body = LOADING + wait(0) + read + between + EXPECT.format(128) + BULK.format(0) + wait(1) + READ
    if is_enough:
        assert (words(body) == LANE + 1).all()
    else:
        with pytest.raises(KernelFault, match="read outside the async proxy"):
            words(body)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (TWO_GROUPS + "ld.shared.u32 %r0, [%r1+128];", "still being written"),
        (TWO_GROUPS + "ld.shared.u32 %r0, [%s];", "No barrier"),
        (TWO_GROUPS.replace("cp.async.commit_group;", "") + READ, "still being"),
        (
            OWN + WRITE + "bar.sync 0; ld.shared.u32 %r0, [%s];" + COPY.format(0),
            "writes byte 0, read",
        ),
        (LOADING + wait(1) + READ, "still being written"),
        (INIT.format(1) + EXPECT.format(256) + BULK.format(0) + wait(0), "deadlock"),
        (
            INIT.format(1)
            + EXPECT.format(128)
            + BULK.format(128)
            + BULK.format(0)
            + wait(0)
            + READ,
            "still being written",
        ),
        (LOADING, "in flight when the block exits"),
        (LOADING + "@!%p0 bra SKIP;" + wait(0) + "SKIP:" + READ, "race"),
        (INIT.format(1) + EXPECT.format(0) + EXPECT.format(0), "no thread has waited for"),
        (INIT.format(1) + "mbarrier.arrive.shared.b64 _, [%s+2048];", "32 arrivals"),
        (INIT.format(1) + "@%p0 st.shared.u32 [%s+2048], 0;", "Invalidate"),
        (INIT.format(1).replace("bar.sync 0;", "") + wait(1), "race"),
        (wait(0), "no initialised mbarrier"),
        (INIT.format(1) + WRITE + "bar.sync 0;" + BULK.format(0), "outside the async proxy"),
        (OWN + WRITE + "@%p0 " + FENCE + "bar.sync 0;" + STORE + DONE, "outside the async proxy"),
        (OWN + WRITE + FENCE + STORE + DONE, "No barrier"),
        (OWN + WRITE + FENCE + "bar.sync 0;" + STORE + "bar.sync 0;" + WRITE, "still being read"),
        (OWN + WRITE + FENCE + "bar.sync 0;" + STORE + DONE + WRITE, "No barrier"),
        (OWN + WRITE + FENCE + "bar.sync 0;" + STORE, "still reading shared memory"),
        (OWN + STORE + DONE, "the value stored is undefined"),
    ],
)
def test_misuse(body, cause):
    with pytest.raises(KernelFault, match=cause):
        run(body, WORDS, aligned(np.zeros(32, np.uint32)), shared=2056)


def load_box(tensor, x, y, place=0, **fields):
    """Return the 8 rows of 128 bytes that a TMA load leaves, from a map in global memory."""
    fields = {"dims": tensor.shape[::-1], "strides": tensor.strides[:1], "box": (32, 8), **fields}
    encoded = TensorMap(tensor, tensor.dtype.name, **fields).encode()
    copy = f"""mov.s32 %r2, {x}; mov.s32 %r3, {y};
        @%p0 cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes
        [%s+{place}], [%a0, {{%r2, %r3}}], [%s+2048];"""
    body = INIT.format(1) + EXPECT.format(1024) + copy + wait(0) + READ
    got = result(body, aligned(np.frombuffer(encoded, "u1")), tensor, threads=256, shared=2056)
    return got.view(tensor.dtype).reshape(8, 32)


def test_a_box_is_filled_outside_its_tensor():
    tensor = aligned(np.arange(1, 201, dtype="f4").reshape(10, 20))
    np.testing.assert_array_equal(load_box(tensor, -4, 5), np.pad(tensor[5:], ((0, 3), (4, 8))))
    want = np.pad(tensor[::2], ((1, 2), (0, 12)), constant_values=np.nan)
    got = load_box(tensor, 0, -2, box=(32, 16), element_strides=(1, 2), nan_fill=True)
    np.testing.assert_array_equal(got, want)


def test_a_swizzle_moves_each_rows_chunks_by_its_number():
    got = load_box(WORDS.reshape(8, 32), 0, 0, swizzle=128).reshape(8, 8, 4)
    for row in range(8):
        assert (got[row, np.arange(8) ^ row] == WORDS.reshape(8, 8, 4)[row]).all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"x": 1}, "starts inside 16 bytes"),
        ({"place": 64}, "no multiple of 128"),
        ({"place": 128, "swizzle": 128}, "no multiple of 1024"),
        ({"y": 1, "dims": (32, 9)}, "load out of bounds: offset 256"),
    ],
)
def test_bad_box(options, cause):
    with pytest.raises(KernelFault, match=cause):
        load_box(WORDS.reshape(8, 32), **{"x": 0, "y": 0, **options})


def test_a_tensor_map_that_one_warp_made_needs_a_barrier_before_another_uses_it():
    tensor = WORDS.reshape(8, 32)
    encoded = TensorMap(tensor, "uint32", dims=(32, 8), strides=(128,), box=(32, 1)).encode()
    make = """setp.eq.u32 %p1, %t, 32; mov.u32 %r2, 0;
        @%p1 tensormap.replace.tile.global_dim.global.b1024.b32 [%a0], 1, 4;
        @%p1 fence.proxy.tensormap::generic.acquire.gpu [%a0], 128;"""
    copy = """@%p0 cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes
        [%s], [%a0, {%r2, %r2}], [%s+2048];"""

    def launch(between):
        body = INIT.format(1) + make + between + EXPECT.format(128) + copy + wait(0)
        body += "ld.shared.u32 %r0, [%s+4];"
        return result(body, aligned(np.frombuffer(encoded, "u1")), tensor, threads=64, shared=2056)

    assert (launch("bar.sync 0;") == 2).all()
    with pytest.raises(KernelFault, match="another warp made this tensor map"):
        launch("")
