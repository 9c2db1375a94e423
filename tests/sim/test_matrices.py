"""Matrix instructions, with fragments built element by element from the manual's figures."""

import ml_dtypes
import numpy as np
import pytest

from blockdsl.errors import KernelFault
from tests.sim.handwritten import aligned, result, run

DTYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    **{"tf32": "f4", "f32": "f4", "f64": "f8", "s8": "i1", "u8": "u1", "s32": "i4"},
}


def fragment(matrix, run_length):
    """A row for each lane of each warp, where a warp has 16 rows, or all if there are fewer."""
    height = min(16, len(matrix))
    return np.array(
        [
            [
                matrix[top + down + lane // 4, left + lane % 4 * run_length + j]
                for left in range(0, matrix.shape[1], 4 * run_length)
                for down in range(0, height, 8)
                for j in range(run_length)
            ]
            for top in range(0, len(matrix), height)
            for lane in range(32)
        ],
        matrix.dtype,
    )


def registers(name, argument, array, access="ld"):
    """PTX that moves each thread's row of `array` to or from new registers, and their list."""
    size = max(4, array.itemsize)
    names = [f"{name}{n}" for n in range(array[0].nbytes // size)]
    lines = [f"mad.wide.u32 %d0, %t, {array[0].nbytes}, %a{argument};"]
    for n, register in enumerate(names):
        operands = [register, f"[%d0+{n * size}]"][:: 1 if access == "ld" else -1]
        lines.append(f"{access}.global.b{8 * size} {', '.join(operands)};")
    declaration = f".reg .b{8 * size} {name}<{len(names)}>;" * (access == "ld")
    return declaration + "".join(lines), "{" + ", ".join(names) + "}"


def small_integers(shape, type, seed):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(DTYPES[type])


@pytest.mark.parametrize(
    "form",
    [
        "16 8 f32 f16 f16",
        "16 16 f16 f16 f16",
        "16 16 f32 bf16 bf16",
        "16 4 f32 tf32 tf32",
        "16 8 f32 tf32 tf32",
        "8 16 s32 s8 s8",
        "16 16 s32 u8 s8",
        "16 32 s32 s8 u8",
        "16 32 f32 e4m3 e5m2",
        "8 4 f64 f64 f64",
        "16 16 f64 f64 f64",
    ],
)
def test_mma(form):
    m, k, *types = (int(word) if word.isdigit() else word for word in form.split())
    c, a, b = map(small_integers, [(m, 8), (m, k), (8, k)], types, range(3))
    per_register = max(1, 4 // a.itemsize)
    args = fragment(c, 2), fragment(a, per_register), fragment(b, per_register)
    loads, (acc, left, right) = zip(*map(registers, "cxy", range(3), args))
    opcode = f"mma.sync.aligned.m{m}n8k{k}.row.col.{'.'.join(types)}.{types[0]}"
    mma = f"{opcode} {acc}, {left}, {right}, {acc};"
    run("".join(loads) + mma + registers("c", 0, args[0], "st")[0], *args)
    assert (args[0] == fragment(a.astype(float) @ b.astype(float).T + c, 2)).all()


TF32 = (
    "mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32 {%r0, %r1, %r2, %r3}, {%r4, %r4}, {%r5}, "
)
TF32 = "mov.b32 %r6, 0;" + TF32 + "{%r6, %r6, %r6, %r6};"


def test_tf32_operands_are_truncated():
    assert (
        result("mov.b32 %r4, 0x3F801FFF; mov.b32 %r5, 0x3F800000;" + TF32).view("f4") == 4
    ).all()


def test_an_undefined_element_spoils_only_its_row():
    body = "setp.ne.u32 %p0, %t, 9; @%p0 mov.b32 %r4, 0; mov.b32 %r5, 0;" + TF32
    with pytest.raises(KernelFault, match="undefined, in thread 8 "):
        result(body)


def test_mma_needs_its_whole_warp():
    with pytest.raises(KernelFault, match="without the rest of its 32 threads"):
        run("setp.eq.u32 %p0, %t, 9; @%p0 ret;" + TF32)


FILL = """mad.wide.u32 %d0, %t, 16, %a0; ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%d0];
    mad.lo.u32 %r8, %t, 16, %s; st.shared.v4.b32 [%r8], {%r0, %r1, %r2, %r3};"""


@pytest.mark.parametrize("trans", ["", ".trans"])
def test_ldmatrix_and_stmatrix(trans):
    matrices = aligned(np.arange(256, dtype="u2").reshape(4, 8, 8))
    loaded, stored = aligned(np.zeros((32, 8), "u2")), aligned(np.zeros_like(matrices))
    four = "{%r0, %r1, %r2, %r3}"
    body = f"""{FILL} bar.warp.sync -1;
        ldmatrix.sync.aligned.m8n8.x4{trans}.shared.b16 {four}, [%r8];
        mad.wide.u32 %d0, %t, 16, %a1; st.global.v4.b32 [%d0], {four};
        movmatrix.sync.aligned.m8n8.trans.b16 %r0, %r0;
        stmatrix.sync.aligned.m8n8.x2{trans}.shared.b16 [%r8], {{%r0, %r3}}; bar.warp.sync -1;
        ld.shared.v4.b32 {four}, [%r8]; mad.wide.u32 %d0, %t, 16, %a2;
        st.global.v4.b32 [%d0], {four};"""
    run(body, matrices, loaded, stored, shared=512)
    assert (loaded == np.hstack([fragment(m.T if trans else m, 2) for m in matrices])).all()
    assert (stored == [matrices[0].T, matrices[3], *matrices[2:]]).all()


PRODUCT = "wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 {c}, {a}, {b}, 1, 1, -1, {trans};"
FENCE, COMMIT = "wgmma.fence.sync.aligned;", "wgmma.commit_group.sync.aligned;"
WAIT, PROXY = "wgmma.wait_group.sync.aligned 0;", "fence.proxy.async; bar.sync 0;"
BEGUN = PROXY + FENCE + PRODUCT + COMMIT


def warpgroup_product(steps, trans=0):
    """c - a @ b, with b unswizzled: in 8x8 tiles, 128 bytes apart along N and 256 along K."""
    c, a, b = map(small_integers, [(64, 16), (64, 16), (16, 16)], ["f32", "f16", "f16"], range(3))
    tiles = b.reshape(2, 8, 2, 8).transpose((0, 2, 1, 3) if trans else (0, 2, 3, 1))
    args = aligned(np.resize(tiles, 1024)), fragment(c, 2), fragment(a, 2)
    loads, (acc, left) = zip(*map(registers, "cx", (1, 2), args[1:]))
    describe = f"shr.u32 %r9, %s, 4; cvt.u64.u32 %d1, %r9; or.b64 %d1, %d1, {16 << 16 | 8 << 32};"
    steps = steps.format(c=acc, a=left, b="%d1", trans=trans)
    body = FILL + "".join(loads) + describe + steps + registers("c", 1, args[1], "st")[0]
    run(body, *args, threads=128, shared=2048)
    return args[1], fragment(c - a.astype("f4") @ b.astype("f4"), 2)


@pytest.mark.parametrize("trans", [0, 1])
def test_wgmma_from_unswizzled_tiles(trans):
    got, want = warpgroup_product(BEGUN + WAIT, trans)
    assert (got == want).all()


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        (PROXY + PRODUCT + COMMIT + WAIT, "`wgmma.fence` is missing"),
        (PROXY + FENCE + "mov.b32 c3, 0;" + PRODUCT + COMMIT + WAIT, "`wgmma.fence` is missing"),
        (PROXY + FENCE + "mov.b32 x1, 0;" + PRODUCT + COMMIT + WAIT, "`wgmma.fence` is missing"),
        (PROXY + FENCE + PRODUCT + WAIT, "still in flight"),
        (BEGUN + WAIT.replace("0", "1"), "still in flight"),
        (BEGUN + "mov.b32 x1, 0;" + WAIT, "still in flight"),
        (
            BEGUN + "bar.sync 0; st.shared.b32 [%r8], 0;" + WAIT,
            "being read",
        ),
        (
            BEGUN + "mov.b32 %r0, c0; not.b32 %r0, %r0;" + WAIT,
            "in flight",
        ),
        ("bar.sync 0;" + FENCE + PRODUCT + COMMIT + WAIT, "outside the async proxy"),
        ("fence.proxy.async;" + FENCE + PRODUCT + COMMIT + WAIT, "No barrier"),
    ],
)
def test_wgmma_misuse(steps, cause):
    with pytest.raises(KernelFault, match=cause):
        warpgroup_product(steps)
