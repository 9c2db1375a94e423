"""Small kernels, each with one thing that a compiler can easily do badly, and their launches.

They are cut down from libraries' kernels. `python -m benchmarks static` compiles them.
"""

import ml_dtypes
import numpy as np

import blockdsl
import blockdsl.language as bl
from benchmarks.workloads.hollow import zeros

f16, bf16, f32, fp8 = np.float16, ml_dtypes.bfloat16, np.float32, ml_dtypes.float8_e4m3fn


@blockdsl.kernel
def attention_waits(q, k, v, out, length):
    """The second product should accumulate in place, and be awaited only when it is needed."""
    i = bl.arange(0, 128)
    tile = i[:, None] * 128 + i
    queries = bl.load(q + tile)
    top, total = bl.full((128,), -1e30, bl.float32), bl.zeros((128,), bl.float32)
    acc = bl.zeros((128, 128), bl.float32)
    for first in range(0, length, 128):
        scores = bl.dot(queries, bl.load(k + first * 128 + tile).T)
        higher = bl.maximum(top, bl.max(scores, 1))
        weights, fade = bl.exp2(scores - higher[:, None]), bl.exp2(top - higher)
        acc = bl.dot(weights.to(bl.float16), bl.load(v + first * 128 + tile), acc * fade[:, None])
        top, total = higher, total * fade + bl.sum(weights, 1)
    bl.store(out + tile, (acc / total[:, None]).to(bl.float16))


@blockdsl.kernel
def column_scales(a, b, scales, out, steps, group):
    """A scale that many columns share should be loaded once, and early."""
    m, n = bl.arange(0, 64), bl.arange(0, 128)
    acc = bl.zeros((64, 128), bl.float32)
    for step in range(steps):
        left = bl.load(a + (step * 64 + m[:, None]) * 128 + n)
        right = bl.load(b + (step * 128 + n[:, None]) * 128 + n)
        acc += bl.dot(left, right.T) * bl.load(scales + n // group * steps + step)[None, :]
    bl.store(out + m[:, None] * 128 + n, acc)


@blockdsl.kernel
def flat_quotient(x, out, n, WIDTH: bl.constexpr):
    """A flat index that is divided by 176 still has runs of 16 elements."""
    i = bl.program_id(0) * 1024 + bl.arange(0, 1024)
    bl.store(out + i, bl.load(x + i // WIDTH * 3 * WIDTH + i % WIDTH, i < n), i < n)


@blockdsl.kernel
def gated_operand(keys, gates, values, out, steps):
    """Arithmetic on tiles in shared memory should run in the layout that the dot wants."""
    i = bl.arange(0, 64)
    acc = bl.zeros((64, 64), bl.float32)
    for step in range(steps):
        turned = i[:, None] + (step * 64 + i[None, :]) * 64
        left = bl.load(keys + turned) * bl.exp2(bl.load(gates + turned))
        right = bl.load(values + (step * 64 + i[:, None]) * 64 + i)
        acc = bl.dot(left.to(bl.bfloat16), right, acc)
    bl.store(out + i[:, None] * 64 + i, acc)


@blockdsl.kernel
def loaded_descriptor(a, b, out, depths):
    """A descriptor whose size was loaded should still get wide, pipelined loads."""
    depth = bl.load(depths + bl.program_id(0))
    lefts = bl.make_tensor_descriptor(a, [128, depth], [256, 1], [128, 64])
    rights = bl.make_tensor_descriptor(b, [128, depth], [256, 1], [128, 64])
    acc = bl.zeros((128, 128), bl.float32)
    for k in range(0, depth, 64):
        acc = bl.dot(lefts.load([0, k]), rights.load([0, k]).T, acc)
    i = bl.arange(0, 128)
    bl.store(out + i[:, None] * 128 + i, acc)


@blockdsl.kernel
def operand_order(x, y, out):
    """One layout conversion is enough, whichever operand comes first."""
    i, j = bl.arange(0, 64)[:, None], bl.arange(0, 64)[None, :]
    bl.store(out + i * 64 + j, bl.load(x + j * 64 + i) + bl.load(y + i * 64 + j))


@blockdsl.kernel
def packed_weights(a, packed, scales, out, depth):
    """Gathers such as `k // 2` and `k // 128` should take few registers."""
    i, k = bl.arange(0, 64), bl.arange(0, 32)
    column = (bl.program_id(0) * 64 + i[None, :]).to(bl.int64)
    bytes_at = packed + column * (depth // 2) + k[:, None] // 2
    acc = bl.zeros((64, 64), bl.float32)
    for step in range(depth // 32):
        codes = bl.load(bytes_at + step * 16) >> (k[:, None] % 2 * 4) & 15
        scale = bl.load(scales + column * (depth // 128) + (k[:, None] + step * 32) // 128)
        weights = ((codes.to(bl.float32) - 8) * scale.to(bl.float32)).to(bl.bfloat16)
        acc += bl.dot(bl.load(a + i[:, None] * depth + step * 32 + k), weights)
    bl.store(out + i[:, None] * 64 + i, acc)


@blockdsl.kernel
def persistent(a, b, out, count, depth):
    """Each program makes many tiles, and should keep its pipeline full between them."""
    lefts = bl.make_tensor_descriptor(a, [count * 128, depth], [depth, 1], [128, 64])
    rights = bl.make_tensor_descriptor(b, [128, depth], [depth, 1], [128, 64])
    results = bl.make_tensor_descriptor(out, [count * 128, 128], [128, 1], [128, 128])
    for tile in bl.range(bl.program_id(0), count, bl.num_programs(0), flatten=True):
        acc = bl.zeros((128, 128), bl.float32)
        for k in range(bl.cdiv(depth, 64)):
            acc = bl.dot(lefts.load([tile * 128, k * 64]), rights.load([0, k * 64]).T, acc)
        results.store([tile * 128, 0], acc.to(bl.float16))


@blockdsl.kernel
def scaled_dot(a, b, a_scales, b_scales, out, steps):
    """Block-scaled operands should stay packed in shared memory, and be decoded in 16 bits."""
    m, n, group = bl.arange(0, 128), bl.arange(0, 256), bl.arange(0, 4)
    acc = bl.zeros((128, 256), bl.float32)
    for step in range(steps):
        rows, columns = step * 128 + m[:, None], step * 256 + n[:, None]
        left, left_scale = bl.load(a + rows * 128 + m), bl.load(a_scales + rows * 4 + group)
        right, right_scale = bl.load(b + columns * 128 + m), bl.load(b_scales + columns * 4 + group)
        acc = bl.dot_scaled(left, left_scale, "e4m3", right.T, right_scale, "e4m3", acc)
    bl.store(out + m[:, None] * 256 + n, acc)


@blockdsl.kernel
def state_barriers(w, history, steps):
    """With memory to spare, a loop's staging buffers should not share bytes and cost barriers."""
    i = bl.arange(0, 64)
    tile = i[:, None] * 64 + i
    one, two = bl.full((64, 64), 0.1, bl.float32), bl.full((64, 64), 0.2, bl.float32)
    for step in range(steps):
        bl.store(history + step * 8192 + tile, one.to(bl.bfloat16))
        bl.store(history + step * 8192 + 4096 + tile, two.to(bl.bfloat16))
        first, second = bl.load(w + step * 8192 + tile), bl.load(w + step * 8192 + 4096 + tile)
        change = bl.dot(second, two.to(bl.bfloat16), bl.dot(first, one.to(bl.bfloat16)))
        one = bl.dot(first.T, change.to(bl.bfloat16), one)
        two = bl.dot(second.T, change.to(bl.bfloat16), two)


@blockdsl.kernel
def wrapped_rows(a, b, out, rows, depth):
    """Rows that wrap by `%`, as in most matmuls, should still arrive by TMA."""
    i, k = bl.arange(0, 128), bl.arange(0, 64)
    m = (bl.program_id(0) * 128 + i) % rows
    acc = bl.zeros((128, 128), bl.float32)
    for first in range(0, depth, 64):
        left = bl.load(a + m[:, None] * depth + first + k)
        acc = bl.dot(left, bl.load(b + m[:, None] * depth + first + k).T, acc)
    bl.store(out + i[:, None] * 128 + i, acc)


def _arrays(*dtypes):
    """Return arrays that are large enough for any of these kernels."""
    return [zeros(1 << 16, dtype) for dtype in dtypes]


_WIDE = {"num_warps": 8}
# For each kernel's name, its arguments and its options.
LAUNCHES = {
    "attention_waits": ((*_arrays(f16, f16, f16, f16), 384), _WIDE),
    "column_scales": ((*_arrays(fp8, fp8, f32, f32), 3, 128), {}),
    "flat_quotient": ((*_arrays(f16, f16), 64 * 176, 176), {}),
    "gated_operand": ((*_arrays(bf16, f32, bf16, f32), 3), {}),
    "loaded_descriptor": ((*_arrays(f16, f16, f32), zeros(1, np.int32) + 200), _WIDE),
    "operand_order": (_arrays(f32, f32, f32), {}),
    "packed_weights": ((*_arrays(bf16, np.uint8, bf16, f32), 256), {}),
    "persistent": ((*_arrays(f16, f16, f16), 2, 192), _WIDE),
    "scaled_dot": ((*_arrays(fp8, fp8, np.uint8, np.uint8, f32), 2), _WIDE | {"num_stages": 4}),
    "state_barriers": ((*_arrays(bf16, bf16), 3), {}),
    "wrapped_rows": ((*_arrays(f16, f16, f32), 128, 192), _WIDE),
}
