"""`blockdsl selftest`: runs the code generator's features on a device, against the interpreter.

Checks run in worker processes, and this process never touches the device. A feature's line is
printed, and the JSON file written anew, as soon as its last check ends.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import json
import os
import tempfile
import textwrap
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from blockdsl.backends.target import target_named
from blockdsl.errors import checked_name
from blockdsl.tools.isolation import Outcome, call_isolated, cores, run_isolated
from blockdsl.tools.selftest.checks import Feature
from blockdsl.tools.selftest.execution import Job, Machine, Unused, find_machine, run_check
from blockdsl.tools.selftest.features import features

MOST_WORKERS = 8  # each has a GPU context of its own
FAILURES_SHOWN = 3  # of each feature; the JSON file has them all


@dataclasses.dataclass
class Line:
    """What is known of one feature."""

    feature: Feature
    started: int = 0  # how many of its checks
    running: int = 0  # how many jobs
    outcomes: dict[int, Outcome] = dataclasses.field(default_factory=dict)  # by check
    avoided: Outcome | None = None  # of the first check to fail, run again without the feature

    def start(self, count: int) -> list[Job]:
        """Return the jobs for that many more checks, or for those that are left."""
        checks = range(self.started, min(self.started + count, len(self.feature.checks)))
        self.started, self.running = checks.stop, self.running + len(checks)
        return [Job(self.feature.name, at) for at in checks]

    def finish(self, job: Job, outcome: Outcome) -> list[Job]:
        """Note how a job ended, and return those that follow from it."""
        self.running -= 1
        if job.avoiding:
            self.avoided = outcome
            return []
        is_first_fault = outcome.status not in ("passed", Unused.status) and not self.failures
        self.outcomes[job.check] = outcome
        again = [job._replace(avoiding=True)] if is_first_fault and self.feature.avoided_by else []
        self.running += len(again)
        has_hung = any(each.status == "hung" for each in self.outcomes.values())
        return again + self.start(0 if has_hung else 2)

    @property
    def failures(self) -> dict[str, Outcome]:
        ended = sorted(self.outcomes.items())
        return {self.feature.checks[at].name: x for at, x in ended if x.status != "passed"}

    @property
    def status(self) -> str:
        return next((outcome.status for outcome in self.failures.values()), "passed")

    @property
    def advice(self) -> str:
        if self.status == Unused.status:
            return "Its kernel does not use it, so it is untested."
        if self.avoided is None:
            return self.feature.advice
        if self.avoided.status == "passed":
            return f"{self.feature.option} avoids it: the check passes with that option."
        return f"{self.feature.option} avoids it, but the check still fails: suspect another line."

    def text(self) -> str:
        passed, count = len(self.outcomes) - len(self.failures), len(self.feature.checks)
        seconds = sum(outcome.seconds for outcome in self.outcomes.values())
        status = self.status.upper() if self.failures else self.status
        line = f"{self.feature.name:<27}{status:<9}{passed:>2} of {count:<4}{seconds:>6.1f} s"
        if not self.failures:
            return line
        details = [f"{name}: {outcome.value}" for name, outcome in self.failures.items()]
        return f"{line}  {self.advice}\n" + textwrap.indent(
            "\n".join(details[:FAILURES_SHOWN]).rstrip(), "    "
        )

    def record(self) -> dict[str, Any]:
        checks: list[dict[str, Any]]
        checks = [{"name": check.name, "status": "not run"} for check in self.feature.checks]
        for at, (status, message, seconds) in self.outcomes.items():
            checks[at] |= {"status": status, "message": message, "seconds": round(seconds, 2)}
        advice = self.advice if self.failures else None
        facts = {"status": self.status, "option": self.feature.option or None, "advice": advice}
        return {"name": self.feature.name, **facts, "checks": checks}


def run_features(machine: Machine, chosen: Sequence[Feature], timeout: float) -> Iterator[Line]:
    """Yield each feature's line when it is complete.

    A feature starts with one check, and each that ends starts two more. One that hangs starts
    none, so a feature that always hangs holds up one worker and not all of them.
    """
    lines = {feature.name: Line(feature) for feature in chosen}
    jobs = collections.deque(job for line in lines.values() for job in line.start(1))
    work = functools.partial(run_check, machine)
    for job, outcome in run_isolated(work, jobs, min(cores(), MOST_WORKERS), timeout):
        line = lines[job.feature]
        jobs.extendleft(reversed(line.finish(job, outcome)))
        if not line.running:
            yield line


def main(
    backend: str | None, report: Path | None, names: Sequence[str], quick: bool, timeout: float
) -> None:
    """Exit with a message that names the features that failed, if any did."""
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ):
        # All code is compiled now, and runs where it is asked to.
        os.environ.update(BLOCKDSL_CACHE_DIR=cache, BLOCKDSL_CHECK="0")
        machine = call_isolated(functools.partial(find_machine, backend), quick, timeout)
        known = features(machine.backend, target_named(machine.target))
        chosen = [known[checked_name(name, "feature", list(known))] for name in names or known]
        document = {**machine._asdict(), "passed": False, "features": []}

        def save() -> None:
            if report is not None:
                report.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")

        save()
        print(
            f"Testing {machine.backend} ({machine.name}) against the interpreter. "
            f"Programs in a launch: {machine.programs}. Launches in a check: {machine.repeats}.\n",
            flush=True,
        )
        failed = []
        try:
            for line in run_features(machine, chosen, timeout):
                print(line.text(), flush=True)
                failed += [line.feature.name] if line.failures else []
                document["features"].append(line.record())
                save()
        except KeyboardInterrupt:
            ended = {each["name"] for each in document["features"]}
            rest = ", ".join(feature.name for feature in chosen if feature.name not in ended)
            raise SystemExit(f"\nIt was stopped before these ended: {rest}.") from None
    document["passed"] = not failed
    save()
    if failed:
        raise SystemExit(f"\nThese features failed: {', '.join(failed)}.")
    print(f"\nAll {len(document['features'])} features passed in {time.monotonic() - start:.0f} s.")
