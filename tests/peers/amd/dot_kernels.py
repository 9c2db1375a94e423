"""Kernels that take their operands as bytes, since Triton's launcher mixes up NumPy's fp8 types."""

import blockdsl
import blockdsl.language as bl


@blockdsl.kernel
def dot(a, b, out, A: bl.constexpr, B: bl.constexpr, SIZE: bl.constexpr, K: bl.constexpr):
    m, n, k = bl.arange(0, SIZE)[:, None], bl.arange(0, SIZE)[None, :], bl.arange(0, K)
    left = bl.load(a.to(bl.pointer_type(A)) + m * K + k[None, :])
    right = bl.load(b.to(bl.pointer_type(B)) + k[:, None] * SIZE + n)
    product = bl.dot(left, right, input_precision="ieee", out_dtype=out.dtype.element_ty)
    bl.store(out + m * SIZE + n, product)


@blockdsl.kernel
def through_fp8(x, codes, back, KIND: bl.constexpr):
    i = bl.arange(0, 256)
    narrow = bl.load(x + i).to(KIND)
    bl.store(codes + i, narrow.to(bl.uint8, bitcast=True))
    bl.store(back + i, i.to(bl.uint8).to(KIND, bitcast=True).to(bl.float32))
