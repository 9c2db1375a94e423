"""`call`: the module's functions are inlined, and `vprintf` and `__assertfail` are built in."""

from __future__ import annotations

import ctypes
import re
import struct
import sys
from collections.abc import Callable

import numpy as np

from blockdsl.errors import KernelFault, Location, failed_assertion
from blockdsl.sim.batch import Batch
from blockdsl.sim.lanes import Lanes
from blockdsl.sim.program import Step
from blockdsl.sim.ptx.builder import Frame
from blockdsl.sim.ptx.instruction import Instruction, decodes
from blockdsl.sim.ptx.spaces import WINDOWS

_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d*)?)(hh|h|ll|l|z)?([a-zA-Z%])")


class _Thread:
    """One thread's view of memory, for the functions that run a thread at a time."""

    def __init__(self, batch: Batch, lane: int) -> None:
        self.batch = batch
        self.lane = lane

    def read(self, address: int, size: int) -> bytes:
        """Read `size` bytes at a generic address."""
        batch, threads = self.batch, np.array([self.lane])
        if address >> 32 != WINDOWS["local"] >> 32:
            window = batch.memory.window(
                "load", np.array([address]), size, None, threads, batch.geometry
            )
            return window.read().tobytes()
        rows, undefined = batch.private.load(np.array([address & 0xFFFFFFFF]), size, threads)
        batch.registers.refuse_undefined(undefined, threads, "an argument of the call")
        return rows.tobytes()

    def number(self, address: int, size: int, signed: bool = False) -> int:
        return int.from_bytes(self.read(address, size), "little", signed=signed)

    def string(self, address: int) -> str:
        pointer = self.batch.memory.holder(address)
        if pointer is None:
            raise KernelFault(f"there is no string at address {address:#x}")
        text = ctypes.string_at(address, min(pointer.high - address, 1 << 16))
        return text.partition(b"\0")[0].decode(errors="replace")


def _print(thread: _Thread, parameters: list[int]) -> int:
    """Run `vprintf`. Each argument is aligned to its size, and small ones have been widened."""
    address, count = thread.number(parameters[1], 8), 0

    def convert(match: re.Match[str]) -> str:
        nonlocal address, count
        flags, length, kind = match.groups("")
        if kind == "%":
            return "%"
        size = 8 if kind in "eEfFgGaAsp" or length in ("l", "ll", "z") else 4
        start = -(-address // size) * size
        address, count = start + size, count + 1
        if kind in "eEfFgGaA":
            real: float = struct.unpack("<d", thread.read(start, 8))[0]
            return real.hex() if kind in "aA" else f"%{flags}{kind}" % real
        number = thread.number(start, {"h": 2, "hh": 1}.get(length, size), signed=kind in "di")
        if kind == "s":
            return f"%{flags}s" % thread.string(number)
        if kind not in "diuoxXcp":
            raise KernelFault(f"printf has no conversion `{match[0]}`")
        return f"{number:#x}" if kind == "p" else f"%{flags}{kind}" % number

    sys.stdout.write(_CONVERSION.sub(convert, thread.string(thread.number(parameters[0], 8))))
    return count


def _fail(thread: _Thread, parameters: list[int]) -> int:
    message, file = (thread.string(thread.number(address, 8)) for address in parameters[:2])
    where = thread.batch.site().source or Location(file, thread.number(parameters[2], 4))
    raise failed_assertion(message, thread.batch.geometry.program_id(thread.lane), where)


# Each takes the generic addresses of its parameters.
_SYSTEM_CALLS: dict[str, tuple[int, Callable[[_Thread, list[int]], int]]] = {
    "vprintf": (2, _print),
    "__assertfail": (5, _fail),
}


@decodes("call", schedules=True)
def _call(instruction: Instruction) -> Step | None:
    instruction.flag("uni")
    texts = instruction.operands(1, 3)
    results, name, arguments = texts if texts[0].startswith("(") else ("()", *texts[:2])
    builder, frame, scope = instruction.builder, instruction.frame, instruction.statement.scope
    outputs, inputs = instruction.vector(results), instruction.vector(arguments or "()")
    if any(frame.variable(text, scope)[1].space != "param" for text in outputs + inputs):
        raise instruction.unknown("the simulator passes only .param variables to a function")
    offsets = [frame.local_offset(text, scope) for text in outputs + inputs]
    if name not in builder.functions:
        count, function = _SYSTEM_CALLS.get(name, (None, None))
        if function is None or count != len(inputs):
            raise KernelFault(f"there is no function `{name}` of {len(inputs)} parameters")
        return _system_call(function, offsets[: len(outputs)], offsets[len(outputs) :])
    callee = Frame(builder, builder.functions[name], frame)
    formals = callee.function.results + callee.function.parameters
    if len(formals) != len(offsets):
        raise KernelFault(f"this call does not match the parameters of `{name}`")
    caller: Frame | None = frame
    while caller:
        if caller.function is callee.function:
            raise KernelFault(f"the simulator cannot run `{name}`, which is recursive")
        caller = caller.caller
    for formal, offset in zip(formals, offsets):
        callee.offsets[callee.function.scope, formal.name] = offset
    builder.add_body(callee)
    builder.place(callee.end, instruction.statement.site)
    return None


def _system_call(
    function: Callable[[_Thread, list[int]], int], outputs: list[int], inputs: list[int]
) -> Step:
    parameters = [WINDOWS["local"] + offset for offset in inputs]

    def step(batch: Batch, lanes: Lanes) -> None:
        results = [function(_Thread(batch, lane), parameters) for lane in lanes.index.tolist()]
        rows = np.array(results, np.int32).view(np.uint8).reshape(-1, 4)
        for offset in outputs:
            batch.private.store(np.full(lanes.count, offset), rows, None, lanes.index)

    return step
