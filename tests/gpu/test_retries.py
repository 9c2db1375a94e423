"""A kernel that does not fit gives up the least that it can, in few tries."""

import contextlib

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from blockdsl.backends.nvidia import CHIPS
from blockdsl.backends.options import Options
from blockdsl.gpu.context import Context
from blockdsl.gpu.retries import compile_to_fit
from blockdsl.passes.driver import Trace

KIB = 1 << 10


def tries(other_kib, slot_kib=16, stages=6):
    """The slots and frugality of each try on a chip of 99 KiB, for a kernel of these sizes."""
    made = []

    def compile(context):
        limit = 1 << 20 if context.pipeline_limit is None else context.pipeline_limit
        slots = min(stages, limit // (slot_kib * KIB))
        made.append((slots, context.frugal))
        context.is_pipelined, context.pipeline_bytes = limit > 0, slots * slot_kib * KIB
        context.double_buffer_bytes = min(slots, 2) * slot_kib * KIB
        context.shared_bytes = context.pipeline_bytes + (other_kib - 8 * context.frugal) * KIB
        if context.shared_bytes > context.chip.shared_bytes:
            raise blockdsl.OutOfResources("too much")
        made.append("fits")

    with contextlib.suppress(blockdsl.OutOfResources):
        compile_to_fit(lambda tma: Context(CHIPS["sm_86"], Options()), compile, Trace())
    return made


@pytest.mark.parametrize(
    "other_kib, expected",
    [
        (0, [(6, False), "fits"]),
        (50, [(6, False), (3, False), "fits"]),
        (72, [(6, False), (6, True), (2, True), "fits"]),
        (100, [(6, False), (6, True), (0, True), "fits"]),
        (120, [(6, False), (6, True), (0, True), (0, True)]),
    ],
)
def test_a_try_drops_as_many_stages_as_the_excess_calls_for(other_kib, expected):
    assert tries(other_kib) == expected


@blockdsl.kernel
def staged(a, b, out, count):
    """The right operand passes through shared memory once more, to be multiplied."""
    m, k = bl.arange(0, 128), bl.arange(0, 64)
    acc = bl.zeros((128, 128), bl.float32)
    for step in range(count):
        left, right = (bl.load(x + step * 8192 + m[:, None] * 64 + k) for x in (a, b))
        acc = bl.dot(left, (right * 2).T, acc)
    bl.store(out + m[:, None] * 128 + m, acc)


def test_stages_make_room_for_the_other_buffers():
    x = np.zeros(16, np.float16)
    args = x, x.copy(), np.zeros(16, np.float32), 9
    binary = staged.compile(*args, target="sm_90a", num_warps=8, num_stages=8).binary
    assert 6 * 32 * KIB < binary.shared_bytes <= CHIPS["sm_90a"].shared_bytes
    assert any("keeps 6 of" in note.text for note in binary.notes)
