"""What launching on CUDA and on HIP have in common, which is nearly everything.

The two bindings mirror each other: a call returns its status and then its results, and the
statuses have the same numbers. A vendor's `Driver` names its calls in a `Calls` table, and says how
to open a device and load code.

A launch allocates nothing and waits for nothing, so it can be captured in a graph. Loaded code is
never unloaded, because a captured graph may still refer to it.
"""

from __future__ import annotations

import abc
import collections
import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from blockdsl.backends.base import Argument, Binary, Buffer, Device, Grid
from blockdsl.backends.gpu_binary import GpuBinary
from blockdsl.backends.parameters import Parameters
from blockdsl.backends.staging import staged
from blockdsl.errors import DeviceError, KernelFault, OutOfResources

# Statuses, as numbered by both vendors.
_OUT_OF_RESOURCES = 701
_FAULTS = {
    700: "an illegal memory access",
    702: "a time-out",
    710: "a failed assertion",
    714: "a stack error",
    715: "an illegal instruction",
    716: "a misaligned access",
    717: "an access to the wrong address space",
    718: "a jump to a bad address",
    719: "a trap or a bad access",
}
_KERNELS_REMEMBERED = 16


class Calls(NamedTuple):
    """A binding's names for the calls that take the same arguments under CUDA and HIP."""

    initialize: str
    count_devices: str
    get_current: str
    set_current: str
    launch: str
    synchronize: str
    wait_for_stream: str
    capture_status: str
    allocate: str
    free: str
    upload: str
    download: str
    copy: str
    fill: str
    create_event: str
    record_event: str
    elapsed_time: str
    destroy_event: str


class Function(NamedTuple):
    """A kernel that is loaded on one device."""

    handle: Any
    parameters: Parameters


class Driver(abc.ABC):
    """One vendor's GPUs."""

    kind: str
    calls: Calls
    missing_advice: str

    def __init__(self) -> None:
        self.last_launch: tuple[Device, int] | None = None  # its device and stream
        self._lock = threading.RLock()
        self._contexts: dict[int, int] = {}
        self._functions: dict[tuple[str, int], Function] = {}
        self._targets: dict[int, str] = {}
        # For each device, the last kernels launched since a wait: the suspects of a fault.
        self._unchecked: collections.defaultdict[int, collections.deque[str]]
        self._unchecked = collections.defaultdict(
            lambda: collections.deque([], _KERNELS_REMEMBERED)
        )

    @abc.abstractmethod
    def _import_binding(self) -> Any: ...

    @abc.abstractmethod
    def _open(self, ordinal: int) -> int:
        """What `calls.set_current` takes to select that device."""

    @abc.abstractmethod
    def _load(self, binary: Any) -> Any:
        """The handle of `binary`'s kernel, loaded on the current device."""

    @abc.abstractmethod
    def _find_target(self, device: Device) -> str: ...

    @abc.abstractmethod
    def launch(self, binary: Any, grid: Grid, args: Sequence[Argument], device: Device) -> None:
        """Queue `binary` on the current stream of `device`."""

    @functools.cached_property
    def api(self) -> Any:
        """The binding, imported and initialised on first use."""
        try:
            api = self._import_binding()
            (status,) = getattr(api, self.calls.initialize)(0)
        except (ImportError, RuntimeError) as error:  # the binding raises if it finds no library
            raise self._missing(str(error).partition("\n")[0]) from error
        if status:
            raise self._missing(f"{self.calls.initialize} gave {status.name}")
        return api

    def _missing(self, reason: str) -> DeviceError:
        return DeviceError(
            f"no {self.kind.upper()} driver with a device was found ({reason}).\n"
            f"  {self.missing_advice}"
        )

    def call(self, name: str, *args: Any) -> Any:
        """The result of a call to the binding, or a list of them if it has not exactly one."""
        status, *results = getattr(self.api, name)(*args)
        if status:
            raise self.error(name, status)
        return results[0] if len(results) == 1 else results

    def error(self, call: str, status: Any) -> Exception:
        """The exception for a status. A fault is sticky, and reported by whatever call is next."""
        if int(status) not in _FAULTS:
            return DeviceError(f"{call} failed with {status.name}")
        launched = [name for names in list(self._unchecked.values()) for name in names.copy()]
        suspects = " or ".join(f"`{name}`" for name in dict.fromkeys(reversed(launched)))
        culprit = f"kernel {suspects}" if suspects else "a kernel that blockdsl did not launch"
        return KernelFault(
            f"the GPU reported {_FAULTS[int(status)]} ({status.name}) after running {culprit}",
            "A GPU reports a fault late, so any work queued since the last wait may be its cause.\n"
            "Run the kernel on `cpu` or `sim:<target>` to get the line. "
            "This process cannot use the GPU again.",
        )

    def device_count(self) -> int:
        return int(self.call(self.calls.count_devices))

    def device_target(self, device: Device) -> str:
        """The name of the target to compile for."""
        if device.ordinal not in self._targets:
            self._targets[device.ordinal] = self._find_target(device)
        return self._targets[device.ordinal]

    def _select(self, device: Device) -> int | None:
        """Make `device` current in this thread, and give what to restore if that changed it."""
        if (wanted := self._contexts.get(device.ordinal)) is None:
            with self._lock:
                if device.ordinal not in self._contexts:
                    self._contexts[device.ordinal] = self._open(device.ordinal)
                wanted = self._contexts[device.ordinal]
        previous = int(self.call(self.calls.get_current))
        if previous == wanted:
            return None
        self.call(self.calls.set_current, wanted)
        return previous

    def call_on(self, device: Device, name: str, *args: Any) -> Any:
        """`call`, with `device` current for its duration."""
        return self._run_on(device, self.call, name, *args)

    def _run_on(self, device: Device, work: Callable[..., Any], *args: Any) -> Any:
        previous = self._select(device)
        try:
            return work(*args)
        finally:
            if previous is not None:
                self.call(self.calls.set_current, previous)

    def function(self, binary: GpuBinary, code: str, device: Device) -> Function:
        """`binary`, whose text is `code`, loaded once on each device."""
        key = code, device.ordinal
        if key not in self._functions:
            with self._lock:
                if key not in self._functions:
                    handle = self._run_on(device, self._load, binary)
                    self._functions[key] = Function(handle, Parameters(binary.param_types))
        return self._functions[key]

    def enqueue(
        self,
        binary: GpuBinary,
        handle: Any,
        grid: Grid,
        args: Sequence[Argument],
        parameters: int,
        device: Device,
    ) -> None:
        """Launch a loaded kernel whose parameters are in place."""
        stream = self.stream_for(device, args)
        shape = (*grid, binary.threads, 1, 1, binary.shared_bytes)
        self._unchecked[device.ordinal].append(binary.name)
        self.last_launch = device, stream
        launch = getattr(self.api, self.calls.launch)
        (status,) = self._run_on(device, launch, handle, *shape, stream, parameters, 0)
        if status == _OUT_OF_RESOURCES:
            raise OutOfResources(
                f"{device} cannot run `{binary.name}` with {binary.threads} threads and "
                f"{binary.shared_bytes} bytes of shared memory in each program",
                "Use smaller blocks or a lower num_warps.",
            )
        if status:
            raise self.error(f"launching `{binary.name}` on {device}", status)
        if (jax := sys.modules.get("jax")) and any(isinstance(a, jax.Array) for a in _arrays(args)):
            self.wait_for(stream, device)  # JAX reads on streams of its own, which it keeps private

    def current_stream(self, device: Device, arrays: Iterable[Any] = ()) -> int:
        """CuPy's current stream for its arrays, else PyTorch's if it uses a GPU, else stream 0."""
        cupy, torch = sys.modules.get("cupy"), sys.modules.get("torch")
        if cupy and any(isinstance(array, cupy.ndarray) for array in arrays):
            return int(cupy.cuda.get_current_stream(device.ordinal).ptr)
        if torch and torch.cuda.is_initialized():
            return int(torch._C._cuda_getCurrentRawStream(device.ordinal))
        return 0

    def stream_for(self, device: Device, args: Sequence[Argument]) -> int:
        """The stream that a launch with `args` goes to."""
        return self.current_stream(device, _arrays(args))

    def is_capturing(self, stream: int, device: Device) -> bool:
        return int(self.call_on(device, self.calls.capture_status, stream)) != 0

    def wait_for(self, stream: int, device: Device) -> None:
        self.call_on(device, self.calls.wait_for_stream, stream)

    def synchronize(self, device: Device) -> None:
        """Wait for all work on `device`, and raise `KernelFault` if any of it faulted."""
        self.call_on(device, self.calls.synchronize)
        self._unchecked[device.ordinal].clear()

    def run_on_host_arrays(
        self, binary: Binary, grid: Grid, args: Sequence[Argument], device: Device | None = None
    ) -> None:
        """Copy `args` to `device` (by default the first), run `binary`, and copy them back."""
        device = device or Device(self.kind)
        with staged(self, args, device) as copies:
            binary.launch(grid, copies, device)

    @contextlib.contextmanager
    def scratch(self, size: int, device: Device) -> Iterator[int]:
        """The address of `size` bytes on `device`."""
        address = int(self.call_on(device, self.calls.allocate, size))
        try:
            yield address
        finally:
            with contextlib.suppress(KernelFault):  # it is sticky: a wait has raised it, or will
                self.call_on(device, self.calls.free, address)

    def upload(self, target: int, source: int, size: int, device: Device) -> None:
        """Copy from the host. Work that is queued later, on any stream, sees the copy."""
        if size:
            self.call_on(device, self.calls.upload, target, source, size)
            self.wait_for(0, device)  # a copy from pageable memory may return before it has landed

    def download(self, target: int, source: int, size: int, device: Device) -> None:
        if size:
            self.call_on(device, self.calls.download, target, source, size)

    def copy(self, target: int, source: int, size: int, stream: int, device: Device) -> None:
        """Queue a copy within `device`."""
        self.call_on(device, self.calls.copy, target, source, size, stream)

    def zero(self, target: int, size: int, stream: int, device: Device) -> None:
        self.call_on(device, self.calls.fill, target, 0, size, stream)

    def time(
        self,
        work: Callable[[], object],
        prepare: Callable[[], object],
        repeats: int,
        stream: int,
        device: Device,
    ) -> list[float]:
        """Milliseconds that `device` spent on each call of `work`; `prepare` runs before each."""
        events = [self.call_on(device, self.calls.create_event, 0) for _ in range(2 * repeats)]
        pairs = list(zip(events[::2], events[1::2]))
        try:
            for start, end in pairs:
                prepare()
                self.call_on(device, self.calls.record_event, start, stream)
                work()
                self.call_on(device, self.calls.record_event, end, stream)
            self.synchronize(device)
            return [self.call_on(device, self.calls.elapsed_time, *pair) for pair in pairs]
        finally:
            with contextlib.suppress(KernelFault):
                for event in events:
                    self.call_on(device, self.calls.destroy_event, event)


def check_grid(binary: GpuBinary, grid: Grid, most: Grid) -> None:
    if grid[0] > most[0] or grid[1] > most[1] or grid[2] > most[2]:
        raise ValueError(
            f"the grid {grid} of `{binary.name}` is too large: this GPU takes at most {most} "
            "programs. Put the longest axis first, or give each program more work."
        )


def _arrays(args: Sequence[Argument]) -> Iterator[Any]:
    """The caller's own objects. The owner of a DLPack buffer holds its array and its capsule."""
    return (getattr(arg.owner, "array", arg.owner) for arg in args if isinstance(arg, Buffer))
