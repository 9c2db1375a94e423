"""Launches through the vendors' real bindings, against stand-ins for their drivers.

A process can load a driver library only once, so each run of checks has a process of its own.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[2]


def python(*args, **environment):
    environment = os.environ | environment
    done = subprocess.run(
        [sys.executable, *args], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_pytest(kind, *args):
    return python("-m", "pytest", "-q", "-p", f"tests.peers.launch.stand_in_{kind}", *args)


def test_cuda():
    run_pytest("cuda", *HERE.glob("checks_*.py"))


def test_hip():
    run_pytest("hip", HERE / "checks_shared.py", HERE / "checks_fast_launch.py")


@pytest.mark.parametrize("kind", ["cuda", "hip"])
def test_the_projects_kernel_tests_run_on_a_device(kind):
    run_pytest(kind, "--backend", kind, "-k", kind, ROOT / "tests/language/test_memory.py")


@pytest.mark.parametrize(("kind", "target"), [("cuda", "sm_90a"), ("hip", "gfx1201")])
def test_the_demo_picks_the_gpu(kind, target):
    script = f"import tests.peers.launch.stand_in_{kind}; from blockdsl.tools import demo"
    hidden = {"CUDA_VISIBLE_DEVICES": "", "STAND_IN_GPUS": target}
    assert f"{kind} ({target})" in python("-c", f"{script}; demo.main(size=128)", **hidden)
