"""Splits, joins and gathers stay shared among the threads, and take little shared memory."""

import dataclasses
import re

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from blockdsl import sim
from blockdsl.backends.nvidia import CHIPS
from blockdsl.backends.nvidia.compile import compile_for
from blockdsl.backends.options import Options
from blockdsl.gpu.ir.layout_ops import LayoutOp
from blockdsl.ir.ops import Op
from blockdsl.ir.traverse import toposort
from blockdsl.passes.driver import Trace
from tests.gpu.stages import after


def integers(*shape, high=9):
    return np.random.default_rng(0).integers(-high, high, shape).astype(np.int32)


@blockdsl.kernel
def hadamard(x, LOG: bl.constexpr, FORM: bl.constexpr):
    N: bl.constexpr = 1 << LOG
    v = bl.load(x + bl.arange(0, N))
    for stage in bl.static_range(LOG):
        if FORM == "rotating":
            even, odd = v.reshape(N // 2, 2).split()
            v = bl.join(even + odd, even - odd).T.reshape(N)
        elif FORM == "in place":
            low, high = v.reshape(1 << stage, 2, N >> stage + 1).permute(0, 2, 1).split()
            v = bl.join(low + high, low - high).permute(0, 2, 1).reshape(N)
        else:  # Only one half of each block is used.
            pairs = v.reshape(N // 2, 2)
            other = bl.flip(pairs, 1)
            v = bl.join((pairs + other)[:, 0], (other - pairs)[:, 1]).T.reshape(N)
    bl.store(x + bl.arange(0, N), v)


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
@pytest.mark.parametrize(
    "log, form",
    [(10, "rotating"), (12, "rotating"), (10, "in place"), (5, "rotating"), (9, "half")],
)
def test_butterflies_stay_shared_among_the_threads(log, form, target):
    x = integers(1 << log)
    want = x.reshape((2,) * log)
    for axis in range(log):
        low, high = np.split(want, 2, axis)
        want = np.concatenate([low + high, low - high], axis)
    with blockdsl.use_backend(f"sim:{target}"):
        built = hadamard[1](x, log, form)
    np.testing.assert_array_equal(x, want.ravel())
    nodes = toposort([after("assign_layouts", hadamard, (x, log, form), target)[0].body])
    share = max(2, x.size // built.metadata.threads)
    sums = [x.type.layout.length for x in nodes if x.op in (Op.ADD, Op.SUB) and x.numel >= 16]
    # A stage may be done twice where that saves a conversion.
    assert sum(sums) <= (log + 3) * share * (4 if form == "half" else 1)
    if form != "half":  # A conversion serves as many stages as a thread has register bits.
        conversions = sum(node.op is LayoutOp.CONVERT_LAYOUT for node in nodes)
        assert conversions <= log // (share.bit_length() - 1) + 2


@blockdsl.kernel
def tile(base, SHAPE: bl.constexpr):
    return base + bl.arange(0, SHAPE[0])[:, None] * SHAPE[1] + bl.arange(0, SHAPE[1])[None, :]


@blockdsl.kernel
def take(x, at, out, SOURCE: bl.constexpr, RESULT: bl.constexpr, AXIS: bl.constexpr):
    block, index = bl.load(tile(x, SOURCE)), bl.load(tile(at, RESULT))
    bl.store(tile(out, RESULT), bl.gather(block, index, AXIS))


def operands(source, result, axis, dtype=np.float32):
    x, at = integers(*source, high=99).astype(dtype), integers(*result, high=999)
    want = np.take_along_axis(x, at % source[axis], axis)
    return (x, at, np.zeros(result, dtype), source, result, axis), want


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
@pytest.mark.parametrize(
    "source, result, axis, dtype",
    [
        ((64, 32), (64, 32), 1, np.float32),
        ((32, 4), (32, 4), 1, np.int64),
        ((1, 16), (1, 1024), 1, np.float16),
        ((4, 1024), (1, 1024), 0, np.int32),
        ((8, 4), (8, 4), 0, np.bool_),
    ],
)
def test_a_gather_along_short_rows_needs_no_shared_memory(source, result, axis, dtype, target):
    args, want = operands(source, result, axis, dtype)
    with blockdsl.use_backend(f"sim:{target}"):
        assert take[1](*args).binary.shared_bytes == 0
    np.testing.assert_array_equal(args[2], want)


def run_with_shared_memory(size, kernel, *args):
    """Run on a chip that has only so many bytes, and return the PTX."""
    chip = dataclasses.replace(CHIPS["sm_90a"], shared_bytes=size, tma=False)
    program = kernel.compile(*args, target="sm_90a").program
    binary = compile_for(program, chip, Options(), Trace(verify=True))
    arrays = [x for x in args if isinstance(x, np.ndarray)]
    sim.run_ptx(binary.ptx, arrays, grid=1, threads=128, shared_bytes=binary.shared_bytes)
    return binary.ptx


@pytest.mark.parametrize(
    "source, result, axis",
    [((4, 512), (4, 512), 1), ((1, 2048), (1, 256), 1), ((64, 32), (8, 32), 0)],
)
def test_a_gather_takes_rounds_when_shared_memory_is_short(source, result, axis):
    args, want = operands(source, result, axis)
    run_with_shared_memory(2048, take, *args)
    np.testing.assert_array_equal(args[2], want)


@blockdsl.kernel
def turn(x, out, SHAPE: bl.constexpr):
    bl.store(tile(out, SHAPE), bl.load(tile(x, SHAPE)).T)


def test_a_transpose_in_rounds_loads_each_element_once():
    x, out = integers(64, 64, high=999), np.zeros((64, 64), np.int32)
    ptx = run_with_shared_memory(2048, turn, x, out, x.shape)
    np.testing.assert_array_equal(out, x.T)
    assert "selp" not in ptx and len(re.findall(r"ld\.shared|ldmatrix", ptx)) <= x.size // 128
