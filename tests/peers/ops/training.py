"""Trains a small model made of the ops. Under `torchrun`, the processes share out the batch."""

import os
import sys

import torch
from torch import distributed, nn

from blockdsl import ops

WIDTH, CLASSES, STEPS = 16, 5, 3


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        shapes = {"patch": (WIDTH, 2, 2, 3), "qkv": (WIDTH, 3 * WIDTH), "head": (WIDTH, CLASSES)}
        for name, shape in (shapes | {"gain": (WIDTH,), "bias": (WIDTH,)}).items():
            self.register_parameter(name, nn.Parameter(torch.randn(shape) * 0.3))

    def forward(self, images, labels):
        x = ops.conv2d(images, self.patch, stride=2, bias=self.bias, activation="gelu")
        x = ops.layer_norm(x.flatten(1, 2), self.gain)
        heads = ops.gemm(x, self.qkv).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + ops.attention(*heads, causal=True).transpose(1, 2).flatten(2)
        return ops.cross_entropy(ops.gemm(x.mean(1), self.head), labels)


def train(rank=0, processes=1):
    """Train the model, and return its weights before and after."""
    torch.manual_seed(0)
    model, images, labels = Model(), torch.randn(8, 6, 6, 3), torch.randint(CLASSES, (8,))
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    wrapped = nn.parallel.DistributedDataParallel(model) if processes > 1 else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(STEPS):
        optimizer.zero_grad()
        wrapped(images[rank::processes], labels[rank::processes]).backward()
        optimizer.step()
    return before, model.state_dict()


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    _, weights = train(rank, distributed.get_world_size())
    torch.save(weights, os.path.join(sys.argv[1], f"{rank}.pt"))
    distributed.destroy_process_group()
