"""Loads PTX and launches it, through `cuda.bindings`, in each device's primary context."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from blockdsl.backends.base import Argument, Device, Grid
from blockdsl.backends.gpu_driver import Calls, Driver, check_grid
from blockdsl.backends.nvidia.chips import CHIPS
from blockdsl.backends.nvidia.tensor_maps import L2_PROMOTION, Tensor
from blockdsl.backends.parameters import OPAQUE_BYTES
from blockdsl.errors import DeviceError

if TYPE_CHECKING:
    from blockdsl.backends.nvidia.binary import PtxBinary

LARGEST_GRID = (2**31 - 1, 65535, 65535)
ENCODINGS_KEPT = 4096
CUDA_12 = 12000  # the release whose signature of a function is wanted
# A driver may set this bit in the map of a smaller allocation, and the chip then reads past its
# end. Clearing it is NVIDIA's remedy.
LARGE_TENSOR_BIT, LARGE_TENSOR_BYTES = 1 << 85, 128 << 10


class CudaDriver(Driver):
    kind = "cuda"
    calls = Calls(
        initialize="cuInit",
        count_devices="cuDeviceGetCount",
        get_current="cuCtxGetCurrent",
        set_current="cuCtxSetCurrent",
        launch="cuLaunchKernel",
        synchronize="cuCtxSynchronize",
        wait_for_stream="cuStreamSynchronize",
        capture_status="cuStreamIsCapturing",
        allocate="cuMemAlloc",
        free="cuMemFree",
        upload="cuMemcpyHtoD",
        download="cuMemcpyDtoH",
        copy="cuMemcpyDtoDAsync",
        fill="cuMemsetD8Async",
        create_event="cuEventCreate",
        record_event="cuEventRecord",
        elapsed_time="cuEventElapsedTime",
        destroy_event="cuEventDestroy",
    )
    missing_advice = (
        "Without an NVIDIA GPU, use the back end `sim:sm_80` (or any `sim:<target>`) to run the "
        "same PTX in the simulator, or `cpu` to run the kernel natively."
    )

    def __init__(self) -> None:
        super().__init__()
        self._encodings: dict[tuple[Tensor, ...], bytes] = {}

    def _import_binding(self) -> Any:
        from cuda.bindings import driver

        return driver

    def _open(self, ordinal: int) -> int:
        return int(self.call("cuDevicePrimaryCtxRetain", self.call("cuDeviceGet", ordinal)))

    def attribute(self, name: str, device: Device) -> int:
        """A `CU_DEVICE_ATTRIBUTE_<name>`."""
        which = getattr(self.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        handle = self.call("cuDeviceGet", device.ordinal)
        return int(self.call("cuDeviceGetAttribute", which, handle))

    def _find_target(self, device: Device) -> str:
        """The newest whose code the device runs."""
        major = self.attribute("COMPUTE_CAPABILITY_MAJOR", device)
        minor = self.attribute("COMPUTE_CAPABILITY_MINOR", device)
        usable = [chip for chip in CHIPS.values() if chip.runs_on(10 * major + minor)]
        if not usable:
            raise DeviceError(
                f"{device} has compute capability {major}.{minor}, and blockdsl needs 7.5 or "
                "later. Use the back end `cpu`."
            )
        return max(usable, key=lambda chip: chip.capability).name

    def _load(self, binary: PtxBinary) -> Any:
        # A capture in any thread forbids calls that may allocate, unless this thread is relaxed.
        relaxed = self.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        mode = self.call("cuThreadExchangeStreamCaptureMode", relaxed)
        try:
            module = self._load_module(binary)
            function = self.call("cuModuleGetFunction", module, binary.entry.encode())
            if binary.shared_bytes:  # past about 48 KiB a kernel must ask; below that it may
                attributes = self.api.CUfunction_attribute
                limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                self.call("cuFuncSetAttribute", function, limit, binary.shared_bytes)
            return function
        finally:
            self.call("cuThreadExchangeStreamCaptureMode", mode)

    def _load_module(self, binary: PtxBinary) -> Any:
        log, option = bytearray(8192), self.api.CUjit_option
        options = [option.CU_JIT_ERROR_LOG_BUFFER, option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        image = binary.ptx.encode() + b"\0"
        status, module = self.api.cuModuleLoadDataEx(image, 2, options, [log, len(log)])
        if not status:
            return module
        error = self.error(f"loading `{binary.name}`", status)
        if complaint := log.partition(b"\0")[0].decode(errors="replace"):
            error.add_note(complaint)
        raise error

    def launch(
        self,
        binary: PtxBinary,
        grid: Grid,
        args: Sequence[Argument],
        device: Device,
        tensors: tuple[Tensor, ...] = (),
    ) -> None:
        check_grid(binary, grid, LARGEST_GRID)
        handle, parameters = self.function(binary, binary.ptx, device)
        if (maps := self._encodings.get(tensors)) is None:
            maps = b"".join(self._run_on(device, self._encode, tensor) for tensor in tensors)
            if len(self._encodings) >= ENCODINGS_KEPT:
                self._encodings.clear()
            self._encodings[tensors] = maps
        placed = parameters.place(parameters.pack(args), maps)
        self.enqueue(binary, handle, grid, args, placed, device)

    @functools.cached_property
    def _encode_tiled(self) -> Callable[..., int]:
        """The binding's own call gives the driver a map that lacks the 64-byte alignment."""
        address, _ = self.call("cuGetProcAddress", b"cuTensorMapEncodeTiled", CUDA_12, 0)
        pointer, enum = ctypes.c_void_p, ctypes.c_int
        signature = ctypes.CFUNCTYPE(
            enum, pointer, enum, ctypes.c_uint, *[pointer] * 5, *[enum] * 4
        )
        return signature(int(address))

    def _encode(self, tensor: Tensor) -> bytes:
        api, rank = self.api, len(tensor.sizes)
        memory = ctypes.create_string_buffer(2 * OPAQUE_BYTES)
        encoded = ctypes.addressof(memory) + -ctypes.addressof(memory) % OPAQUE_BYTES
        status = self._encode_tiled(
            encoded,
            getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * tensor.itemsize}"),
            rank,
            tensor.address,
            (ctypes.c_uint64 * rank)(*tensor.sizes),
            (ctypes.c_uint64 * rank)(*tensor.strides),
            (ctypes.c_uint32 * rank)(*tensor.box),
            (ctypes.c_uint32 * rank)(*[1] * rank),
            api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{tensor.swizzle}B"),
            getattr(api.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{L2_PROMOTION}B"),
            api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        if status:
            raise self.error(f"encoding {tensor}", api.CUresult(status))
        bits = int.from_bytes(ctypes.string_at(encoded, OPAQUE_BYTES), "little")
        if tensor.reach < LARGE_TENSOR_BYTES:
            bits &= ~LARGE_TENSOR_BIT
        return bits.to_bytes(OPAQUE_BYTES, "little")

    def _pointer_attribute(self, name: str, address: int) -> int:
        """These queries need no current context."""
        which = getattr(self.api.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}")
        status, value = self.api.cuPointerGetAttribute(which, address)
        if status:
            raise self.error(f"looking up the address {address:#x} in GPU memory", status)
        return int(value)

    def pointer_device(self, address: int) -> Device:
        """The device that holds `address`."""
        return Device(self.kind, self._pointer_attribute("DEVICE_ORDINAL", address))

    def allocation(self, address: int) -> tuple[int, int]:
        """The first address of the mapped memory around `address`, and the one after its last."""
        device = self.pointer_device(address)
        low, size = self.call_on(device, "cuMemGetAddressRange", address)
        return int(low), int(low) + size


DRIVER = CudaDriver()
