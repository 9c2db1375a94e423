"""Derives blockdsl/libm/coefficients.py: `python -m tests.libm.fit [NAME...]`.

Each polynomial has the fewest terms that meet its tolerance. It is the weighted minimax fit on a
Chebyshev grid (Lawson's iteration in float64, on residuals that mpmath keeps exact). Coefficients
are rounded from the lowest up, and the rest are fitted again to make up for each rounding.
"""

import bisect
import sys
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from mpmath import mp, mpf
from numpy.polynomial import chebyshev

from blockdsl.libm import coefficients

POINTS = 240
FLOATS = {32: np.float32, 64: np.float64}


class Fit(NamedTuple):
    """`target(x)` gives the polynomial's ideal value, and the result's relative error for each
    unit that it is off by. `tolerance` bounds that error, in units of half an ulp of 1."""

    target: Callable
    low: float
    high: float
    center: float = 0.0
    tolerance: float = 0.3


def series(function, head, power, of_square=False):
    """The target P for which function(x) = head(x) + x**power * P(x, or its square)."""

    def target(variable):
        x = mp.sqrt(variable) if of_square else variable
        return (function(x) - head(x)) / x**power, x**power / function(x)

    return target


def relative(function):
    return series(function, lambda x: 0, 0)


def absolute(function):
    return lambda x: (function(x), 1)


def odd(function):
    return series(function, lambda x: x, 3, of_square=True)


def erf(x):
    weight = max(x * mp.erfc(x) / mp.erf(x), 1e-11)  # the floor keeps the fit well conditioned
    return -mp.log(mp.erfc(x)) / x - 1, weight


def erfcx(t):
    x = 3 * (1 + t) / (1 - t)
    scaled = mp.erfc(x) * mp.exp(x * x) * (x + 0.5)
    return scaled - 0.5, 1 / scaled


def erfinv_center(w):
    x = mp.sqrt(-mp.expm1(-w))
    return mp.erfinv(x) / x


def erfinv_tail(v):
    w = v**-4
    log_complement = -w - mp.log1p(mp.sqrt(-mp.expm1(-w)))
    return mp.findroot(lambda y: mp.log(mp.erfc(y)) - log_complement, v**-2) * v**2 - 1


def stirling(z):
    x = 1 / mp.sqrt(z)
    rest = mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2
    return rest * x, 1 / x


def bessel_fits(order):
    def j(x):
        return mp.besselj(order, x)

    def i(x):
        return mp.besseli(order, x)

    def y_less_poles(z):
        x = mp.sqrt(z)
        return (mp.bessely(order, x) - 2 / mp.pi * (mp.log(x) * j(x) - order / x)) / x**order

    def amplitude(t):
        x = 2 * (3 + t) / (1 - t)
        hankel = mp.mpc(j(x), mp.bessely(order, x))
        return hankel * mp.sqrt(x) * mp.expj(-x)

    def head(x):
        return (x / 2) ** order

    return {
        f"j{order}": Fit(series(j, head, order + 2, of_square=True), 0, 4),
        f"y{order}": Fit(absolute(y_less_poles), 0, 4),
        f"hankel{order}_real": Fit(absolute(lambda t: amplitude(t).real), -1, 1, tolerance=0.6),
        f"hankel{order}_imag": Fit(absolute(lambda t: amplitude(t).imag), -1, 1, tolerance=0.6),
        f"i{order}": Fit(series(i, head, order + 2, of_square=True), 0, 64),
        f"i{order}_far": Fit(
            relative(lambda v: i(1 / v) * mp.exp(-1 / v) / mp.sqrt(v)), 0, 1 / 8, 1 / 16, 1
        ),
    }


def fits(bits):
    """Every polynomial of one float width. The expansions say what each stands for."""
    atanh_tail = series(mp.atanh, lambda s: s + s**3 / 3, 5, of_square=True)
    shared = {
        "expm1": Fit(series(mp.expm1, lambda x: x, 2), -0.3467, 0.3467),
        "exp2": Fit(series(lambda x: 2**x, lambda x: 1, 1), -0.5, 0.5),
        "log1p": Fit(series(mp.log1p, lambda x: x, 2), -0.2929, 0.4143, tolerance=0.6),
        # pow multiplies this one's error by up to the logarithm of the largest float.
        "atanh": Fit(atanh_tail, 0, 0.02944, tolerance=0.1 / {32: 89, 64: 710}[bits]),
        "sinh": Fit(odd(mp.sinh), 0, 1),
        "sin": Fit(odd(mp.sin), 0, 0.625),
        "cos": Fit(series(mp.cos, lambda x: 1, 2, of_square=True), 0, 0.625),
        "asin": Fit(odd(mp.asin), 0, 0.25),
        "atan": Fit(odd(mp.atan), 0, 1),
        "erf": Fit(erf, 0, {32: 4, 64: 6}[bits], tolerance=0.5),
        "erfcx": Fit(erfcx, -1, 1),
        "erfinv": Fit(relative(erfinv_center), 0, 4, 2, 0.6),
        "erfinv_tail": Fit(absolute(erfinv_tail), 0.405, 0.7072, 0.5625),
        "erfinv_far": Fit(absolute(erfinv_tail), {32: 0.31, 64: 0.19}[bits], 0.4055, 0.3125),
    }
    if bits == 32:
        return shared | {"tanh": Fit(odd(mp.tanh), 0, 0.375)}
    gamma = {
        "lgamma": Fit(series(lambda x: mp.loggamma(2 + x), lambda x: 0, 1), -0.5, 0.5),
        "stirling": Fit(stirling, 0, 1 / 56, tolerance=0.05),
    }
    return shared | gamma | bessel_fits(0) | bessel_fits(1)


def minimax(basis, residual):
    """The combination of the columns of `basis` whose largest distance from `residual` is least."""
    emphasis = np.ones(len(residual))
    for _ in range(25):
        root = np.sqrt(emphasis)
        solution = np.linalg.lstsq(basis * root[:, None], residual * root, rcond=1e-15)[0]
        emphasis *= np.abs(basis @ solution - residual)
        emphasis = emphasis / emphasis.max() + 1e-9
    return solution


def solve(fit, bits):
    """The rounded coefficients, lowest first, and their error in the units of the tolerance."""
    grid = np.cos(np.pi * (np.arange(POINTS) + 0.5) / POINTS)
    middle, radius = (mpf(fit.low) + fit.high) / 2, (mpf(fit.high) - fit.low) / 2
    points = np.array([middle + radius * t for t in grid])
    values, weights = np.array([fit.target(x) for x in points]).T
    weights = np.abs(weights.astype(float)) * 2 / np.finfo(FLOATS[bits]).eps
    x = points - fit.center
    to_grid = [(fit.center - middle) / radius, 1 / radius]

    def residual(terms):
        return (values - np.polyval(terms[::-1], x)).astype(float) * weights

    def improve(terms, fixed):
        basis = chebyshev.chebvander(grid, len(terms) - fixed - 1)
        basis *= (x.astype(float) ** fixed * weights)[:, None]
        solution = np.array([mpf(c) for c in minimax(basis, residual(terms))])
        step = np.array([mpf(0)])
        for c in chebyshev.cheb2poly(solution)[::-1]:
            step = np.convolve(step, to_grid)
            step[0] += c
        terms[fixed:] += step[:-1]

    def unrounded(count):
        terms = np.array([mpf(0)] * count)
        for _ in range(2):
            improve(terms, 0)
        return terms

    def enough(count):
        return np.abs(residual(unrounded(count))).max() <= fit.tolerance

    terms = unrounded(bisect.bisect_left(range(bits * 5 // 8), True, lo=2, key=enough))
    for position in range(len(terms)):
        improve(terms, position)
        terms[position] = mpf(float(FLOATS[bits](float(terms[position]))))
    return [FLOATS[bits](float(c)) for c in terms], np.abs(residual(terms)).max()


def source(table):
    """The text of coefficients.py."""
    lines = [
        '"""Constants and polynomials, written by `python -m tests.libm.fit`."""',
        "\nfrom fractions import Fraction\n",
    ]
    for name, value in {"PI": mp.pi, "LN2": mp.ln2, "LN10": mp.ln10}.items():
        lines.append(f'{name} = Fraction("{mp.nstr(+value, 60)}")')
    for name, value in {"LN_PI": mp.log(mp.pi), "SQRT2": mp.sqrt(2)}.items():
        lines.append(f'{name} = Fraction("{mp.nstr(value, 60)}")')
    with mp.workprec(1400):
        digits = textwrap.wrap(f"{int(mp.ldexp(2 / mp.pi, 1280)):x}", 80)
    lines += ["TWO_OVER_PI = Fraction(", "    int(", *(f'        "{row}"' for row in digits)]
    lines[-1] += ","
    lines += ["        16,", "    ),", "    2**1280,", ")\n"]
    lines += [
        "# By name and float width: a center, then the terms in `x - center`, lowest first.",
        "# fmt: off",
        "POLYNOMIALS: dict[tuple[str, int], tuple[float, tuple[float, ...]]] = {",
    ]
    for (name, bits), (center, terms) in table.items():
        text = " ".join(str(FLOATS[bits](c)) + "," for c in terms)
        rows = textwrap.wrap(text, 92, break_on_hyphens=False)
        lines += [f'    ("{name}", {bits}): ({center}, (', *(" " * 8 + r for r in rows), "    )),"]
    return "\n".join([*lines, "}", "# fmt: on\n"])


def main(names):
    mp.dps = 70
    table = {}
    for bits in FLOATS:
        for name, fit in fits(bits).items():
            if names and name not in names:
                table[name, bits] = coefficients.POLYNOMIALS[name, bits]
                continue
            terms, error = solve(fit, bits)
            table[name, bits] = (fit.center, terms)
            print(f"{name} fp{bits}: {len(terms)} terms, error {error:.3f}", flush=True)
    Path(coefficients.__file__).write_text(source(table))


if __name__ == "__main__":
    main(sys.argv[1:])
