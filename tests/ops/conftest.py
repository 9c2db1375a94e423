import pytest

import blockdsl
from tests.ops.reference import maker


@pytest.fixture(params=["cpu", "sim:sm_90a", "sim:gfx942"])
def chip(request):
    with blockdsl.use_backend(request.param):
        yield request.param


@pytest.fixture
def make():
    return maker()
