"""Small kernels that several of the AMD tests use, and a way to launch on a simulated chip."""

import ml_dtypes
import numpy as np

import blockdsl
import blockdsl.language as bl

GENERATIONS = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"]
NARROW_FLOATS = {
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
    "fp8e4b8": ml_dtypes.float8_e4m3fnuz,
    "fp8e5b16": ml_dtypes.float8_e5m2fnuz,
}


def numpy_type(dtype):
    return NARROW_FLOATS.get(dtype.name) or np.dtype(dtype.name.replace("fp", "float"))


def launch(target, kernel, *args, grid=1, **meta):
    """Run in the simulator, and give the listings."""
    with blockdsl.use_backend(f"sim:{target}"):
        return kernel[grid](*args, **meta).asm


@blockdsl.kernel
def copy(x, out, n, shift, BLOCK: bl.constexpr):
    i = bl.arange(0, BLOCK)
    bl.store(out + i, bl.load(x + i + shift, mask=i < n, other=7).to(out.dtype.element_ty), i < n)


@blockdsl.kernel
def convert(x, out, BLOCK: bl.constexpr):
    i = bl.arange(0, BLOCK)
    bl.store(out + i, bl.load(x + i).to(out.dtype.element_ty))


@blockdsl.kernel
def dot(a, b, out, M: bl.constexpr, N: bl.constexpr, K: bl.constexpr, PRECISION: bl.constexpr):
    m, n, k = bl.arange(0, M)[:, None], bl.arange(0, N)[None, :], bl.arange(0, K)
    left, right = bl.load(a + m * K + k[None, :]), bl.load(b + k[:, None] * N + n)
    product = bl.dot(left, right, input_precision=PRECISION, out_dtype=out.dtype.element_ty)
    bl.store(out + m * N + n, product)
