"""From PTX to a cubin and its register report, through nvJitLink. It needs no GPU or driver."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from blockdsl.backends.nvidia.chips import CHIPS
from blockdsl.errors import CompilationError, DeviceError


class Assembled(NamedTuple):
    cubin: bytes
    registers: int  # of each thread
    spill_bytes: int  # of stores to local memory, in each thread


def library() -> Any:
    """Return the binding of nvJitLink."""
    try:
        from cuda.bindings import nvjitlink

        nvjitlink.version()  # the library is loaded at the first call
    except (ImportError, RuntimeError) as error:
        raise DeviceError(
            "making a cubin needs NVIDIA's nvJitLink, which was not found. Install blockdsl's "
            "`cubin` extra, or `pip install nvidia-nvjitlink`. PTX, the simulator and launches on "
            "a GPU work without it."
        ) from error
    return nvjitlink


def assemble(ptx: str, target: str) -> Assembled:
    """Assemble PTX that has one kernel for `target`, such as "sm_90a"."""
    if target not in CHIPS:  # nvJitLink ends the process on a name that it does not know
        raise ValueError(f"{target!r} is not one of the NVIDIA targets: {', '.join(CHIPS)}")
    nvjitlink = library()

    def fetch(size: Callable[[int], int], read: Callable[[int, bytearray], None]) -> bytes:
        buffer = bytearray(size(linker))
        read(linker, buffer)
        return bytes(buffer)

    try:
        linker = nvjitlink.create(2, [f"-arch={target}", "-verbose"])
    except nvjitlink.nvJitLinkError as error:
        raise DeviceError(f"nvJitLink cannot assemble for {target!r}: {error}") from None
    try:
        text = ptx.encode()
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, text, len(text), "kernel")
        nvjitlink.complete(linker)
        report = fetch(nvjitlink.get_info_log_size, nvjitlink.get_info_log)
        cubin = fetch(nvjitlink.get_linked_cubin_size, nvjitlink.get_linked_cubin)
    except nvjitlink.nvJitLinkError:
        log = fetch(nvjitlink.get_error_log_size, nvjitlink.get_error_log).rstrip(b"\0\n")
        cause = f"nvJitLink refused the PTX for {target}"
        raise CompilationError(cause, log.decode(errors="replace")) from None
    finally:
        nvjitlink.destroy(linker)
    registers = re.findall(rb"Used (\d+) registers", report)
    spills = re.findall(rb"(\d+) bytes spill stores", report)
    return Assembled(cubin, max(map(int, registers)), sum(map(int, spills)))
