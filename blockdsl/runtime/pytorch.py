"""What a launch reads of a PyTorch tensor, and what it owes to PyTorch.

A kernel writes behind PyTorch's back. So a launch raises the version counter of each tensor that it
may write, which lets autograd notice, and it refuses to run under a tracer, which would drop it.
PyTorch is never imported here: a tensor shows that it is loaded. Its private names stand here only.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from blockdsl.backends.base import HOST, Buffer, Device
from blockdsl.runtime import mappings
from blockdsl.runtime.buffers import element_type
from blockdsl.runtime.targets import DRIVERS

# The `aoti_torch_get_*` functions of PyTorch's stable C interface, and the bits of their results.
C_GETTERS = {"dtype": 32, "device_index": 32}
C_GETTERS |= {"data_ptr": 64, "storage_offset": 64, "storage_size": 64}
_TENSOR_IMPL_WORDS = 26  # at most, as TensorImpl.h asserts
STREAM_GETTER = "_cuda_getCurrentRawStream"


def is_tensor(value: object) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor)


@functools.cache
def torch_device(device: Any) -> Device:
    """PyTorch for ROCm calls its GPUs "cuda" too."""
    if device.type == "cuda":
        return Device("hip" if sys.modules["torch"].version.hip else "cuda", device.index)
    return Device(device.type)


def stream_getter() -> Callable[[int], int]:
    """Return the function from a GPU's ordinal to the handle of its current stream."""
    getter: Callable[[int], int] = getattr(sys.modules["torch"]._C, STREAM_GETTER)
    return getter


def from_tensor(tensor: Any) -> Buffer:
    if tensor.is_neg():
        raise ValueError("its memory holds the negated values; pass `.resolve_neg()`")
    storage, address = tensor.untyped_storage(), tensor.data_ptr()
    low = storage.data_ptr() if address else 0  # an empty view has a null address
    high = low + storage.nbytes() if address else 0
    device = torch_device(tensor.device)
    shared = device == HOST and not _is_private(storage) and mappings.is_shared(storage, low, high)
    stream = stream_getter()(device.ordinal) if address and device.kind in DRIVERS else None
    dtype = element_type(tensor.dtype)
    return Buffer(address, dtype, low, high, device, True, tensor, shared, stream)


def _is_private(storage: Any) -> bool:
    """Return whether PyTorch's own allocator made a storage, outside shared memory."""
    return hasattr(storage, "resizable") and storage.resizable() and not storage.is_shared()


class CView(NamedTuple):
    """How native code sees a tensor. Positions count 8-byte words."""

    dtype: int
    device: int  # its index
    handle: int  # the position in the Python object of the pointer to its TensorImpl
    keys_at: int  # the position in the TensorImpl of its dispatch keys
    keys: int  # which give the kind of device, and tell a dense tensor from a negated one


@functools.cache
def _c_getters() -> dict[str, Any]:
    library = ctypes.CDLL(sys.modules["torch"]._C.__file__)
    return {name: getattr(library, f"aoti_torch_get_{name}", None) for name in C_GETTERS}


def c_getter_addresses() -> list[int]:
    return [ctypes.cast(each, ctypes.c_void_p).value or 0 for each in _c_getters().values()]


def _find_word(address: int, positions: range, value: int) -> int | None:
    words = (ctypes.c_uint64 * positions.stop).from_address(address)
    return next((position for position in positions if words[position] == value), None)


def c_view(tensor: Any) -> CView | None:
    """Return None for a subclass, which may override what it answers, or for an older PyTorch.

    The two positions differ between releases, so each is found by the value that Python reports.
    """
    torch = sys.modules["torch"]
    is_plain = hooks() is not None and type(tensor) in (torch.Tensor, torch.nn.Parameter)
    if not is_plain or not all(_c_getters().values()):
        return None
    head, keys = object.__basicsize__ // 8, torch._C._dispatch_keys(tensor).raw_repr()
    handle = _find_word(id(tensor), range(head, head + 2), tensor._cdata)
    keys_at = _find_word(tensor._cdata, range(_TENSOR_IMPL_WORDS), keys)
    if handle is None or keys_at is None:
        return None

    def read(name: str) -> int:
        result = ctypes.c_int32()
        _c_getters()[name](ctypes.c_void_p(id(tensor) + 8 * handle), ctypes.byref(result))
        return result.value

    return CView(read("dtype"), read("device_index"), handle, keys_at, keys)


class Hooks(NamedTuple):
    """PyTorch's builtins that a native launch calls."""

    increment_versions: Callable[[tuple[Any, ...]], None]
    is_jit_tracing: Callable[[], bool]
    modes: dict[str, Any]  # has a false `MODE_FLAG` unless some thread may be tracing


MODE_FLAG = "_is_in_torch_dispatch_mode"


def hooks() -> Hooks | None:
    """Return None for an imitation of PyTorch that has no autograd, and so no tracers either."""
    torch = sys.modules["torch"]
    if not hasattr(torch, "autograd"):
        return None
    modes = vars(torch.utils._python_dispatch)
    return Hooks(torch._C._increment_version, torch._C._is_tracing, modes)


def may_be_tracing() -> bool:
    """Return whether a tracer or a dispatch mode of any kind is active. This is quick."""
    found = hooks()
    return found is not None and (found.modes.get(MODE_FLAG, True) or found.is_jit_tracing())


def refuse_tracing(name: str) -> None:
    """Raise if a tracer is recording this thread's operations."""
    if not may_be_tracing():
        return
    from torch._guards import active_fake_mode
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    if sys.modules["torch"].jit.is_tracing():
        tracer = "torch.jit.trace"
    elif get_proxy_mode() is not None:
        tracer = "make_fx or torch.export"
    elif active_fake_mode() is not None:
        tracer = "FakeTensorMode"
    else:
        return
    raise RuntimeError(
        f"{tracer} cannot record a launch of `{name}`, and would leave it out of the trace. "
        "Launch it inside a `torch.library.custom_op`, or a `blockdsl.ops.custom_op`."
    )


def note_launch(name: str, buffers: Mapping[int, Buffer], written: Collection[int]) -> None:
    """Tell PyTorch of a launch that is about to write the buffers at the positions `written`."""
    tensors = {at: x.owner for at, x in buffers.items() if is_tensor(x.owner)}
    if tensors and hooks() is not None:
        refuse_tracing(name)
        for position in tensors.keys() & written:
            sys.modules["torch"].autograd.graph.increment_version(tensors[position])


def tensor_on(device: Device, buffers: Iterable[Buffer]) -> Any:
    """Return one of the tensors behind `buffers` that is on the GPU `device`, or None."""
    tensors = [x.owner for x in buffers if x.device == device != HOST and is_tensor(x.owner)]
    return tensors[0] if tensors and hooks() is not None else None


@contextlib.contextmanager
def scratch(like: Any, size: int) -> Iterator[int]:
    """Give the address of `size` bytes from PyTorch's allocator, on the device of `like`."""
    torch = sys.modules["torch"]
    try:
        memory = torch.empty(size, dtype=torch.uint8, device=like.device)
    except torch.cuda.OutOfMemoryError as error:
        raise MemoryError(f"they need {size >> 20} MiB more on {like.device}") from error
    yield memory.data_ptr()
