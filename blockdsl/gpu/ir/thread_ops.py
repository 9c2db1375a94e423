"""The op set of thread UOps: what one thread of a program does. Every GPU renderer obeys this.

A value is an array of one thread's registers: it has the shape (n,), or () if n is 1. These block
ops remain, and mean what they did: PARAM, CONST, PROGRAM_ID, NUM_PROGRAMS, the ELEMENTWISE group,
EXPAND (of a scalar), CUSTOM and CUSTOM_EFFECT (n is a multiple of `pack`), BARRIER, and control.
All threads of a program take one path through the control ops, so lanes can always exchange values.

Where an op has n values and m addresses, masks or lanes, each of those serves n / m consecutive
values: a vector, which lies at consecutive addresses and is aligned to its size. A vector has at
most `Chip.vector_bytes`. No bool is in memory or is shuffled: they travel as uint8.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from blockdsl.analysis.aliasing import Allocations
from blockdsl.gpu.chip import MatrixInstruction
from blockdsl.gpu.layouts.linear import Layout
from blockdsl.ir.dtypes import DType
from blockdsl.ir.ops import EFFECT, PURE, Access, Atomic, OpKind


class ThreadOp(OpKind):
    THREAD_ID = PURE  # The int32 scalar `warp * wave_size + lane`.
    CONST_VECTOR = PURE  # arg: a tuple with the integer in each register.
    # (arrays of one dtype...), arg: for each register of the result, a position in the sources
    # laid end to end. It is a renaming, and should cost no instruction.
    SHUFFLE_VECTOR = PURE

    SHFL_IDX = PURE  # (values, int32 lanes). The values that those lanes of this warp have.
    SHFL_BFLY = PURE  # (values), arg: a mask. The values that the lane `lane ^ mask` has.
    # (a, b, acc), arg: MmaSteps. Gives the new acc. It has a place only so that it stays among the
    # loads of its operands, which keeps few of them in registers at once.
    MMA = EFFECT

    # Global memory; arg: GlobalAccess. Vector i is at `pointers[i]` plus `offsets[i]` bytes.
    LOAD = EFFECT  # (pointers, masks, others)
    STORE = EFFECT  # (pointers, masks, values)
    # (pointers, masks, values), and the values to compare with for "cas". Gives the old values,
    # or 0 where masked off; its type is void if nothing uses them. Only "add" has vectors, of up
    # to `Chip.atomic_bytes`. The ordering is this thread's alone: barriers extend it to the rest.
    ATOMIC = EFFECT

    # Shared memory; arg: SharedAccess. Addresses are int32 scalars or arrays that count bytes. Vector i
    # is at `buffer + addresses[i] + offsets[i]`. A BARRIER orders shared and global accesses,
    # but with the arg "shared" it need not order the global ones.
    SHARED_ADDRESS = (
        PURE  # arg: a count of bytes. The address that far into the program's shared memory.
    )
    SHARED_LOAD = EFFECT  # (buffer, addresses)
    SHARED_STORE = EFFECT  # (buffer, addresses, one bool, values)

    # (one bool, an int32 index for each axis..., values...), arg: PrintLines. Where the bool is true,
    # prints one line for each register.
    PRINT = EFFECT
    # (one bool that must be true, one that is false in replicas), arg: the message. A replica
    # fails when its original does, and need not report it again.
    ASSERT = EFFECT

    # With `Chip.async_copy`.
    # (buffer, addresses, pointers, masks, one bool), arg: CpAsync. If the bool is true, starts to copy
    # vectors from global to shared memory; a masked-off one becomes zeros.
    CP_ASYNC = EFFECT
    CP_ASYNC_COMMIT = EFFECT  # Makes one group of this thread's copies since the last commit.
    # (the buffers...), arg: how many of this thread's newest groups may still be in flight.
    CP_ASYNC_WAIT = EFFECT

    # With `Chip.wgmma_dtypes`. Four warps multiply together, in the background.
    # (acc, a, b), arg: WgmmaSteps. b, and a unless it is in registers, is the address of a tile.
    # Gives the new acc, which only a WGMMA_WAIT or another WGMMA may take.
    WGMMA = EFFECT
    # (acc, the buffers being read...), arg: how many of the newest GROUP_MMAs may still be in
    # flight. Gives acc.
    WGMMA_WAIT = EFFECT
    # Orders this thread's accesses to shared memory before a WGMMA or a bulk copy that comes
    # after a barrier.
    PROXY_FENCE = EFFECT

    # With `Chip.tma`. A signal is 8 bytes of shared memory that count a phase's bytes in.
    # The first source of each is a bool that says whether this thread does it.
    MBARRIER_INIT = EFFECT  # (bool, signal)
    MBARRIER_INVAL = EFFECT  # (bool, signal). Its bytes may be reused.
    MBARRIER_WAIT = EFFECT  # (bool, signal, parity). Waits for the end of a phase of that parity.
    # One lane of a warp does these. They may stand in an IF that only some warps enter.
    MBARRIER_EXPECT_TX = EFFECT  # (signal), arg: the count of bytes that ends this phase.
    TMA_LOAD = EFFECT  # (buffer, signal, int32 coordinates...), arg: TmaBoxes.
    TMA_STORE = EFFECT  # (buffer, int32 coordinates...), arg: TmaBoxes.
    TMA_STORE_WAIT = EFFECT  # (buffer). Waits until this warp's bulk stores have read it.

    # No renderer sees these: shared memory before it has an order and addresses.
    SHARED_ALLOC = (
        EFFECT  # arg: Allocation. The address of new shared memory, which lives to its last use.
    )
    # (scalar). The same value, computed before this point. If it is a buffer's address, what is
    # read through it is read after this point.
    SEQUENCE_POINT = EFFECT
    # (addresses, one bool, values), arg: PureStore. A new buffer that these values were stored to.
    PURE_SHARED_STORE = PURE
    PURE_MMA = PURE  # An MMA.
    PURE_SHARED_LOAD = PURE  # A SHARED_LOAD from a buffer that does not change.


class MmaSteps(NamedTuple):
    """Matrix instructions in order. A step (i, j, k) adds `a[i] @ b[j]` to `acc[k]`.

    These count fragments: runs of as many registers as the instruction's layout of that operand.
    """

    instruction: MatrixInstruction
    steps: tuple[tuple[int, int, int], ...]
    promoted: bool = False  # each starts from zero, and an fp32 addition puts its result in acc

    def __repr__(self) -> str:
        return f"{len(self.steps)} x {self.instruction.name}"


class MatrixDescriptor(NamedTuple):
    """How a group's product finds its way through a tile, in bytes."""

    swizzle: int  # the length of a row
    transposed: bool  # whether rows run along m or n, and not along k
    panel: int  # from one column of rows to the next


class WgmmaSteps(NamedTuple):
    """A step (i, j, k) adds a 64 x n product, over 32 bytes of k, to fragment k of acc.

    j counts bytes from b's address. i does so from a's, or counts fragments if a is in registers.
    """

    operands: tuple[DType, DType]
    n: int
    a: MatrixDescriptor | None
    b: MatrixDescriptor
    steps: tuple[tuple[int, int, int], ...]
    in_place: bool  # acc has no other use, and may be in flight
    # If set, so many steps of a fragment start from zero and are waited for, and an fp32 addition
    # puts their sum in acc.
    promote_every: int | None = None


class TmaBoxes(NamedTuple):
    """The copies that make up a tile: the offset of each in bytes, and in the first coordinates."""

    tensor_map: int
    places: tuple[tuple[int, tuple[int, ...]], ...]


class AliasInfo(NamedTuple):
    """What barrier insertion needs to know of a global access. Renderers ignore it."""

    allocations: Allocations
    layout: Layout
    replicated: bool  # whether several threads access one element


class GlobalAccess(NamedTuple):
    offsets: tuple[int, ...]
    how: Access | Atomic
    reach: AliasInfo


class SharedAccess(NamedTuple):
    """With `matrix`, a vector is one to four words of an `ldmatrix` or `stmatrix`."""

    offsets: tuple[int, ...]
    matrix: Literal["plain", "transposed"] | None = None


class CpAsync(NamedTuple):
    size: int  # of each vector: 4, 8 or 16 bytes
    shared_offsets: tuple[int, ...]
    source: GlobalAccess


class Allocation(NamedTuple):
    size: int
    alignment: int
    purpose: str  # in the user's terms
    managed: bool = False  # its own accesses are already ordered by barriers and waits


class PureStore(NamedTuple):
    space: Allocation
    access: SharedAccess
    eager: (
        bool  # whether to store early, so as to share a barrier with an earlier PURE_SHARED_STORE
    )


class PrintLines(NamedTuple):
    """The block's `Print`, and how many of the sources are indices."""

    prefix: str
    hex: bool
    rank: int
