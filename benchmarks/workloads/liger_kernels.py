"""The layers of a language model's training step, in the style of the Liger library.

A program takes a whole row in one wide block, computes in fp32, and often writes over its input.
Like kernels.py, this text runs under both compilers.
"""

import blockdsl
import blockdsl.language as bl
from blockdsl.language.extra import libdevice


@blockdsl.kernel
def row_of(array, row, cols, BLOCK: bl.constexpr):
    col = bl.arange(0, BLOCK)
    return bl.load(array + row * cols + col, mask=col < cols, other=0.0).to(bl.float32)


@blockdsl.kernel
def set_row(array, row, cols, values, BLOCK: bl.constexpr):
    col = bl.arange(0, BLOCK)
    bl.store(array + row * cols + col, values, mask=col < cols)


@blockdsl.kernel
def rms_norm(x, gain, out, scales, cols, eps, BLOCK: bl.constexpr):
    row = bl.program_id(0).to(bl.int64)
    v = row_of(x, row, cols, BLOCK)
    scale = bl.rsqrt(bl.sum(v * v) / cols + eps)
    bl.store(scales + row, scale)
    set_row(out, row, cols, v * scale * row_of(gain, 0, cols, BLOCK), BLOCK)


@blockdsl.kernel
def rms_norm_backward(grad, x, gain, scales, dx, dgain, rows_each, cols, BLOCK: bl.constexpr):
    """Each program leaves one row of `dgain`, for the caller to add up."""
    program = bl.program_id(0).to(bl.int64)
    gains, total = row_of(gain, 0, cols, BLOCK), bl.zeros((BLOCK,), bl.float32)
    for row in range(program * rows_each, (program + 1) * rows_each):
        scale, dy = bl.load(scales + row), row_of(grad, row, cols, BLOCK)
        normed, pulled = row_of(x, row, cols, BLOCK) * scale, dy * gains
        set_row(dx, row, cols, scale * (pulled - normed * (bl.sum(pulled * normed) / cols)), BLOCK)
        total += dy * normed
    set_row(dgain, program, cols, total, BLOCK)


@blockdsl.kernel
def swiglu(gate, up, out, cols, BLOCK: bl.constexpr):
    row = bl.program_id(0).to(bl.int64)
    g = row_of(gate, row, cols, BLOCK)
    set_row(out, row, cols, g * bl.sigmoid(g) * row_of(up, row, cols, BLOCK), BLOCK)


@blockdsl.kernel
def swiglu_backward(grad, gate, up, cols, BLOCK: bl.constexpr):
    """The gradients replace `gate` and `up`."""
    row = bl.program_id(0).to(bl.int64)
    dy, g = row_of(grad, row, cols, BLOCK), row_of(gate, row, cols, BLOCK)
    u, opening = row_of(up, row, cols, BLOCK), bl.sigmoid(g)
    set_row(gate, row, cols, dy * u * opening * (1 + g * (1 - opening)), BLOCK)
    set_row(up, row, cols, dy * g * opening, BLOCK)


@blockdsl.kernel
def geglu(gate, up, out, cols, BLOCK: bl.constexpr):
    row = bl.program_id(0).to(bl.int64)
    g = row_of(gate, row, cols, BLOCK)
    opening = 0.5 + 0.5 * libdevice.tanh(0.7978845608028654 * (g + 0.044715 * g * g * g))
    set_row(out, row, cols, g * opening * row_of(up, row, cols, BLOCK), BLOCK)


@blockdsl.kernel
def rotate_heads(token, cos, sin, HEADS: bl.constexpr, HALF: bl.constexpr):
    first = token + bl.arange(0, HEADS)[:, None] * 2 * HALF + bl.arange(0, HALF)[None, :]
    low, high = bl.load(first).to(bl.float32), bl.load(first + HALF).to(bl.float32)
    bl.store(first, low * cos - high * sin)
    bl.store(first + HALF, high * cos + low * sin)


@blockdsl.kernel
def rope(q, k, cos, sin, Q_HEADS: bl.constexpr, K_HEADS: bl.constexpr, HALF: bl.constexpr):
    token = bl.program_id(0).to(bl.int64)
    c, s = row_of(cos, token, HALF, HALF)[None, :], row_of(sin, token, HALF, HALF)[None, :]
    rotate_heads(q + token * Q_HEADS * 2 * HALF, c, s, Q_HEADS, HALF)
    rotate_heads(k + token * K_HEADS * 2 * HALF, c, s, K_HEADS, HALF)


@blockdsl.kernel
def cross_entropy_with_gradient(logits, labels, losses, cols, BLOCK: bl.constexpr):
    """The gradient replaces `logits`. A row with a negative label is ignored."""
    row = bl.program_id(0).to(bl.int64)
    logits += row * cols
    label = bl.load(labels + row)
    if label < 0:
        for start in range(0, cols, BLOCK):
            col = start + bl.arange(0, BLOCK)
            bl.store(logits + col, 0.0, mask=col < cols)
        bl.store(losses + row, 0.0)
        return
    chosen = bl.load(logits + label).to(bl.float32)
    peak = -float("inf")
    total = 0.0
    for start in range(0, cols, BLOCK):
        col = start + bl.arange(0, BLOCK)
        v = bl.load(logits + col, mask=col < cols, other=-float("inf")).to(bl.float32)
        higher = bl.maximum(peak, bl.max(v))
        total = total * bl.exp(peak - higher) + bl.sum(bl.exp(v - higher))
        peak = higher
    bl.debug_barrier()  # every thread has read the chosen logit before one overwrites it
    for start in range(0, cols, BLOCK):
        col = start + bl.arange(0, BLOCK)
        share = bl.exp(bl.load(logits + col, mask=col < cols).to(bl.float32) - peak) / total
        bl.store(logits + col, bl.where(col == label, share - 1, share), mask=col < cols)
    bl.store(losses + row, peak + bl.log(total) - chosen)


@blockdsl.kernel
def kl_divergence(guess, truth, losses, cols, BLOCK: bl.constexpr):
    """Both distributions are given as logarithms."""
    row = bl.program_id(0).to(bl.int64)
    total = 0.0
    for start in range(0, cols, BLOCK):
        col = start + bl.arange(0, BLOCK)
        p = bl.load(truth + row * cols + col, mask=col < cols, other=0.0).to(bl.float32)
        q = bl.load(guess + row * cols + col, mask=col < cols, other=0.0).to(bl.float32)
        total += bl.sum(bl.exp(p) * (p - q))
    bl.store(losses + row, total)


@blockdsl.kernel
def embedding(table, tokens, out, count, cols, ROWS: bl.constexpr, COLS: bl.constexpr):
    row = bl.program_id(0) * ROWS + bl.arange(0, ROWS)[:, None]
    col = bl.program_id(1) * COLS + bl.arange(0, COLS)[None, :]
    inside = (row < count) & (col < cols)
    token = bl.load(tokens + row, mask=row < count, other=0)
    bl.store(out + row * cols + col, bl.load(table + token * cols + col, mask=inside), mask=inside)
