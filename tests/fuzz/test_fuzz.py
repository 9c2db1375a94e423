"""A short seeded run, the kernels that once failed, and faults planted to show that it bites."""

import contextlib
import itertools
from pathlib import Path

import pytest

import blockdsl
from blockdsl.analysis import axis_info
from blockdsl.backends.cpu.fusion.aliasing import Aliasing
from blockdsl.gpu.layouts import conversion
from blockdsl.gpu.memory import membar as barriers
from blockdsl.gpu.pipeline.loop_body import LoopBody
from blockdsl.libm import narrow_floats
from tests.fuzz.compare import BACKENDS, CPU_BACKENDS, OPTIMISED, Rejected, compare, expected_of
from tests.fuzz.draw import FULL_SIZE, drafts
from tests.fuzz.shrink import shrink
from tests.fuzz.source import Case

REGRESSIONS = sorted(Path(__file__).with_name("regressions").glob("*.txt"))


def assert_all_agree(case, processors=CPU_BACKENDS):
    expected = expected_of(case)
    for backend in dict.fromkeys((OPTIMISED, *processors, *BACKENDS)):
        with contextlib.suppress(blockdsl.OutOfResources):
            assert compare(case, expected, backend) is None, f"on {backend}:\n{case}"


@pytest.mark.parametrize(("size", "count"), [(1, 20), (FULL_SIZE, 8)])
def test_random_kernels_give_the_interpreters_results(size, count):
    processors = itertools.cycle(CPU_BACKENDS)  # in turn, since a longer run in CI takes each
    for draft in itertools.islice(drafts(0, size), count):
        assert_all_agree(draft.case(), [next(processors)])


@pytest.mark.parametrize("file", REGRESSIONS, ids=lambda file: file.stem)
def test_a_kernel_that_once_failed(file):
    assert_all_agree(Case.parse(file.read_text()))


# For each part of the compiler: where to look, a word that picks the kernels which use that part
# (to save time), and a function to make wrong.
PLANTED = {
    "layouts: a flip moves no data": (
        "sim:sm_80", "flip", conversion, "_stays",
        lambda right: lambda held, wanted, origin: right(held, wanted, 0),
    ),
    "barriers: a write need not wait for a read": (
        "sim:sm_80", "dot", barriers._SharedUse, "follows_safely",
        lambda right: lambda use, earlier: not earlier.writes or right(use, earlier),
    ),
    "pipelining: the last trip is not fetched": (
        "sim:sm_80", "dot", LoopBody, "has_iteration",
        lambda right: lambda body, trip, distance: right(body, trip, distance + 1),
    ),
    "addresses: any number is even": (
        "sim:sm_80", "load", axis_info, "_divisor",
        lambda right: lambda node: max(right(node), 2),
    ),
    "CPU fusion: a store never meets a load": (
        "cpu", "shared", Aliasing, "conflict",
        lambda right: lambda *_: False,
    ),
    "legalising: rounding to zero rounds to nearest": (
        "cpu", "rtz", narrow_floats, "_truncate",
        lambda right: lambda x, dtype: x,
    ),
}  # fmt: skip


def first_failure(backend, word):
    cases = (draft.case() for draft in drafts(0, size=2))
    for case in itertools.islice((case for case in cases if word in case.source), 200):
        with contextlib.suppress(blockdsl.OutOfResources):
            if finding := compare(case, expected_of(case), backend):
                return case, finding
    pytest.fail("the fuzzer found nothing")


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_found(fault, monkeypatch):
    backend, word, owner, name, spoil = PLANTED[fault]
    with monkeypatch.context() as patch, contextlib.ExitStack() as stack:
        conversion.plan_conversion.cache_clear()  # No plan may cross from right code to wrong.
        stack.callback(conversion.plan_conversion.cache_clear)
        patch.setattr(owner, name, spoil(getattr(owner, name)))
        case, finding = first_failure(backend, word)
    assert finding.kind.startswith(("wrong result", "KernelFault")), finding.detail
    assert compare(case, expected_of(case), backend) is None


def test_shrinking_keeps_only_what_the_failure_needs():
    def fails(case):
        with contextlib.suppress(Rejected):
            return "bl.cumsum" in case.source and bool(expected_of(case))

    draft = next(d for d in drafts(0) if "bl.cumsum" in d.case().source)
    before, after = draft.case(), shrink(draft, fails, seconds=5)
    assert fails(after) and len(after.source) < len(before.source) / 3
