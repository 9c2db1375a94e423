"""Many checks in one kernel, since compiling costs more than running.

    def cases(x, y):                # the blocks of the arrays a and b
        yield x + y, a + b          # a block, and the array that it must equal
        yield x / y, a / b, 1e-6    # or be within a relative and absolute tolerance of

    check(cases, a, b)

Dtypes and shapes must match too. A failure names the line of its `yield`.
"""

import linecache
import math

import ml_dtypes
import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from blockdsl.backends.target import CPU
from blockdsl.frontend.frame import Compilation
from blockdsl.ir.uop import Graph

bfloat16 = ml_dtypes.bfloat16
INTS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
FLOATS = [np.float16, bfloat16, np.float32, np.float64]
# Size-1 axes, fewer elements than a warp, more than a program has threads, ranks 1 to 4.
SHAPES = [(1,), (8,), (512,), (1, 16), (32, 1), (4, 64), (2, 1, 8), (2, 4, 2, 16)]


def name(value):
    """Return a test id for a dtype or a shape."""
    return "x".join(map(str, value)) if isinstance(value, tuple) else np.dtype(value).name


def sample(dtype, shape, seed=0, limit=None):
    """Return random values over a type's whole range, or whole numbers of size up to `limit`."""
    rng, kind = np.random.default_rng(seed), np.dtype(dtype).kind
    if kind == "b":
        return rng.random(shape) < 0.5
    if limit is not None:
        return rng.integers(0 if kind == "u" else -limit, limit + 1, shape).astype(dtype)
    if kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return (rng.standard_normal(shape) * 3).astype(dtype)


def offsets(shape):
    """Return row-major offsets, made axis by axis as a kernel would."""
    total = 0
    for axis, size in enumerate(shape):
        line = bl.arange(0, size).reshape([size if a == axis else 1 for a in range(len(shape))])
        total = total + line * math.prod(shape[axis + 1 :])
    return total


def assert_same(got, wanted, tolerance=0, label=""):
    wanted = np.asarray(wanted)
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), label
    if got.dtype.kind not in "iub":
        got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    if tolerance:
        np.testing.assert_allclose(got, wanted, tolerance, tolerance, err_msg=label)
    else:
        np.testing.assert_array_equal(got, wanted, label)


def _dry_run(cases, arrays):
    """Return what each case expects, and the type of the block that it gives."""
    with Graph().active(), Compilation(CPU, 4).active(), np.errstate(all="ignore"):
        running = cases(*(bl.zeros(array.shape, array.dtype) for array in arrays))
        for block, wanted, *tolerance in running:
            file, line = cases.__code__.co_filename, running.gi_frame.f_lineno
            simple = {k: v for k, v in running.gi_frame.f_locals.items() if len(repr(v)) < 30}
            label = f"line {line}: {linecache.getline(file, line).strip()} with {simple}"
            wanted = np.asarray(wanted)
            assert (block.dtype, block.shape) == (bl.dtype(wanted.dtype), wanted.shape), label
            yield wanted, max(tolerance, default=0), label


def check(cases, *arrays, **options):
    expected = list(_dry_run(cases, arrays))
    assert expected
    sizes, places = {}, []
    for wanted, _, _ in expected:
        places.append(sizes.get(wanted.dtype, 0))
        sizes[wanted.dtype] = places[-1] + max(16, wanted.size)
    outputs = {dtype: np.full(size, 77).astype(dtype) for dtype, size in sizes.items()}

    @bl.constexpr_function
    def body(sources, targets):
        blocks = [bl.load(source + offsets(a.shape)) for source, a in zip(sources, arrays)]
        by_dtype = {target.dtype.element_ty: target for target in targets}
        with np.errstate(all="ignore"):
            for (block, *_), place in zip(cases(*blocks), places):
                bl.store(by_dtype[block.dtype] + place + offsets(block.shape), block)

    @blockdsl.kernel
    def run(sources, targets):
        body(sources, targets)

    run[1](tuple(np.array(a, order="C") for a in arrays), tuple(outputs.values()), **options)
    for (wanted, tolerance, label), place in zip(expected, places):
        got = outputs[wanted.dtype][place : place + wanted.size].reshape(wanted.shape)
        assert_same(got, wanted, tolerance, label)


def refused(message, function):
    """`function`, called inside a kernel, must be refused with a cause that matches `message`."""
    body = bl.constexpr_function(function)

    @blockdsl.kernel
    def run(pointer):
        body(pointer)

    with blockdsl.use_backend("interpreter"), pytest.raises(blockdsl.CompilationError) as error:
        run[1](np.zeros(64, np.float32))
    assert message in error.value.cause
