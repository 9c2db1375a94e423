"""BLOCKDSL_CPU: the processor that code is generated for."""

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from blockdsl.backends.cpu import target
from blockdsl.errors import DeviceError


@pytest.fixture
def double():
    @blockdsl.kernel
    def double(x):
        at = x + bl.arange(0, 64)
        bl.store(at, bl.load(at) * 2)

    return double


def test_each_launch_follows_the_variable(double, monkeypatch):
    x, names = np.ones(64, "float32"), [*target.runnable(), ""]
    for name in names:
        monkeypatch.setenv("BLOCKDSL_CPU", name)
        for _ in range(3):  # the last is a fast launch
            assert double[1](x).binary.machine.cpu == target.processor(name or None).machine.cpu
    assert len(names) > 1 and (x == 8 ** len(names)).all()


def test_an_unknown_name_is_refused(double, monkeypatch):
    monkeypatch.setenv("BLOCKDSL_CPU", "avx3")
    with pytest.raises(ValueError, match="BLOCKDSL_CPU is 'avx3', not one of x86-64, avx2"):
        double[1](np.ones(64, "float32"))


@pytest.mark.parametrize(
    ("name", "register", "lacking"), [("avx512", "%zmm", "avx512f"), ("neon", ".4s", "aarch64")]
)
def test_a_processor_that_the_host_is_not_compiles_but_does_not_launch(
    double, monkeypatch, name, register, lacking
):
    monkeypatch.setattr(target, "host", lambda: target.CPUS["avx2"])
    monkeypatch.setenv("BLOCKDSL_CPU", name)
    x = np.ones(64, "float32")
    assert register in double.compile(x).asm["asm"]
    for _ in range(3):
        with pytest.raises(DeviceError, match=f"with {lacking}.* one of x86-64, avx2$"):
            double[1](x)
    assert (x == 1).all()
