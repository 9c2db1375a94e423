"""Work-item and work-group ids, the sizes in the dispatch packet, and the clock."""

from __future__ import annotations

import time

import numpy as np

from blockdsl.errors import KernelFault
from blockdsl.sim.amdgpu.decoder import Call, Decoder, Value, intrinsic
from blockdsl.sim.amdgpu.syntax import Type, byte_size
from blockdsl.sim.batch import Batch
from blockdsl.sim.lanes import Array, Geometry, Lanes, coordinates

HIDDEN_ARGUMENTS, DISPATCH_PACKET = 1 << 8, 1 << 9  # their made-up addresses
GET_REALTIME = 131


@intrinsic("amdgcn.workitem.id", "amdgcn.workgroup.id", "amdgcn.wave.id")
def identity(decoder: Decoder, call: Call) -> Value:
    def compute(geometry: Geometry) -> Array:
        if "wave" in call.name:
            return geometry.warp
        axis = "xyz".index(call.name[-1])
        if "workitem" in call.name:
            return coordinates(geometry.thread, geometry.shape)[axis]
        return coordinates(geometry.program, geometry.grid)[axis]

    return decoder.input(call.type, compute)


@intrinsic("amdgcn.s.getreg")
def hardware_register(decoder: Decoder, call: Call) -> Value:
    """Decode `s_getreg`. Every field is 0, as if all ran on the first compute unit."""
    return Value(call.type, (decoder.constant(call.type[0], 0),))


@intrinsic("amdgcn.s.memrealtime", "amdgcn.s.sendmsg.rtn")
def clock(decoder: Decoder, call: Call) -> Value:
    """Read the host's clock, at 100 MHz. Of `s_sendmsg`'s messages, only this one is known."""
    if call.args and decoder.immediate(call.args[0]) != GET_REALTIME:
        raise KernelFault("unknown instruction: the simulator does not know this message")
    result = decoder.fresh(call.type)

    def step(batch: Batch, lanes: Lanes) -> None:
        now = np.array([[time.monotonic_ns() // 10]]).astype(call.type[0].dtype)
        batch.events += 1
        batch.registers.write_columns(result.slots, now, None, lanes)

    decoder.emit(step)
    return result


@intrinsic("amdgcn.implicitarg.ptr", "amdgcn.dispatch.ptr")
def launch_table(decoder: Decoder, call: Call) -> Value:
    address = HIDDEN_ARGUMENTS if "implicitarg" in call.name else DISPATCH_PACKET
    return Value(call.type, (decoder.constant(call.type[0], address),))


def launch_field(decoder: Decoder, address: int, type: Type) -> Value:
    """Read a size that the runtime writes for a launch, as laid out in code object version 5."""

    def compute(geometry: Geometry) -> Array:
        fields = {}
        for axis, (groups, threads) in enumerate(zip(geometry.grid, geometry.shape)):
            fields[HIDDEN_ARGUMENTS + 4 * axis, 4] = groups
            fields[HIDDEN_ARGUMENTS + 12 + 2 * axis, 2] = threads
            fields[DISPATCH_PACKET + 4 + 2 * axis, 2] = threads
            fields[DISPATCH_PACKET + 12 + 4 * axis, 4] = groups * threads
        if (address, byte_size(type)) not in fields:
            raise KernelFault("the kernel reads a hidden argument that the simulator lacks")
        return np.array([fields[address, byte_size(type)]])

    return decoder.input(type, compute)
