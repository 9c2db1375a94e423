"""The approximate functions: their documented errors, their limits, and their cost."""

import math
import re
from math import inf, nan
from pathlib import Path

import numpy as np
import pytest
from mpmath import mp

from benchmarks import accuracy
from blockdsl.ir.dtypes import fp32, fp64
from blockdsl.ir.functions import FUNCTIONS
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.pattern import Rules
from blockdsl.ir.traverse import toposort
from blockdsl.libm import through_exp2
from blockdsl.libm.unlikely_branch import likely_sources
from tests.libm import fit
from tests.libm.evaluation import (
    SOFTWARE,
    assert_same,
    call,
    combinations,
    edges,
    function,
    lowered,
)

each_float = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def documented_error(name, dtype):
    page = (Path(__file__).parents[2] / "docs" / "math.md").read_text()
    row = re.search(rf"^\| `{name}` +\| +([\d.]+) \| +([\d.]+) \|$", page, re.MULTILINE)
    return float(row[1 if dtype is np.float32 else 2])


def assert_accurate(name, *arrays, bound=None, rules=SOFTWARE):
    case = accuracy.CASES[name]
    got = call(name, *arrays, rules=rules)
    errors = accuracy.ulps(got, *accuracy.exact(case, arrays), case.floor(arrays[0]))
    bound = bound or documented_error(name, got.dtype.type)
    assert errors.max() <= bound, [x[errors.argmax()] for x in arrays]


@each_float
@pytest.mark.parametrize("name", accuracy.CASES)
def test_the_error_is_as_documented(name, dtype):
    count = 64 if name in ("y0", "y1") else 256  # mpmath is slow on those
    assert_accurate(name, *accuracy.operands(accuracy.CASES[name], dtype, count))


LIKE_NUMPY = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10")},
    **{name: getattr(np, name) for name in ("log1p", "cbrt", "hypot", "sin", "cos", "tan")},
    **{name: getattr(np, name) for name in ("sinh", "cosh", "tanh")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh")},
    "pow": np.vectorize(lambda x, y: x**y, signature="(),()->()"),  # scalars go to C's pow
    "exp10": lambda x: 10**x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rcbrt": lambda x: 1 / np.cbrt(x),
    "erf": np.vectorize(math.erf),
    "erfc": np.vectorize(math.erfc),
}


@each_float
@pytest.mark.parametrize("name", LIKE_NUMPY)
def test_edges_give_what_c_gives(name, dtype):
    """NumPy gives only the values that C fixes. Its others depend on the processor."""
    case = accuracy.CASES[name]
    arrays = combinations(*[edges(dtype)] * case.arity)
    got = call(name, *arrays)
    with np.errstate(all="ignore"):
        wanted = LIKE_NUMPY[name](*(x.astype(np.float64) for x in arrays)).astype(dtype)
    fixed = np.any([~np.isfinite(x) | (x == 0) for x in (wanted, *arrays)], axis=0)
    assert_same(got[fixed], wanted[fixed], *(x[fixed] for x in arrays))
    errors = accuracy.ulps(got[~fixed], *accuracy.exact(case, [x[~fixed] for x in arrays]))
    assert errors.max() <= documented_error(name, dtype)


LIMITS = {
    "sinpi": [(0.0, 0.0), (-0.0, -0.0), (1, 0.0), (-3, -0.0), (1.5, -1), (1e30, 0.0), (inf, nan)],
    "cospi": [(0, 1), (0.5, 0.0), (-1.5, 0.0), (3, -1), (1e30, 1), (-inf, nan)],
    "erfcx": [(0, 1), (inf, 0), (-30, inf), (-inf, inf)],
    "erfinv": [(0.0, 0.0), (-0.0, -0.0), (1, inf), (-1, -inf), (1.5, nan), (-inf, nan)],
    "erfcinv": [(0.0, inf), (-0.0, inf), (1, 0.0), (2, -inf), (-0.5, nan), (3, nan), (inf, nan)],
    "normcdf": [(0, 0.5), (inf, 1), (-inf, 0), (1e30, 1), (-1e30, 0)],
    "normcdfinv": [(0, -inf), (0.5, 0.0), (1, inf), (-1, nan), (2, nan)],
    "lgamma": [(1, 0.0), (2, 0.0), (0, inf), (-1, inf), (-1e30, inf), (inf, inf), (-inf, inf)],
    "tgamma": [
        *[(0.0, inf), (-0.0, -inf), (-1, nan), (-inf, nan), (inf, inf), (200, inf), (1e30, inf)],
        *[(-200.5, -0.0), (-201.5, 0.0), *((n + 1, math.factorial(n)) for n in range(23))],
    ],
    "j0": [(0, 1), (inf, 0), (-inf, 0)],
    "j1": [(0.0, 0.0), (-0.0, -0.0), (inf, 0)],
    "y0": [(0, -inf), (-1, nan), (-3, nan), (inf, 0), (-inf, nan)],
    "y1": [(0, -inf), (-1, nan), (inf, 0), (-inf, nan)],
    "cyl_bessel_i0": [(0, 1), (800, inf), (inf, inf), (-inf, inf)],
    "cyl_bessel_i1": [(0.0, 0.0), (-0.0, -0.0), (inf, inf), (-inf, -inf)],
    "exp": [(0, 1)],
    "cos": [(0, 1)],
    "cosh": [(0, 1)],
    "erfc": [(0, 1)],
    "erf": [(7, 1), (-7, -1)],
    "tanh": [(20, 1), (-20, -1)],
    "exp2": [(n, 2.0**n) for n in range(-149, 128)],
    "log2": [(2.0**n, n) for n in range(-149, 128)],
    "exp10": [(n, 10**n) for n in range(11)],
    "log10": [(10**n, n) for n in range(11)],
    "cbrt": [(n**3, n) for n in range(-200, 200)],
}


@each_float
@pytest.mark.parametrize("name", LIMITS)
def test_limits_and_exact_values(name, dtype):
    x, wanted = np.array([*LIMITS[name], (nan, nan)], dtype).T.copy()
    assert_same(call(name, x), wanted, x)


@each_float
def test_whole_powers_are_exact(dtype):
    x, n = combinations(np.arange(-10, 11, dtype=dtype), np.arange(8, dtype=np.int32))
    wanted = [int(base) ** int(power) for base, power in zip(x, n)]
    assert_same(call("pow", x, n.astype(dtype)), wanted, x, n)
    assert_same(call("pow", x, n), wanted, x, n)


def test_an_integer_power_keeps_all_its_bits():
    x = np.array([-1, -1 - 2**-23, 1 - 2**-24, -0.0, nan], np.float32)
    n = np.array([2**31 - 1, 2**26 + 1, -(2**30) + 33, -3, 0], np.int32)
    with np.errstate(divide="ignore"):
        assert accuracy.ulps(call("pow", x, n), x.astype(np.float64) ** n).max() < 1


@each_float
@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_angles_of_every_size(name, dtype):
    """One for each exponent, and the floats that lie nearest of all to a multiple of pi / 2."""
    exponents = np.arange(0, np.finfo(dtype).maxexp)
    nearest = 16367173 * 2.0**72 if dtype is np.float32 else 6381956970095103 * 2.0**797
    multiples = [float(mp.pi / 2 * k) for k in (1, 2, 29, 161, 322, 33433, 204551, 29 * 2**24)]
    x = np.array([*np.ldexp(1.2345678, exponents), nearest, *multiples], dtype)
    assert_accurate(name, x, bound=4 if name == "tan" else 2)


@each_float
def test_lengths_neither_overflow_nor_underflow(dtype):
    info = np.finfo(dtype)
    unit = np.ldexp(dtype(1), np.arange(info.minexp - info.nmant, info.maxexp - 3))
    assert_same(call("hypot", 3 * unit, 4 * unit), 5 * unit, unit)
    assert_same(call("norm4d", unit, 2 * unit, 2 * unit, -4 * unit), 5 * unit, unit)


def test_tanh_through_exp2():
    rules = Rules(through_exp2, SOFTWARE)
    (x,) = accuracy.operands(accuracy.CASES["tanh"], np.float32, 1024)
    assert_accurate("tanh", x, bound=2, rules=rules)
    x = np.array([0.0, -0.0, inf, -inf, nan], np.float32)
    assert_same(call("tanh", x, rules=rules), np.tanh(x), x)


def test_every_overload_becomes_alu_ops():
    for name, overloads in FUNCTIONS.items():
        for operands, result in overloads.items():
            _, order = lowered(function(name), operands, SOFTWARE)
            assert {node.op for node in order} <= Group.ALU | {Op.CONST, Op.ARG}, name
            assert order[-1].dtype is result, name


def cost(nodes):
    return sum(node.op not in (Op.CONST, Op.ARG, Op.BITCAST) for node in nodes)


@pytest.mark.parametrize(
    ("name", "most"), {"exp": 20, "exp2": 19, "log": 27, "tanh": 25, "erf": 28, "sin": 25}.items()
)
def test_the_hot_functions_stay_short(name, most):
    _, order = lowered(function(name), [fp32], SOFTWARE)
    assert cost(toposort(order[-1:], likely_sources)) <= most


@pytest.mark.parametrize("dtype", [fp32, fp64], ids=str)
@pytest.mark.parametrize("name", ["sin", "cos", "tan", "fmod"])
def test_the_unlikely_side_costs_what_the_docs_say(name, dtype):
    arity, least, most = (2, 9, 13) if name == "fmod" else (1, 4, 5)
    _, order = lowered(function(name), [dtype] * arity, SOFTWARE)
    assert least <= cost(order) / cost(toposort(order[-1:], likely_sources)) <= most


def test_the_fitting_tool_meets_its_tolerance_with_as_many_terms():
    with mp.workdps(70):
        wanted = fit.fits(32)["sin"]
        terms, error = fit.solve(wanted, 32)
    assert error <= wanted.tolerance
    assert len(terms) == len(fit.coefficients.POLYNOMIALS["sin", 32][1])
