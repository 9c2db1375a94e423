"""Gives PyTorch a `cuda` device whose tensors are host memory, which the stand-in GPU can reach.

To blockdsl every tensor is then on that GPU, so a launch takes the path of a real CUDA tensor.
PyTorch's own operations run at once, so the stand-in runs its work at once too.
"""

import functools
import time
from pathlib import Path

import torch

from blockdsl import sim
from blockdsl.backends.base import Device
from blockdsl.runtime import pytorch, timing

FACTORIES = "arange empty full ones rand randint randn randperm tensor zeros"


def _on_the_host(function):
    def place(value):
        return "cpu" if isinstance(value, str | torch.device) and "cuda" in str(value) else value

    @functools.wraps(function)
    def call(*args, **keywords):
        return function(*map(place, args), **{name: place(x) for name, x in keywords.items()})

    return call


def host_pointer(address):
    """Return `address` with the bounds of the writable memory around it, or None."""
    spans = []
    for line in Path("/proc/self/maps").read_text().splitlines():
        bounds, access = line.split()[:2]
        low, high = (int(bound, 16) for bound in bounds.split("-"))
        if access.startswith("rw"):
            spans += [(spans.pop()[0] if spans and spans[-1][1] == low else low, high)]
    around = (sim.Pointer(address, low, high) for low, high in spans if low <= address < high)
    return next(around, None)


def install(machine):
    for owner, name in [*((torch, name) for name in FACTORIES.split()), (torch.Tensor, "to")]:
        setattr(owner, name, _on_the_host(getattr(owner, name)))
    torch.Tensor.cuda = torch.Tensor.clone
    torch.cuda.is_available = torch.cuda.is_initialized = lambda: True
    torch.cuda.current_device = lambda: 0
    torch.cuda.get_device_name = lambda device=None: "A stand-in GPU, whose times mean nothing"
    torch.cuda.synchronize = lambda device=None: None
    torch._C._cuda_getCurrentRawStream = lambda ordinal: 0
    pytorch.torch_device = lambda device: Device("cuda")
    timing.FLUSH_BYTES = 256

    (gpu,), queue, own_pointer = machine.gpus, machine.queue, machine.gpus[0].pointer

    def run_at_once(stream, work):
        gpu.clock = time.perf_counter() * 1e3  # so that PyTorch's operations take time too
        queue(stream, work)
        machine.drain(gpu, stream or 0)

    machine.queue = run_at_once
    gpu.pointer = gpu.reach = lambda address: own_pointer(address) or host_pointer(address)
