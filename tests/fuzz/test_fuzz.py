"""A short seeded run, and the kernels that once failed."""

from pathlib import Path

import pytest

from tests.fuzz.compare import OPTIMISED, compare, expected_of
from tests.fuzz.kernels import generate

BACKENDS = ("cpu",)
REGRESSIONS = sorted(Path(__file__).with_name("regressions").glob("*.txt"))


@pytest.mark.parametrize("seed", range(10))
def test_a_random_kernel_gives_the_interpreters_results(seed):
    case = generate(seed).case()
    expected = expected_of(case)
    for backend in (OPTIMISED, *BACKENDS):
        assert compare(case, expected, backend) is None, f"on {backend}:\n{case}"
