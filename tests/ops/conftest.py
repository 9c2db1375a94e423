import pytest

import blockdsl
from blockdsl.backends.target import VENDORS
from tests.ops.reference import maker


def pytest_generate_tests(metafunc):
    """`--backend cuda` or `hip` puts that GPU in place of the usual three."""
    if "chip" in metafunc.fixturenames:
        gpus = [name for name in metafunc.config.getoption("--backend") or () if name in VENDORS]
        metafunc.parametrize("chip", gpus or ["cpu", "sim:sm_90a", "sim:gfx942"], indirect=True)


@pytest.fixture
def chip(request):
    with blockdsl.use_backend(request.param):
        yield request.param


@pytest.fixture
def make():
    return maker()
