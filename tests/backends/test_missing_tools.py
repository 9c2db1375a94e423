"""What a user is told when there is no driver, device, binding or assembler."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from blockdsl import DeviceError
from blockdsl.backends.amd.driver import HipDriver
from blockdsl.backends.base import Device
from blockdsl.backends.nvidia import cubin
from blockdsl.backends.nvidia.driver import CudaDriver

LAUNCH = """
import blockdsl
from benchmarks.workloads import cases
case = cases.SMALL["add"]()
try:
    case.run()
except blockdsl.DeviceError as error:
    print(error)
"""


@pytest.mark.parametrize("kind", ["cuda", "hip"])
def test_with_no_device_the_error_names_the_other_back_ends(kind):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1", "BLOCKDSL_BACKEND": kind}
    printed = subprocess.check_output(
        [sys.executable, "-c", LAUNCH],
        cwd=Path(__file__).parents[2],
        env=os.environ | hidden,
        text=True,
    )
    assert f"no {kind.upper()} driver" in printed and "`sim:" in printed and "`cpu`" in printed


@pytest.fixture
def no_bindings(monkeypatch):
    for name in "cuda.bindings", "rocm.bindings":
        monkeypatch.setitem(sys.modules, name, None)


@pytest.mark.parametrize("driver", [CudaDriver, HipDriver])
def test_a_missing_binding_is_a_device_error(driver, no_bindings):
    with pytest.raises(DeviceError, match=r"(?s)\.bindings.*`cpu`"):
        driver().arch(Device(driver.kind))


def test_a_cubin_needs_the_extra(no_bindings):
    with pytest.raises(DeviceError, match="`cubin` extra"):
        cubin.assemble("", "sm_80")


def test_an_unknown_target_never_reaches_the_assembler():
    with pytest.raises(ValueError, match="'sm_3' is not one of the NVIDIA targets"):
        cubin.assemble("", "sm_3")
