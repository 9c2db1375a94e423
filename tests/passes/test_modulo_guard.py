"""The modulo guard makes a wrapped tile contiguous, and asserts the sign that it relies on."""

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from blockdsl.backends import interpreter
from blockdsl.ir.ops import Op
from blockdsl.passes.common import COMMON_PASSES
from blockdsl.passes.driver import Pass, Trace, run_passes
from blockdsl.passes.modulo_guard import insert_modulo_guards
from tests.passes.optimised import LAUNCH, TILE_ARGS, floats, optimised, tile_loop

GUARDED = (*COMMON_PASSES, Pass(insert_modulo_guards))


def test_a_remainder_is_contiguous_once_its_tile_is_checked():
    for passes, contiguity, checks in ((COMMON_PASSES, 1, 0), (GUARDED, 16, 1)):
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
        lambda program, *rest: plain(run_passes(program, GUARDED, LAUNCH, Trace(True)), *rest),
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

    with optimised(rotate, floats(), 32, 3, passes=GUARDED) as k:
        assert k.ops[Op.ASSERT] == 0
        assert {k.addresses.axis_info(s.src[0]).contiguity for s in k.effects(Op.STORE)} == {(1,)}


@blockdsl.kernel
def left_columns(x, out, rows, FORM: bl.constexpr):
    i = bl.program_id(0) * 1024 + bl.arange(0, 1024)
    row = i // 176
    if FORM == "remainder":
        at = row * 528 + i % 176
    elif FORM == "difference":
        at = row * 528 + (i - row * 176)
    else:
        at = row // 3 * 1584 + i % 528 // 176 * 528 + i % 176
    bl.store(out + i, bl.load(x + at, row < rows), i < rows * 176)


@pytest.mark.parametrize("form", ["remainder", "difference", "nested"])
def test_a_flat_index_that_is_taken_apart_keeps_wide_loads(form):
    x, out = np.arange(9 * 528, dtype=np.int16).reshape(9, 528), np.zeros((9, 176), np.int16)
    with blockdsl.use_backend("sim:sm_80"):
        ptx = left_columns[2](x, out, 9, form).asm["ptx"]
    np.testing.assert_array_equal(out, x[:, :176])
    assert ptx.count("ld.global.v4.b32") == 1
    fast = ptx.partition("ld.global.v4.b32")[2].partition("bra")[0]
    assert "ld.global" not in fast and (form != "remainder" or ptx.count("ld.global") == 1)


@blockdsl.kernel
def quotients(x, out, d, steps, FORM: bl.constexpr):
    """The second program's index is negative if `d` is."""
    lane, total = bl.arange(0, 512), bl.zeros((512,), bl.int32)
    tile = bl.program_id(0) // d
    if FORM == "flat":
        i = tile * 512 + lane
        total = bl.load(x + i // 48 * 64 + (i - i // 48 * 48))
    for step in bl.range(
        0 if FORM == "flat" else steps, num_stages=2 if FORM != "divided" else None
    ):
        if FORM == "fixed":
            total += bl.load(x + (tile * 512 + lane) // 32 + step)
        elif FORM == "moving":
            total += bl.load(x + ((tile + step) * 512 + lane) // 32)
        elif FORM == "divided":
            total += bl.load(x + (step // d * 512 + lane) // 32)
        elif FORM == "overflowing":
            total += bl.load(x + (step * 32768 * 32768 + lane) // (3 << 22))
    bl.store(out + bl.program_id(0) * 512 + lane, total)


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
@pytest.mark.parametrize("form", ["flat", "fixed", "moving", "divided", "overflowing"])
def test_a_quotient_of_a_negative_index_is_an_address_like_any_other(form, target):
    x, (expected, out) = np.arange(2048, dtype=np.int32), np.zeros((2, 1024), np.int32)
    for backend, result in (("interpreter", expected), (f"sim:{target}", out)):
        with blockdsl.use_backend(backend):
            quotients[2](x[1024:], result, -1, 3, form)
    np.testing.assert_array_equal(out, expected)
