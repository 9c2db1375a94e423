"""The cost function of layout assignment: what each kind of work takes in a given layout.

The unit is one instruction of one warp. A layout with replicas has more registers in each thread,
so repeated work needs no term of its own. The weights are estimates from the vendors' throughput
figures, and only their order matters. dataflow.py says how often each cost is paid.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from blockdsl.gpu.context import Context
from blockdsl.gpu.layouts.coalescing import AccessPattern
from blockdsl.gpu.layouts.conversion import plan_within_warps
from blockdsl.gpu.layouts.linear import Bases, Layout
from blockdsl.gpu.layouts.shared import WORD, SharedLayout, plan_shared_access
from blockdsl.ir.declaration import OpKind
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.shapes import log2
from blockdsl.ir.uop import UOp

GLOBAL_ACCESS = (
    12  # for 32 lanes of an instruction, with its address, its mask and its place in the queue
)
CACHE_LINE, LINE_BYTES = 2, 128  # for each line that a warp's access touches
SECTOR, SECTOR_BYTES = 1, 32  # for each sector that a store sends on, however little of it
BANK_CYCLE = 2  # for which an access to shared memory, or a shuffle, keeps the banks busy
BARRIER = 40
MULTIPLY_ADDS = 512  # that a matrix unit does in the time of an instruction
THREAD_INDEX = 6  # to work out which lane or register a conversion within a warp takes
SPILL = 8  # for each register that a block takes beyond half of a thread's
LIVE_REGISTERS = 4  # So many registers that stay live cost an instruction.

_OPS: dict[OpKind, int] = {
    Op.BITCAST: 0,
    **dict.fromkeys((Op.EXP2, Op.LOG2, Op.RSQRT, Op.SQRT, Op.FDIV, Op.IDIV, Op.MOD), 4),
    **dict.fromkeys((Op.MATH, Op.CUSTOM), 8),
}


def op_cost(nodes: Iterable[UOp]) -> int:
    """Return what these elementwise ops take for one element."""
    return sum(
        _OPS.get(node.op, 1) * (2 if node.dtype.bits > 32 else 1)
        for node in nodes
        if node.op in Group.ELEMENTWISE or node.op in _OPS
    )


def words(layout: Layout, itemsize: int) -> int:
    """Return the 32-bit registers that a block takes in each thread."""
    return max(1, layout.length * itemsize // WORD)


class Costs:
    """Prices work on one chip. It remembers the prices of conversions."""

    def __init__(self, context: Context) -> None:
        self.context, self.chip = context, context.chip
        self._word_cycles = max(1, self.chip.wave_size * WORD // self.chip.bank_bytes)
        self.shuffle = 1 + BANK_CYCLE * self._word_cycles
        self._registers = context.registers
        self._conversions: dict[tuple[Layout, Layout, int, bool], int] = {}

    def spills(self, layout: Layout, itemsize: int) -> int:
        return SPILL * max(0, words(layout, itemsize) - self._registers // 2)

    def is_reread(self, layout: Layout, itemsize: int) -> bool:
        """Return whether dots that have this operand in common each load it for themselves."""
        return words(layout, itemsize) > self._registers // 8 + 1

    def live(self, layout: Layout, itemsize: int) -> int:
        """Return what a block costs each iteration of a loop through which it stays in registers.

        It grows with the square of the block's share of them, as spills become likely.
        """
        count = words(layout, itemsize)
        return count // LIVE_REGISTERS + LIVE_REGISTERS * count * count // self._registers

    def global_access(
        self, pattern: AccessPattern, strides: Mapping[int, int], layout: Layout, *, storing: bool
    ) -> int:
        """Return the cost of an access whose index bits step by `strides` bytes, where known."""
        steps = [strides.get(base, LINE_BYTES) for base in layout.lanes if base]
        lines, sectors = (1 << sum(x >= size for x in steps) for size in (LINE_BYTES, SECTOR_BYTES))
        each = GLOBAL_ACCESS * self._word_cycles + CACHE_LINE * lines + SECTOR * sectors * storing
        return each * (layout.length >> len(pattern.vector_in(layout)))

    def shared_access(
        self, layout: Layout, shared: SharedLayout, *, storing: bool, swizzles: bool = False
    ) -> int:
        """Return the cost of a load or store. A buffer that `swizzles` has no bank conflicts."""
        plan = plan_shared_access(layout, shared, self.chip, storing=storing)
        conflicts = 1 if swizzles else plan.conflicts(shared, self.chip)
        return self._shared(layout, shared.itemsize, plan.starts.length, conflicts) + plan.moves

    def shared_access_at_best(self, numel: int, itemsize: int) -> int:
        """Return the least that it can cost to load or store so many elements."""
        count = max(1, numel * itemsize // WORD // self.context.threads)
        return count * (1 + BANK_CYCLE * self._word_cycles)

    def overlapped(self, layout: Layout, itemsize: int) -> int:
        """Return the part of an operand's load that is hidden under the dot's own instructions."""
        return BANK_CYCLE * words(layout, itemsize) * self._word_cycles // 2

    def _shared(self, layout: Layout, itemsize: int, instructions: int, conflicts: int = 1) -> int:
        cycles = max(instructions, words(layout, itemsize)) * self._word_cycles * conflicts
        return instructions + BANK_CYCLE * cycles

    def conversion(self, source: Layout, layout: Layout, itemsize: int, dot_operand: bool) -> int:
        """Return the cost of a conversion from `source` to `layout`, which is 0 if none is needed.

        A dot's operands share a barrier, and are read a piece at a time.
        """
        key = source, layout, itemsize, dot_operand
        if (cost := self._conversions.get(key)) is not None:
            return cost
        if source.holds(layout):
            cost = 0
        elif plan := plan_within_warps(source, layout, itemsize, dot_operand):
            cycles = self._word_cycles * plan.cost.shuffles
            cost = THREAD_INDEX + plan.cost.instructions + BANK_CYCLE * cycles
        else:
            cost = self._round_trip(source, layout, itemsize) + BARRIER
            cost -= BARRIER // 2 + self.overlapped(layout, itemsize) if dot_operand else 0
        if cost and not dot_operand:
            cost += self.spills(layout, itemsize)
        self._conversions[key] = cost
        return cost

    def _round_trip(self, source: Layout, layout: Layout, itemsize: int) -> int:
        """Estimate what `choose_shared_layout` will find, in far less time than it takes.

        One side gets its widest vectors. The other has vectors of the bits that both keep in
        registers, or moves whole matrices.
        """
        chip, reached = self.chip, (*layout.registers, *layout.threads)
        source = source.with_registers(base for base in source.registers if base in reached)
        widest = log2(chip.vector_bytes // itemsize)
        common = sum(base in layout.registers for base in source.registers)
        same_words = itemsize >= WORD or min(source.registers, default=0) in layout.registers

        def accesses(side: Layout, vector: int) -> int:
            return self._shared(side, itemsize, max(1, side.length >> min(vector, widest)))

        def led_by(leader: Layout, other: Layout, matrix: bool) -> int:
            held = set(leader.registers).issuperset
            plain = itemsize << common >= WORD >= itemsize and held(other.lanes[:2])
            fits = matrix and (plain or (itemsize == 2 and held(other.lanes[2:])))
            moves = 0 if fits or same_words else words(leader, itemsize) + words(other, itemsize)
            return accesses(leader, widest) + accesses(other, widest if fits else common) + moves

        return min(led_by(source, layout, chip.ldmatrix), led_by(layout, source, chip.stmatrix))

    def staged_gather(self, source: Layout, layout: Layout, itemsize: int) -> int:
        """Return the cost of a gather through shared memory. Its loads are taken to conflict."""
        stores = self._shared(source, itemsize, words(source, itemsize))
        return stores + BARRIER + layout.length + self._shared(layout, itemsize, layout.length, 2)

    def combining(
        self, layout: Layout, axis: Bases, combiner: int, operands: int, scattered: Bases = ()
    ) -> int:
        """Return the cost of combining along these index bits, in their order.

        A bit in registers halves what is left. Any other moves all of that between threads, or
        half of it if the bit is among the `scattered` ones.
        """
        count, cost = layout.length, 0
        move = operands * self.shuffle
        for bit in axis:
            if bit in layout.registers:
                count //= 2
                cost += count * combiner
            elif bit in scattered:
                count //= 2
                cost += count * (combiner + move + 2 * operands)
            else:
                cost += count * (combiner + move * (1 if bit in layout.lanes else 2))
        if any(bit in layout.warps for bit in axis):
            return cost + BARRIER + move * ((count << len(scattered)) - count)
        return cost + move * (count << len(scattered)) * bool(scattered)
