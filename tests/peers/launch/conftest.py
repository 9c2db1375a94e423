"""The `machine` fixture: the stand-in that `-p` loaded, put in order after each test."""

import sys

import pytest

from blockdsl.backends.base import Device
from blockdsl.backends.target import gpu_driver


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


@pytest.fixture
def tensor(machine):
    """Makes a PyTorch tensor on the second GPU. Its stream is `machine.current_stream`."""
    from tests.peers.launch.tensors import tensors_on

    machine.current_stream = 0
    with tensors_on(machine, 1, lambda ordinal: machine.current_stream) as make:
        yield make


@pytest.fixture
def wait(machine):
    device = Device(machine.kind, 1)
    return lambda: gpu_driver(device).synchronize(device)
