"""BLOCKDSL_CPU: the processor that code is generated for."""

import types

import numpy as np
import pytest

import blockdsl
import blockdsl.language as bl
from blockdsl.backends.cpu import target
from blockdsl.backends.llvm import host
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


@pytest.fixture
def reported(monkeypatch):
    """Give a function that returns the host's `Cpu`, if LLVM reported this triple and features."""

    def described(triple, features):
        binding = types.SimpleNamespace(
            get_process_triple=lambda: triple,
            get_host_cpu_name=lambda: "generic",
            get_host_cpu_features=lambda: dict.fromkeys(features, True),
        )
        monkeypatch.setattr(host, "llvm", lambda: binding)
        monkeypatch.setattr(host.sys, "platform", "linux")
        return target.describe(host.host_machine.__wrapped__())

    return described


def test_an_arm_hosts_dot_instructions_come_from_the_kernels_report(reported, monkeypatch):
    monkeypatch.setattr(host, "_auxiliary_value", {16: 1 << 20, 26: 1 << 14}.get)
    names = [x.name.split(".")[3] for x in reported("aarch64-unknown-linux-gnu", ["neon"]).dots]
    assert names == ["sdot", "udot", "bfmmla", "bfdot"]


@pytest.mark.parametrize("granted", [False, True])
def test_amx_is_used_only_if_the_system_grants_its_registers(reported, monkeypatch, granted):
    monkeypatch.setattr(host, "_request_tile_registers", lambda: granted)
    features = ["avx512f", "avx512bw", "avx512vl", "amx-tile", "amx-int8", "amx-bf16"]
    cpu = reported("x86_64-unknown-linux-gnu", features)
    assert any(x.unit is target.Unit.TILES for x in cpu.dots) == granted == cpu.has("amx-tile")
