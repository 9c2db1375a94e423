"""Inputs, launches and float64 references for the further workloads."""

from functools import partial

import numpy as np

from benchmarks.workloads import extra_kernels as kernels
from benchmarks.workloads.cases import Case, cdiv, f32, f64, noise, poison, pow2


def stencil(rows, cols, BR, BC):
    x, out = noise((rows + 2, cols + 2), f32), poison((rows, cols), f32)

    def expected():
        v = x.astype(f64)
        return v[:-2, 1:-1] + v[2:, 1:-1] + v[1:-1, :-2] + v[1:-1, 2:] - 4 * v[1:-1, 1:-1]

    grid = cdiv(cols, BC), cdiv(rows, BR)
    return Case(kernels.stencil, grid, (x, out, rows, cols), {"BR": BR, "BC": BC}, out, expected)


def column_sum(rows, cols, BR, BC):
    x, out = noise((rows, cols), f32), poison(cols, f32)
    args, meta = (x, out, rows, cols), {"BR": BR, "BC": BC}
    return Case(kernels.column_sum, (cdiv(cols, BC),), args, meta, out, lambda: x.sum(0, f64))


def argmax(rows, cols):
    x, out = noise((rows, cols), f32), np.full(rows, -1)
    meta = {"BLOCK": pow2(cols)}
    return Case(kernels.argmax, (rows,), (x, out, cols), meta, out, lambda: x.argmax(1), 0)


def swiglu(rows, cols, BLOCK):
    x, out = noise((rows, 2 * cols), f32), poison((rows, cols), f32)

    def expected():
        gate = x[:, :cols].astype(f64)
        return gate / (1 + np.exp(-gate)) * x[:, cols:]

    grid = (out.size // BLOCK,)
    return Case(kernels.swiglu, grid, (x, out, cols), {"BLOCK": BLOCK}, out, expected)


def linear(M, N, K, BM, BN, BK):
    x, weight, bias = noise((M, K), f32), noise((N, K), f32), noise(N, f32)
    out = poison((M, N), f32)

    def expected():
        return x.astype(f64) @ weight.astype(f64).T + bias

    grid, args = (cdiv(M, BM), cdiv(N, BN)), (x, weight, bias, out, M, N, K)
    return Case(kernels.linear, grid, args, {"BM": BM, "BN": BN, "BK": BK}, out, expected, 3e-3)


SMALL = {
    "stencil": partial(stencil, 21, 75, 8, 32),
    "column_sum": partial(column_sum, 37, 100, 8, 64),
    "argmax": partial(argmax, 5, 333),
    "swiglu": partial(swiglu, 8, 80, 128),
    "linear": partial(linear, 40, 50, 70, 32, 32, 32),
}

CPU = {
    "stencil": partial(stencil, 2046, 2046, 16, 256),
    "column_sum": partial(column_sum, 4096, 2000, 32, 256),
    "argmax": partial(argmax, 2048, 4000),
    "swiglu": partial(swiglu, 1024, 2816, 1024),
    "linear": partial(linear, 1024, 3072, 768, 128, 128, 64),
}
