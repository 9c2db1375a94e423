"""Buffer allocation: gives each materialized block an offset in the thread's scratch memory.

Buffers whose live ranges do not overlap share memory. A loop-carried block has one buffer for all
iterations. Its next value is computed straight into that buffer if nothing still needs the old one.
"""

from __future__ import annotations

import math

from blockdsl.analysis.liveness import LiveRange, Request, allocate_first_fit
from blockdsl.backends.cpu.fusion.plan import FusionPlan, LoopNest, yield_targets
from blockdsl.backends.cpu.index import whole
from blockdsl.backends.cpu.ops import CpuOp
from blockdsl.backends.cpu.runtime.abi import CACHE_LINE
from blockdsl.errors import Location, OutOfResources
from blockdsl.ir.ops import Op
from blockdsl.ir.uop import UOp, results_of

MAX_SCRATCH_BYTES = 256 << 20
REMEMBERED_KEYS = 128  # in the table of an operand's panels: see codegen/panels.py

BufferOwner = UOp | LoopNest  # a materialized block, or a nest that needs room of its own


class Scratch:
    """The layout of scratch memory: `scratch[block]` is the offset of a block's buffer.

    A copy at the end of a loop's body is `staged` if it or a later copy needs the old value of its
    target. It writes to a temporary buffer, which goes to the target when all the copies are done.
    """

    def __init__(self, plan: FusionPlan, location: Location | None) -> None:
        self._plan = plan
        self._nests = plan.all_nests()
        # This maps a block to the block whose buffer it uses.
        self._shares: dict[BufferOwner, BufferOwner] = {}
        # The nests that read each block, and whether only at the element that they are writing.
        self._readers: dict[UOp, list[tuple[LoopNest, bool]]] = {}
        for nest in self._nests:
            for block, index in nest.inputs:
                same_element = index == whole(nest.domain.numel) and block.numel == 1 << len(index)
                if (
                    nest.node.op is CpuOp.STREAMED and nest.into is None
                ):  # Its domain is not its output.
                    once = sum(other is block for other, _ in nest.inputs) == 1
                    same_element = once and block is nest.node.operand("acc")
                self._readers.setdefault(block, []).append((nest, same_element))
        self.staged: set[LoopNest] = set()
        for loop in plan.entry_copies:
            self._carry(loop)
        by_birth = sorted(self._requests().items(), key=lambda item: item[1].live.first)
        self._places = allocate_first_fit(dict(by_birth))
        self.size = max((place.stop for place in self._places.values()), default=0)
        if self.size > MAX_SCRATCH_BYTES:
            raise OutOfResources(
                f"the kernel keeps {self.size} bytes of blocks alive at once, "
                f"over the CPU's limit of {MAX_SCRATCH_BYTES}",
                "Use smaller blocks, or fewer of them at a time.",
                location,
            )

    def __getitem__(self, user: BufferOwner) -> int:
        return self._places[self.owner(user)].start

    def __contains__(self, user: BufferOwner) -> bool:
        return self.owner(user) in self._places

    def in_place(self, copy: LoopNest) -> bool:
        """Return whether a copy has nothing to do, since its source is in the target's buffer."""
        return self.owner(copy.node) is copy.into

    def owner(self, user: BufferOwner) -> BufferOwner:
        """Return the owner of the buffer that `user` uses, which is usually `user` itself."""
        return self._shares.get(user, user)

    def _carry(self, loop: UOp) -> None:
        """Choose how each carried block gets its next value: in place, copied, or staged."""
        self._shares.update(zip(results_of(loop), yield_targets(loop)))

        def free_after(block: UOp, writer: LoopNest) -> bool:
            return all(
                reader.time < writer.time or (reader is writer and same_element)
                for reader, same_element in self._readers.get(block, ())
            )

        for copy in self._plan.exit_copies[loop.body]:
            assert copy.into is not None
            producer = self._plan.nests.get(copy.node)
            fresh = producer is not None and producer.region is loop.body and producer.node.shape
            taken = copy.node in self._shares or copy.node in self._plan.elidable
            taken |= copy.node.op is Op.HISTOGRAM  # It writes its elements in no set order.
            if producer and fresh and not taken and free_after(copy.into, producer):
                self._shares[copy.node] = copy.into
            elif copy.node is not copy.into and not free_after(copy.into, copy):
                self.staged.add(copy)

    def _requests(self) -> dict[BufferOwner, Request]:
        """Return the size and live range of each buffer, in the plan's times."""
        plan = self._plan
        requests: dict[BufferOwner, Request] = {}

        def touch(user: BufferOwner, time: int, size: int) -> None:
            known = requests.get(owner := self.owner(user))
            live = known.live.including(time) if known else LiveRange(time, time)
            lines = max(1, math.ceil(size / CACHE_LINE))
            requests[owner] = Request(lines * CACHE_LINE, CACHE_LINE, live)

        for nest in self._nests:
            for block in nest.outputs + ([] if nest.into is None else [nest.into]):
                touch(block, nest.time, _bytes(block))
            if nest in self.staged:
                for time in (nest.time, plan.ends[plan.schedule.owner[nest.region]]):
                    touch(nest, time, _bytes(nest.node))
            elif nest.node.op is Op.PRINT:
                touch(nest, nest.time, 8 * len(nest.node.src))  # for scalars
            elif nest.node.op is CpuOp.PANELS:  # They outlive the program.
                for time in (0, len(plan.times)):
                    touch(nest, time, panel_table_bytes(nest.node) + max(nest.node.arg))
            for block, _ in nest.inputs:
                made_in = plan.schedule.region_of[
                    block.operand("whole") if block.op is Op.RESULT else block
                ]
                loops = plan.loops_between(made_in, nest.region)
                touch(block, max([nest.time, *map(plan.ends.__getitem__, loops)]), _bytes(block))
        for loop, copies in plan.entry_copies.items():
            for copy in copies:
                assert copy.into is not None
                touch(copy.into, plan.ends[loop], _bytes(copy.into))
        return requests


def panel_table_bytes(panels: UOp) -> int:
    """Return the size of the table that precedes the panels: a line of counts, and the keys."""
    return CACHE_LINE + 8 * REMEMBERED_KEYS * (len(panels.src) - 1) if panels.src else 0


def _bytes(block: UOp) -> int:
    return block.numel * block.dtype.itemsize
