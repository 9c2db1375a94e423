"""Simulated GPUs as a driver presents them, as strict as the vendors' documentation allows.

Queued work runs only when something waits for it, streams do not wait for each other, a fault is
reported late and then by every call, fresh memory holds junk, and a kernel can reach only the
memory of its own device, of the peers that it has enabled, and pinned host memory.
The methods are the calls that CUDA and HIP have in common.
"""

import collections
import ctypes
import dataclasses
import functools
import itertools
import math
import threading
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p

import numpy as np

from blockdsl import KernelFault, sim
from tests.peers.launch.library import Refused

INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, INVALID_DEVICE = 1, 2, 3, 101
INVALID_CONTEXT, INVALID_HANDLE, NOT_FOUND, NOT_READY = 201, 400, 500, 600
ILLEGAL_ADDRESS, OUT_OF_RESOURCES, CAPTURE_UNSUPPORTED = 700, 701, 900
PEER_UNSUPPORTED, PEER_ALREADY_ENABLED, COOPERATIVE_GRID_TOO_LARGE = 217, 704, 720
MULTIPROCESSORS, RESIDENT_PROGRAMS = 4, 8
Out = POINTER(c_uint64)


@dataclasses.dataclass(eq=False)
class Gpu:
    target: str
    allocations: dict = dataclasses.field(default_factory=dict)  # Pointer by address
    queues: dict = dataclasses.field(default_factory=lambda: collections.defaultdict(list))
    fault: KernelFault | None = None
    clock: float = 0.0  # a millisecond for each thousand instructions
    reachable: list = dataclasses.field(default_factory=list)  # `allocations` that are not its own
    capacity: float = math.inf  # bytes

    def pointer(self, address):
        """`address` with the bounds of its allocation, or None if it is not on this device."""
        return _within(self.allocations, address)

    def reach(self, address):
        """As `pointer`, for any memory that a kernel on this device can use."""
        found = (_within(each, address) for each in (self.allocations, *self.reachable))
        return next(filter(None, found), None)

    def near(self, address):
        """A pointer may lie outside every allocation, if its offsets lead back into one."""
        blocks = self.allocations.values()
        if all(abs(block.low - address) > 2**32 for block in blocks):
            return None
        return sim.Pointer(address, min(x.low for x in blocks), max(x.high for x in blocks))


def _within(allocations, address):
    for block in allocations.values():
        if block.low <= address < block.high:
            return dataclasses.replace(block, address=address)
    return None


@dataclasses.dataclass
class Event:
    stream: int = 0  # on which it was last recorded
    pending: object = None  # the queued work that completes it
    time: float | None = None


@dataclasses.dataclass
class Function:
    gpu: Gpu
    code: str
    name: str
    sizes: list  # of its parameters
    shared_limit: int


Launch = collections.namedtuple("Launch", "name gpu stream shared_bytes cooperative")


class Gpus:
    def __init__(self, targets):
        self.gpus = [Gpu(target) for target in targets]
        self.pinned = {}  # Pointer by address
        self.linked = True  # whether the GPUs can be each other's peers
        for gpu in self.gpus:
            gpu.reachable.append(self.pinned)
        self.initialized = False
        self.thread = threading.local()
        self.handles = {}
        self.calls = collections.Counter()
        self.launches = []
        self.captures = {}  # the work captured so far, by stream
        self.refuse = {}  # a status for the next call of that name to give
        self._memory = {}
        self._numbers = itertools.count(0x1000, 16)
        self._lock = threading.RLock()

    def reset(self):
        """Forget faults, queued work and what has been counted."""
        for gpu in self.gpus:
            gpu.fault, gpu.capacity = None, math.inf
            gpu.queues.clear()
        for record in self.calls, self.launches, self.captures, self.refuse:
            record.clear()

    def exported(self, name, method):
        @functools.wraps(method)
        def call(*args):
            with self._lock:
                self.calls[name] += 1
                if not self.initialized and method != self.initialize:
                    raise Refused(NOT_INITIALIZED)
                if name in self.refuse:
                    raise Refused(self.refuse.pop(name))
                method(*args)

        return call

    def handle(self, thing):
        number = next(self._numbers)
        self.handles[number] = thing
        return number

    def numbered(self, ordinal):
        if not 0 <= ordinal < len(self.gpus):
            raise Refused(INVALID_DEVICE)
        return self.gpus[ordinal]

    @property
    def gpu(self):
        if (current := self.current()) is None:
            raise Refused(INVALID_CONTEXT)
        if current.fault:
            raise Refused(ILLEGAL_ADDRESS)
        return current

    def unsafe_in_capture(self):
        if self.captures and not getattr(self.thread, "relaxed", False):
            raise Refused(CAPTURE_UNSUPPORTED)

    def queue(self, stream, work):
        waiting = self.gpu.queues[stream or 0]
        self.captures.get(stream, waiting).append(work)

    def drain(self, gpu, stream):
        try:
            while gpu.queues[stream]:
                gpu.queues[stream].pop(0)()
        except KernelFault as fault:
            print(f"the stand-in GPU faulted: {fault}")
            gpu.fault = fault
            gpu.queues.clear()
            raise Refused(ILLEGAL_ADDRESS) from None

    def span(self, address, size):
        pointer = self.gpu.pointer(address)
        if pointer is None or address + size > pointer.high:
            raise Refused(INVALID_VALUE)
        return address

    def argument(self, gpu, raw):
        """A parameter's bytes, as the simulator takes them."""
        address = int.from_bytes(raw, "little") if len(raw) == 8 else 0
        return gpu.reach(address) or gpu.near(address) or raw

    def pin(self, array):
        """Page-lock a NumPy array, which the caller keeps alive."""
        low = array.ctypes.data
        self.pinned[low] = sim.Pointer(low, low, low + array.nbytes)

    def enable_peer(self, peer):
        if not self.linked:
            raise Refused(PEER_UNSUPPORTED)
        if any(each is peer.allocations for each in self.gpu.reachable):
            raise Refused(PEER_ALREADY_ENABLED)
        self.gpu.reachable.append(peer.allocations)

    def device_pointer(self, address):
        if self.gpu.reach(address) is None:
            raise Refused(INVALID_VALUE)
        return address

    def initialize(self, flags: c_uint):
        self.initialized = True

    def count_devices(self, out: POINTER(c_int)):
        out[0] = len(self.gpus)

    def allocate(self, out: Out, size: c_size_t):
        self.unsafe_in_capture()
        if not size:
            raise Refused(INVALID_VALUE)
        if size + sum(x.high - x.low for x in self.gpu.allocations.values()) > self.gpu.capacity:
            raise Refused(OUT_OF_MEMORY)
        memory = np.full(size + 256, 0xCD, np.uint8)
        low = memory.ctypes.data + -memory.ctypes.data % 256
        self.gpu.allocations[low] = sim.Pointer(low, low, low + size)
        self._memory[low] = memory
        out[0] = low

    def free(self, address: c_uint64):
        self.synchronize()
        if self.gpu.allocations.pop(address, None) is None:
            raise Refused(INVALID_VALUE)
        del self._memory[address]

    def address_range(self, low: Out, size: Out, address: c_uint64):
        if (pointer := self.gpu.pointer(address)) is None:
            raise Refused(NOT_FOUND)
        low[0], size[0] = pointer.low, pointer.high - pointer.low

    def upload(self, target: c_uint64, source: c_void_p, size: c_size_t):
        self.unsafe_in_capture()
        data = ctypes.string_at(source, size)
        self.queue(0, functools.partial(ctypes.memmove, self.span(target, size), data, size))

    def download(self, target: c_void_p, source: c_uint64, size: c_size_t):
        self.wait_for_stream(0)
        ctypes.memmove(target, self.span(source, size), size)

    def copy(self, target: c_uint64, source: c_uint64, size: c_size_t, stream: c_void_p):
        ends = self.span(target, size), self.span(source, size)
        self.queue(stream, functools.partial(ctypes.memmove, *ends, size))

    def fill(self, target: c_uint64, byte: c_ubyte, size: c_size_t, stream: c_void_p):
        self.queue(stream, functools.partial(ctypes.memset, self.span(target, size), byte, size))

    def wait_for_stream(self, stream: c_void_p):
        self.unsafe_in_capture()
        self.drain(self.gpu, stream or 0)

    def capture_status(self, stream: c_void_p, out: POINTER(c_int)):
        out[0] = stream in self.captures

    def synchronize(self):
        self.unsafe_in_capture()
        for stream in sorted(self.gpu.queues, reverse=True):
            self.drain(self.gpu, stream)

    def create_stream(self, out: Out, flags: c_uint):
        out[0] = self.handle(self.gpu)

    def destroy(self, handle: c_uint64):
        """What is queued on a stream, or waits for an event, still runs."""
        del self.handles[handle]

    def begin_capture(self, stream: c_void_p, mode: c_int):
        if not stream:
            raise Refused(CAPTURE_UNSUPPORTED)
        self.captures[stream] = []

    def end_capture(self, stream: c_void_p, out: Out):
        out[0] = self.handle(self.captures.pop(stream))

    def instantiate_graph(self, out: Out, graph: c_uint64, flags: c_uint64):
        out[0] = self.handle(list(self.handles[graph]))

    def launch_graph(self, instance: c_uint64, stream: c_void_p):
        for work in self.handles[instance]:
            self.queue(stream, work)

    def create_event(self, out: Out, flags: c_uint):
        out[0] = self.handle(Event())

    def record_event(self, handle: c_uint64, stream: c_void_p):
        gpu, event = self.gpu, self.handles[handle]
        event.stream, event.pending = stream or 0, lambda: setattr(event, "time", gpu.clock)
        self.queue(stream, event.pending)

    def wait_for_event(self, stream: c_void_p, handle: c_uint64, flags: c_uint):
        queues, event = self.gpu.queues, dataclasses.replace(self.handles[handle])

        def catch_up():
            while event.pending in queues[event.stream]:
                queues[event.stream].pop(0)()

        self.queue(stream, catch_up)

    def elapsed_time(self, out: POINTER(c_float), start: c_uint64, end: c_uint64):
        times = self.handles[start].time, self.handles[end].time
        if None in times:
            raise Refused(NOT_READY)
        out[0] = times[1] - times[0]

    def get_function(self, out: Out, module: c_uint64, name: c_char_p):
        if (function := self.find_function(self.handles[module], name.decode())) is None:
            raise Refused(NOT_FOUND)
        out[0] = self.handle(function)

    def launch(
        self,
        handle: c_uint64,
        x: c_uint,
        y: c_uint,
        z: c_uint,
        threads: c_int,
        threads_y: c_uint,
        threads_z: c_uint,
        shared_bytes: c_uint,
        stream: c_void_p,
        parameters: POINTER(c_void_p),
        extra: c_void_p,
    ):
        if extra:
            raise Refused(INVALID_VALUE)
        shape = {"grid": (x, y, z), "threads": (threads, threads_y, threads_z)}
        self.queue_kernel(handle, shape, shared_bytes, stream, parameters, cooperative=False)

    def launch_cooperative(
        self,
        handle: c_uint64,
        x: c_uint,
        y: c_uint,
        z: c_uint,
        threads: c_int,
        threads_y: c_uint,
        threads_z: c_uint,
        shared_bytes: c_uint,
        stream: c_void_p,
        parameters: POINTER(c_void_p),
    ):
        if x * y * z > RESIDENT_PROGRAMS:
            raise Refused(COOPERATIVE_GRID_TOO_LARGE)
        shape = {"grid": (x, y, z), "threads": (threads, threads_y, threads_z)}
        self.queue_kernel(handle, shape, shared_bytes, stream, parameters, cooperative=True)

    def queue_kernel(self, handle, shape, shared_bytes, stream, parameters, cooperative):
        function, gpu = self.handles[handle], self.gpu
        if function.gpu is not gpu:
            raise Refused(INVALID_HANDLE)
        if shared_bytes > function.shared_limit or 0 in shape["grid"]:
            raise Refused(INVALID_VALUE)
        raw = [ctypes.string_at(parameters[i], size) for i, size in enumerate(function.sizes)]

        def run():
            args = [self.argument(gpu, each) for each in raw]
            counters = self.simulate(function, args, shared_bytes=shared_bytes, **shape)
            gpu.clock += counters.total.instructions / 1000

        self.launches.append(Launch(function.name, gpu, stream or 0, shared_bytes, cooperative))
        self.queue(stream, run)
