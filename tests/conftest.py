"""The `backend` fixture, and the options that pick which back ends it runs on."""

import os

import pytest

import blockdsl
from blockdsl.backends.base import HOST
from blockdsl.runtime import routes

DEFAULT_BACKENDS = ["interpreter", "cpu", "sim:sm_80"]


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        action="append",
        help=f"run kernel tests on this back end; repeatable (default: {DEFAULT_BACKENDS})",
    )


def pytest_configure(config):
    os.environ["BLOCKDSL_VERIFY"] = "1"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["BLOCKDSL_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        names = metafunc.config.getoption("--backend") or DEFAULT_BACKENDS
        metafunc.parametrize("backend", names, indirect=True)


@pytest.fixture
def backend(request):
    with blockdsl.use_backend(request.param):
        yield request.param


@pytest.fixture
def backend_target(backend):
    """What `backend` compiles for, so that `cuda` and `sim:sm_90a` can expect the same."""
    return routes.route_for(HOST).target.name
