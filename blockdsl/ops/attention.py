"""Flash attention, forward and backward. One block of scores is live at a time.

Memory is therefore linear in the sequence length. The forward pass is an online softmax: it keeps
each query's running maximum and sum, and stores their log-sum-exp. The backward pass recomputes the
attention weights from that. It uses no atomics, so its result is deterministic.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any, NamedTuple

import blockdsl.language as bl
from blockdsl.ir.shapes import next_power_of_2
from blockdsl.ops import arrays
from blockdsl.ops.arrays import Array, dtype_of, empty, wide_dtype
from blockdsl.ops.plans import Operand, PlannedOp, Steps
from blockdsl.ops.views import Block, View, constexpr, float64, unravel, view
from blockdsl.runtime.kernel import kernel

LOG2E = math.log2(math.e)
MAX_DIM = 256


@kernel
def _rows(x: View, batch: Block, head: Block, block: Block, ROWS: int, DIM: int) -> Any:
    """Return the index into `x` of one block of ROWS sequence positions of one head."""
    positions = block.to(x.sizes[2].dtype) * ROWS + bl.arange(0, ROWS)
    return batch, head, positions[:, None], bl.arange(0, DIM)[None, :]


@kernel
def _dot(a: Block, b: Block, total: Block = None) -> Block:
    """Return `total + a @ b`, with fp32 operands as tf32x3 on NVIDIA GPUs.

    Exact fp32 cannot use the tensor cores there, and its operands would spill from the registers.
    """
    precision = "tf32x3" if bl.target_info.is_cuda() else "ieee"
    return bl.dot(a.to(b.dtype), b, total, input_precision=precision)


@kernel
def _seen(query: Block, key: Block, keys: Block, CAUSAL: bool) -> Block:
    return (key < keys) & (key <= query) if CAUSAL else key < keys


@kernel
def _forward_kernel(
    q: View,
    k: View,
    v: View,
    out: View,
    lse: View,
    scale: float64,
    CAUSAL: constexpr,
    BM: constexpr,
    BN: constexpr,
    DIM: constexpr,
    V_DIM: constexpr,
) -> None:
    (batches, heads, length, _), (_, kv_heads, keys, _) = q.sizes, k.sizes
    batch, head, block = unravel(bl.program_id(0), (batches, heads, bl.cdiv(length, BM)))
    # The last queries attend to the most keys, so their blocks start first. The maximum proves to
    # the compiler that the result is not negative, which a TMA store needs.
    block = bl.maximum(bl.cdiv(length, BM) - 1 - block, 0)
    kv_head, wide = head // (heads // kv_heads), lse.data.dtype.element_ty
    here = _rows(q, batch, head, block, BM, DIM)
    queries = q.load(here)
    # The maximum starts finite, so that a block of -inf scores gets weights of 0, and not NaN.
    row_max, total = bl.full((BM, 1), -wide.format.largest, wide), bl.zeros((BM, 1), wide)
    acc = bl.zeros((BM, V_DIM), wide)
    for step in range(bl.cdiv(min(keys, (block + 1) * BM) if CAUSAL else keys, BN)):
        there = _rows(k, batch, kv_head, step, BN, DIM)
        scores = _dot(queries, k.load(there).T) * (scale * LOG2E).to(wide)
        scores = bl.where(_seen(here[2], there[2].T, keys, CAUSAL), scores, -math.inf)
        new_max = bl.maximum(row_max, bl.max(scores, 1, keep_dims=True))
        weights, rescale = bl.exp2(scores - new_max), bl.exp2(row_max - new_max)
        total = total * rescale + bl.sum(weights, 1, keep_dims=True)
        acc = _dot(weights, v.load(_rows(v, batch, kv_head, step, BN, V_DIM)), acc * rescale)
        row_max = new_max
    out.store(_rows(out, batch, head, block, BM, V_DIM), acc * bl.where(total == 0, 0, 1 / total))
    lse.store(here[:3], (row_max + bl.log2(total)) * (1 / LOG2E))


@kernel
def _delta_kernel(grad: View, out: View, delta: View, BM: constexpr, V_DIM: constexpr) -> None:
    """Compute `delta = sum(grad * out)` for each row, which the gradient of softmax subtracts."""
    batches, heads, length, _ = out.sizes
    batch, head, block = unravel(bl.program_id(0), (batches, heads, bl.cdiv(length, BM)))
    here, wide = _rows(out, batch, head, block, BM, V_DIM), delta.data.dtype.element_ty
    terms = grad.load(here).to(wide) * out.load(here).to(wide)
    delta.store(here[:3], bl.sum(terms, 1, keep_dims=True))


@kernel
def _weights(products: Block, scale: Block, lse: Block, seen: Block) -> Block:
    return bl.where(seen, bl.exp2(products * (scale * LOG2E).to(lse.dtype) - lse * LOG2E), 0)


@kernel
def _key_gradient_kernel(
    inputs: tuple[View, ...],
    dq: View | None,
    dk: View,
    dv: View,
    scale: float64,
    CAUSAL: constexpr,
    BM: constexpr,
    BN: constexpr,
    DIM: constexpr,
    V_DIM: constexpr,
) -> None:
    """Compute `dk` and `dv`. Each program takes one block of keys.

    With `dq`, a program takes all the keys of a head instead, and accumulates `dq` too. Scores are
    transposed here, with a row for each key.
    """
    q, k, v, grad, lse, delta = inputs
    (batches, heads, length, _), (_, kv_heads, keys, _) = q.sizes, k.sizes
    blocks, group, wide = bl.cdiv(keys, BN), heads // kv_heads, lse.data.dtype.element_ty
    programs = batches, kv_heads, blocks if dq is None else 1
    batch, kv_head, own = unravel(bl.program_id(0), programs)
    for block in (own,) if dq is None else range(blocks):
        here = _rows(k, batch, kv_head, block, BN, DIM)
        v_here = _rows(v, batch, kv_head, block, BN, V_DIM)
        key_block, values = k.load(here), v.load(v_here)
        dk_acc, dv_acc = bl.zeros((BN, DIM), wide), bl.zeros((BN, V_DIM), wide)
        for head in range(kv_head * group, (kv_head + 1) * group):
            for step in range(block * BN // BM if CAUSAL else 0, bl.cdiv(length, BM)):
                there = _rows(q, batch, head, step, BM, DIM)
                row = batch, head, there[2].T
                queries, grads = q.load(there), grad.load(_rows(q, batch, head, step, BM, V_DIM))
                seen = _seen(row[2], here[2], keys, CAUSAL)
                weights = _weights(_dot(key_block, queries.T), scale, lse.load(row), seen)
                dscores = weights * (_dot(values, grads.T) - delta.load(row))
                dv_acc, dk_acc = _dot(weights, grads, dv_acc), _dot(dscores, queries, dk_acc)
                if dq is not None:
                    more = _dot(key_block.T, dscores).T * scale.to(wide)
                    dq.store(there, dq.load(there, block > 0) + more)
        dk.store(here, dk_acc * scale.to(wide))
        dv.store(v_here, dv_acc)


@kernel
def _query_gradient_kernel(
    inputs: tuple[View, ...],
    dq: View,
    scale: float64,
    CAUSAL: constexpr,
    BM: constexpr,
    BN: constexpr,
    DIM: constexpr,
    V_DIM: constexpr,
) -> None:
    q, k, v, grad, lse, delta = inputs
    (batches, heads, length, _), (_, kv_heads, keys, _) = q.sizes, k.sizes
    batch, head, block = unravel(bl.program_id(0), (batches, heads, bl.cdiv(length, BM)))
    kv_head, wide = head // (heads // kv_heads), lse.data.dtype.element_ty
    here = _rows(q, batch, head, block, BM, DIM)
    queries, grads = q.load(here), grad.load(_rows(q, batch, head, block, BM, V_DIM))
    row_lse, row_delta = lse.load(here[:3]), delta.load(here[:3])
    acc = bl.zeros((BM, DIM), wide)
    for step in range(bl.cdiv(min(keys, (block + 1) * BM) if CAUSAL else keys, BN)):
        there = _rows(k, batch, kv_head, step, BN, DIM)
        key_block, values = k.load(there), v.load(_rows(v, batch, kv_head, step, BN, V_DIM))
        seen = _seen(here[2], there[2].T, keys, CAUSAL)
        weights = _weights(_dot(queries, key_block.T), scale, row_lse, seen)
        acc = _dot(weights * (_dot(grads, values.T) - row_delta), key_block, acc)
    dq.store(here, acc * scale.to(wide))


class _BlockSizes(NamedTuple):
    resident: int  # how many sequence positions a program keeps in registers
    streamed: int  # how many positions of the other sequence it loads in each iteration
    warps: int
    stages: int


# A table gives block sizes by chip family and by the largest head size that they suit. The head
# size is the dim, times 4 in fp32 and 8 in fp64 to account for the registers that those take. The
# entries of a particular GPU family are for 16-bit floats only.
_Table = dict[str, dict[int, _BlockSizes]]
_FORWARD: _Table = {
    "cpu": {2048: _BlockSizes(128, 128, 1, 1)},
    "hopper": {
        64: _BlockSizes(128, 128, 8, 3),
        128: _BlockSizes(128, 64, 8, 3),
        256: _BlockSizes(64, 64, 4, 2),
    },
    "gpu": {
        64: _BlockSizes(128, 64, 4, 2),
        128: _BlockSizes(128, 32, 8, 2),
        256: _BlockSizes(64, 16, 8, 2),
        512: _BlockSizes(32, 16, 8, 1),
        2048: _BlockSizes(16, 16, 8, 1),
    },
}
_BACKWARD: _Table = {
    "cpu": {2048: _BlockSizes(128, 128, 1, 1)},
    "hopper": {64: _BlockSizes(128, 64, 8, 2), 128: _BlockSizes(128, 32, 8, 2)},
    "gpu": {
        64: _BlockSizes(64, 32, 4, 2),
        128: _BlockSizes(64, 32, 8, 2),
        256: _BlockSizes(32, 32, 8, 1),
        1024: _BlockSizes(16, 16, 4, 1),
        2048: _BlockSizes(8, 8, 4, 1),
    },
}


def _block_covering(size: int) -> int:
    """Return the smallest block size that holds `size` and is as deep as a matrix instruction."""
    return max(16, next_power_of_2(size))


def _block_sizes(
    table: _Table, resident: int, streamed: int, q: Operand, v: Operand
) -> tuple[int, int, dict[str, int]]:
    """Return the block sizes for the two sequence lengths, and the launch's other constants."""
    dim, v_dim, itemsize = (
        _block_covering(q.shape[3]),
        _block_covering(v.shape[3]),
        dtype_of(q).itemsize,
    )
    head = max(dim, v_dim) * (itemsize if itemsize > 2 else 1)
    own = table.get(q.target.family, {}) if itemsize == 2 or not q.target.is_gpu else {}
    limits = next(entry for size, entry in (*own.items(), *table["gpu"].items()) if head <= size)
    constants = {"DIM": dim, "V_DIM": v_dim, "num_warps": limits.warps, "num_stages": limits.stages}
    return (
        min(limits.resident, _block_covering(resident)),
        min(limits.streamed, _block_covering(streamed)),
        constants,
    )


def _scale(scale: float | None, q: Operand) -> float:
    return 1 / math.sqrt(max(1, q.shape[3])) if scale is None else scale


def _check(q: Array, k: Array, v: Array) -> None:
    arrays.check_dtype("q", q, arrays.REALS)
    arrays.check_shape("q", q, "batch", "heads", "length", "dim")
    arrays.check_shape("k", k, q.shape[0], "heads", "length", q.shape[3])
    arrays.check_shape("v", v, *k.shape[:3], "dim")
    for name, x in ("q", q), ("k", k), ("v", v):
        arrays.check_dtype(name, x, [dtype_of(q)])
        if x.shape[3] > MAX_DIM:
            raise ValueError(f"`{name}` has heads of size {x.shape[3]}; the most is {MAX_DIM}")
    left_over = q.shape[1] % k.shape[1] if k.shape[1] else q.shape[1]
    if left_over:
        raise ValueError(f"`k` has {k.shape[1]} heads, which do not divide the {q.shape[1]} of `q`")


def _allocate(q: Array, k: Array, v: Array, *rest: Any) -> tuple[Array, Array]:
    _check(q, k, v)
    return empty(q, (*q.shape[:3], v.shape[3])), empty(q, q.shape[:3], wide_dtype(q))


def _launch(
    results: tuple[Operand, ...],
    q: Operand,
    k: Operand,
    v: Operand,
    causal: bool,
    scale: float | None,
) -> Steps:
    batches, heads, length, _ = q.shape
    rows, columns, constants = _block_sizes(_FORWARD, length, k.shape[2], q, v)
    yield partial(
        _forward_kernel[batches * heads * bl.cdiv(length, rows)],
        *map(view, (q, k, v, *results)),
        _scale(scale, q),
        bool(causal),
        rows,
        columns,
        **constants,
    )


def _allocate_gradients(
    grad: Array, q: Array, k: Array, v: Array, out: Array, lse: Array, *rest: Any
) -> tuple[Array, ...]:
    _check(q, k, v)
    for name, x in ("grad", grad), ("out", out):
        arrays.check_shape(name, x, *q.shape[:3], v.shape[3])
        arrays.check_dtype(name, x, [dtype_of(q)])
    arrays.check_shape("lse", lse, *q.shape[:3])
    arrays.check_dtype("lse", lse, [wide_dtype(q)])
    return empty(q), empty(k), empty(v)


def _launch_gradients(results: tuple[Operand, ...], *args: Any) -> Steps:
    grad, q, k, v, out, lse, causal, scale = args
    (batches, heads, length, _), (_, kv_heads, keys, _) = q.shape, k.shape
    dq, dk, dv = map(view, results)
    delta, fixed = empty(lse), (_scale(scale, q), bool(causal))
    inputs = tuple(map(view, (q, k, v, grad, lse, delta)))
    columns, rows, constants = _block_sizes(_BACKWARD, keys, length, q, v)
    yield partial(
        _delta_kernel[batches * heads * bl.cdiv(length, rows)],
        view(grad),
        view(out),
        view(delta),
        rows,
        constants["V_DIM"],
    )
    # One fused kernel takes five dots a step where two kernels take seven. It has a program only
    # for each head, so it is used if there are enough heads to occupy the cores.
    target, programs = q.target, batches * kv_heads
    cores = target.workers()
    occupied = 7 * programs > 5 * cores * bl.cdiv(programs, cores)
    if not target.is_gpu and occupied and keys and dtype_of(q) is wide_dtype(q):
        yield partial(
            _key_gradient_kernel[programs], inputs, dq, dk, dv, *fixed, rows, columns, **constants
        )
        return
    programs *= bl.cdiv(keys, columns)
    yield partial(
        _key_gradient_kernel[programs], inputs, None, dk, dv, *fixed, rows, columns, **constants
    )
    rows, columns, constants = _block_sizes(_BACKWARD, length, keys, q, v)
    programs = batches * heads * bl.cdiv(length, rows)
    yield partial(_query_gradient_kernel[programs], inputs, dq, *fixed, rows, columns, **constants)


_GRADIENTS = PlannedOp(
    "blockdsl::attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, "
    "Tensor lse, bool causal, float? scale) -> (Tensor, Tensor, Tensor)",
    _allocate_gradients,
    _launch_gradients,
)
_ATTENTION = PlannedOp(
    "blockdsl::attention(Tensor q, Tensor k, Tensor v, bool causal, float? scale) "
    "-> (Tensor, Tensor)",
    _allocate,
    _launch,
    backward=lambda grad, lse_grad, *saved: _GRADIENTS(grad, *saved),
    save=lambda results, q, k, v, *rest: (q, k, v, *results, *rest),
)


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
) -> Array:
    """Return `softmax(scale * q @ k.T) @ v` for arrays of shape (batch, heads, length, dim).

    `k` and `v` may have fewer heads than `q` (grouped-query attention): consecutive heads of `q`
    then share one. `scale` defaults to `dim ** -0.5`. With `causal`, query i attends to keys 0 to
    i.

    With `return_lse`, the result is `(out, lse)`, where `lse` is the log-sum-exp of each query's
    scores, which `attention_backward` needs. No gradient flows through `lse`.
    """
    out, lse = _ATTENTION(q, k, v, causal, scale)
    return (out, lse.detach() if arrays.is_tensor(lse) else lse) if return_lse else out


def attention_backward(
    grad: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    *,
    causal: bool = False,
    scale: float | None = None,
) -> Any:
    """Return the gradients of `q`, `k` and `v`, given the gradient `grad` of `out`."""
    return _GRADIENTS(grad, q, k, v, out, lse, causal, scale)
