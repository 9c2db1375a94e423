"""Runs commands one after another within a time limit, and prints and saves all that they say.

Each step has a share of the limit, and also gets what the steps before it have left. So no step
can take the time of a later one.
"""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

GRACE = 4  # seconds in which a step that is interrupted prints its results, and then is killed
MOST_HEADLINES = 16
FINE = ("passed", "skipped")


class Step(NamedTuple):
    name: str
    share: float
    command: Sequence[str] | None  # None if its program is not installed
    headline: str  # a pattern for the lines of its output that the summary repeats
    environment: Mapping[str, str] = {}
    unsupported: str = ""  # a text by which its program says that it cannot work on this machine
    needed: bool = False  # whether no later step can work if it fails


class Result(NamedTuple):
    name: str
    status: str
    seconds: float
    headlines: list[str]

    def line(self):
        status = self.status if self.status in FINE else self.status.upper()
        return f"{self.name:<12}{status:<12}{self.seconds:>4.0f} s"


class Transcript:
    """Standard output, and a file to which the same text is appended first."""

    def __init__(self, path):
        self.path = path

    def say(self, text=""):
        with self.path.open("a", encoding="utf-8") as file:
            print(text, file=file)
        with contextlib.suppress(OSError):  # whoever was reading may have gone
            print(text, flush=True)


def _signal_group(process, number, patience):
    """Signal a step and its workers, and wait a while. A process inside a driver may not end."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(patience)


def _execute(step, deadline, transcript):
    """Return the step's exit status, or None if it was stopped, and the lines that it printed."""
    process = subprocess.Popen(
        step.command,
        env={**os.environ, **step.environment},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        process_group=0,
    )
    lines = []

    def relay():
        with process.stdout:
            for line in process.stdout:
                lines.append(line.rstrip())
                transcript.say(lines[-1])

    reader = threading.Thread(target=relay, daemon=True)
    try:
        reader.start()
        return process.wait(deadline - GRACE - time.monotonic()), lines
    except subprocess.TimeoutExpired:
        _signal_group(process, signal.SIGINT, GRACE / 2)
        return None, lines
    finally:
        _signal_group(process, signal.SIGKILL, GRACE / 4)
        if reader.is_alive():
            reader.join(GRACE / 4)


def run_step(step, deadline, transcript):
    start = time.monotonic()
    if step.command is None:
        return Result(step.name, "skipped", 0, ["Its program is not installed."])
    transcript.say(f"\n=== {step.name}, in at most {deadline - start:.0f} s")
    transcript.say(shlex.join(step.command) + "\n")
    try:
        code, lines = _execute(step, deadline, transcript)
    except OSError as error:
        code, lines = 1, [str(error)]
    status = "passed" if code == 0 else "cut short" if code is None else "failed"
    headlines = [line for line in lines if re.search(step.headline, line)][-MOST_HEADLINES:]
    if refusals := [line for line in lines if step.unsupported and step.unsupported in line]:
        status, headlines = "skipped", refusals[:1]
    elif status != "passed":
        headlines += [line for line in [*filter(None, lines)][-1:] if line not in headlines]
    return Result(step.name, status, round(time.monotonic() - start, 1), headlines)


def run_steps(steps: Sequence[Step], limit: float, folder: Path) -> bool:
    """Return whether all went well. Ctrl-C and SIGTERM end the run with a summary."""
    for number in signal.SIGINT, signal.SIGTERM:  # a background job starts with SIGINT ignored
        signal.signal(number, signal.default_int_handler)
    transcript, start = Transcript(folder / "log.txt"), time.monotonic()
    transcript.say(f"=== {time.strftime('%Y-%m-%d %H:%M:%S')}: {shlex.join(sys.orig_argv)}")
    results = [Result(step.name, "not run", 0, []) for step in steps]

    def save():
        passed = all(result.status in FINE for result in results)
        document = {"passed": passed, "steps": [result._asdict() for result in results]}
        (folder / "summary.json").write_text(json.dumps(document, indent=2) + "\n")
        return passed

    with contextlib.suppress(KeyboardInterrupt):
        for at, step in enumerate(steps):
            results[at] = results[at]._replace(status="cut short")
            save()
            fraction = sum(each.share for each in steps[: at + 1]) / sum(x.share for x in steps)
            results[at] = run_step(step, start + limit * fraction, transcript)
            if step.needed and results[at].status == "failed":
                break
    transcript.say(f"\n=== summary, after {time.monotonic() - start:.0f} s. All is in {folder}\n")
    for result in results:
        transcript.say("\n    ".join([result.line(), *result.headlines]))
    if unwell := [result.name for result in results if result.status not in FINE]:
        transcript.say(f"\nThese steps did not pass: {' '.join(unwell)}")
    return save()
