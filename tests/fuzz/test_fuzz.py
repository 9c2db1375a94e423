"""A short seeded run, the kernels that once failed, and faults planted to show that it bites."""

import contextlib
from pathlib import Path

import pytest

import blockdsl
from blockdsl.backends.cpu.aliasing import Aliasing
from blockdsl.passes import narrow
from blockdsl.passes.address import steps
from blockdsl.simt import barriers, convert
from blockdsl.simt.lookahead import Body
from tests.fuzz.compare import BACKENDS, OPTIMISED, Rejected, compare, expected_of
from tests.fuzz.kernels import FULL_SIZE, generate
from tests.fuzz.shrink import shrink
from tests.fuzz.source import Case

REGRESSIONS = sorted(Path(__file__).with_name("regressions").glob("*.txt"))


def assert_all_agree(case):
    expected = expected_of(case)
    for backend in (OPTIMISED, *BACKENDS):
        with contextlib.suppress(blockdsl.OutOfResources):
            assert compare(case, expected, backend) is None, f"on {backend}:\n{case}"


@pytest.mark.parametrize(("size", "seeds"), [(1, range(1, 21)), (FULL_SIZE, range(3))])
def test_random_kernels_give_the_interpreters_results(size, seeds):
    for seed in seeds:
        assert_all_agree(generate(seed, size).case())


@pytest.mark.parametrize("file", REGRESSIONS, ids=lambda file: file.stem)
def test_a_kernel_that_once_failed(file):
    assert_all_agree(Case.parse(file.read_text()))


# For each part of the compiler: where to look, the first seed to try, and a function to make wrong.
PLANTED = {
    "layouts: a flip moves no data": (
        "sim:sm_80", 18, convert, "_stays",
        lambda right: lambda held, wanted, origin: right(held, wanted, 0),
    ),
    "barriers: a write need not wait for a read": (
        "sim:sm_80", 0, barriers._SharedUse, "follows_safely",
        lambda right: lambda use, earlier: not earlier.writes or right(use, earlier),
    ),
    "pipelining: the last trip is not fetched": (
        "sim:sm_80", 28, Body, "has_trip",
        lambda right: lambda body, trip, distance: right(body, trip, distance + 1),
    ),
    "addresses: any number is even": (
        "sim:sm_80", 11, steps, "_divisor",
        lambda right: lambda node: max(right(node), 2),
    ),
    "CPU fusion: a store never meets a load": (
        "cpu", 27, Aliasing, "conflict",
        lambda right: lambda *_: False,
    ),
    "legalising: rounding to zero rounds to nearest": (
        "cpu", 92, narrow, "_truncate",
        lambda right: lambda x, dtype: x,
    ),
}  # fmt: skip


def first_failure(backend, seeds):
    for seed in seeds:
        case = generate(seed, 1).case()
        with contextlib.suppress(blockdsl.OutOfResources):
            if finding := compare(case, expected_of(case), backend):
                return seed, finding
    pytest.fail("the fuzzer found nothing")


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_found(fault, monkeypatch):
    backend, start, owner, name, spoil = PLANTED[fault]
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, spoil(getattr(owner, name)))
        seed, finding = first_failure(backend, range(start, start + 100))
    print(fault, seed, finding.kind)
    assert finding.kind.startswith(("wrong result", "KernelFault")), finding.detail
    case = generate(seed, 1).case()
    assert compare(case, expected_of(case), backend) is None


def test_shrinking_keeps_only_what_the_failure_needs():
    def fails(case):
        with contextlib.suppress(Rejected):
            return "bl.cumsum" in case.source and bool(expected_of(case))

    draft = next(d for d in map(generate, range(100)) if "bl.cumsum" in d.case().source)
    before, after = draft.case(), shrink(draft, fails, seconds=5)
    assert fails(after) and len(after.source) < len(before.source) / 3
