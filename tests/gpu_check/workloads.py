"""Runs and checks the small workloads on a GPU, as the program for compute-sanitizer to watch.

Each array is an allocation of exactly its size, so that an access just past it is found.
"""

import sys

import numpy as np

from benchmarks.workloads import cases
from blockdsl.backends.base import Device
from blockdsl.backends.device.array import DeviceArray
from blockdsl.backends.target import gpu_driver


def run(case, device):
    def place(array):
        in_memory_order = array.ravel("K").reshape(array.shape)
        return DeviceArray.from_host(gpu_driver(device), in_memory_order, device)

    args = [place(arg) if isinstance(arg, np.ndarray) else arg for arg in case.args]
    case.kernel[case.grid](*args, **case.meta)
    case.out[...] = next(new for new, old in zip(args, case.args) if old is case.out).to_host()
    case.check()


def main(kind):
    tuned = {f"{name} with the GPU's blocks": make for name, make in cases.GPU_SMALL.items()}
    wrong = []
    for name, make in (tuned | cases.SMALL).items():
        print(name, flush=True)
        try:
            run(make(), Device(kind))
        except AssertionError as error:
            print(error)
            wrong.append(name)
    if wrong:
        sys.exit(f"These are wrong: {', '.join(wrong)}.")


if __name__ == "__main__":
    main(sys.argv[1])
