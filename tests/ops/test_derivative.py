"""Derivatives of activations, against central differences of the functions themselves."""

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from blockdsl.language.extra import libdevice
from blockdsl.ops import activations, epilogue
from blockdsl.ops.derivative import with_derivative
from tests.ops.reference import ACTIVATIONS, assert_close


@blockdsl.kernel
def both(x, values, slopes, function: bl.constexpr):
    i = bl.arange(0, 64)
    y, slope = with_derivative(function, bl.load(x + i))
    bl.store(values + i, y)
    bl.store(slopes + i, slope)


def run(function, x):
    values, slopes = np.empty((2, 64), x.dtype)
    with blockdsl.use_backend("interpreter"):
        both[1](x, values, slopes, function)
    return values, slopes


@blockdsl.kernel
def algebraic(x):
    piecewise = bl.maximum(x, 0.3 * x) - bl.minimum(-x, 1.0) + bl.abs(x) * bl.floor(x) + (x > 1) * x
    return piecewise + bl.fma(x, x, x) / bl.sqrt(x * x + 1) + bl.rsqrt(x + 5) + x.to(bl.int32)


@blockdsl.kernel
def transcendental(x):
    logs = bl.log(x + 5) + bl.log2(x + 6) + libdevice.log1p(x + 4) + libdevice.pow(x + 5, x / 4)
    waves = bl.sin(x) + 2 * bl.cos(x) + libdevice.atan(x) + libdevice.tanh(x) + libdevice.erfc(x)
    return logs + waves + bl.exp2(x) + libdevice.expm1(-x) + bl.where(x > 0, bl.sqrt(x), 0)


@pytest.mark.parametrize(
    "function", [*map(activations.named, ACTIVATIONS), algebraic, transcendental], ids=repr
)
def test_slopes(function):
    x, step = np.linspace(-3.9, 4.05, 64), 1e-6
    (above, _), (below, _) = run(function, x + step), run(function, x - step)
    np.testing.assert_allclose(run(function, x)[1], (above - below) / (2 * step), atol=1e-6)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_far_out_where_exp_overflows(name):
    x = np.repeat(np.float32([-1e4, -100, 100, 1e4]), 16)
    want = (x > 0) * (name != "sigmoid")
    np.testing.assert_allclose(run(activations.named(name), x)[1], want, atol=1e-6)


def test_what_has_no_rule_is_refused():
    @blockdsl.kernel
    def bessel(x):
        return libdevice.j0(x)

    @blockdsl.kernel
    def through_bits(x):
        return (x.to(bl.int64, bitcast=True) & ~1).to(bl.float64, bitcast=True)

    @blockdsl.kernel
    def looped(x):
        y = x * 0
        for _ in range(3):
            y += x
        return y

    for function, cause in (bessel, "`j0`"), (through_bits, "`bitcast`"), (looped, "a loop"):
        with pytest.raises(blockdsl.CompilationError, match=f"no derivative.*{cause}"):
            run(function, np.ones(64))


def test_the_gradient_of_a_gated_epilogue(chip, make):
    grad, z, gate = make(2, 19, 70), make(2, 19, 70), make(70)
    dz, dgate = epilogue.gradient(grad, z, gate, "sigmoid", "relu", True)
    y, passed = ACTIVATIONS["sigmoid"](z.astype(np.float64)), grad * (gate > 0)
    assert_close(dz, passed * gate * y * (1 - y), np.float32)
    assert_close(dgate, passed * y, np.float32)
