"""Staging buffers: few bytes where shared memory is short, and few barriers where it is not."""

import re

import ml_dtypes
import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from blockdsl.gpu.ir.layout_ops import LayoutOp
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.ir.ops import Op
from blockdsl.ir.traverse import toposort
from tests.gpu.products import small_integers
from tests.gpu.small_chips import with_shared_memory
from tests.gpu.stages import after, effects, last_loop

HALVES, FLOATS = np.zeros(16, np.float16), np.zeros(16, np.float32)


@blockdsl.kernel
def tile(ROWS: bl.constexpr, COLUMNS: bl.constexpr):
    return bl.arange(0, ROWS)[:, None] * COLUMNS + bl.arange(0, COLUMNS)[None, :]


def signs(*shape, seed=0):
    return np.sign(small_integers(shape, np.float16, seed))


@blockdsl.kernel
def gradients(q, k, dq, dk, count, M: bl.constexpr, N: bl.constexpr, D: bl.constexpr):
    """As in attention's backward pass, the keys stay, and two products read them each way."""
    keys, total = bl.load(k + tile(N, D)), bl.zeros((N, D), bl.float32)
    for i in range(count):
        rows = bl.load(q + i * M * D + tile(M, D))
        scores = bl.dot(rows, keys.T).to(bl.float16)
        total = bl.dot(scores.T, rows, total)
        bl.store(dq + i * M * D + tile(M, D), bl.dot(scores, keys))
    bl.store(dk + tile(N, D), total)


@pytest.mark.parametrize(
    "target, kib", [("sm_80", 2), ("sm_80", 12), ("sm_90a", 24), ("gfx942", 4)]
)
def test_tiles_of_8_kib_fit_in_little_memory(target, kib):
    q, k = signs(128, 64), signs(64, 64, seed=1)
    dq, dk = np.zeros(q.shape, np.float32), np.zeros(k.shape, np.float32)
    with with_shared_memory(target, kib), blockdsl.use_backend(f"sim:{target}"):
        built = blockdsl.kernel(gradients.fn)[1](q, k, dq, dk, 2, 64, 64, 64)
    scores = q.astype(float) @ k.T
    np.testing.assert_array_equal(dq, scores @ k)
    np.testing.assert_array_equal(dk, scores.T @ q)
    assert built.metadata.shared <= kib << 10


@pytest.mark.parametrize("target", ["sm_75", "gfx942"])
def test_tiles_as_large_as_all_of_shared_memory_fit(target):
    args = (HALVES, HALVES.copy(), FLOATS, FLOATS.copy(), 2, 64, 128, 256)
    assert gradients.compile(*args, target=target, num_warps=8).metadata.shared <= 64 << 10


@blockdsl.kernel
def attend(q, k, out, count, D: bl.constexpr, M: bl.constexpr = 64):
    queries, acc = bl.load(q + tile(M, D)), bl.zeros((M, M), bl.float32)
    for i in range(count):
        acc = bl.dot(queries, bl.load(k + i * M * D + tile(M, D)).T, acc)
    bl.store(out + tile(M, M), acc)


def test_wgmma_holds_an_invariant_operand_in_registers_if_memory_is_short():
    q, k, out = signs(64, 128), signs(2, 64, 128, seed=1), np.zeros((64, 64), np.float32)
    from_registers = r"wgmma\.mma_async.*\}, \{"
    assert not re.search(
        from_registers, attend.compile(q, k, out, 2, 128, target="sm_90a").asm["ptx"]
    )
    with with_shared_memory("sm_90a", 40), blockdsl.use_backend("sim:sm_90a"):
        built = blockdsl.kernel(attend.fn)[1](q, k, out, 2, 128)
    np.testing.assert_array_equal(out, q.astype(float) @ k.sum(0).T)
    assert re.search(from_registers, built.asm["ptx"]) and "cp.async" in built.asm["ptx"]


@pytest.mark.parametrize(
    "rows, limit, rereads",
    [(64, None, False), (64, 64, True), (16, None, True)],
    ids=["plenty", "spills", "occupancy"],
)
def test_an_invariant_operand_stays_in_shared_memory_if_registers_are_short(rows, limit, rereads):
    q, k, out = signs(rows, 128), signs(2, rows, 128, seed=1), np.zeros((rows, rows), np.float32)
    args = (q, k, out, 2, 128, rows)
    program, _ = after("allocate_shared", attend, args, "sm_80", maxnreg=limit)
    loads = effects(last_loop(program).body, ThreadOp.SHARED_LOAD)
    assert any(not x.src[0].type.layout.buffers[0].managed for x in loads) == rereads
    with blockdsl.use_backend("sim:sm_80"):
        attend[1](*args, maxnreg=limit)
    np.testing.assert_array_equal(out, q.astype(float) @ k.sum(0).T)


def test_an_accumulator_in_flight_counts_once_among_the_registers():
    args = (HALVES, HALVES.copy(), FLOATS, 5, 64, 128)
    _, context = after("schedule_staging", attend, args, "sm_90a", num_warps=8)
    assert 64 < context.needed_registers < 128


@blockdsl.kernel
def gram(x, out):
    block = bl.load(x + tile(64, 64))
    bl.store(out + tile(64, 64), bl.dot(block, block.T))


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_a_block_that_is_both_operands_is_stored_once(target):
    x, out = signs(64, 64), np.zeros((64, 64), np.float32)
    program, _ = after("share_staging", gram, (x, out), target, tma=False)
    stores = (LayoutOp.LOCAL_ALLOC, LayoutOp.CONVERT_LAYOUT)
    assert sum(n.op in stores and n.dtype is bl.float16 for n in toposort([program.body])) == 1
    with blockdsl.use_backend(f"sim:{target}"):
        gram[1](x, out, tma=False)
    np.testing.assert_array_equal(out, x.astype(float) @ x.T)


@blockdsl.kernel
def recurrence(w, history, count):
    """Each iteration stages two states for two stores and two products, and one more operand."""
    at = tile(64, 64)
    one, two = bl.full((64, 64), 1, bl.float32), bl.full((64, 64), -1, bl.float32)
    for i in range(count):
        bl.store(history + i * 8192 + at, one.to(bl.float16))
        bl.store(history + i * 8192 + 4096 + at, two.to(bl.float16))
        first, second = bl.load(w + i * 8192 + at), bl.load(w + i * 8192 + 4096 + at)
        change = bl.dot(second, two.to(bl.float16), bl.dot(first, one.to(bl.float16)))
        one = bl.dot(first.T, change.to(bl.float16), one)
        two = bl.dot(second.T, change.to(bl.float16), two)


@pytest.mark.parametrize("target, most", [("sm_80", 3), ("sm_90a", 4), ("gfx942", 6)])
def test_a_loop_that_stages_five_blocks_has_few_barriers(target, most):
    w, history = signs(2, 2, 64, 64), np.zeros((2, 2, 64, 64), np.float16)
    program, _ = after("insert_barriers", recurrence, (w, history, 2), target)
    assert len(effects(last_loop(program).body, Op.BARRIER)) <= most
    with blockdsl.use_backend(f"sim:{target}"):
        recurrence[1](w, history, 2)
    first = np.ones((2, 64, 64)) * [[[1]], [[-1]]]
    np.testing.assert_array_equal(
        history, [first, first + w[0].swapaxes(1, 2) @ (w[0] @ first).sum(0)]
    )


@blockdsl.kernel
def centre_rows(x, out, count, passes):
    at = bl.arange(0, 1024)
    for _ in range(passes):
        for i in range(count):
            row = bl.load(x + i * 1024 + at)
            bl.store(out + i * 1024 + at, row - bl.max(row))


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_a_loop_that_stages_once_has_one_barrier(target):
    x, out = np.arange(3072, dtype=np.float32).reshape(3, 1024), np.zeros((3, 1024), np.float32)
    program, _ = after("insert_barriers", centre_rows, (x, out, 3, 2), target)
    assert len(effects(last_loop(program).body, Op.BARRIER)) == 1
    with blockdsl.use_backend(f"sim:{target}"):
        centre_rows[1](x, out, 3, 2)  # An odd count ends and starts again in the same slot.
    np.testing.assert_array_equal(out, x - x.max(1, keepdims=True))


@blockdsl.kernel
def either(x, y, out, n):
    bl.store(bl.where(n > 0, x, y) + bl.arange(0, 128), 1.0)
    bl.store(out + bl.arange(0, 512), 2.0)


def test_a_pointer_with_two_bases_conflicts_only_with_those():
    x, y, z = (np.zeros(512, np.float32) for _ in range(3))
    for out, barriers in [(z, 0), (y, 1)]:
        program, _ = after("insert_barriers", either, (x, y, out, 3), "sm_80")
        assert len(effects(program.body, Op.BARRIER)) == barriers


@blockdsl.kernel
def microscaled(a, scales, b, out, count, FORMAT: bl.constexpr):
    WIDTH: bl.constexpr = 32 if FORMAT == "e2m1" else 64
    acc = bl.zeros((128, 32), bl.float32)
    for i in range(count):
        left = bl.load(a + i * 128 * WIDTH + tile(128, WIDTH))
        scale = bl.load(scales + i * 256 + tile(128, 2))
        acc = bl.dot_scaled(
            left, scale, FORMAT, bl.load(b + i * 2048 + tile(64, 32)), None, "bf16", acc
        )
    bl.store(out + tile(128, 32), acc)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "gfx942"])
@pytest.mark.parametrize("format", ["e2m1", "e4m3"])
def test_dot_scaled_stages_packed_bytes_and_scales_in_bf16(target, format):
    values, b = signs(2, 128, 64), signs(2, 64, 32, seed=1).astype(ml_dtypes.bfloat16)
    kind = ml_dtypes.float4_e2m1fn if format == "e2m1" else ml_dtypes.float8_e4m3fn
    a = values.astype(np.float32).astype(kind).view(np.uint8)
    a = a[..., ::2] | a[..., 1::2] << 4 if format == "e2m1" else a
    powers, out = small_integers((2, 128, 2), np.int8), np.zeros((128, 32), np.float32)
    args = (a, (powers + 127.0).astype(np.uint8), b, out, 2, format)
    with blockdsl.use_backend(f"sim:{target}"):
        built = microscaled[1](*args)
    scaled = values * np.exp2(powers.astype(float)).repeat(32, 2)
    np.testing.assert_array_equal(out, (scaled @ b.astype(float)).sum(0))
    assert not re.search(r"(mul|fma)\S*\.f32", built.asm.get("ptx", ""))
    listing = built.asm["uops_layouts"]
    assert target == "gfx942" or re.search(r"multibuffer\[block=u8\[128, (32|64)\]", listing)
    decoded = r"(local_alloc|via shared).*: bf16\[128, (64|2, 32|32, 2)\]"
    assert target == "sm_90a" or not re.search(decoded, listing)  # wgmma may read it from there
