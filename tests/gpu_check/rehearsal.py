"""Runs a module as `python -m` does, with the stand-in CUDA driver as its one GPU, an H100.

    python -m tests.gpu_check.rehearsal benchmarks gpu --small

PyTorch and Triton cannot use that driver, so for the benchmarks they get stand-ins of their own.
"""

import operator
import os
import runpy
import sys


def main():
    os.environ["STAND_IN_GPUS"] = "sm_90a"
    from tests.peers.launch.stand_in_cuda import MACHINE

    sys.argv = sys.argv[1:]
    if sys.argv[0] == "benchmarks":
        from benchmarks import overhead
        from tests.gpu_check import stand_in_torch, stand_in_triton

        stand_in_torch.install(MACHINE)
        stand_in_triton.install()
        overhead.in_new_process = operator.call  # a new one would have no stand-ins
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
