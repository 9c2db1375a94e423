"""Which target a launch compiles for, and what then runs its code."""

from __future__ import annotations

import contextlib
import difflib
import functools
import importlib
import os
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from blockdsl.backends.base import HOST, Argument, Binary, Device, Grid
from blockdsl.backends.device.binary import GpuBinary
from blockdsl.errors import DeviceError
from blockdsl.runtime.options import OPTION_VARIABLES

if TYPE_CHECKING:
    from blockdsl.backends.device.driver import Driver

_NVIDIA = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90a", "sm_100a", "sm_120")
_AMD = ("gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1151", "gfx1200", "gfx1201")
TARGETS = ("cpu", *_NVIDIA, *_AMD)
BACKENDS = ("cpu", "interpreter", "cuda", "hip", *(f"sim:{chip}" for chip in _NVIDIA + _AMD))

# The package under `backends` for each target, and the driver for each kind of GPU.
_PACKAGES = {
    "cpu": "cpu",
    "interpreter": "interpreter",
    "checker": "checker",
    **dict.fromkeys(_NVIDIA, "nvidia"),
    **dict.fromkeys(_AMD, "amd"),
}
DRIVERS = {"cuda": "blockdsl.backends.nvidia.driver", "hip": "blockdsl.backends.amd.driver"}
_DEVICE_KINDS = ("cpu", *DRIVERS)

chosen_backend: ContextVar[str | None] = ContextVar("backend", default=None)
_checking: ContextVar[bool] = ContextVar("checking", default=False)

# Everything that a launch's route and options depend on, besides its arguments.
CONTEXT_VARIABLES: tuple[ContextVar[Any], ...] = (chosen_backend, _checking)
_VARIABLES = ("BLOCKDSL_BACKEND", "BLOCKDSL_CHECK", "BLOCKDSL_FAST_LAUNCH", *OPTION_VARIABLES)
# `os.environ` takes a microsecond to miss a name. The dict behind it takes nanoseconds.
ENVIRONMENT: dict[Any, Any] = vars(os.environ)["_data"]
ENVIRONMENT_KEYS = {name: os.environ.encodekey(name) for name in _VARIABLES}
_BACKEND_KEY, _CHECK_KEY = ENVIRONMENT_KEYS["BLOCKDSL_BACKEND"], ENVIRONMENT_KEYS["BLOCKDSL_CHECK"]


def checked_name(name: str, what: str, known: Sequence[str]) -> str:
    """`name` if it is one of `known`; else an error that suggests the nearest."""
    if name not in known:
        nearest = difflib.get_close_matches(str(name), known, n=1)
        guess = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise ValueError(f"there is no {what} {name!r}.{guess} They are: {', '.join(known)}")
    return name


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run the launches inside, if their arrays are on the host, on this back end.

    `name` is "cpu", "interpreter", "sim:<target>", or "cuda" or "hip", which copy the arrays to
    the first GPU and back. Outside, the variable BLOCKDSL_BACKEND says which; the default is "cpu".
    """
    token = chosen_backend.set(checked_name(name, "back end", BACKENDS))
    try:
        yield
    finally:
        chosen_backend.reset(token)


@contextlib.contextmanager
def check() -> Iterator[None]:
    """Run the launches inside on the checker, whatever their back end; so does BLOCKDSL_CHECK=1.

    Besides stray accesses, it raises `KernelFault` for races, for overflow in an offset, for false
    hints and for integer division by zero. It is as slow as the interpreter. Under a "sim:" back
    end it also finds a missing `debug_barrier`.
    """
    token = _checking.set(True)
    try:
        yield
    finally:
        _checking.reset(token)


def host_backend() -> str:
    """What a launch on host arrays runs on now."""
    if _checking.get() or (_CHECK_KEY in ENVIRONMENT and os.environ["BLOCKDSL_CHECK"] == "1"):
        return "checker"
    return _named_backend()


def _named_backend() -> str:
    if chosen := chosen_backend.get():
        return chosen
    return (_BACKEND_KEY in ENVIRONMENT and os.environ["BLOCKDSL_BACKEND"]) or "cpu"


def package(name: str) -> ModuleType:
    """The back end of a target. Each is imported only when it is used."""
    return importlib.import_module(f"blockdsl.backends.{_PACKAGES[name]}")


def gpu_driver(device: Device) -> Driver:
    """The driver for that kind of GPU. It is imported only when it is used."""
    driver: Driver = importlib.import_module(DRIVERS[device.kind]).DRIVER
    return driver


class Route(NamedTuple):
    """How one launch runs: code for `target`, on `backend`, with its arrays on `device`."""

    backend: str
    target: str
    device: Device
    simulates: str | None = None  # the target that is simulated beside the checker

    @property
    def is_native(self) -> bool:
        """Whether a processor runs the code, and not the interpreter or the simulator."""
        return self.backend in _DEVICE_KINDS

    def launch(self, binary: Binary, grid: Grid, args: Sequence[Argument]) -> None:
        if self.backend.startswith("sim:"):
            assert isinstance(binary, GpuBinary)
            binary.simulate(grid, args)
        elif self.device != HOST and self.backend == "checker":
            driver = gpu_driver(self.device)
            package("checker").run_on_device_arrays(binary, grid, args, self.device, driver)
        elif self.device == HOST and self.backend in DRIVERS:
            gpu_driver(Device(self.backend)).run_on_host_arrays(binary, grid, args)
        else:
            binary.launch(grid, args, self.device)


def route_for(device: Device) -> Route:
    """The route of a launch whose arrays are on `device`."""
    backend = host_backend()
    if backend == "checker" and device == HOST and (named := _named_backend()).startswith("sim:"):
        return _route(backend, device)._replace(simulates=_route(named, device).target)
    return _route(backend if device == HOST or backend == "checker" else device.kind, device)


@functools.cache
def _route(backend: str, device: Device) -> Route:
    if device.kind not in _DEVICE_KINDS:
        raise DeviceError(f"there is no back end for arrays on the device {device.kind!r}")
    if backend == "checker":
        return Route(backend, backend, device)
    if checked_name(backend, "back end", BACKENDS) not in DRIVERS:
        return Route(backend, backend.removeprefix("sim:"), device)
    gpu = Device(backend, device.ordinal)
    target = gpu_driver(gpu).device_target(gpu)
    if target not in TARGETS:
        raise DeviceError(f"the GPU is a {target}; blockdsl compiles for {', '.join(TARGETS)}")
    return Route(backend, target, device)
