"""The steps of `make gpu-check` fail when they should. `make gpu-rehearsal` shows them passing."""

import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
TESTS = """
import os, threading
import numpy as np, pytest
import blockdsl, blockdsl.language as bl

@blockdsl.kernel
def poke(x, at):
    bl.store(x + at, 1)

def test_a_sticky_fault(backend):
    poke[1](np.zeros(4), 1 << 20)

def test_a_hang(backend):
    threading.Event().wait()

def test_a_planted_fault(backend):
    with pytest.raises(blockdsl.KernelFault, match="out of bounds"):
        poke[1](np.zeros(4), 4)

@pytest.mark.parametrize("at", range(4))
def test_right(backend, at):
    x = np.zeros(4)
    poke[1](x, at)
    assert x[at] == 1

def test_not_for_a_gpu():
    assert False
"""
RUN_TESTS = """
import sys
import tests.peers.launch.stand_in_cuda
from tests.gpu_check import kernel_tests
kernel_tests.TEST_SECONDS = 10
kernel_tests.main("cuda", "-p", "tests.conftest", sys.argv[1])
"""
SPOILT_WORKLOADS = """
import dataclasses, sys
from blockdsl.backends.nvidia.driver import DRIVER
from benchmarks.workloads import cases
from tests.gpu_check import rehearsal

add, transpose = cases.GPU_SMALL["add"], cases.GPU_SMALL["transpose"]
cases.GPU_SMALL["add"] = lambda: dataclasses.replace(add(), grid=(1,))
cases.GPU_SMALL["transpose"] = lambda: dataclasses.replace(transpose(), grid=(1, 70000))
DRIVER._encode = lambda tensor: None  # as when the driver refuses a tensor map
rehearsal.main()
"""


def python(*args):
    done = subprocess.run([sys.executable, *args], cwd=ROOT, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    return done


def test_a_kernel_test_that_faults_or_hangs_fails_alone(tmp_path):
    (tmp_path / "test_planted.py").write_text(TESTS)
    done = python("-c", RUN_TESTS, tmp_path / "test_planted.py")
    assert done.returncode == 1 and done.stdout.endswith("4 passed, 2 failed, 1 skipped\n")


def test_a_workload_that_is_wrong_or_misses_its_tuned_path_fails_alone(tmp_path):
    names, log = ["add", "transpose", "matmul", "softmax"], tmp_path / "timings.jsonl"
    done = python("-c", SPOILT_WORKLOADS, "benchmarks", "gpu", "--small", "--log", log, *names)
    add, transpose, matmul, softmax = map(json.loads, log.read_text().splitlines())
    assert done.returncode == 1 and "These failed: add; transpose; matmul." in done.stderr
    assert "the result is wrong" in add["message"] and "too large" in transpose["message"]
    assert matmul["message"] == "it ran without TMA" and "cp.async" in matmul["uses"]
    assert softmax["status"] == "passed"
    assert list(softmax["seconds"]) == ["blockdsl", "Triton", "PyTorch"]
