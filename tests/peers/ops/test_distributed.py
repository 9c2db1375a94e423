"""Scale-out is PyTorch's: two processes under DDP, on one cold cache, match one process."""

import os
import socket
import subprocess
import sys

import torch

from tests.peers.ops import training


def test_two_processes_train_as_one_does(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    environment = os.environ | {
        "BLOCKDSL_CACHE_DIR": str(tmp_path / "cache"),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    del environment["BLOCKDSL_VERIFY"]  # it bypasses the cache
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    command = [*torchrun, *loopback, training.__file__, tmp_path]
    subprocess.run(command, env=environment, check=True, timeout=600)

    before, after = training.train()
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), after)
    assert all((after[name] - before[name]).abs().max() > 1e-3 for name in before)
    assert list(tmp_path.glob("cache/*/*.entry"))
