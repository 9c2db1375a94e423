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


def test_the_hip_runtime_that_is_loaded_is_used_and_not_the_systems(tmp_path):
    (tmp_path / "lib").mkdir()
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "lib/libamdhip64.so"]
    subprocess.run(command, input="int hipInit(int flags) { return 100; }", text=True, check=True)
    loaded = tmp_path / "loaded"
    loaded.mkdir()
    command[-1] = loaded / "libamdhip64.so"
    text = "int hipInit(int f) { return 0; } int hipGetDeviceCount(int *n) { *n = 7; return 0; }"
    subprocess.run(command, input=text, text=True, check=True)
    script = f"""
import ctypes
ctypes.CDLL({str(command[-1])!r})
from blockdsl.backends.amd.driver import DRIVER
print(DRIVER.device_count())"""
    assert python("-c", script, ROCM_PATH=str(tmp_path)) == "7\n"


def test_timing_needs_no_call_that_is_newer_than_the_oldest_driver():
    script = "import tests.peers.launch.stand_in_cuda; from blockdsl.tools import demo"
    oldest = {"CUDA_VISIBLE_DEVICES": "", "STAND_IN_VERSION": "12040"}
    assert "cuda (sm_80)" in python("-c", f"{script}; demo.main(size=128)", **oldest)
