"""The rules for narrow floats give what ir/numerics.py says that the ops they replace give."""

import numpy as np
import pytest

from blockdsl.ir import numerics
from blockdsl.ir.dtypes import FP8S, INTS, bf16, fp16, fp32, fp64, u1
from blockdsl.ir.ops import Op, Rounding
from blockdsl.ir.pattern import Rules
from blockdsl.libm.narrow_floats import compute_in_fp32, exact_casts, software_casts
from tests.libm.evaluation import any_bits, assert_same, edges, evaluate, lowered

NARROW = (fp16, bf16, *FP8S)
ALL_RULES = Rules(compute_in_fp32(NARROW), software_casts(NARROW))
each_narrow = pytest.mark.parametrize("dtype", NARROW, ids=str)


def codes(dtype):
    return np.arange(2**dtype.bits).astype(f"u{dtype.itemsize}").view(numerics.storage(dtype))


def near_ties(dtype, source):
    """Values of `source` at and next to each value of `dtype`, and each midpoint between two."""
    with np.errstate(all="ignore"):
        values = np.unique(numerics.decode(codes(dtype), dtype))
        values = values[np.isfinite(values)]
        values = np.append(values, 2 * values[-1] - values[-2])
        points = np.concatenate(
            [values[::7], ((values[1:] + values[:-1]) / 2)[::-1][:: 1 + 2 * (dtype.bits > 8)]]
        )
        x = numerics.cast(points, fp64, source)
        if source.is_int():
            return np.concatenate([np.unique(x) + x.dtype.type(1), np.unique(x), np.unique(x) - 1])
        return np.concatenate([x, np.nextafter(x, 0), np.nextafter(x, 2 * x), edges(x.dtype)])


def check(build, dtypes, arrays, rules):
    with np.errstate(all="ignore"):
        got, wanted = (evaluate(build, dtypes, arrays, r) for r in (rules, Rules()))
        result = lowered(build, dtypes, Rules())[1][-1].dtype
        if result.is_floating():
            got, wanted = numerics.decode(got, result), numerics.decode(wanted, result)
    assert_same(got, wanted, *arrays)


@each_narrow
@pytest.mark.parametrize("rules", [ALL_RULES, exact_casts], ids=["software", "exact"])
def test_casts_to_a_narrow_type(dtype, rules):
    for source in (fp32, fp64):
        x = near_ties(dtype, source)
        for rounding in (None, Rounding.ZERO):
            check(lambda x, rounding=rounding: x.cast(dtype, rounding), [source], [x], rules)
    for source in INTS:
        check(lambda x: x.cast(dtype), [source], [near_ties(dtype, source)], rules)


@each_narrow
def test_casts_from_a_narrow_type(dtype):
    for target in (fp32, fp64, u1, INTS[0], INTS[-1], fp16, bf16, FP8S[0]):
        check(lambda x, target=target: x.cast(target), [dtype], [codes(dtype)], ALL_RULES)
    check(lambda x: x.cast(FP8S[1], Rounding.ZERO), [dtype], [codes(dtype)], ALL_RULES)


def test_fp64_to_fp32_toward_zero():
    x = np.concatenate([any_bits(np.float64, 4000), edges(np.float64)])
    check(lambda x: x.cast(fp32, Rounding.ZERO), [fp64], [x], exact_casts)


def test_exact_casts_leave_only_nearest_casts_from_fp32():
    for source, rounding in [(fp64, None), (INTS[2], None), (fp32, Rounding.ZERO)]:
        _, order = lowered(lambda x, mode=rounding: x.cast(bf16, mode), [source], exact_casts)
        assert (order[-1].src[0].dtype, order[-1].arg) == (fp32, None)


@each_narrow
@pytest.mark.parametrize("op", [Op.NEG, Op.ADD, Op.MUL, Op.FDIV, Op.CMPLT, Op.MULACC], ids=repr)
def test_arithmetic_rounds_once(dtype, op):
    arity = {Op.NEG: 1, Op.MULACC: 3}.get(op, 2)
    arrays = [any_bits(numerics.storage(dtype), 20000, seed) for seed in range(arity)]

    def build(first, *others):
        return first.alu(op, *others)

    check(build, [dtype] * arity, arrays, ALL_RULES)
    _, order = lowered(build, [dtype] * arity, ALL_RULES)
    touching = {node.op for node in order if dtype in {n.dtype for n in (node, *node.src)}}
    assert touching <= {Op.ARG, Op.BITCAST}
