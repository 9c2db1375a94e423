import dataclasses

import pytest

import blockdsl
from benchmarks.workloads.cases import SMALL
from blockdsl.backends.amd import CHIPS, link
from blockdsl.backends.amd.binary import AmdgpuBinary

ON_EVERY_CHIP = ["softmax-aligned-f16", "cumsum", "matmul-f16", "attention-causal-f16"]
CASES = [
    (name, target)
    for target in CHIPS
    for name in (SMALL if target in ("gfx942", "gfx1100") else ON_EVERY_CHIP)
]


def run(name, target):
    case = SMALL[name]()
    with blockdsl.use_backend(f"sim:{target}"):
        case.run()
    case.check()


@pytest.mark.parametrize(("name", "target"), CASES)
def test_result(name, target):
    run(name, target)


@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
@pytest.mark.parametrize("name", ["layer_norm", "transpose", "matmul-column-major-f16"])
def test_result_after_llvm_has_optimised(name, target, monkeypatch):
    simulate = AmdgpuBinary.simulate

    def simulate_optimized(binary, *launch):
        llir = str(link.optimized(binary.llir, target))
        return simulate(dataclasses.replace(binary, llir=llir), *launch)

    monkeypatch.setattr(AmdgpuBinary, "simulate", simulate_optimized)
    run(name, target)
