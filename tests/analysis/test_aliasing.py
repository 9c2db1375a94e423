"""Which arguments a pointer derives from, and which pointers may share memory."""

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from blockdsl.analysis.aliasing import base_pointer, may_alias, must_alias, written_params
from blockdsl.ir.dtypes import i64
from blockdsl.ir.ops import Op
from blockdsl.ir.uop import const
from tests.passes.optimised import floats, optimised


def test_pointers_that_swap_have_both_bases():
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


def test_views_of_one_array_may_alias_and_only_twins_must():
    @blockdsl.kernel
    def views(a, twin, tail, other):
        bl.store(a, bl.load(twin) + bl.load(tail) + bl.load(other))

    x = floats()
    with optimised(views, x, x, x[4:], floats()) as k:
        a, *others = (pointer.index(const(3, i64)) for pointer in k.program.params)
        assert [may_alias(a, pointer) for pointer in others] == [True, True, False]
        assert [must_alias(a, pointer) for pointer in others] == [True, False, False]
        assert not must_alias(a, k.params["twin"])
