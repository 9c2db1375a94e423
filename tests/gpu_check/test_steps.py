"""No step of `make gpu-check` can lose the others, or outlast its time."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu_check import steps
from tests.gpu_check.steps import Step

ROOT = Path(__file__).parents[2]
STUBBORN = "trap '' INT; sleep 600 & echo worker $!; wait"
POLITE = "trap 'echo result so far; exit 1' INT; while :; do sleep 0.05; done"


def shell(name, script, share=1, **fields):
    return Step(name, share, ["sh", "-c", script], "^(result|worker)", **fields)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "GRACE", 2)

    def run(limit, *chosen):
        passed = steps.run_steps(chosen, limit, tmp_path)
        summary = json.loads((tmp_path / "summary.json").read_text())
        assert summary["passed"] == passed
        return passed, {
            step["name"]: (step["status"], step["headlines"]) for step in summary["steps"]
        }

    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


def test_later_steps_run_whatever_the_earlier_ones_do(run, tmp_path):
    passed, ended = run(
        108,
        shell("stubborn", STUBBORN, share=4),
        shell("polite", POLITE, share=4),
        shell("failing", r"printf 'bad \377 bytes\n'; exit 3", share=25),
        shell("crashing", "kill -SEGV $$", share=25),
        Step("unstartable", 25, [str(tmp_path / "absent")], "."),
        shell("last", "echo result 1; echo chatter", share=25),
    )
    status, (worker,) = ended.pop("stubborn")
    assert status == "cut short" and not is_running(worker.split()[1])
    assert ended.pop("unstartable")[0] == "failed" and not passed
    assert ended == {
        "polite": ("cut short", ["result so far"]),
        "failing": ("failed", ["bad \ufffd bytes"]),
        "crashing": ("failed", []),
        "last": ("passed", ["result 1"]),
    }
    assert "chatter" in (tmp_path / "log.txt").read_text(encoding="utf-8")


def test_a_tool_that_is_absent_or_refuses_the_machine_is_no_failure(run):
    refusing = shell("refusing", "echo Device not supported; exit 1", unsupported="not supported")
    passed, ended = run(100, Step("absent", 1, None, "."), refusing)
    assert passed and [status for status, _ in ended.values()] == ["skipped"] * 2


def test_nothing_runs_after_a_needed_step_has_failed(run):
    passed, ended = run(100, shell("device", "exit 1", needed=True), shell("next", "true"))
    assert not passed and ended["next"][0] == "not run"


def test_a_run_that_is_terminated_keeps_its_results(run, capsys, tmp_path):
    once_saved = f"until grep -q ^worker '{tmp_path}/log.txt'; do sleep 0.05; done"
    ending = shell("second", f"echo worker $$; {once_saved}; kill {os.getpid()}; sleep 600")
    _, ended = run(100, shell("first", "true"), ending, shell("third", "true"))
    assert [status for status, _ in ended.values()] == ["passed", "cut short", "not run"]
    printed = capsys.readouterr().out
    assert not is_running(printed.partition("\nworker ")[2].split()[0])
    assert printed.endswith("These steps did not pass: second third\n")


def test_without_a_gpu_it_stops_at_once_and_says_why(tmp_path):
    folder = tmp_path / "résultats of 'one' run"
    done = subprocess.run(
        ["make", "gpu-check", f"PYTHON={sys.executable}", f"OUT={folder}", "ARGS="],
        cwd=ROOT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode and "no CUDA driver with a device" in done.stdout
    assert "=== selftest" not in (folder / "log.txt").read_text()
