"""`map_elementwise`, inline PTX, and what a kernel can ask about its target."""

import math

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from tests.language.harness import check, refused, sample


@blockdsl.kernel
def gcd_and_triangle(a, b):
    triangle = 0
    for k in range(a):
        if k == 20:
            break
        triangle += k
    for _ in range(b % 3):
        triangle *= 2
    while b != 0:
        a, b = b, a % b
    return a, triangle


@blockdsl.kernel
def sort_pair(a0, a1, b0, b1):
    if a0 > a1:
        return a1, a0, b1, b0
    return a0, a1, b0, b1


def test_each_element_branches_and_loops_on_its_own(backend):
    a, b = (np.abs(sample(np.int32, shape, limit=30)) for shape in [(4, 8), 8])
    triangle = np.minimum(a, 20) * (np.minimum(a, 20) - 1) // 2 << b % 3
    order = a.reshape(-1, 2).argsort(kind="stable") + np.arange(0, 32, 2)[:, None]

    def cases(x, y):
        yield from zip(bl.map_elementwise(gcd_and_triangle, x, y), (np.gcd(a, b), triangle))
        low, partner = bl.map_elementwise(sort_pair, x, y, pack=2)
        yield low, a.ravel()[order].reshape(4, 8)
        yield partner, np.tile(b, 4)[order].reshape(4, 8)

    check(cases, a, b)


def test_only_the_elements_in_a_branch_touch_memory(backend):
    @blockdsl.kernel
    def look_up(at, table, size):
        if at >= size:
            return -1.0
        assert at < 3
        return bl.sqrt(bl.load(table + at))

    @blockdsl.kernel
    def apply(table, out, size):
        i = bl.arange(0, 8)
        bl.store(out + i, bl.map_elementwise(lambda at: look_up(at * at, table, size), i))

    out = np.zeros(8, np.float32)
    apply[1](np.array([4, 2, 0], np.float32), out, 3)
    np.testing.assert_allclose(out, [2, math.sqrt(2), *[-1] * 6], 1e-6)


@blockdsl.kernel
def rotate_and_unpack(words, octets, out):
    i = bl.arange(0, 512)
    if bl.target_info.cuda_capability_geq(7, 5):
        rotated = bl.inline_asm_elementwise(
            "shf.l.wrap.b32 $0, $1, $1, $2;", "=r,r,r", [bl.load(words + i), 8], bl.uint32, True, 1
        )
        low, high = bl.inline_asm_elementwise(
            """{ .reg .b32 t; shr.u32 t, $2, 4;
            and.b32 $0, $2, 0x0F0F0F0F; and.b32 $1, t, 0x0F0F0F0F; }""",
            "=r,=r,r",
            [bl.load(octets + i)],
            (bl.uint8, bl.uint8),
            is_pure=False,
            pack=4,
        )
        bl.store(out + i, rotated + low * high)


def test_inline_ptx_runs_where_the_target_is_nvidia(backend_target):
    words, octets, out = sample(np.uint32, 512), sample(np.uint8, 512), np.zeros(512, np.uint32)
    rotate_and_unpack[1](words, octets, out)
    wanted = (words << 8 | words >> 24) + (octets & 15) * (octets >> 4)
    np.testing.assert_array_equal(out, wanted * backend_target.startswith("sm_"))


def test_inline_ptx_is_refused_elsewhere_and_its_constraints_are_counted():
    @blockdsl.kernel
    def copy(p, CONSTRAINTS: bl.constexpr):
        bl.inline_asm_elementwise("mov.b32 $0, $1;", CONSTRAINTS, [bl.load(p)], bl.int32, True, 1)

    for target, constraints, message in [
        ("cpu", "=r,r", "cannot run on cpu"),
        ("gfx942", "=r,r", "cannot run on gfx942"),
        ("sm_80", "=r,r,r", "needs 1 for results"),
    ]:
        with pytest.raises(blockdsl.CompilationError, match=message):
            copy.compile(np.zeros(1, np.int32), constraints, target=target)


@pytest.mark.parametrize(
    ("target", "answer"),
    [
        ("cpu", "cpu 0 0 0"),
        ("sm_90a", "cuda 1 0 0"),
        ("sm_80", "cuda 0 0 0"),
        ("gfx942", "hip 0 1 0"),
    ],
)
def test_target_info(target, answer):
    @blockdsl.kernel
    def ask():
        info = bl.target_info
        facts: bl.constexpr = info.cuda_capability_geq(9), info.is_hip_cdna3(), info.is_hip_cdna4()
        bl.static_assert(
            False, " ".join([info.current_target().backend, *map(str, map(int, facts))])
        )

    with pytest.raises(blockdsl.CompilationError, match=f"failed: {answer}"):
        ask.compile(target=target)


@pytest.mark.parametrize(
    ("message", "function"),
    [
        ("only work on scalars", lambda p: bl.map_elementwise(lambda x: bl.arange(0, 2) + x, 1)),
        ("cannot print", lambda p: bl.map_elementwise(lambda x: (bl.debug_barrier(), x)[1], 1)),
        ("power of two", lambda p: bl.map_elementwise(abs, bl.arange(0, 8), pack=3)),
    ],
)
def test_refusals(message, function):
    refused(message, function)
