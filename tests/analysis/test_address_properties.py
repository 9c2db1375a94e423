"""Whatever the address analysis says of random indices, masks and pointers is true of them."""

from collections import Counter

import numpy as np
import pytest

from blockdsl.analysis.addresses import AddressAnalysis
from blockdsl.ir.dtypes import INTS, SIGNED, i32, pointee
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import Graph
from blockdsl.ir.verify import node_problem
from blockdsl.passes.simplify import Simplifier
from tests.passes.expressions import Expressions, Values


def unit_of(x):
    return pointee(x.dtype).itemsize if x.dtype.is_ptr() else 1


def check_affine(x, form, axes, values, seen):
    expected = values.whole(form.origin)
    for axis, stride in zip(axes, form.strides, strict=True):
        assert stride.shape == ()
        indices = np.indices(x.shape)[axis].astype(object)
        expected = expected + indices * int(values[stride]) * unit_of(x)
    wrong = np.asarray((expected - values.whole(x)) % (1 << x.dtype.bits) != 0)
    assert not np.any(wrong & values[form.guard])
    seen["guarded" if form.guard.src else "affine"] += bool(np.any(values[form.guard]))


def check_bounds(mask, bounds, values):
    inside = values[bounds.rest]
    for axis, (lower, upper) in enumerate(zip(bounds.lower, bounds.upper, strict=True)):
        assert lower.type == upper.type == (i32, (), None)
        assert 0 <= values[lower] <= mask.shape[axis] and 0 <= values[upper] <= mask.shape[axis]
        indices = np.indices(mask.shape)[axis]
        inside = inside & (values[lower] <= indices) & (indices < values[upper])
    assert np.array_equal(inside, values[mask])


def check_axis_info(x, info, values, seen):
    for axis, (contiguity, divisibility, constancy) in enumerate(zip(*info)):
        lines = np.moveaxis(np.atleast_1d(values.whole(x)), axis, -1) + 0
        runs = lines.reshape(-1, contiguity)
        assert not np.any(np.diff(runs) % (1 << x.dtype.bits) != unit_of(x))
        assert not np.any(runs[:, 0] % divisibility)
        assert not np.any(np.diff(lines.reshape(-1, constancy)))
        seen.update(contiguous=contiguity > 1, divisible=divisibility > 8, constant=constancy > 1)


def check(kind, seed, seen):
    draw, addresses = Expressions(seed), AddressAnalysis(Simplifier())
    shape, depth = draw.shape() or (8,), draw.randint(1, 4)
    if kind == "mask":
        x = draw.mask(shape, depth)
    elif kind == "pointer":
        x = draw.pointer(draw.choice(SIGNED), shape, min(depth, 3))
    else:
        x = draw.index(draw.choice((i32, *INTS)), shape, depth)
    x = addresses.simplify(x)
    for values in (Values(draw, wild) for wild in (0, 0, 0.3, 0.7)):
        if values.overflows_an_address(x):
            continue
        check_axis_info(x, addresses.axis_info(x), values, seen)
        if kind == "mask":
            bounds, guard = addresses.guarded_bounds(x)
            answers = [*bounds.lower, *bounds.upper, bounds.rest, guard]
            if values[guard]:
                check_bounds(x, bounds, values)
                seen["box"] += bool(addresses.limits(x).limits)
            if (interior := addresses.all_true(x)) is not None and values[interior]:
                assert np.all(values[x])
                seen["interior"] += bool(interior.src)
        else:
            forms = {(axis,): addresses.along(x, axis) for axis in range(len(shape))}
            forms[range(len(shape))] = addresses.affine(x)
            answers = [node for f in forms.values() if f for node in (f.origin, f.guard)]
            for axes, form in forms.items():
                if form is not None:
                    check_affine(x, form, axes, values, seen)
        assert all(node_problem(node) is None for node in toposort(answers))


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("index", "affine guarded contiguous divisible constant"),
        ("pointer", "affine guarded contiguous divisible constant"),
        ("mask", "box interior constant"),
    ],
)
def test_the_analysis_is_sound(kind, expected):
    seen = Counter()
    for seed in range(400):
        with Graph().active():
            try:
                check(kind, seed, seen)
            except AssertionError as error:
                error.add_note(f"seed {seed}")
                raise
    assert {what: seen[what] for what in expected.split() if seen[what] < 50} == {}
