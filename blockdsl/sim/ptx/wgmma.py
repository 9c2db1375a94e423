"""`wgmma`: a warpgroup of four warps multiplies matrices from shared memory, asynchronously.

The result is computed at once, but the operation holds its registers and its shared operands until
a `wgmma.wait_group` completes it, and any use of them before then is a fault. Registers that other
instructions have touched need a `wgmma.fence` before the next `wgmma` uses them.
"""

from __future__ import annotations

from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from blockdsl.errors import KernelFault
from blockdsl.sim.async_groups import AsyncGroups
from blockdsl.sim.batch import Batch, Unit
from blockdsl.sim.lanes import Array, Lanes, some, some_along
from blockdsl.sim.program import Step, closure
from blockdsl.sim.ptx.async_proxy import AsyncProxy, track_writes
from blockdsl.sim.ptx.builder import Builder
from blockdsl.sim.ptx.datatypes import PRED, U32, U64, Type, integer_literal
from blockdsl.sim.ptx.instruction import Instruction, decodes
from blockdsl.sim.ptx.mma import (
    OPERANDS,
    Matrix,
    check_types,
    multiply_add,
    numbers,
    read_fragment,
    register_count,
    sum_bits,
    take_shape,
    truncated,
    write_accumulator,
)
from blockdsl.sim.ptx.tma import swizzled
from blockdsl.sim.ptx.warp import aligned
from blockdsl.sim.shared import WIDEST

WARPGROUP = 128
ROWS, WARP_ROWS = 64, 16
K_BYTES = 32  # the bytes in one row of either operand
_SWIZZLES = np.array([16, 128, 64, 32])  # by a descriptor's top two bits; 16 is none
_OPCODE = "wgmma.mma_async"


class Warpgroups(Unit):
    """The wgmmas in flight, in tables by register slot and warpgroup.

    A warpgroup's last thread stands for all of it. The wgmmas are numbered as they begin, and those
    of one warpgroup complete in that order.
    """

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        shape = (len(batch.registers.values), batch.geometry.size // WARPGROUP)
        self.groups = AsyncGroups(batch.geometry.size)
        self.begun = 0
        self.ended = np.zeros(shape[1], np.int32)
        self.writer = np.zeros(shape, np.int32)  # the last wgmma to accumulate in a register
        self.reader = np.zeros(shape, np.int32)  # the last to read it as part of A
        self.columns = np.zeros(shape, np.int32)  # the writer's N, if there was no fence since
        self.unfenced = np.ones(shape, bool)

    def begin(self, groups: Array, accumulators: Array, fragment: Array, n: int) -> None:
        held, read = (accumulators[:, None], groups), (fragment[:, None], groups)
        reshaped = (self.columns[held] != n) & (self.columns[held] != 0)
        if some(self.unfenced[held] | reshaped) or some(self.unfenced[read]):
            raise KernelFault(
                "a `wgmma.fence` is missing before this wgmma",
                "One must follow any other access to its accumulator, or to A's registers.",
            )
        self._refuse_in_flight(self.writer[read], groups)
        self.begun = number = self.begun + 1
        self.columns[held] = n
        self.writer[held] = self.reader[read] = number

        def finish(done: Array) -> None:
            nonlocal groups
            self.ended[groups[done]] = number
            groups = groups[~done]

        self.groups.add(self.batch.site(), groups * WARPGROUP + WARPGROUP - 1, finish)

    def touch(self, lanes: Lanes, reads: list[int], writes: list[int], moves: bool) -> None:
        """Check and record a use of these registers by an instruction that is not a wgmma.

        An accumulator may be moved while in flight, as Triton does to pack and unpack halves: the
        assembler turns that into a renaming. Its new registers are then in flight too.
        """
        groups = slice(None) if lanes.everyone else some_along(lanes.mask.reshape(-1, WARPGROUP))
        if self.groups.pending:
            arriving = self.writer[reads][:, groups].max(axis=0, initial=0)
            renames = moves & (arriving > self.ended[groups])
            self._refuse_in_flight(self.writer[reads + writes][:, groups] * ~renames, groups)
            self._refuse_in_flight(self.reader[writes][:, groups], groups)
            for slot in writes:
                self.writer[slot, groups] = arriving
        for slot in reads + writes:
            self.unfenced[slot, groups] = True

    def _refuse_in_flight(self, numbers: Array, groups: Array | slice) -> None:
        if some(numbers > self.ended[groups]):
            raise KernelFault(
                "this uses a register of a wgmma that is still in flight",
                "`wgmma.commit_group` and `wgmma.wait_group` must come first.",
            )

    def finish(self) -> None:
        for work in self.groups.pending:
            raise work.site.blame(KernelFault("this wgmma is still in flight when its block exits"))


def _watch_registers(builder: Builder) -> None:
    """Make every other instruction that names a wgmma's registers report to `Warpgroups`."""
    wgmmas = [use for use in builder.uses if use.opcode.startswith(_OPCODE)]
    moves: defaultdict[int, list[int]] = defaultdict(list)
    for use in builder.uses:
        for slot in use.reads if use.opcode.startswith("mov.") else ():
            moves[slot] += use.writes
    accumulators = closure([slot for use in wgmmas for slot in use.writes], moves)
    words = (slot for use in wgmmas for slot in use.reads)
    held = accumulators | {slot for slot in words if builder.plan.values[slot].dtype == U32.bits}

    def watched(inner: Step, reads: list[int], writes: list[int], moves: bool) -> Step:
        def step(batch: Batch, lanes: Lanes) -> bool | None:
            if batch.geometry.width % WARPGROUP == 0:
                batch.unit(Warpgroups).touch(lanes, reads, writes, moves)
            return inner(batch, lanes)

        return step

    steps = builder.program.steps
    for use in builder.uses:
        reads = [slot for slot in use.reads if slot in accumulators]
        writes = [slot for slot in use.writes if slot in held]
        if (reads or writes) and not use.opcode.startswith(_OPCODE):
            steps[use.pc] = watched(steps[use.pc], reads, writes, use.opcode.startswith("mov."))


@lru_cache(maxsize=1024)
def _chunk_addresses(descriptor: int, rows: int, k_major: bool) -> Array:
    """Return the addresses of the 16-byte chunks of the operand that a matrix descriptor names.

    They go by row and then along K if `k_major`, and the other way round otherwise.
    """
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    width = int(_SWIZZLES[descriptor >> 62])
    if descriptor >> 49 & 7:
        raise KernelFault("the simulator does not know matrix descriptors with a base offset")
    if k_major:
        row, byte = np.arange(rows)[:, None], np.array([0, 16])
        offsets = row % 8 * width + row // 8 * stride
        offsets = offsets + (byte // 16 * leading if width == 16 else byte)
    else:
        k, byte = np.arange(16)[:, None], np.arange(0, 2 * rows, 16)
        across, down = (stride, leading) if width == 16 else (leading, stride)
        offsets = byte % width + byte // width * across + k % 8 * width + k // 8 * down
    return swizzled(start + offsets.ravel(), width)


def _shared_operand(
    batch: Batch, lanes: Lanes, slot: int, type: Type, rows: int, k_major: bool
) -> Matrix:
    """Return a (rows, K) matrix for each warpgroup. The read stays in flight until its wait."""
    shared, unit = batch.shared, batch.unit(Warpgroups)
    descriptors = lanes.pick(batch.registers.defined(slot, lanes, "a matrix descriptor"))
    descriptors = descriptors.reshape(-1, WARPGROUP)
    if some(descriptors != descriptors[:, :1]):
        raise KernelFault("the threads of a warpgroup give different matrix descriptors")
    addresses = [_chunk_addresses(each, rows, k_major) for each in descriptors[:, 0].tolist()]
    threads = lanes.index[WARPGROUP - 1 :: WARPGROUP].repeat(rows * K_BYTES // WIDEST)
    access = shared.locate(np.concatenate(addresses), WIDEST, threads)
    access = access._replace(agents=_agents(batch)[threads])
    ticket = shared.begin_read(access)
    batch.unit(AsyncProxy).check_read(access)
    unit.groups.add(batch.site(), threads, lambda done: shared.finish_read(ticket, done))

    def arrange(raw: Array) -> Array:
        if k_major:
            return raw.view(type.bits).reshape(len(addresses), rows, -1)
        return raw.view(type.bits).reshape(len(addresses), -1, rows).transpose(0, 2, 1)

    data, undefined = shared.peek(access)
    values = numbers(np.ascontiguousarray(arrange(data)), type)
    return Matrix(values, None if undefined is None else arrange(undefined) != 0)


def _agents(batch: Batch) -> Array:
    """Return, for each lane, the agent under which its warpgroup's reads are recorded."""
    count = batch.geometry.width // WARPGROUP
    agents = np.array([batch.shared.clocks.agent(("wgmma", group)) for group in range(count)])
    by_lane: Array = agents[batch.geometry.thread // WARPGROUP]
    return by_lane


def _reshaped(matrix: Matrix, rows: int) -> Matrix:
    values, undefined = matrix
    shape = (-1, rows, values.shape[-1])
    return Matrix(values.reshape(shape), None if undefined is None else undefined.reshape(shape))


class _Immediates(NamedTuple):
    """The meaning of the immediates that follow a wgmma's operands."""

    negates: bool
    a_k_major: bool
    b_k_major: bool


def _immediates(instruction: Instruction, type: Type, in_registers: bool) -> _Immediates:
    """Decode the immediates: imm-scale-a and -b for floats, then imm-trans for 16-bit ones."""
    scale_count = 2 if type.format else 0
    transpose_count = 0 if type.size != 2 else 1 if in_registers else 2
    texts = instruction.operands(4 + scale_count + transpose_count)[4:]
    constants = [integer_literal(text) for text in texts]
    scales, transposes = constants[:scale_count], constants[scale_count:]
    if not set(scales) <= {1, -1} or not set(transposes) <= {0, 1}:
        raise instruction.unknown("its scales must be 1 or -1, and its transposes 0 or 1")
    a_transposed, b_transposed = [0] * (2 - transpose_count) + transposes
    return _Immediates(scales.count(-1) == 1, not a_transposed, not b_transposed)


@decodes(_OPCODE, schedules=True)
def _multiply(instruction: Instruction) -> Step:
    instruction.builder.at_start.add(track_writes)
    instruction.builder.at_end.add(_watch_registers)
    (m, n, k), saturates = take_shape(instruction), instruction.flag("satfinite")
    d, a, b = (instruction.type(allowed) for allowed in ("f16 f32 s32", OPERANDS, OPERANDS))
    check_types(instruction, a, b, d)
    n_step = 16 if not a.format and n > 32 else 8
    if m != ROWS or k * a.size != K_BYTES or n % n_step or not 8 <= n <= 256:
        raise instruction.unknown(f"there is no such shape for .{a.name}")
    result, left, right, scale = instruction.operands(4, 8)[:4]
    in_registers = left.startswith("{")
    immediates = _immediates(instruction, a, in_registers)
    count = register_count(d, WARP_ROWS * n)
    addend = instruction.sources(result, U32, count)
    targets = instruction.targets(result, U32, count)
    fragment = instruction.sources(left, U32, 4) if in_registers else []
    left_slot = None if in_registers else instruction.source(left, U64)
    right_slot, scale_slot = instruction.source(right, U64), instruction.source(scale, PRED)
    held, read, bits = np.array(targets), np.array(fragment, np.int64), sum_bits(instruction, a)

    def run(batch: Batch, lanes: Lanes) -> None:
        batch.unit(Warpgroups).begin(lanes.index[::WARPGROUP] // WARPGROUP, held, read, n)
        if left_slot is None:
            x = _reshaped(read_fragment(batch, lanes, fragment, a, WARP_ROWS), ROWS)
        else:
            x = _shared_operand(batch, lanes, left_slot, a, ROWS, immediates.a_k_major)
        y = _shared_operand(batch, lanes, right_slot, b, n, immediates.b_k_major)
        keeps = lanes.pick(batch.registers.defined(scale_slot, lanes, "a wgmma's scale-d"))
        old = _reshaped(read_fragment(batch, lanes, addend, d, WARP_ROWS, run=2), ROWS)
        if not keeps.all():
            kept = keeps[::WARPGROUP, None, None]
            undefined = None if old.undefined is None else old.undefined & kept
            old = Matrix(np.where(kept, old.values, 0.0), undefined)
        total = multiply_add(x._replace(values=-x.values) if immediates.negates else x, y, old)
        total = _reshaped(truncated(total, bits), WARP_ROWS)
        write_accumulator(batch, lanes, targets, d, total, saturates)

    return aligned(instruction, WARPGROUP, run)


@decodes("wgmma.fence", schedules=True)
def _fence(instruction: Instruction) -> Step:
    def run(batch: Batch, lanes: Lanes) -> None:
        unit, groups = batch.unit(Warpgroups), lanes.mask[::WARPGROUP]
        unit.unfenced[:, groups] = False
        unit.columns[:, groups] = 0

    return aligned(instruction, WARPGROUP, run)


@decodes("wgmma.commit_group", schedules=True)
def _commit(instruction: Instruction) -> Step:
    return aligned(
        instruction, WARPGROUP, lambda batch, lanes: batch.unit(Warpgroups).groups.commit(lanes)
    )


@decodes("wgmma.wait_group", schedules=True)
def _wait(instruction: Instruction) -> Step:
    newest = integer_literal(instruction.operands(1)[0])

    def run(batch: Batch, lanes: Lanes) -> None:
        batch.unit(Warpgroups).groups.wait(lanes, newest)
        agents, clocks = lanes.pick(_agents(batch)), batch.shared.clocks
        clocks.known[agents, lanes.index] = clocks.now

    return aligned(instruction, WARPGROUP, run)
