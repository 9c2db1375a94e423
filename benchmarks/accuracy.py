"""The largest error of each approximate math function: `python -m benchmarks.accuracy [NAME...]`.

fp64 results are compared with mpmath's. fp32 results are compared with those fp64 ones, which are
right to 25 more bits and cheap enough to take millions of.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from mpmath import mp
from tabulate import tabulate

import blockdsl
import blockdsl.language as bl
from blockdsl.ir.numerics import Array
from blockdsl.language.extra import libdevice

SAMPLES = {np.float32: 2**22, np.float64: 2**12}
BLOCK = 256


class Case(NamedTuple):
    """`everyday` is where half of the operands lie, and `domain` is where all do.

    Errors count in ulp of the value or of `floor(x)`, whichever is more.
    """

    reference: Callable[..., Any]
    everyday: tuple[float, float]
    domain: tuple[float, float] = (-math.inf, math.inf)
    arity: int = 1
    floor: Callable[[Array], Array] = np.zeros_like


def _erfcinv(y: Any) -> Any:
    if y > 1e-3:
        return mp.erfinv(1 - y)
    return mp.findroot(lambda x: mp.log(mp.erfc(x) / y), mp.sqrt(-mp.log(y)))


def _erfcx(x: Any) -> Any:
    return mp.exp(x * x) * mp.erfc(x) if x < 1e20 else 1 / (x * mp.sqrt(mp.pi))


def _cbrt(x: Any) -> Any:
    return mp.sign(x) * mp.cbrt(abs(x))


def _bessel(reference: Callable[..., Any], low: float) -> Case:
    def height(x: Array) -> Array:
        return np.where(np.abs(x) > 0.5, np.sqrt(2 / np.pi / np.maximum(np.abs(x), 0.5)), 0)

    return Case(reference, (0, 20), (low, math.inf), floor=height)


_POSITIVE, _UNIT, _FINITE_EXP = (0, math.inf), (-1, 1), (-1100, 1100)

CASES = {
    "exp": Case(mp.exp, (-20, 20), _FINITE_EXP),
    "exp2": Case(lambda x: 2**x, (-20, 20), _FINITE_EXP),
    "exp10": Case(lambda x: 10**x, (-10, 10), _FINITE_EXP),
    "expm1": Case(mp.expm1, (-3, 3), _FINITE_EXP),
    "log": Case(mp.log, (0, 4), _POSITIVE),
    "log2": Case(lambda x: mp.log(x, 2), (0, 4), _POSITIVE),
    "log10": Case(mp.log10, (0, 4), _POSITIVE),
    "log1p": Case(mp.log1p, (-1, 3), (-1, math.inf)),
    "pow": Case(lambda x, y: x**y, (0, 40), (0, 1e4), arity=2),
    "rsqrt": Case(lambda x: 1 / mp.sqrt(x), (0, 4), _POSITIVE),
    "cbrt": Case(_cbrt, (-8, 8)),
    "rcbrt": Case(lambda x: 1 / _cbrt(x), (-8, 8)),
    **{
        prefix + name: Case(lambda *v, power=power: mp.norm(v) ** power, (-4, 4), arity=arity)
        for name, arity in (("hypot", 2), ("norm3d", 3), ("norm4d", 4))
        for prefix, power in (("", 1), ("r", -1))
    },
    "sin": Case(mp.sin, (-20, 20)),
    "cos": Case(mp.cos, (-20, 20)),
    "tan": Case(mp.tan, (-20, 20)),
    "sinpi": Case(mp.sinpi, (-4, 4)),
    "cospi": Case(mp.cospi, (-4, 4)),
    "asin": Case(mp.asin, _UNIT, _UNIT),
    "acos": Case(mp.acos, _UNIT, _UNIT),
    "atan": Case(mp.atan, (-4, 4)),
    "atan2": Case(mp.atan2, (-4, 4), arity=2),
    "sinh": Case(mp.sinh, (-4, 4), _FINITE_EXP),
    "cosh": Case(mp.cosh, (-4, 4), _FINITE_EXP),
    "tanh": Case(mp.tanh, (-4, 4)),
    "asinh": Case(mp.asinh, (-4, 4)),
    "acosh": Case(mp.acosh, (1, 4), (1, math.inf)),
    "atanh": Case(mp.atanh, _UNIT, _UNIT),
    "erf": Case(mp.erf, (-4, 4)),
    "erfc": Case(mp.erfc, (-2, 10), (-30, 30)),
    "erfcx": Case(_erfcx, (-4, 10), (-30, math.inf)),
    "erfinv": Case(mp.erfinv, _UNIT, _UNIT),
    "erfcinv": Case(_erfcinv, (0, 2), (0, 2)),
    "normcdf": Case(mp.ncdf, (-10, 4), (-40, 40)),
    "normcdfinv": Case(lambda p: -mp.sqrt(2) * _erfcinv(2 * p), (0, 1), (0, 1)),
    "lgamma": Case(
        lambda x: mp.loggamma(x).real, (-5, 12), (-1e4, math.inf), floor=lambda x: x < -2
    ),
    "tgamma": Case(mp.gamma, (-12, 12), (-200, 200)),
    "j0": _bessel(mp.j0, -math.inf),
    "j1": _bessel(mp.j1, -math.inf),
    "y0": _bessel(lambda x: mp.bessely(0, x), 0),
    "y1": _bessel(lambda x: mp.bessely(1, x), 0),
    "cyl_bessel_i0": Case(lambda x: mp.besseli(0, x), (-16, 16), _FINITE_EXP),
    "cyl_bessel_i1": Case(lambda x: mp.besseli(1, x), (-16, 16), _FINITE_EXP),
}


def operands(case: Case, dtype: type[Any], count: int) -> list[Array]:
    """Seeded operands. Fewer of them are the first of more.

    Beside the everyday half, an eighth each has any bits, is near 1 or -1, has a moderate exponent,
    and is spread over the range in which exponentials are finite.
    """
    draws = np.random.default_rng(0).random((count, case.arity, 2))
    info = np.finfo(dtype)
    kind = np.arange(count)[:, None] % 8
    share, signed = draws[..., 0], draws[..., 1] * 2 - 1
    everyday = case.everyday[0] + share * (case.everyday[1] - case.everyday[0])
    least = info.minexp - info.nmant
    sizes = [
        np.exp2(least + share * (info.maxexp - least)),
        1 + signed * np.exp2(-share * (info.nmant - 10)),
        np.exp2(share * 64 - 24),
        share * -least * math.log(2),
    ]
    with np.errstate(over="ignore"):
        wide = np.select([kind == k for k in range(4)], sizes) * np.sign(np.sin(1e3 * signed))
        wide = wide.astype(dtype)
    usable = (kind < 4) & (wide > case.domain[0]) & (wide < case.domain[1])
    return list(np.where(usable, wide, everyday.astype(dtype)).T.copy())


def exact(case: Case, arrays: Sequence[Array]) -> tuple[Array, Array]:
    """mpmath's results in fp64, and what rounding took from each, in ulp."""
    with mp.workprec(128):
        values = [case.reference(*(mp.mpf(float(x)) for x in point)) for point in zip(*arrays)]
        nearest = [float(value) for value in values]
        lost = [(v - n) / math.ulp(n) if math.isfinite(n) else 0 for v, n in zip(values, nearest)]
    return np.array(nearest), np.array(lost, float)


def ulps(got: Array, wanted: Array, lost: Array | float = 0, floor: Array | float = 0) -> Array:
    """Each error, in ulp of `got`'s type. A NaN or an infinity that is not wanted is infinite."""
    info = np.finfo(got.dtype)
    with np.errstate(all="ignore"):
        size = np.clip(np.maximum(np.abs(wanted), floor), info.tiny, info.max)
        ulp = np.ldexp(float(info.eps), np.frexp(size)[1] - 1)
        own_ulp = np.spacing(np.minimum(np.abs(wanted), info.max * 0.75))
        errors = np.abs((got - wanted) / ulp - lost * (own_ulp / ulp))
        same_infinity = np.isinf(got) & (got == wanted.astype(got.dtype))
        same = same_infinity | (np.isnan(got) & np.isnan(wanted))
    return np.where(same, 0, np.nan_to_num(errors, nan=np.inf, posinf=np.inf))


@blockdsl.kernel
def _apply(function: bl.constexpr, out, inputs, count):  # type: ignore[no-untyped-def]
    i = bl.program_id(0) * BLOCK + bl.arange(0, BLOCK)
    values = [bl.load(pointer + i, mask=i < count, other=1) for pointer in inputs]
    bl.store(out + i, function(*values), mask=i < count)


def run(name: str, *arrays: Array) -> Array:
    """A libdevice function of arrays, on the current back end."""
    out = np.empty_like(arrays[-1])
    _apply[(blockdsl.cdiv(out.size, BLOCK),)](getattr(libdevice, name), out, arrays, out.size)
    return out


def largest_error(name: str, dtype: type[Any]) -> float:
    case = CASES[name]
    arrays = operands(case, dtype, SAMPLES[dtype])
    if dtype is np.float64:
        wanted, lost = exact(case, arrays)
    else:
        wanted, lost = run(name, *(x.astype(np.float64) for x in arrays)), np.zeros(())
    return float(ulps(run(name, *arrays), wanted, lost, case.floor(arrays[0])).max())


def main(names: Sequence[str]) -> None:
    if unknown := set(names) - set(CASES):
        sys.exit(f"no such function: {', '.join(sorted(unknown))}. There are: {', '.join(CASES)}")
    with blockdsl.use_backend("cpu"):
        rows = [
            [f"`{name}`", *(np.ceil(largest_error(name, dtype) * 10) / 10 for dtype in SAMPLES)]
            for name in names or CASES
        ]
    print(tabulate(rows, ["Function", "fp32", "fp64"], "github", floatfmt=".1f"))


if __name__ == "__main__":
    main(sys.argv[1:])
