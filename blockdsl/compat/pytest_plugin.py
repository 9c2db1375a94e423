"""`pytest --blockdsl`: run a test suite with `import triton` giving blockdsl."""

from __future__ import annotations

import pytest

from blockdsl.compat import install


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--blockdsl", action="store_true", help="make `import triton` give blockdsl")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Install the drop-in before any conftest.py is loaded, since one may import Triton."""
    if early_config.known_args_namespace.blockdsl:
        install()
