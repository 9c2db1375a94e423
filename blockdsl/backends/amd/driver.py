"""Loads code objects and launches them, through AMD's `rocm-bindings-hip`."""

from __future__ import annotations

import ctypes
import importlib.machinery
import os
import re
from pathlib import Path
from typing import Any

from blockdsl.backends.base import Device, Grid
from blockdsl.backends.device.binary import GpuBinary
from blockdsl.backends.device.driver import Calls, Driver
from blockdsl.forks import cached_property

MOST_THREADS_ON_AN_AXIS = 2**32 - 1
_PROPERTIES = {
    "max_shared_mem": "sharedMemPerBlock",
    "max_num_regs": "regsPerBlock",
    "multiprocessor_count": "multiProcessorCount",
    "warpSize": "warpSize",
    "sm_clock_rate": "clockRate",
    "mem_clock_rate": "memoryClockRate",
    "mem_bus_width": "memoryBusWidth",
    "arch": "gcnArchName",
    "max_threads_per_sm": "maxThreadsPerMultiProcessor",
    "cooperativeLaunch": "cooperativeLaunch",
}


def _runtime_in_use() -> str | None:
    """Return the path of the HIP runtime that is loaded, or else of the one that PyTorch ships.

    A stream's handle means nothing to a second runtime in the same process.
    """
    maps = Path("/proc/self/maps")
    listing = maps.read_text(errors="surrogateescape") if maps.exists() else ""
    loaded = re.findall(r" (/.*/libamdhip64\.so[.\d]*)(?: \(deleted\))?$", listing, re.MULTILINE)
    if loaded:
        return str(max(loaded, key=lambda path: "/torch/lib/" in path))
    torch = importlib.machinery.PathFinder.find_spec("torch")  # it may be imported later
    shipped = (
        Path(torch.origin).with_name("lib") / "libamdhip64.so" if torch and torch.origin else None
    )
    return str(shipped) if shipped and shipped.exists() else None


class HipDriver(Driver):
    kind = "hip"
    calls = Calls(
        initialize="hipInit",
        count_devices="hipGetDeviceCount",
        get_current="hipGetDevice",
        set_current="hipSetDevice",
        enable_peer="hipDeviceEnablePeerAccess",
        launch="hipModuleLaunchKernel",
        launch_cooperative="hipModuleLaunchCooperativeKernel",
        synchronize="hipDeviceSynchronize",
        wait_for_stream="hipStreamSynchronize",
        create_stream="hipStreamCreateWithFlags",
        destroy_stream="hipStreamDestroy",
        wait_for_event="hipStreamWaitEvent",
        capture_status="hipStreamIsCapturing",
        begin_capture="hipStreamBeginCapture",
        end_capture="hipStreamEndCapture",
        instantiate_graph="hipGraphInstantiateWithFlags",
        launch_graph="hipGraphLaunch",
        destroy_graph="hipGraphDestroy",
        destroy_instance="hipGraphExecDestroy",
        allocate="hipMalloc",
        free="hipFree",
        upload="hipMemcpyHtoD",
        download="hipMemcpyDtoH",
        copy="hipMemcpyDtoDAsync",
        fill="hipMemsetD8Async",
        create_event="hipEventCreateWithFlags",
        record_event="hipEventRecord",
        elapsed_time="hipEventElapsedTime",
        destroy_event="hipEventDestroy",
    )
    missing_advice = (
        "An AMD GPU needs ROCm and blockdsl's `amd` extra. Without one, use the back end "
        "`sim:gfx942` (or any `sim:<target>`) to run the same code in the simulator, or `cpu` to "
        "run the kernel natively."
    )

    def __init__(self) -> None:
        super().__init__()
        self._images: list[bytes] = []

    @cached_property
    def _library(self) -> bytes:
        from rocm.bindings.util import paths

        return os.fsencode(_runtime_in_use() or paths.get_library_path("amdhip64"))

    def _import_binding(self) -> Any:
        """Bind to `_library`. The binding has no option for that, but asks `get_library_path`."""
        from unittest import mock

        from rocm.bindings import hip
        from rocm.bindings.util import paths

        with mock.patch.object(paths, "get_library_path", return_value=self._library):
            api: Any = hip
            api.hipInit(0)
        return api

    def _status(self, code: int) -> Any:
        return self.api.hipError_t(code)

    def _capture_mode(self) -> Any:
        return self.api.hipStreamCaptureMode.hipStreamCaptureModeThreadLocal

    def entry_point(self, name: str) -> int:
        function = getattr(ctypes.CDLL(os.fsdecode(self._library)), name)
        return ctypes.cast(function, ctypes.c_void_p).value or 0

    def largest_grid(self, binary: GpuBinary) -> Grid:
        most = MOST_THREADS_ON_AN_AXIS
        return most // binary.threads, most, most

    def properties(self, device: Device) -> dict[str, Any]:
        found = self.call("hipGetDeviceProperties", device.ordinal)
        return {
            key: getattr(found, field) for key, field in {"name": "name", **_PROPERTIES}.items()
        }

    def _device_pointer(self, address: int) -> int | None:
        mapped = ctypes.c_uint64()
        which = self.api.hipPointer_attribute.HIP_POINTER_ATTRIBUTE_DEVICE_POINTER
        (status,) = self.api.hipPointerGetAttribute(ctypes.addressof(mapped), which, address)
        return None if status else mapped.value or None

    def allocation(self, address: int, device: Device) -> tuple[int, int]:
        low, size = self.call_on(device, "hipMemGetAddressRange", address)
        return int(low), int(low) + size

    def _open(self, ordinal: int) -> int:
        return ordinal

    def arch(self, device: Device) -> str:
        name: str = self.call("hipGetDeviceProperties", device.ordinal).gcnArchName
        return name.partition(":")[0]  # as in gfx942:sramecc+:xnack-

    def _load(self, binary: GpuBinary) -> Any:
        image = binary.image()
        self._images.append(image)  # HIP does not promise to copy it
        module = self.call("hipModuleLoadData", image)
        return self.call("hipModuleGetFunction", module, binary.entry.encode())


DRIVER = HipDriver()
