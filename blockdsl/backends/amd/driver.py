"""Loads code objects and launches them, through AMD's `rocm-bindings-hip`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from blockdsl.backends.base import Argument, Device, Grid
from blockdsl.backends.gpu_driver import Calls, Driver, check_grid

if TYPE_CHECKING:
    from blockdsl.backends.amd.binary import AmdgpuBinary

MOST_THREADS_ON_AN_AXIS = 2**32 - 1


class HipDriver(Driver):
    kind = "hip"
    calls = Calls(
        initialize="hipInit",
        count_devices="hipGetDeviceCount",
        get_current="hipGetDevice",
        set_current="hipSetDevice",
        launch="hipModuleLaunchKernel",
        synchronize="hipDeviceSynchronize",
        wait_for_stream="hipStreamSynchronize",
        capture_status="hipStreamIsCapturing",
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

    def _import_binding(self) -> Any:
        from rocm.bindings import hip

        return hip

    def _open(self, ordinal: int) -> int:
        return ordinal

    def _find_target(self, device: Device) -> str:
        name: str = self.call("hipGetDeviceProperties", device.ordinal).gcnArchName
        return name.partition(":")[0]  # as in gfx942:sramecc+:xnack-

    def _load(self, binary: AmdgpuBinary) -> Any:
        image = binary.hsaco()
        self._images.append(image)  # HIP does not promise to copy it
        module = self.call("hipModuleLoadData", image)
        return self.call("hipModuleGetFunction", module, binary.entry.encode())

    def launch(
        self, binary: AmdgpuBinary, grid: Grid, args: Sequence[Argument], device: Device
    ) -> None:
        most = MOST_THREADS_ON_AN_AXIS
        check_grid(binary, grid, (most // binary.threads, most, most))
        handle, parameters = self.function(binary, binary.llir, device)
        placed = parameters.place(parameters.pack(args), b"")
        self.enqueue(binary, handle, grid, args, placed, device)


DRIVER = HipDriver()
