"""The kernels of flash attention, forward and backward. One block of scores is live at a time.

Memory is therefore linear in the sequence length. The forward pass is an online softmax: it keeps
each query's running maximum and sum, and stores their log-sum-exp. The backward pass recomputes the
attention weights from that. It uses no atomics, so its result is deterministic.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import blockdsl.language as bl
from blockdsl.language.composite import Composite
from blockdsl.ops.views import Block, Index, View, constexpr, float64, unravel
from blockdsl.runtime.kernel import kernel

LOG2E = math.log2(math.e)


@kernel
def _rows(x: View, batch: Block, head: Block, block: Block, ROWS: int, DIM: int) -> Any:
    """Return the index into `x` of one block of ROWS sequence positions of one head."""
    positions = block.to(x.sizes[2].dtype) * ROWS + bl.arange(0, ROWS)
    return batch, head, positions[:, None], bl.arange(0, DIM)[None, :]


@kernel
def product(a: Block, b: Block, total: Block = None) -> Block:
    """Return `total + a @ b`, with fp32 operands as tf32x3 on NVIDIA GPUs.

    Exact fp32 cannot use the tensor cores there, and its operands would spill from the registers.
    """
    precision = "tf32x3" if bl.target_info.is_cuda() else "ieee"
    return bl.dot(a.to(b.dtype), b, total, input_precision=precision)


@dataclass(frozen=True)
class Scoring(Composite):
    """How the products of queries and keys become scores. An index is (batch, head, query, key).

    2 to the power of `GAIN` times a score is its weight. The scale includes that gain where it can.
    With a bias it cannot: the lowest float, which models use as a mask, would overflow.
    """

    mask: View | None
    bias: View | None
    CAUSAL: constexpr
    GAIN: constexpr

    @kernel
    def scores(self, products: Block, scale: Block, index: Index) -> Block:
        scores = products * (scale * (LOG2E / self.GAIN)).to(products.dtype)
        return scores if self.bias is None else scores + self.bias.load(index).to(scores.dtype)

    @kernel
    def seen(self, index: Index, keys: Block) -> Block:
        seen = (index[3] < keys) & (index[3] <= index[2]) if self.CAUSAL else index[3] < keys
        return seen if self.mask is None else seen & self.mask.load(index)

    @kernel
    def weights(
        self, products: Block, scale: Block, index: Index, keys: Block, lse: Block
    ) -> Block:
        """Return the softmax of the scores again, given their log-sum-exp."""
        log_sum = bl.maximum(
            lse * (LOG2E / self.GAIN), -lse.dtype.format.largest, bl.PropagateNan.ALL
        )
        weights = bl.exp2((self.scores(products, scale, index) - log_sum) * self.GAIN)
        return bl.where(self.seen(index, keys), weights, 0)


@bl.aggregate
class OnlineSoftmax:
    """Each query's greatest score so far, and its sums of weights and of weighted values."""

    row_max: bl.tensor
    total: bl.tensor
    acc: bl.tensor

    @kernel
    def including(self, scores: Block, values: Block, GAIN: float) -> OnlineSoftmax:
        new_max = bl.maximum(self.row_max, bl.max(scores, 1, keep_dims=True))
        weights, rescale = [bl.exp2((x - new_max) * GAIN) for x in (scores, self.row_max)]
        total = self.total * rescale + bl.sum(weights, 1, keep_dims=True)
        return OnlineSoftmax(new_max, total, product(weights, values, self.acc * rescale))

    @kernel
    def result(self) -> Block:
        return self.acc * bl.where(self.total == 0, 0, 1 / self.total)

    @kernel
    def log_sum(self, GAIN: float) -> Block:
        """Return the natural logarithm of the sum of the weights."""
        return (self.row_max + bl.log2(self.total) * (1 / GAIN)) * (GAIN / LOG2E)


@kernel
def online_softmax(ROWS: int, V_DIM: int, wide: bl.dtype) -> OnlineSoftmax:
    # The maximum starts finite, so that a block of -inf scores gets weights of 0, and not NaN.
    lowest = bl.full((ROWS, 1), -wide.format.largest, wide)
    return OnlineSoftmax(lowest, bl.zeros((ROWS, 1), wide), bl.zeros((ROWS, V_DIM), wide))


@kernel
def forward_kernel(
    q: View,
    k: View,
    v: View,
    out: View,
    lse: View,
    scale: float64,
    scoring: Scoring,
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
    kv_head, here = head // (heads // kv_heads), _rows(q, batch, head, block, BM, DIM)
    queries, state = q.load(here), online_softmax(BM, V_DIM, lse.data.dtype.element_ty)
    for step in range(bl.cdiv(min(keys, (block + 1) * BM) if scoring.CAUSAL else keys, BN)):
        there = _rows(k, batch, kv_head, step, BN, DIM)
        index = *here[:3], there[2].T
        scores = scoring.scores(product(queries, k.load(there).T), scale, index)
        scores = bl.where(scoring.seen(index, keys), scores, -math.inf)
        values = v.load(_rows(v, batch, kv_head, step, BN, V_DIM))
        state = state.including(scores, values, scoring.GAIN)
    out.store(_rows(out, batch, head, block, BM, V_DIM), state.result())
    lse.store(here[:3], state.log_sum(scoring.GAIN))


@kernel
def delta_kernel(grad: View, out: View, delta: View, BM: constexpr, V_DIM: constexpr) -> None:
    """Compute `delta = sum(grad * out)` for each row, which the gradient of softmax subtracts."""
    batches, heads, length, _ = out.sizes
    batch, head, block = unravel(bl.program_id(0), (batches, heads, bl.cdiv(length, BM)))
    here, wide = _rows(out, batch, head, block, BM, V_DIM), delta.data.dtype.element_ty
    terms = grad.load(here).to(wide) * out.load(here).to(wide)
    delta.store(here[:3], bl.sum(terms, 1, keep_dims=True))


@kernel
def key_gradient_kernel(
    inputs: tuple[View, ...],
    dq: View | None,
    dk: View,
    dv: View,
    scale: float64,
    scoring: Scoring,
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
            for step in range(block * BN // BM if scoring.CAUSAL else 0, bl.cdiv(length, BM)):
                there = _rows(q, batch, head, step, BM, DIM)
                row = batch, head, there[2].T
                queries, grads = q.load(there), grad.load(_rows(q, batch, head, step, BM, V_DIM))
                products, index = product(key_block, queries.T), (*row, here[2])
                weights = scoring.weights(products, scale, index, keys, lse.load(row))
                if scoring.bias is not None:  # It may make the weight of a padding row infinite.
                    weights = bl.where(row[2] < length, weights, 0)
                dscores = weights * (product(values, grads.T) - delta.load(row))
                dv_acc, dk_acc = product(weights, grads, dv_acc), product(dscores, queries, dk_acc)
                if dq is not None:
                    more = product(key_block.T, dscores).T * scale.to(wide)
                    dq.store(there, dq.load(there, block > 0) + more)
        dk.store(here, dk_acc * scale.to(wide))
        dv.store(v_here, dv_acc)


@kernel
def query_gradient_kernel(
    inputs: tuple[View, ...],
    dq: View,
    scale: float64,
    scoring: Scoring,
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
    for step in range(bl.cdiv(min(keys, (block + 1) * BM) if scoring.CAUSAL else keys, BN)):
        there = _rows(k, batch, kv_head, step, BN, DIM)
        key_block, values = k.load(there), v.load(_rows(v, batch, kv_head, step, BN, V_DIM))
        products, index = product(queries, key_block.T), (*here[:3], there[2].T)
        weights = scoring.weights(products, scale, index, keys, row_lse)
        acc = product(weights * (product(grads, values.T) - row_delta), key_block, acc)
    dq.store(here, acc * scale.to(wide))


@kernel
def _covered(own: Block, size: Block | None, whole: Block) -> Any:
    """Return the positions on an axis that share a position of the bias, whose size is `size`."""
    return range(whole) if size is None else (own,)


@kernel
def bias_gradient_kernel(
    inputs: tuple[View, ...],
    dbias: View,
    scale: float64,
    scoring: Scoring,
    BM: constexpr,
    BN: constexpr,
    DIM: constexpr,
    V_DIM: constexpr,
) -> None:
    """Compute a block of `dbias`, as a sum over the axes along which the bias is broadcast."""
    q, k, v, grad, lse, delta = inputs
    (batches, heads, length, _), (_, kv_heads, keys, _) = q.sizes, k.sizes
    whole = batches, heads, bl.cdiv(length, BM), bl.cdiv(keys, BN)
    own = unravel(bl.program_id(0), [1 if n is None else x for n, x in zip(dbias.sizes, whole)])
    acc = bl.zeros((BM, BN), lse.data.dtype.element_ty)
    for batch in _covered(own[0], dbias.sizes[0], whole[0]):
        for head in _covered(own[1], dbias.sizes[1], whole[1]):
            for block in _covered(own[2], dbias.sizes[2], whole[2]):
                for step in _covered(own[3], dbias.sizes[3], whole[3]):
                    kv_head, here = (
                        head // (heads // kv_heads),
                        _rows(q, batch, head, block, BM, DIM),
                    )
                    there = _rows(k, batch, kv_head, step, BN, DIM)
                    products, index = (
                        product(q.load(here), k.load(there).T),
                        (*here[:3], there[2].T),
                    )
                    weights = scoring.weights(products, scale, index, keys, lse.load(here[:3]))
                    grads = grad.load(_rows(q, batch, head, block, BM, V_DIM))
                    values = v.load(_rows(v, batch, kv_head, step, BN, V_DIM))
                    slopes = weights * (product(grads, values.T) - delta.load(here[:3]))
                    acc += bl.where(here[2] < length, slopes, 0)
    query, key = own[2] * BM + bl.arange(0, BM)[:, None], own[3] * BN + bl.arange(0, BN)[None, :]
    if dbias.sizes[2] is None:
        acc = bl.sum(acc, 0, keep_dims=True)
    if dbias.sizes[3] is None:
        acc = bl.sum(acc, 1, keep_dims=True)
    pointers, inside = dbias.locate((own[0], own[1], query, key), True)
    bl.store(pointers.broadcast_to(acc.shape), acc, inside)
