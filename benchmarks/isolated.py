"""Measures cases one at a time in a worker process, and prints and saves each as it ends.

A case that hangs, crashes or faults the GPU costs its own row, since the next gets a new worker.
"""

import collections
import json
import textwrap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.report import Timing
from blockdsl.tools.isolation import run_isolated

CASE_SECONDS = 60


class Results(NamedTuple):
    timings: dict[str, Timing]  # in the order of the cases
    failed: list[str]
    not_run: list[str]

    def exit_unless_complete(self) -> None:
        complaints = [f"These failed: {'; '.join(self.failed)}."] if self.failed else []
        if self.not_run:
            complaints += [f"It was stopped with {len(self.not_run)} of its cases not run."]
        if complaints:
            raise SystemExit(" ".join(complaints))


def _measure(job: tuple[str, Callable[[], Timing]]) -> Timing:
    return job[1]()


def _show(timing: Timing) -> dict[str, Any]:
    times = ", ".join(f"{who} {seconds * 1e3:.3f} ms" for who, seconds in timing.seconds.items())
    print(f"{timing.name}: {times}" + (f" ({', '.join(timing.uses)})" if timing.uses else ""))
    if timing.problem:
        print(textwrap.indent(f"FAILED: {timing.problem}", "    "))
    status = "failed" if timing.problem else "passed"
    facts = {"seconds": timing.seconds, "uses": timing.uses, "work": timing.work._asdict()}
    return {"status": status, "message": timing.problem, **facts}


def measure_each(
    cases: Mapping[str, Callable[[], Timing]], suite: str, log: Path | None
) -> Results:
    """Append a line of JSON to `log` for each case. Ctrl-C ends the run, and keeps its results."""
    results = Results({}, [], list(cases))
    jobs = collections.deque(cases.items())
    try:
        for (name, _), (status, value, _) in run_isolated(_measure, jobs, 1, CASE_SECONDS):
            if status == "passed":
                results.timings[name], record = value, _show(value)
            else:
                print(f"{name}: {status.upper()}\n{textwrap.indent(value, '    ')}")
                record = {"status": status, "message": value}
            results.not_run.remove(name)
            if record["status"] != "passed":
                results.failed.append(name)
            if log is not None:
                with log.open("a", encoding="utf-8") as file:
                    print(json.dumps({"suite": suite, "name": name, **record}), file=file)
            print(end="", flush=True)
    except KeyboardInterrupt:
        pass
    print(flush=True)
    return results
