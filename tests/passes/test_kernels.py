"""What the common passes and the address analysis make of kernels as people write them."""

import contextlib
import types
from collections import Counter

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from blockdsl.analysis.addresses import AddressAnalysis
from blockdsl.analysis.aliasing import base_pointer, may_alias, written_params
from blockdsl.backends import interpreter
from blockdsl.backends.options import Options
from blockdsl.ir.dtypes import fp32, i64
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.traverse import all_effects, toposort
from blockdsl.passes.common import COMMON_PASSES
from blockdsl.passes.control import carried
from blockdsl.passes.driver import Pass, Trace, run_passes
from blockdsl.passes.modulo_guard import insert_modulo_guards
from blockdsl.passes.simplify import Simplifier

LAUNCH = types.SimpleNamespace(options=Options())
WITH_TILES = (*COMMON_PASSES, Pass(insert_modulo_guards))


def floats(count=4096):
    """Aligned to 16 bytes, as allocations are."""
    return np.arange(count, dtype=np.float32)


class Optimised:
    def __init__(self, program):
        self.program, self.addresses = program, AddressAnalysis(Simplifier())
        self.ops = Counter(node.op for node in toposort([program.body]))
        self.params = {param.arg.name: param for param in program.params}

    def effects(self, *ops):
        return [effect for effect in all_effects(self.program.body) if effect.op in ops]

    def carried_types(self):
        return [arg.type for loop in self.effects(*Group.LOOP) for _, arg, _ in carried(loop)]


@contextlib.contextmanager
def optimised(kernel, *args, passes=COMMON_PASSES):
    with blockdsl.use_backend("interpreter"):
        program = kernel.prepare(*args).program
    program = run_passes(program, passes, LAUNCH, Trace(verify=True))
    with program.graph.active():
        yield Optimised(program)


@blockdsl.kernel
def tile_loop(a, b, out, M, N, K, stride):
    pid = bl.program_id(0)
    across = bl.cdiv(N, 32)
    m = (pid // across * 32 + bl.arange(0, 32)) % M
    n = (pid % across // (M // 32) * 32 + bl.arange(0, 32)) % N
    k = bl.arange(0, 16)
    a += m[:, None] * stride + k[None, :]
    b += k[:, None] * stride + n[None, :]
    acc = bl.zeros((32, 32), bl.float32)
    for done in range(0, K, 16):
        acc += bl.dot(bl.load(a, k[None, :] < K - done), bl.load(b, k[:, None] < K - done))
        a += 16
        b += 16 * stride
    bl.store(out + m[:, None] * N + bl.arange(0, 32)[None, :], acc)


TILE_ARGS = (floats(), floats(), floats(), 32, 32, 48, 64)


def test_a_matmul_carries_only_its_accumulator():
    with optimised(tile_loop, *TILE_ARGS) as k:
        assert k.carried_types() == [(fp32, (32, 32))]
        (loop,) = k.effects(Op.FOR)
        assert loop.body.results[0].op is Op.DOT
        assert loop.body.results[0].src[2] is loop.body.args[1]


def test_a_wrapped_tile_is_affine_under_a_guard_and_exactly_so_along_its_rows():
    with optimised(tile_loop, *TILE_ARGS) as k:
        pointer, mask, _ = k.effects(Op.LOAD)[0].src
        whole, rows = k.addresses.affine(pointer), k.addresses.along(pointer, 1)
        assert whole.strides[0] is k.params["stride"].cast(i64) and whole.strides[1].is_const(1)
        assert whole.guard.op is not Op.CONST and rows.guard.is_const(True)
        assert rows.origin.shape == (32, 1) and base_pointer(pointer) is k.params["a"]
        assert k.addresses.axis_info(pointer) == ((1, 16), (4, 16), (1, 1))
        assert k.addresses.axis_info(mask).constancy == (32, 16)
        (lower, upper, rest), guard = k.addresses.guarded_bounds(mask)
        assert [x.arg for x in (*lower, upper[0], rest, guard)] == [0, 0, 32, True, True]


def test_a_remainder_is_contiguous_once_its_tile_is_checked():
    for passes, contiguity, checks in ((COMMON_PASSES, 1, 0), (WITH_TILES, 16, 1)):
        with optimised(tile_loop, *TILE_ARGS, passes=passes) as k:
            assert k.addresses.axis_info(k.effects(Op.LOAD)[1].src[0]).contiguity[1] == contiguity
            assert (
                [e.op for e in k.program.body.effects].count(Op.ASSERT)
                == k.ops[Op.ASSERT]
                == checks
            )


def test_a_negative_tile_is_a_fault_and_never_a_wrong_address(monkeypatch):
    @blockdsl.kernel
    def rotate(x, out, n, d):
        i = bl.arange(0, 16)
        bl.store(out + i, bl.load(x + 64 + (bl.program_id(0) // d * 32 + i) % n))

    plain = interpreter.compile_program
    monkeypatch.setattr(
        interpreter,
        "compile_program",
        lambda program, *rest: plain(run_passes(program, WITH_TILES, LAUNCH, Trace(True)), *rest),
    )
    out = np.zeros(16, np.float32)
    with blockdsl.use_backend("interpreter"):
        rotate[3](floats(), out, 48, 2)
        np.testing.assert_array_equal(out, np.arange(96, 112))
        with pytest.raises(blockdsl.KernelFault, match="first index is negative"):
            rotate[3](floats(), out, 32, -2)


def test_an_index_that_may_be_meant_to_be_negative_is_not_checked():
    @blockdsl.kernel
    def rotate(x, n, tile):
        i = bl.arange(0, 16)
        for first in ((bl.program_id(0) - 1) * 16, tile * 16, bl.program_id(0) * 1103515245 * 16):
            bl.store(x + n + (first + i) % n, 0.0)

    with optimised(rotate, floats(), 32, 3, passes=WITH_TILES) as k:
        assert k.ops[Op.ASSERT] == 0
        assert {k.addresses.axis_info(s.src[0]).contiguity for s in k.effects(Op.STORE)} == {(1,)}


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


def test_pointers_that_swap_have_both_roots():
    @blockdsl.kernel
    def swap(a, b, c, d, n):
        source, target = a + bl.arange(0, 8), b + bl.arange(0, 8)
        for _ in range(n):
            bl.store(target, bl.load(source) + bl.load(c))
            source, target = target, source
        bl.store((d.to(bl.int64) + 4).to(d.dtype), 0.0)

    with optimised(swap, floats(), floats(), floats(), floats(), 5) as k:
        target, made = (store.src[0] for store in k.effects(Op.STORE))
        assert base_pointer(target) is None
        assert [may_alias(target, k.params[name]) for name in "abc"] == [True, True, False]
        assert may_alias(made, k.params["c"])
        assert k.addresses.axis_info(target) == ((8,), (16,), (1,))
        assert written_params(k.program) == {0, 1, 3}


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


def test_views_and_pieces_of_one_range_are_seen_through():
    @blockdsl.kernel
    def pieces(x, n, stride):
        i = bl.arange(0, 64)
        at = (x + i // 8 * stride + i % 8).reshape(8, 8)
        bl.store(bl.trans(at), 0.0, mask=bl.trans((i % 8 < n).reshape(8, 8)))

    with optimised(pieces, floats(), 5, 32) as k:
        pointer, mask, _ = k.effects(Op.STORE)[0].src
        origin, strides, guard = k.addresses.affine(pointer)
        assert origin is k.params["x"] and guard.is_const(True)
        assert strides[0].is_const(1) and strides[1] is k.params["stride"].cast(i64)
        (_, upper, rest), _ = k.addresses.guarded_bounds(mask)
        assert upper[1].is_const(8) and rest.is_const(True)


def test_gathered_rows_are_linear_along_a_row_and_hints_count():
    @blockdsl.kernel
    def rows(x, picks, starts):
        i = bl.arange(0, 32)
        bl.store(x + bl.multiple_of(bl.load(picks + i), 8)[:, None] + i[None, :], 0.0)
        bl.store(x + bl.max_contiguous(bl.multiple_of(bl.load(starts + i), 4), 4), 0.0)

    with optimised(rows, floats(), np.zeros(32, np.int32), np.zeros(32, np.int32)) as k:
        gathered, hinted = (store.src[0] for store in k.effects(Op.STORE))
        assert k.addresses.affine(gathered) is None and k.addresses.along(gathered, 0) is None
        assert k.addresses.along(gathered, 1).strides[0].is_const(1)
        assert k.addresses.axis_info(gathered) == ((1, 32), (4, 16), (1, 1))
        assert k.addresses.axis_info(hinted) == ((4,), (16,), (1,))


def test_a_causal_mask_has_an_interior():
    @blockdsl.kernel
    def causal(x):
        m, n = (bl.program_id(axis) * 16 + bl.arange(0, 16) for axis in (0, 1))
        bl.store(x + m[:, None] * 64 + n[None, :], 0.0, mask=n[None, :] <= m[:, None])

    with optimised(causal, floats()) as k:
        mask = k.effects(Op.STORE)[0].src[1]
        assert k.addresses.limits(mask).rest is mask
        assert k.addresses.all_true(mask).op is Op.CMPLE


def test_a_descriptor_is_a_box_at_any_offset_but_one_bound_needs_a_guard():
    @blockdsl.kernel
    def window(x, rows, at):
        bl.make_tensor_descriptor(x, [rows, 64], [64, 1], [16, 16]).store([at, 0], 0.0)
        i = at + bl.arange(0, 16)
        bl.store(x + i, 0.0, mask=i < rows)

    with optimised(window, floats(), 50, 3) as k:
        both, upper = (k.addresses.limits(store.src[1]) for store in k.effects(Op.STORE))
        assert len(both.limits) == 2 and both.guard.is_const(True) and both.rest.is_const(True)
        assert len(upper.limits) == 1 and upper.guard.op is Op.CMPLE


@pytest.mark.parametrize(
    ("form", "written"),
    [("pointer", {"x"}), ("integer", {"x"}), ("result", {"x"}), ("pure", set())],
)
def test_impure_assembly_writes_through_its_operands(form, written):
    @blockdsl.kernel
    def bump(x, y, FORM: bl.constexpr):
        at = x + bl.load(y + bl.arange(0, 128))
        if FORM == "result":
            moved = bl.inline_asm_elementwise("mov.b64 $0, $1;", "=l,l", [at], bl.int64, True, 1)
            bl.store(moved.to(x.dtype), 1)
        else:
            operands = [at.to(bl.int64) + 4 if FORM == "integer" else at]
            text = "atom.global.add.u32 $0, [$1], 1;"
            bl.inline_asm_elementwise(text, "=r,l", operands, bl.int32, FORM == "pure", 1)

    x, y = np.zeros(129, np.int32), np.zeros(128, np.int32)
    assert bump.compile(x, y, form, target="sm_80").written == written
