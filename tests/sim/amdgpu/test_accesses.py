import numpy as np
import pytest
from numpy.testing import assert_array_equal

from blockdsl import KernelFault
from blockdsl.sim import run_amdgpu
from tests.sim.amdgpu.snippets import ACQUIRE, BARRIER, RELEASE, each, run

BARE = "call void @llvm.amdgcn.s.barrier()"
WAVE_FENCE = 'fence syncscope("wavefront") acq_rel'


def exchange(between, distance):
    body = f"""%mine = getelementptr i32, ptr addrspace(3) @lds, i32 %t
        store i32 %t, ptr addrspace(3) %mine, align 4
        {between}
        %other = xor i32 %t, {distance}
        %theirs = getelementptr [4 x i8], ptr addrspace(3) @lds, i32 %other
        %r = load i32, ptr addrspace(3) %theirs, align 4"""
    assert_array_equal(each(body, "i4", threads=128, shared_bytes=512), np.arange(128) ^ distance)


@pytest.mark.parametrize(("between", "distance"), [(BARRIER, 64), (WAVE_FENCE, 1), ("", 0)])
def test_ordered_exchanges_through_lds(between, distance):
    exchange(between, distance)


@pytest.mark.parametrize(
    ("between", "distance"),
    [
        ("", 1),
        (WAVE_FENCE, 64),
        (BARE, 64),
        (f"{RELEASE}\n{BARE}", 64),
        (f"{BARE}\n{ACQUIRE}", 64),
        (f"{RELEASE}\n{ACQUIRE}", 64),
    ],
)
def test_a_barrier_needs_both_fences(between, distance):
    with pytest.raises(KernelFault, match="shared-memory race"):
        exchange(between, distance)


def buffer_load(offsets, size=2**31 - 2):
    data, out = np.arange(10, 14, dtype="i4"), np.zeros(len(offsets), "i4")
    made = f"@llvm.amdgcn.make.buffer.rsrc.p8.p1(ptr addrspace(1) %a0, i16 0, i64 {size}, i32 0)"
    load = "@llvm.amdgcn.raw.ptr.buffer.load.i32"
    body = f"""%b = call ptr addrspace(8) {made}
        %p = getelementptr i32, ptr addrspace(1) %a1, i32 %t
        %o = load i32, ptr addrspace(1) %p, align 4
        %v = call i32 {load}(ptr addrspace(8) %b, i32 %o, i32 0, i32 0)
        %q = getelementptr i32, ptr addrspace(1) %a2, i32 %t
        store i32 %v, ptr addrspace(1) %q, align 4"""
    run(body, data, np.int32(offsets), out, threads=len(offsets))
    return out.tolist()


def test_a_buffer_load_out_of_range_gives_zero():
    assert buffer_load([4, -(2**31), 12]) == [11, 0, 13]
    assert buffer_load([4, 8, -4], size=8) == [11, 0, 0]


@pytest.mark.parametrize(("offset", "element"), [(16, 4), (-4, -1)])
def test_a_stray_offset_is_not_taken_for_a_mask(offset, element):
    with pytest.raises(KernelFault, match=f"load out of bounds: offset {element} of `%a0`"):
        buffer_load([0, offset])


def test_an_access_must_have_the_alignment_that_it_promises():
    body = """%p = getelementptr i8, ptr addrspace(1) %a0, i32 4
        %v = load <2 x i32>, ptr addrspace(1) %p, align {}"""
    assert run(body.format(4), np.zeros(2, "i8")).total.widths == {("global load", 4): 2}
    with pytest.raises(KernelFault, match="misaligned"):
        run(body.format(8), np.zeros(2, "i8"))


def test_a_lock_serialises_work_groups():
    lock, total = np.zeros(1, "i4"), np.zeros(1, "i4")
    body = """br label %spin
        spin:
        %pair = cmpxchg ptr addrspace(1) %a0, i32 0, i32 1 acquire monotonic, align 4
        %won = extractvalue { i32, i1 } %pair, 1
        br i1 %won, label %held, label %spin
        held:
        %old = load i32, ptr addrspace(1) %a1, align 4
        %new = add i32 %old, 1
        store i32 %new, ptr addrspace(1) %a1, align 4
        %was = atomicrmw xchg ptr addrspace(1) %a0, i32 0 syncscope("agent") release, align 4"""
    run(body, lock, total, threads=1, grid=20)
    assert total == 20
    with pytest.raises(KernelFault, match="deadlock"):
        run(body, lock + 1, total, threads=1)


def test_phis_are_copied_all_at_once_and_lanes_leave_a_loop_separately():
    body = """br label %top
        top:
        %r = phi i32 [ 1, %entry ], [ %b, %top ]
        %b = phi i32 [ 2, %entry ], [ %r, %top ]
        %i = phi i32 [ 0, %entry ], [ %next, %top ]
        %next = add i32 %i, 1
        %done = icmp eq i32 %i, %t
        br i1 %done, label %after, label %top
        after:"""
    assert each(body, "i4", threads=4).tolist() == [1, 2, 1, 2]


def test_switch():
    body = """switch i32 %t, label %after [
          i32 1, label %one
          i32 3, label %one
        ]
        one:
        br label %after
        after:
        %r = phi i32 [ 5, %entry ], [ 9, %one ]"""
    assert each(body, "i4", threads=4).tolist() == [5, 9, 5, 9]


def test_the_hidden_arguments_hold_the_grid():
    body = """%h = call ptr addrspace(4) @llvm.amdgcn.implicitarg.ptr()
        %y = getelementptr i8, ptr addrspace(4) %h, i64 4
        %r = load i32, ptr addrspace(4) %y, align 4"""
    assert each(body, "i4", threads=1, grid=(2, 3)) == 3


def test_a_fault_names_the_source_line_and_its_caller():
    llir = r"""
define amdgpu_kernel void @k(ptr addrspace(1) %0) {
  store i32 1, ptr addrspace(1) %0, align 4, !dbg !2
  ret void
}
!0 = !DIFile(filename: "caf\C3\A9 \22x\22.py", directory: "/nowhere")
!1 = distinct !DISubprogram(name: "k", file: !0)
!2 = !DILocation(line: 7, column: 1, scope: !1, inlinedAt: !3)
!3 = !DILocation(line: 20, scope: !1)"""
    with pytest.raises(KernelFault, match='(?s)café "x".py:7: store .* from café "x".py:20'):
        run_amdgpu(llir, [np.zeros(0, "i4")], target="gfx942", grid=1, threads=1)


@pytest.mark.parametrize(
    "text",
    ["%x = va_arg ptr null, i32", "call void @llvm.amdgcn.nothing()", 'call void asm "", ""()'],
)
def test_an_unknown_instruction_is_a_fault(text):
    with pytest.raises(KernelFault, match="unknown instruction"):
        run(text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "gfx000"}, "no AMD chip"),
        ({"threads": 2048}, "1 to 1024 threads"),
        ({"shared_bytes": 65537}, "65536 bytes of LDS"),
        ({"grid": 2**26}, r"2\*\*32 threads"),
    ],
)
def test_a_launch_that_hardware_would_refuse(options, message):
    with pytest.raises(ValueError, match=message):
        run("", **options)
