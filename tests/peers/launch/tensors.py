"""Real PyTorch tensors as those of a stand-in GPU, whose memory is the host's anyway."""

import contextlib
import functools
import operator
from unittest import mock

import torch

from blockdsl import sim
from blockdsl.backends.base import Device
from blockdsl.private_apis.pytorch import STREAM_GETTER
from blockdsl.runtime import pytorch


@contextlib.contextmanager
def tensors_on(machine, ordinal, get_stream=operator.index):
    """Inside, every tensor counts as that GPU's. It gives what makes one from an array."""
    allocations, made = machine.gpus[ordinal].allocations, []

    def on_gpu(make, *args, **kwargs):
        made.append(make(*args, **kwargs))
        low = made[-1].data_ptr()
        allocations[low] = sim.Pointer(low, low, low + made[-1].nbytes)
        return made[-1]

    with (
        mock.patch.object(pytorch, "torch_device", lambda _: Device(machine.kind, ordinal)),
        mock.patch.object(torch._C, STREAM_GETTER, get_stream, create=True),
        mock.patch.object(torch, "empty", functools.partial(on_gpu, torch.empty)),
        mock.patch.dict(allocations),
    ):
        yield functools.partial(on_gpu, torch.tensor)
