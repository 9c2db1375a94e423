"""Emits the prefetch instructions for the blocks that the fusion plan has given to a loop nest."""

from __future__ import annotations

from blockdsl.backends.cpu.codegen.memory import StridedAddress
from blockdsl.backends.cpu.codegen.vectorize import Codegen, Vectorizer
from blockdsl.backends.cpu.fusion.plan import LoopNest
from blockdsl.backends.cpu.index import Index, constant
from blockdsl.backends.cpu.runtime.abi import CACHE_LINE
from blockdsl.ir.dtypes import pointee
from blockdsl.ir.shapes import log2

_MOST_AT_ONCE = 16  # cache lines of one block in one iteration


def prefetch(codegen: Codegen, nest: LoopNest, progress: Index, chunk: Index = ()) -> None:
    """Prefetch one share of each of the nest's blocks. `progress` is the number of the share.

    `chunk` is the index of the nest's current chunk. A block of the nest's own shape is fetched in
    that order, so that as many rows are under way as the nest reads at a time.
    """
    f = codegen.f
    for block in nest.prefetches:
        within = log2(min(block.shape[-1], CACHE_LINE // pointee(block.dtype).itemsize))
        lines = log2(block.numel) - within
        counted = progress[max(0, len(progress) - lines) :]
        spare = lines - len(counted)  # the bits that number a line within its share
        places = [*range(within, within + spare)]
        index = [*constant(-1, within + spare), *counted]
        if chunk and block.shape == nest.domain.shape:
            places = [n for n in range(within, len(chunk)) if chunk[n].source.counter is None]
            index, spare = [*constant(-1, within), *chunk[within:]], len(places)
        if 1 << spare > _MOST_AT_ONCE:
            continue
        for line in range(1 << spare):
            for place, bit in zip(places, constant(line, spare)):
                index[place] = bit
            address = Vectorizer(codegen, nest, 1).address(block, tuple(index))
            assert isinstance(address, StridedAddress)
            read, second_level, data = (f.integer(n, "i32") for n in (0, 2, 1))
            f.call("llvm.prefetch.p0", "void", [address.first(), read, second_level, data])
