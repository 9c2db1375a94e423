"""The buffer of `device_print` and `device_assert` travels through the real HIP binding."""

import subprocess
import sys
from pathlib import Path

SCRIPT = """
import numpy as np
import blockdsl
import tests.peers.launch.stand_in_hip
from tests.backends.amd.test_reports import guarded, show

with blockdsl.use_backend("hip"):
    show[1](np.float32([6, 1]), 2)
    try:
        guarded[2](np.repeat(np.int32([0, -1]), 256), np.zeros(1, "i4"), debug=True)
    except blockdsl.KernelFault as fault:
        print(fault.cause)
"""


def test_lines_and_assertions_reach_the_host():
    # In a process of its own: the binding keeps the first library that it finds.
    command = [sys.executable, "-X", "utf8", "-c", SCRIPT]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[3], encoding="utf-8")
    assert output.splitlines() == [
        'pid (0, 0, 0) idx (0) é "%s"\\ 6.000000 1 1.500000',
        'pid (0, 0, 0) idx (1) é "%s"\\ 1.000000 0 0.250000',
        "pid (0, 0, 0) bits 0xffffffffffffffff",
        'assertion failed in program (1, 0, 0): "négative", !',
    ]
