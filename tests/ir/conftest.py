import pytest

from blockdsl.ir.uop import Graph


@pytest.fixture(autouse=True)
def graph():
    with Graph().active() as active:
        yield active
