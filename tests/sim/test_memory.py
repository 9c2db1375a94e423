"""Loads, stores and atomics: bounds, races, undefined values, and what is counted."""

import contextlib
import mmap

import numpy as np
import pytest

from blockdsl.errors import KernelFault, Location
from blockdsl.sim import Pointer
from tests.sim.handwritten import aligned, result, run

OWN = (
    "mad.lo.u32 %r1, %t, 4, %s; xor.b32 %r2, %r1, 4; xor.b32 %r3, %r1, 128; setp.eq.u32 %p0, %t, 0;"
)
WRITE = "st.shared.u32 [%r1], %t;"


def shared(body, **options):
    """%r1 is the thread's own word, %r2 its neighbour's, %r3 that of a thread in the other warp."""
    return result(OWN + body, threads=64, shared=256, **options)


def test_narrow_loads_extend_and_vectors_keep_their_order():
    data = aligned(np.array([-2, 3, 4, 5], np.int8))
    assert result("ld.global.s8 %r0, [%a0];", data)[0] == 2**32 - 2
    assert result("ld.global.nc.L1::evict_last.u8 %r0, [%a0];", data)[0] == 254
    run("ld.v4.u8 {%h0, %h1, %h2, %h3}, [%a0]; st.v2.u8 [%a0+2], {%h1, %h0};", data, threads=1)
    assert data.tolist() == [-2, 3, 3, -2]


def test_a_generic_address_reaches_each_space():
    body = """{ .local .b32 own; .shared .b32 common;
        st.local.u32 [own], 1; st.shared.u32 [common], 2;
        cvta.local.u64 %d0, own; cvta.shared.u64 %d1, common; cvta.const.u64 %d2, table;
        setp.eq.u32 %p1, %t, 1; setp.eq.u32 %p2, %t, 2; setp.eq.u32 %p3, %t, 3;
        @%p1 mov.u64 %d0, %d1; @%p2 add.u64 %d0, %d2, 4; @%p3 mov.u64 %d0, %a0;
        ld.u32 %r0, [%d0]; }"""
    got = result(body, np.array([4], "u4"), threads=4, module=".const .b32 table[2] = {9, 3};")
    assert got.tolist() == [1, 2, 3, 4]


def test_out_of_bounds_names_the_argument_that_the_address_came_from():
    both = np.zeros(64, np.float32)
    start = both.ctypes.data
    x, y = (Pointer(at, at, at + 128, name, 4) for at, name in ((start, "x"), (start + 128, "y")))
    with pytest.raises(
        KernelFault, match=r"store out of bounds: offset 32 of `x`, in program \(1,"
    ):
        run("mad.wide.u32 %d0, %i, 4, %a0; st.global.u32 [%d0], 1;", x, y, grid=2)
    assert not both.any()


def test_a_view_reaches_its_whole_allocation_and_no_further():
    base = np.arange(8, dtype=np.uint32)
    assert result("ld.global.u32 %r0, [%a0+-8];", base[2:4])[0] == 0
    assert result("ld.global.u32 %r0, [%a0];", base[::-1])[0] == 7
    with pytest.raises(KernelFault, match="load out of bounds: offset -3 of `arg0`"):
        run("ld.global.u32 %r0, [%a0+-12];", base[2:4])


def test_a_pointer_may_be_chosen_or_derived_from_several():
    x, y = np.array([1], "u4"), np.array([2], "u4")
    choice = "setp.eq.u32 %p0, %t, 0; selp.b64 %d0, %a0, %a1, %p0; ld.global.u32 %r0, [%d0];"
    assert result(choice, x, y, threads=2).tolist() == [1, 2]
    difference = "sub.u64 %d0, %a1, %a0; add.u64 %d0, %a0, %d0; ld.global.u32 %r0, [%d0];"
    assert result(difference, x, y)[0] == 2


def test_unchecked_launch_follows_an_address_in_an_integer():
    hidden = np.array([77], np.uint32)
    body = "ld.global.u32 %r0, [%a0];"
    assert result(body, hidden.ctypes.data, checked=False)[0] == 77
    with pytest.raises(KernelFault, match="out of bounds"):
        result(body, hidden.ctypes.data)
    with pytest.raises(KernelFault, match="out of bounds"):
        result(body, None, checked=False)


def test_an_argument_may_be_gigabytes_long():
    with mmap.mmap(-1, 5 << 30, flags=mmap.MAP_PRIVATE) as pages:
        huge = np.frombuffer(pages, np.uint8)
        run("mad.wide.u32 %d0, %t, 0x40000000, %a0; st.global.u8 [%d0], 9;", huge, threads=5)
        got = huge[:: 1 << 30].tolist()
        del huge
    assert got == [9] * 5


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("ld.global.u32 %r0, [%a0+2];", "misaligned global load"),
        ("ld.global.v4.u32 {%r0, %r1, %r2, %r3}, [%a0+16];", "out of bounds: offset 6"),
        ("st.global.u32 [%a1], 1;", "store to read-only memory: `arg1`"),
        ("red.global.add.u32 [%a2], 1;", "atomic out of bounds: address 0x0 is in no argument"),
        ("ld.shared.u32 %r0, [%s+16];", "shared-memory access out of bounds"),
        ("ld.shared.u32 %r0, [%s+-4];", "shared-memory access out of bounds"),
        ("st.shared.v2.u32 [%s+4], {%t, %t};", "misaligned shared-memory access"),
        ("{ .local .b32 own; st.local.u32 [own+4], 1; }", "local access out of bounds"),
    ],
)
def test_bad_access(body, cause):
    with pytest.raises(KernelFault, match=cause):
        run(body, aligned(np.zeros(6, "u4")), np.frombuffer(bytes(4), "u4"), None, shared=16)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (WRITE + "ld.shared.u32 %r0, [%r3];", "reads byte 128, written"),
        (WRITE + "ld.shared.u32 %r0, [%r2];", "reads byte 4, written"),
        (WRITE + "bar.warp.sync -1; ld.shared.u32 %r0, [%r3];", "reads byte 128, written"),
        (WRITE + "membar.cta; membar.cta; ld.shared.u32 %r0, [%r3];", "reads byte 128, written"),
        (WRITE + "ld.shared.u8 %r0, [%r3+3];", "reads byte 131, written"),
        (WRITE + "bar.sync 0; ld.shared.u32 %r0, [%r3];" + WRITE, "writes byte 0, read"),
        (WRITE + "bar.sync 0; ld.shared.u32 %r0, [%s]; @%p0 " + WRITE, "writes byte 0, read"),
        (WRITE + "st.shared.u32 [%r3], %t;", "writes byte 128, written"),
        ("st.shared.u32 [%s], %t;", "another value"),
        (WRITE + "atom.shared.add.u32 %r0, [%r3], 1;", "written"),
        (
            WRITE + "bar.sync 0; red.shared.add.u32 [%r3], 1; ld.shared.u32 %r0, [%r1];",
            "atomically",
        ),
    ],
)
def test_race(body, cause):
    with pytest.raises(KernelFault, match=f"shared-memory race: .*{cause}"):
        shared(body)


def test_a_race_is_found_behind_many_other_accesses():
    reads = "ld.shared.u32 %r0, [%r1];" * 600
    with pytest.raises(KernelFault, match="race"):
        shared(f"{WRITE} bar.sync 0; ld.shared.u32 %r0, [%r3]; {reads} {WRITE}")


@pytest.mark.parametrize(
    ("body", "want"),
    [
        (WRITE + "ld.shared.u32 %r0, [%r1];" + WRITE, np.arange(64)),
        (
            WRITE + "bar.warp.sync -1; ld.shared.u32 %r0, [%r2]; bar.warp.sync -1;" + WRITE,
            np.arange(64) ^ 1,
        ),
        ("st.shared.u32 [%s], 5; ld.shared.u32 %r0, [%s];", 5),
        ("st.shared.u32 [%r1], 5; st.shared.u32 [%r3], 5; ld.shared.u32 %r0, [%r1];", 5),
        (WRITE + "bar.sync 0; atom.shared.add.u32 %r0, [%s], 2;", 2 * np.arange(64)),
    ],
)
def test_no_race(body, want):
    assert (shared(body) == want).all()


def test_a_race_in_global_memory_is_a_fault_on_request():
    replicated = "ld.global.u32 %r0, [%a0]; add.u32 %r0, %r0, 1; {} @%p0 st.global.u32 [%a0], %r0;"
    own = "mad.wide.u32 %d0, %t, 4, %a0; ld.global.u32 %r0, [%d0]; st.global.u16 [%d0+2], 0;"
    cells = np.zeros(64, np.uint32)
    run(OWN + replicated.format(""), cells, threads=64)
    run(OWN + own + "bar.sync 0;" + replicated.format("bar.sync 0;"), cells, threads=64, races=True)
    assert cells[0] == 2
    for racy in (replicated.format("bar.warp.sync -1;"), own + "ld.global.u32 %r0, [%a0];"):
        with pytest.raises(KernelFault, match="global-memory race"):
            run(OWN + racy, cells, threads=64, races=True)


def test_two_stores_to_one_address_race_if_their_values_differ():
    both = (
        OWN
        + "@%p0 st.global.u32 [%a0], 1; {} setp.eq.u32 %p1, %t, 40; @%p1 st.global.u32 [%a0], {};"
    )
    for between, value in (("", 1), ("bar.sync 0;", 2)):
        run(both.format(between, value), np.zeros(1, np.uint32), threads=64, races=True)
    with pytest.raises(KernelFault, match="a store in thread 40.*another thread's store"):
        run(both.format("", 2), np.zeros(1, np.uint32), threads=64, races=True)


HANDOVER = """mad.wide.u32 %d0, %t, 4, %a0; setp.ne.u32 %p1, %b, {sender}; @%p1 bra RECEIVE;
    st.global.u32 [%d0], %t; {before} @%p0 {send}.global.u32 [%a1], 1; ret;
    RECEIVE: @!%p0 bra READ;
    SPIN: {receive}.global.u32 %r0, [%a1]; setp.eq.u32 %p2, %r0, 0; @%p2 bra SPIN;
    READ: {after} ld.global.u32 %r0, [%d0];"""
ORDERED = {
    "before": "bar.sync 0;",
    "send": "st.release.gpu",
    "receive": "ld.acquire.gpu",
    "after": "bar.sync 0;",
}


@pytest.mark.parametrize("sender", [0, 1])
@pytest.mark.parametrize(
    "changes, is_ordered",
    [
        ({}, True),
        ({"send": "red.release.sys.add"}, True),
        ({"before": "membar.gl; bar.sync 0;", "send": "st.volatile"}, False),
        ({"before": "bar.sync 0; membar.gl;", "send": "st.volatile"}, True),
        ({"receive": "ld.relaxed.gpu", "after": "fence.acq_rel.gpu; bar.sync 0;"}, True),
        ({"before": ""}, False),
        ({"send": "st.relaxed.gpu"}, False),
        ({"send": "st.release.cta"}, False),
        ({"receive": "ld.volatile"}, False),
        ({"after": "fence.acq_rel.cta;"}, False),
    ],
)
def test_a_handover_between_blocks_needs_its_whole_chain(sender, changes, is_ordered):
    body = OWN + HANDOVER.format(sender=sender, **ORDERED | changes)
    args = np.zeros(64, np.uint32), np.zeros(1, np.uint32)
    refusal = pytest.raises(KernelFault, match="another program's store")
    with contextlib.nullcontext() if is_ordered else refusal:
        run(body, *args, grid=2, threads=64, races=True)


def test_a_flag_in_shared_memory_orders_with_release_and_acquire():
    body = """@%p0 st.shared.u32 [%s], 0; bar.sync 0; setp.ne.u32 %p1, %t, 40; @%p1 bra SPIN;
        st.shared.u32 [%s+4], 8; st.{}.cta.shared.u32 [%s], 1;
        SPIN: ld.acquire.cta.shared.u32 %r0, [%s]; setp.eq.u32 %p1, %r0, 0; @%p1 bra SPIN;
        ld.shared.u32 %r0, [%s+4];"""
    assert (shared(body.format("release")) == 8).all()
    with pytest.raises(KernelFault, match="race"):
        shared(body.format("relaxed"))


@pytest.mark.parametrize(
    ("body", "use"),
    [
        ("add.u32 %r0, %r9, 1;", "the value stored"),
        ("@%p0 mov.u32 %r0, 1;", "the value stored is undefined, in thread 1"),
        ("@%p0 bra SKIP; mov.u32 %r0, 1; SKIP:", "the value stored is undefined, in thread 0"),
        ("ld.shared.u32 %r0, [%r1];", "the value stored"),
        ("st.shared.u32 [%r1], %r9; ld.shared.u32 %r0, [%r1];", "the value stored"),
        ("mov.u32 %r0, 0; @%p5 mov.u32 %r0, 1;", "the value stored"),
        ("mov.b16 %h0, 1; mov.b32 %r0, {%h0, %h1};", "the value stored"),
        ("ld.shared.u32 %r0, [%r9];", "an address"),
        ("@%p5 bra SKIP; SKIP:", "a branch's condition"),
        ("@%p5 " + WRITE, "the predicate of an access"),
    ],
)
def test_undefined_value(body, use):
    with pytest.raises(KernelFault, match=f"{use}.*\n.*nothing has written"):
        shared(body)


@pytest.mark.parametrize(
    "body",
    [
        "setp.eq.u32 %p1, 1, 1; selp.b32 %r0, 1, %r9, %p1;",
        "and.b32 %r0, %r9, 0; or.b32 %r0, %r0, 1;",
        "st.shared.u16 [%r1], 1; ld.shared.u32 %r0, [%r1]; prmt.b32 %r0, %r0, 0, 0x4410;",
        "mov.b16 %h0, 1; mov.b32 %r0, {%h0, %h1}; abs.f16x2 %r0, %r0; bfe.u32 %r0, %r0, 0, 16;",
        "@%p0 mov.u32 %r5, 1; shfl.sync.idx.b32 %r0, %r5, 0, 31, -1;",
    ],
)
def test_undefined_bits_that_are_dropped_do_no_harm(body):
    assert (result(OWN + body, shared=128) == 1).all()


@pytest.mark.parametrize(
    ("instruction", "start", "seen", "end"),
    [
        ("add.u32 %r0, [%a0], %t", 1, [1, 1, 2, 4], 7),
        ("max.s32 %r0, [%a0], %t", -5, [-5, 0, 1, 2], 3),
        ("min.u32 %r0, [%a0], %t", -5, [-5, 0, 0, 0], 0),
        ("xor.b32 %r0, [%a0], %t", 8, [8, 8, 9, 11], 8),
        ("inc.u32 %r0, [%a0], 2", 1, [1, 2, 0, 1], 2),
        ("dec.u32 %r0, [%a0], 2", 1, [1, 0, 2, 1], 0),
        ("exch.b32 %r0, [%a0], %t", 9, [9, 0, 1, 2], 3),
        ("cas.b32 %r0, [%a0], %t, 7", 2, [2, 2, 2, 7], 7),
        ("add.f32 %r0, [%a0], 0f00000001", 1, [1, 0, 0, 0], 0),  # subnormals are flushed
    ],
)
def test_atomics_take_turns(instruction, start, seen, end):
    cell = np.array([start], np.int32)
    assert result(f"atom.global.{instruction};", cell, threads=4).view("i4").tolist() == seen
    assert cell[0] == end


def test_vector_and_packed_atomics():
    floats, halves = aligned(np.ones(2, "f4")), np.array([2048, 0], "f2")
    body = """mov.f32 %r1, 1.0; mov.f32 %r2, 0.5; red.global.add.v2.f32 [%a0], {%r1, %r2};
        mov.b32 %r3, 0x3C003C00; red.global.add.noftz.f16x2 [%a1], %r3;"""
    run(body, floats, halves, grid=3)
    assert floats.tolist() == [97, 49]
    assert halves.tolist() == [2048, 96]  # each addition rounds


@pytest.mark.parametrize(
    ("load", "stride", "conflicts"),
    [
        ("u32 %r0", 4, 0),
        ("u32 %r0", 0, 0),
        ("u32 %r0", 8, 1),
        ("u32 %r0", 128, 31),
        ("u8 %r0", 1, 0),
    ]
    + [("u64 %d0", 8, 0), ("v2.u64 {%d0, %d1}", 16, 0), ("v2.u64 {%d0, %d1}", 128, 28)],
)
def test_bank_conflicts(load, stride, conflicts):
    body = f"mad.lo.u32 %r1, %t, {stride}, %s; ld.shared.{load}, [%r1];"
    total = run(body, grid=3, shared=4096).total
    assert (total.shared_requests, total.bank_conflicts) == (3, 3 * conflicts)


def test_counters_by_line():
    body = """.loc 1 7 0
        mad.wide.u32 %d0, %t, 8, %a0; ld.global.u64 %d1, [%d0]; setp.lt.u32 %p0, %t, 32; @%p0 ret;
        .loc 1 8 0
        mad.wide.u32 %d0, %t, 64, %a0; st.global.u8 [%d0], 0;"""
    lines = run(body, aligned(np.zeros(4096, "u1")), threads=64, module='.file 1 "k.py"').by_line
    load, store = lines[Location("k.py", 7)], lines[Location("k.py", 8)]
    assert (load.global_requests, load.sectors, load.widths) == (2, 16, {("global load", 8): 2})
    assert (store.instructions, store.global_requests, store.sectors) == (3, 1, 32)
