"""The packed operands of a MATMUL, as the microkernels see them: addresses, counts and a test."""

from __future__ import annotations

from blockdsl.backends.cpu.codegen.prefetch import prefetch
from blockdsl.backends.cpu.codegen.vectorize import Codegen, Vectorizer
from blockdsl.backends.cpu.fusion.plan import LoopNest
from blockdsl.backends.cpu.index import Index, constant, counted
from blockdsl.backends.cpu.ops import Packing
from blockdsl.backends.llvm.builder import Value, Variable
from blockdsl.ir.dtypes import pointee
from blockdsl.ir.shapes import log2
from blockdsl.ir.uop import UOp

_SCANNED_LANES = 64  # that the test for subnormals reads at a time
# From this sum of two bf16 exponent fields up, a product is a multiple of the least normal fp32.
_LEAST_EXPONENT_SUM = 2 * (127 + 7) - 126


class PackedOperands:
    """The operands of one product of a batch. Each is a block, or a pointer to a panel."""

    def __init__(self, codegen: Codegen, nest: LoopNest, batch: Index) -> None:
        self.codegen, self.nest, self.batch = codegen, nest, batch
        self.packing: Packing = nest.node.arg
        self.a, self.b = nest.node.operands("a", "b")
        self.m, self.n = nest.node.shape[-2:]
        self.word = (
            codegen.alu.dialect.type(nest.node.dtype) if self.packing.instruction is None else "i32"
        )
        self.rows = codegen.count(nest.node.operand("rows"))
        self.panels = codegen.count(nest.node.operand("columns"), self.packing.width)

    def runs(self, words: int) -> Value:
        """Return how many runs of `words` the depth has."""
        return self.codegen.count(self.nest.node.operand("depth"), words)

    def row_index(self, row: Value) -> Index:
        return counted(row, self.m) + self.batch

    def panel_index(self, panel: Value) -> Index:
        return counted(panel, self.n // self.packing.width)

    def row(self, top: Value, below: int = 0) -> Value:
        """Return the address of a row of `a`."""
        if self.a.shape:
            return self._start(self.a, self.row_index(top + below))
        pitch = self.packing.pitch * pointee(self.a.dtype).itemsize
        return self.codegen.scalars[self.a].gep(top * pitch).gep(below * pitch)

    def panel(self, number: Value) -> Value:
        """Return the address of a panel of `b`."""
        if self.b.shape:
            return self._start(self.b, self.panel_index(number) + self.batch)
        return self.codegen.scalars[self.b].gep(number * self.packing.panel, self.word)

    def _start(self, block: UOp, high: Index) -> Value:
        index = constant(0, log2(block.numel) - len(high)) + high
        return Vectorizer(self.codegen, self.nest, 1).buffer_address(block, index).first()

    def prefetch(self, progress: Variable, height: int, words: int) -> None:
        """Prefetch the next share of the nest's blocks, in a loop with tiles of this size.

        `progress` counts the shares so far.
        """
        if not self.nest.prefetches:
            return
        tiles = -(-self.m // height) * self.n // self.packing.width
        shares = 1 << log2(tiles * self.packing.depth // words)
        progress.set((done := progress.get()) + 1)
        with self.codegen.f.if_then(done.compare("ult", shares)):
            prefetch(self.codegen, self.nest, counted(done, shares))

    def stay_normal(self) -> Value:
        """Return whether no bf16 operand is subnormal, and no sum of products can be."""
        f, (_, width, _, step, *_) = self.codegen.f, self.packing
        least = []
        for count, start, words in ((self.rows, self.row, 1), (self.panels, self.panel, width)):
            lanes = min(2 * step * words, _SCANNED_LANES)
            lowest = f.variable(f.integer(-1, "i16").splat(lanes))
            with f.for_range(count) as number:
                first = start(number)
                with f.for_range(self.runs(step) * (2 * step * words // lanes)) as part:
                    # The shift drops the sign, and then zero wraps round to the greatest number.
                    codes = (first.gep(part * lanes, "i16").load("i16", lanes) << 1) - 1
                    lowest.set(lowest.get().intrinsic("umin", codes))
            least.append(f.call(f"llvm.vector.reduce.umin.v{lanes}i16", "i16", [lowest.get()]) >> 8)
        left, right = least
        normal = left.compare("ne", 0) & right.compare("ne", 0)
        return normal & (left + right).compare("uge", _LEAST_EXPONENT_SUM)
