"""A `libamdhip64.so` that runs kernels in the simulator, for the real `rocm.bindings` to drive.

    pytest -p tests.peers.launch.stand_in_hip --backend hip tests/language

The simulator reads LLVM IR, not machine code. So the sizes of a kernel's parameters are taken from
the code object that is loaded, as a real loader takes them, and the IR from the binary behind it.
"""

import ctypes
import os
import re
import struct
from ctypes import POINTER, c_int, c_uint, c_uint64, c_void_p

from blockdsl import sim
from blockdsl.backends.amd.driver import DRIVER
from tests.peers.launch import library
from tests.peers.launch.gpus import INVALID_VALUE, MULTIPROCESSORS, Function, Gpus, Out
from tests.peers.launch.library import Refused

INVALID_IMAGE, NO_BINARY_FOR_GPU = 200, 209
# Of gcnArchName and multiProcessorCount in hipDeviceProp_tR0600.
ARCH_NAME_OFFSET, MULTIPROCESSORS_OFFSET = 1160, 388
POINTER_DEVICE_POINTER = 3
ET_DYN, EM_AMDGPU = 3, 224


def read_elf(address):
    """The section headers come last in what lld writes."""
    header = ctypes.string_at(address, 64)
    if header[:4] != b"\x7fELF" or struct.unpack_from("<HH", header, 16) != (ET_DYN, EM_AMDGPU):
        raise Refused(INVALID_IMAGE)
    start, size, count = struct.unpack_from("<Q10xHH", header, 40)
    return ctypes.string_at(address, start + size * count)


class Hip(Gpus):
    kind = "hip"

    def __init__(self, targets):
        super().__init__(targets)
        self.sources = {}  # LLVM IR by code object

    def current(self):
        return self.gpus[getattr(self.thread, "ordinal", 0)]

    def find_function(self, image, name):
        if f"{name}.kd\0".encode() not in image:
            return None
        # The note is MessagePack, where a number under 128 is its own byte.
        listed = re.findall(rb"\xa5\.size(.)\xab\.value_kind.(by_value|global_buffer)", image, re.S)
        sizes = [size[0] for size, _ in listed]
        shared_limit = (160 if self.gpu.target == "gfx950" else 64) << 10
        return Function(self.gpu, self.sources[image], name, sizes, shared_limit)

    def simulate(self, function, args, **shape):
        return sim.run_amdgpu(function.code, args, target=function.gpu.target, **shape)

    def hipGetDevice(self, out: POINTER(c_int)):
        out[0] = getattr(self.thread, "ordinal", 0)

    def hipSetDevice(self, ordinal: c_int):
        self.numbered(ordinal)
        self.thread.ordinal = ordinal

    def hipGetDevicePropertiesR0600(self, properties: c_void_p, ordinal: c_int):
        name = f"{self.numbered(ordinal).target}:sramecc+:xnack-\0".encode()
        ctypes.memmove(properties + ARCH_NAME_OFFSET, name, len(name))
        c_int.from_address(properties + MULTIPROCESSORS_OFFSET).value = MULTIPROCESSORS

    def hipDeviceEnablePeerAccess(self, ordinal: c_int, flags: c_uint):
        self.enable_peer(self.numbered(ordinal))

    def hipPointerGetAttribute(self, out: Out, which: c_int, address: c_uint64):
        if which != POINTER_DEVICE_POINTER:
            raise Refused(INVALID_VALUE)
        out[0] = self.device_pointer(address)

    def hipModuleLoadData(self, out: Out, address: c_void_p):
        image = read_elf(address)
        if f"amdgcn-amd-amdhsa--{self.gpu.target}".encode() not in image:
            raise Refused(NO_BINARY_FOR_GPU)
        out[0] = self.handle(image)


def install(hip):
    methods = {
        "hipInit": hip.initialize,
        "hipGetDeviceCount": hip.count_devices,
        "hipMalloc": hip.allocate,
        "hipFree": hip.free,
        "hipMemcpyHtoD": hip.upload,
        "hipMemcpyDtoH": hip.download,
        "hipMemcpyDtoDAsync": hip.copy,
        "hipMemsetD8Async": hip.fill,
        "hipStreamSynchronize": hip.wait_for_stream,
        "hipStreamIsCapturing": hip.capture_status,
        "hipDeviceSynchronize": hip.synchronize,
        "hipEventCreateWithFlags": hip.create_event,
        "hipEventRecord": hip.record_event,
        "hipEventElapsedTime": hip.elapsed_time,
        "hipEventDestroy": hip.destroy,
        "hipStreamCreateWithFlags": hip.create_stream,
        "hipStreamDestroy": hip.destroy,
        "hipStreamWaitEvent": hip.wait_for_event,
        "hipStreamBeginCapture": hip.begin_capture,
        "hipStreamEndCapture": hip.end_capture,
        "hipGraphInstantiateWithFlags": hip.instantiate_graph,
        "hipGraphLaunch": hip.launch_graph,
        "hipGraphDestroy": hip.destroy,
        "hipGraphExecDestroy": hip.destroy,
        "hipMemGetAddressRange": hip.address_range,
        "hipModuleLaunchCooperativeKernel": hip.launch_cooperative,
        "hipModuleGetFunction": hip.get_function,
        "hipModuleLaunchKernel": hip.launch,
        **{name: getattr(hip, name) for name in vars(Hip) if name.startswith("hip")},
    }
    library.load("libamdhip64.so", {name: hip.exported(name, m) for name, m in methods.items()})
    load = DRIVER._load

    def note_source_and_load(binary):
        hip.sources[binary.image()] = binary.llir
        return load(binary)

    DRIVER._load = note_source_and_load
    return hip


MACHINE = install(Hip(os.environ.get("STAND_IN_GPUS", "gfx942,gfx1100").split(",")))
