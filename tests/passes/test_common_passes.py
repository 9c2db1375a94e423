"""What the common passes make of kernels as people write them."""

import numpy as np

import blockdsl
import blockdsl.language as bl
from blockdsl.analysis.aliasing import base_pointer
from blockdsl.ir.dtypes import fp32
from blockdsl.ir.ops import Op
from tests.passes.optimised import TILE_ARGS, floats, optimised, tile_loop


def test_a_matmul_carries_only_its_accumulator():
    with optimised(tile_loop, *TILE_ARGS) as k:
        assert k.carried_types() == [(fp32, (32, 32))]
        (loop,) = k.effects(Op.FOR)
        assert loop.body.results[0].op is Op.DOT
        assert loop.body.results[0].src[2] is loop.body.args[1]


def test_uneven_steps_carry_one_scalar():
    @blockdsl.kernel
    def walk(x, steps, n):
        at = x + bl.arange(0, 64)
        for i in range(n):
            bl.store(at, 1.0)
            if i % 3 == 0:
                at += bl.load(steps + i) * 16
            at += 32
        while n > 0:
            bl.store(at, 2.0)
            at, n = at + 64, n // 2

    with optimised(walk, floats(), np.zeros(9, np.int32), 9) as k:
        assert {shape for _, shape in k.carried_types()} == {()}
        for store in k.effects(Op.STORE):
            assert k.addresses.affine(store.src[0]).strides[0].is_const(1)
            assert k.addresses.axis_info(store.src[0]) == ((64,), (16,), (1,))
            assert base_pointer(store.src[0]) is k.params["x"]


def test_hints_do_not_hide_what_advances():
    @blockdsl.kernel
    def hinted(x, start, n):
        at, first = x + start + bl.arange(0, 64), start
        for _ in range(n):
            bl.multiple_of(at, 16)
            first = bl.multiple_of(first, 4)
            if n > 2:
                bl.multiple_of(first, 8)
                bl.store(at, 1.0)
            bl.store(x + first + bl.arange(0, 64), 2.0)
            at, first = at + 64, first + 64

    with optimised(hinted, floats(), 8, 3) as k:
        assert k.carried_types() == []
        alignments = [k.addresses.axis_info(store.src[0]) for store in k.effects(Op.STORE)]
        assert alignments == [((64,), (16,), (1,))] * 2


def test_nested_loops_advance_in_closed_form():
    @blockdsl.kernel
    def nested(x, n):
        at, offsets = x, bl.arange(0, 8)
        for _ in range(n):
            for _ in range(3):
                bl.store(at + offsets, 1.0)
                at, offsets = at + n, offsets + 8

    with optimised(nested, floats(), 5) as k:
        assert k.carried_types() == []


def test_what_nothing_needs_goes():
    @blockdsl.kernel
    def wasteful(x, n):
        unused, total = 0.0, 0.0
        bl.load(x + 1, volatile=True)
        for i in range(n):
            unused += bl.load(x + i)
        for _ in range(1):
            total += bl.load(x, mask=bl.program_id(0) < 0, other=2.0)
        if n > 4:
            total *= 3
        bl.store(x, total)

    with optimised(wasteful, floats(), 5) as k:
        volatile, store = k.program.body.effects
        assert volatile.arg.volatile
        assert [choice.arg for choice in store.src[2].src[1:]] == [6.0, 2.0]


def test_costly_work_stays_under_its_branch():
    @blockdsl.kernel
    def sometimes(x, n):
        v = bl.load(x + bl.arange(0, 64))
        if n > 4:
            v = bl.cumsum(v)
        bl.store(x + bl.arange(0, 64), v)

    with optimised(sometimes, floats(), 5) as k:
        assert k.ops[Op.IF] == 1


def test_a_counters_range_removes_masks_and_signed_division():
    @blockdsl.kernel
    def counted(x):
        for start in range(0, 256, 32):
            i = start + bl.arange(0, 32)
            bl.store(x + i // 2, (i % 8).to(bl.float32), mask=i < 256)

    with optimised(counted, floats()) as k:
        assert k.effects(Op.STORE)[0].src[1].is_const(True)
        assert k.ops[Op.IDIV] == k.ops[Op.MOD] == 0


def test_a_dot_with_another_user_is_not_repeated():
    @blockdsl.kernel
    def shared(x):
        at = x + bl.arange(0, 256).reshape(16, 16)
        v = bl.load(at)
        product = bl.dot(v, v)
        bl.store(at, (product + v) * product)

    with optimised(shared, floats()) as k:
        assert k.ops[Op.DOT] == 1
