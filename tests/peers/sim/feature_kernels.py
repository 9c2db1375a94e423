"""Kernels for which Triton emits what the workloads do not need."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def product(
    a, b, out, a_row, a_col, b_row, b_col, N: tl.constexpr, K: tl.constexpr, STEP: tl.constexpr
):
    m, n, k = tl.arange(0, 64)[:, None], tl.arange(0, N)[None, :], tl.arange(0, STEP)
    acc = tl.zeros((64, N), out.dtype.element_ty)
    for start in range(0, K, STEP):
        left = tl.load(a + m * a_row + (start + k[None, :]) * a_col)
        right = tl.load(b + (start + k[:, None]) * b_row + n * b_col)
        acc = tl.dot(left, right, acc, out_dtype=acc.dtype)
    tl.store(out + m * N + n, acc)


@triton.jit
def promoted_product(a, b, out):
    i, acc = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    for k in range(0, 256, 64):
        at = i[:, None] * 256 + k + i[None, :]
        acc = tl.dot(tl.load(a + at), tl.load(b + at).T, acc, max_num_imprecise_acc=32)
    tl.store(out + i[:, None] * 64 + i[None, :], acc)


@triton.jit
def functions(x, out, N: tl.constexpr):
    i = tl.arange(0, N)
    v = tl.load(x + i)
    results = libdevice.sin(v), libdevice.tanh(v), libdevice.log(tl.abs(v)), libdevice.cbrt(v)
    for n in tl.static_range(4):
        tl.store(out + n * N + i, results[n])


@triton.jit
def sort_and_count(x, ordered, counts, peak, N: tl.constexpr):
    i = tl.arange(0, N)
    v = tl.load(x + i)
    tl.store(ordered + i, tl.sort(v))
    tl.store(counts + tl.arange(0, 64), tl.histogram(v, 64))
    tl.store(peak, tl.argmax(v, 0))


@triton.jit
def add_under_lock(lock, total):
    i = tl.arange(0, 128)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(total + i, tl.load(total + i) + tl.program_id(0))
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


@triton.jit(noinline=True)
def report(value):
    tl.device_print("value", value)


@triton.jit
def print_and_assert(x):
    value = tl.load(x + tl.program_id(0))
    report(value)
    tl.device_assert(value < 2, "too large")
