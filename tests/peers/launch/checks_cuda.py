"""What is particular to launching on CUDA. `test_launch.py` runs these on its stand-in."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import blockdsl
from benchmarks.workloads import cases
from blockdsl.backends.base import Device
from blockdsl.backends.nvidia import driver
from blockdsl.runtime.trial import Trial
from tests.peers.launch.arrays import DlpackArray, InterfaceArray
from tests.peers.launch.checks_shared import add_to

AMPERE, HOPPER = Device("cuda", 0), Device("cuda", 1)
pytestmark = pytest.mark.usefixtures("machine")


def moved(case, device):
    """The case's arguments on `device`; its check then reads the output there."""
    args = [DlpackArray(a, device) if isinstance(a, np.ndarray) else a for a in case.args]
    case.out = next(new for new, old in zip(args, case.args) if old is case.out).contents
    return args


@pytest.mark.parametrize(
    ("chip", "target"),
    [
        (75, "sm_75"),
        (87, "sm_86"),
        (90, "sm_90a"),
        (100, "sm_100a"),
        (103, "sm_89"),
        (121, "sm_120"),
    ],
)
def test_the_target_is_the_newest_that_the_chip_runs(chip, target, machine, monkeypatch):
    monkeypatch.setattr(machine.gpus[0], "target", f"sm_{chip}")
    assert driver.CudaDriver().device_target(AMPERE) == target


def test_an_old_or_absent_device_is_refused(machine, monkeypatch):
    monkeypatch.setattr(machine.gpus[0], "target", "sm_70")
    with pytest.raises(blockdsl.DeviceError, match="capability 7.0"):
        driver.CudaDriver().device_target(AMPERE)
    with pytest.raises(blockdsl.DeviceError, match="INVALID_DEVICE"):
        driver.DRIVER.device_target(Device("cuda", 2))


def test_the_array_interface_gives_the_device_and_its_stream_is_waited_for(machine):
    x = InterfaceArray(np.ones(100, np.int32), HOPPER)
    assert driver.DRIVER.pointer_device(x.address + 8) == HOPPER
    assert driver.DRIVER.allocation(x.address + 8) == (x.address, x.address + 400)
    x.stream = 0x90
    driver.DRIVER.zero(x.address, 400, x.stream, HOPPER)
    add_to[2](x, 5, 100)
    driver.DRIVER.wait_for(0, HOPPER)
    assert_array_equal(x.contents, 5)


def test_an_interface_to_host_memory_is_refused():
    x = InterfaceArray(np.ones(100, np.int32), AMPERE)
    x.contents = np.ones(100, np.int32)
    with pytest.raises(blockdsl.DeviceError, match="looking up the address"):
        add_to[2](x, 5, 100)


def test_shared_memory_past_48_kib_is_opted_in_to(machine):
    case = cases.matmul(128, 128, 128, np.float16, 128, 128, 64, num_warps=8, num_stages=4)
    with blockdsl.use_backend("cuda"):
        case.run()
    case.check()
    assert machine.launches[0].shared_bytes > 48 << 10


@pytest.mark.parametrize("depth", [64, 1024])  # under and over the size that old drivers mishandle
def test_tensor_maps_are_encoded_once_for_each_set_of_arguments(depth, machine):
    counts = []
    machine.map_bits.clear()
    for _ in range(2):
        case = cases.matmul(128, 128, depth, np.float16, 128, 128, 64, num_warps=8)
        args = moved(case, HOPPER)
        for _ in range(2):
            case.kernel[case.grid](*args, **case.meta)
            counts.append(machine.calls["cuTensorMapEncodeTiled"])
        driver.DRIVER.synchronize(HOPPER)
        case.check()
    assert counts[0] >= 2 and counts == [counts[0] * n for n in (1, 1, 2, 2)]
    assert any(machine.map_bits) == (depth == 1024)


def test_refused_code_comes_with_the_drivers_complaint():
    x = DlpackArray(np.ones(100, np.int32), HOPPER)
    trial = Trial(add_to, add_to, (x, 5, 100), {"grid": 2})
    with pytest.raises(
        blockdsl.DeviceError, match="(?s)`add_to`.*INVALID_PTX.*cannot run on sm_80"
    ):
        trial.compiled.binary.launch(trial.grid, trial.call.values, AMPERE)
