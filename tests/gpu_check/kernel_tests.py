"""Runs the project's kernel tests on a GPU: `python -m tests.gpu_check.kernel_tests cuda [ARGS]`.

pytest collects them once, and forked workers run them. A fault ruins its process's GPU context, so
a worker is replaced after any failure.
"""

import collections
import os
import sys
import tempfile
import textwrap

import pytest
from _pytest.runner import runtestprotocol

from blockdsl.backends.base import Device
from blockdsl.backends.device.driver import Driver
from blockdsl.backends.target import gpu_driver
from blockdsl.errors import KernelFault
from blockdsl.tools.isolation import CheckFailed, cores, run_isolated

TEST_SECONDS = 60
MOST_WORKERS = 16
MOST_BYTES = 1 << 30
TRACEBACKS = 20  # a later failure gets one line
OPTIONS = ["-qq", "--tb=short", "--capture=sys", "-p", "no:cacheprovider", "--ignore=tests/peers"]
OPTIONS += ["--ignore-glob=tests/test_*.py", "--continue-on-collection-errors"]


def raises_unless_a_fault(*args, raises=pytest.raises, **keywords):
    """End a test where it would plant a fault. What it has asserted until then counts."""
    if args[:1] == (KernelFault,):
        pytest.skip("a GPU does not check bounds, and gives neither the line nor the message")
    return raises(*args, **keywords)


def scratch_unless_huge(driver, size, device, scratch=Driver.scratch):
    """A test's huge array is hollow on the host, but its copies would be solid, in every worker."""
    if size > MOST_BYTES:
        pytest.skip(f"it would copy an array of over {MOST_BYTES >> 30} GiB to the GPU and back")
    return scratch(driver, size, device)


class OnTheGpu:
    """The pytest plugin."""

    def __init__(self, kind):
        self.device = Device(kind)
        self.items = []
        self.tally = collections.Counter(passed=0, failed=0)
        self.reasons = collections.Counter()

    def pytest_collection_modifyitems(self, items):
        def is_for_the_gpu(item):
            given = item.callspec.params if hasattr(item, "callspec") else {}
            return self.device.kind in (given.get("backend"), given.get("chip"))

        self.items = items[:] = list(filter(is_for_the_gpu, items))

    def pytest_collectreport(self, report):
        self.tally["failed"] += report.failed

    def run(self, position):
        """Run one test in a worker, and return why it was skipped, if it was."""
        item = self.items[position]
        reports = runtestprotocol(item, log=False, nextitem=item.session)  # keeps its fixtures
        if failures := [report.longreprtext for report in reports if report.failed]:
            raise CheckFailed("\n".join(failures))
        gpu_driver(self.device).synchronize(self.device)  # a late fault is this test's
        return next((report.longrepr[2] for report in reports if report.skipped), None)

    def note(self, item, status, value):
        if status == "passed":
            self.tally["skipped" if value else "passed"] += 1
            self.reasons.update([value] if value else [])
            return
        self.tally["failed"] += 1
        errors = [line for line in value.splitlines() if line.startswith("E ")]
        shown = value if self.tally["failed"] <= TRACEBACKS else [*errors, value][0]
        print(f"{status.upper()} {item.nodeid}\n{textwrap.indent(shown, '    ')}", flush=True)

    def pytest_runtestloop(self, session):
        jobs, workers = collections.deque(range(len(self.items))), min(cores(), MOST_WORKERS)
        print(f"Running {len(jobs)} tests in {workers} processes.", flush=True)
        self.tally["not run"] = len(jobs)
        for position, (status, value, _) in run_isolated(self.run, jobs, workers, TEST_SECONDS):
            self.note(self.items[position], status, value)
            self.tally["not run"] -= 1
            if self.tally["not run"] % 100 == 0 < self.tally["not run"]:
                print(f"{self.tally['not run']} tests are left.", flush=True)
        return True


def main(kind, *args):
    plugin = OnTheGpu(kind)
    pytest.raises, Driver.scratch = raises_unless_a_fault, scratch_unless_huge
    with tempfile.TemporaryDirectory() as folder:  # a worker is killed, and tidies nothing
        os.environ["PYTEST_DEBUG_TEMPROOT"] = folder
        status = pytest.main([*OPTIONS, "--backend", kind, *args], [plugin])
    for reason, count in plugin.reasons.items():
        print(f"{reason} ({count} tests)")
    print(", ".join(f"{n} {what}" for what, n in plugin.tally.items() if n or what != "not run"))
    sys.exit(status or plugin.tally["failed"] > 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
