"""The `blockdsl` command: `info`, `selftest`, `compile`, `cache` and `demo`."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import platform
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from tabulate import tabulate

import blockdsl
from blockdsl.backends.base import Device
from blockdsl.backends.target import gpu_driver, target_names
from blockdsl.errors import DeviceError, KernelError
from blockdsl.runtime import cache, routes
from blockdsl.tools import ahead_of_time, demo, selftest


def _or_reason(find: Callable[[], str]) -> str:
    try:
        return find()
    except DeviceError as error:
        return f"none: {error}".partition("\n")[0]


def _gpus(kind: str) -> str:
    driver = gpu_driver(Device(kind))
    devices = (Device(kind, ordinal) for ordinal in range(driver.device_count()))
    return ", ".join(f"{device} ({routes.device_target(device).name})" for device in devices)


def info() -> None:
    from blockdsl.backends.amd import link
    from blockdsl.backends.cpu.target import host
    from blockdsl.backends.nvidia import cubin

    machine = host().machine
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("numpy", "llvmlite"))
    rows = {
        "blockdsl": blockdsl.__version__,
        "Python": ", ".join((platform.python_version(), *versions)),
        "CPU": f"{machine.cpu} ({machine.triple})",
        "NVIDIA GPUs": _or_reason(lambda: _gpus("cuda")),
        "AMD GPUs": _or_reason(lambda: _gpus("hip")),
        "host arrays run on": routes.host_backend(),
        "targets": " ".join(target_names()),
        "cubin assembler": _or_reason(lambda: "nvJitLink {}.{}".format(*cubin.library().version())),
        "hsaco linker": _or_reason(link.find_linker),
        "cache": str(cache.directory()),
    }
    print(tabulate(rows.items(), tablefmt="plain", disable_numparse=True, maxcolwidths=[None, 78]))


def manage_cache(action: str) -> None:
    files = cache.entries()
    megabytes = sum(file.stat().st_size for file in files) / 2**20
    if action == "clear":
        for file in files:
            file.unlink(missing_ok=True)
    verb = "removed" if action == "clear" else "holds"
    print(f"{cache.directory()}: {verb} {len(files)} entries, {megabytes:.1f} MiB")


def _seconds(text: str) -> float:
    if not 0 < float(text) <= 86400:
        raise argparse.ArgumentTypeError(f"{text} is not a time above 0 s and within a day")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("blockdsl", description=blockdsl.__doc__)
    parser.add_argument("--version", action="version", version=blockdsl.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[..., None], summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        added.set_defaults(run=run)
        return added

    command("info", info, "show the devices, the targets and the tools that were found")
    command("demo", demo.main, "run, check and time three kernels on the best device")
    test = command("selftest", selftest.main, "run each feature on a device, and check its results")
    test.add_argument(
        "--backend",
        choices=[name for name in routes.backend_names() if name != "interpreter"],
        metavar="B",
        help="cpu, cuda, hip or sim:<target> (default: the best device present)",
    )
    test.add_argument("--json", dest="report", type=Path, metavar="FILE", help="save the results")
    test.add_argument(
        "--feature",
        dest="names",
        action="append",
        default=[],
        metavar="NAME",
        help="test only this line of the table; repeatable",
    )
    test.add_argument("--quick", action="store_true", help="few programs, and no repeats")
    test.add_argument(
        "--timeout",
        type=_seconds,
        default=30,
        metavar="S",
        help="the seconds after which a check counts as hung (default: 30)",
    )
    caching = command("cache", manage_cache, "show or clear the cache of compiled code")
    caching.add_argument("action", choices=("show", "clear"), nargs="?", default="show")
    build = command("compile", ahead_of_time.compile_file, "compile a kernel in a file")
    build.add_argument("file", type=Path, help="a Python file; it is imported")
    build.add_argument("name", metavar="kernel", help="the kernel's name in that file")
    build.add_argument("--signature", required=True, help=ahead_of_time.SIGNATURE_HELP)
    build.add_argument("--target", required=True, choices=target_names(), metavar="TARGET")
    build.add_argument("--emit", help="ptx, cubin, llir, amdgcn, hsaco, ... (default: ptx or llir)")
    build.add_argument("--num-warps", type=int)
    build.add_argument("--num-stages", type=int)
    build.add_argument(
        "-o", "--output", type=Path, help="also writes OUTPUT.json: how to launch it"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    options = vars(_parser().parse_args(argv))
    try:
        options.pop("run")(**options)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # the reader has seen enough
    except (KernelError, DeviceError, OSError, TypeError, ValueError) as error:
        raise SystemExit(f"blockdsl: {error}") from None


if __name__ == "__main__":
    main()
