"""The `machine` fixture: the stand-in that `-p` loaded, put in order after each test."""

import sys

import pytest

from blockdsl.backends.base import Device
from blockdsl.runtime.targets import gpu_driver


@pytest.fixture
def machine():
    (module,) = (
        m for name, m in sys.modules.items() if name.startswith("tests.peers.launch.stand")
    )
    machine = module.MACHINE
    yield machine
    machine.reset()
    for ordinal in range(len(machine.gpus)):
        device = Device(machine.kind, ordinal)
        gpu_driver(device).synchronize(device)
    machine.reset()
