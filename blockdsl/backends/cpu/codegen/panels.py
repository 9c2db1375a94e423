"""Emits the packing of panels, and the cache in which a thread keeps them from program to program.

Each operand has a ring of slots, and a slot holds all the chunks of one panel. A table remembers
the keys of the latest misses, even those whose slots have been reused. The ring starts with one
slot, and grows only when such a key comes back, to just the size that would have kept it. If no key
comes back, it shrinks to a single chunk. So memory is touched only where programs share operands:

    a GEMM in groups of 8 rows of tiles:   8 slots for the left operand, and 1 for the right one
    a batch of GEMMs of one tile each:     one chunk for each operand

A bit of `abi.Thread.KEPT` says whether an operand's table is from this launch.
"""

from __future__ import annotations

import enum

from blockdsl.backends.cpu.codegen.loop_nest import EVERY_BIT, NestEmitter, memory_order
from blockdsl.backends.cpu.codegen.memory import Stride, StridedAddress, row_major
from blockdsl.backends.cpu.codegen.vectorize import Codegen, Vectorizer
from blockdsl.backends.cpu.fusion.allocation import REMEMBERED_KEYS, panel_table_bytes
from blockdsl.backends.cpu.fusion.plan import LoopNest
from blockdsl.backends.cpu.index import Index
from blockdsl.backends.cpu.ops import CpuOp, PanelState
from blockdsl.backends.cpu.runtime import abi
from blockdsl.backends.cpu.runtime.abi import get, put
from blockdsl.backends.llvm.builder import Value
from blockdsl.ir.shapes import log2

_PATIENCE = 2  # the misses after which a ring that has never helped is given up


class _Word(enum.IntEnum):
    """The words of a table. Misses are numbered from 0, and miss n has the slot n % SLOTS."""

    MISSES = 0
    OLDEST = 1  # the first miss since the slots were last rearranged
    SLOTS = 2
    SLOT_BYTES = 3
    HAS_HELPED = 4  # whether any key has come back
    KEYS = 8  # of miss n, at n % REMEMBERED_KEYS


def pack(codegen: Codegen, nest: LoopNest) -> None:
    block, start, _ = nest.node.src
    element, (rows, columns) = codegen.alu.dialect.type(block.dtype), block.shape
    strides = row_major(log2(columns)) + tuple(
        Stride(nest.node.arg.pitch << n) for n in range(log2(rows))
    )
    lanes = min(columns, codegen.cpu.lanes())

    def vector(vectorizer: Vectorizer, index: Index) -> None:
        address = StridedAddress(codegen.scalars[start], element, strides, index, lanes)
        vectorizer.memory.store(address, codegen.f.integer(1, "i1"), vectorizer.value(block, index))

    NestEmitter(codegen, nest, memory_order(nest, lanes), lanes, may_walk=EVERY_BIT).run(vector)


def packed(codegen: Codegen, nest: LoopNest) -> None:
    codegen.scalars[nest.node] = codegen.scalars[nest.node.operand("start")]


def panels(codegen: Codegen, nest: LoopNest) -> None:
    """Emit the lookup of a panel, which claims a slot for it if it is not there."""
    f, node, table = codegen.f, nest.node, codegen.address(nest)
    memory = table.gep(panel_table_bytes(node)).convert("ptrtoint", "i64")
    if not node.src:
        codegen.scalars[node] = memory
        return
    chunks, *key = (codegen.scalars[word] for word in node.src)
    _open(codegen, nest, table)
    capacity = f.integer(node.arg.capacity)
    needed = chunks.intrinsic("umin", capacity) * node.arg.chunk
    misses, found = get(table, _Word.MISSES), f.variable(memory | PanelState.NEW)

    def slot(miss: Value) -> Value:
        offset = miss.binary("urem", get(table, _Word.SLOTS)) * get(table, _Word.SLOT_BYTES)
        return memory + offset | PanelState.KEPT

    def rearrange(slots: Value) -> None:
        most = capacity.binary("udiv", get(table, _Word.SLOT_BYTES))
        put(table, _Word.SLOTS, slots.intrinsic("umin", most))
        put(table, _Word.OLDEST, misses)

    def claim(age: Value) -> None:
        fits = (age * get(table, _Word.SLOT_BYTES)).compare("ule", capacity)
        with f.if_then(age.compare("ugt", get(table, _Word.SLOTS)) & fits):
            rearrange(age)
            put(table, _Word.HAS_HELPED, 1)
        with f.if_then(
            get(table, _Word.HAS_HELPED).compare("eq", 0) & misses.compare("uge", _PATIENCE)
        ):
            put(table, _Word.SLOTS, 0)
        for position, word in enumerate(key):
            put(_key_of(table, misses, len(key)), position, word)
        put(table, _Word.MISSES, misses + 1)
        with f.if_then(get(table, _Word.SLOTS).compare("ne", 0)):
            found.set(slot(misses) | PanelState.NEW)

    def reuse(age: Value) -> None:
        put(table, _Word.HAS_HELPED, 1)
        found.set(slot(misses - age))

    def look_up() -> None:
        with f.if_then(needed.compare("ugt", get(table, _Word.SLOT_BYTES))):
            put(table, _Word.SLOT_BYTES, needed)
            rearrange(get(table, _Word.SLOTS))
        age = _age(table, misses, key)
        kept = get(table, _Word.SLOTS).intrinsic("umin", misses - get(table, _Word.OLDEST))
        f.if_else((age - 1).compare("ult", kept), lambda: reuse(age), lambda: claim(age))

    # A panel that is too large is packed chunk by chunk, over the first slot.
    f.if_else(needed.compare("ule", capacity), look_up, lambda: put(table, _Word.OLDEST, misses))
    codegen.scalars[node] = found.get()


def _open(codegen: Codegen, nest: LoopNest, table: Value) -> None:
    """Clear a table, unless it is from this launch."""
    cached = [node for node in codegen.plan.nests if node.op is CpuOp.PANELS and node.src]
    bit, kept = 1 << cached.index(nest.node), get(codegen.thread, abi.Thread.KEPT)
    with codegen.f.if_then((kept & bit).compare("eq", 0), likely=False):
        put(codegen.thread, abi.Thread.KEPT, kept | bit)
        for word in (_Word.MISSES, _Word.OLDEST, _Word.HAS_HELPED):
            put(table, word, 0)
        put(table, _Word.SLOTS, 1)
        put(table, _Word.SLOT_BYTES, nest.node.arg.chunk)


def _key_of(table: Value, miss: Value, length: int) -> Value:
    return table.gep((miss & REMEMBERED_KEYS - 1) * length + _Word.KEYS, "i64")


def _age(table: Value, misses: Value, key: list[Value]) -> Value:
    """Return how many misses ago `key` last missed, or 0 if the table does not have it."""
    f = table.function
    age, remembered = f.variable(f.integer(0)), misses.intrinsic("umin", f.integer(REMEMBERED_KEYS))
    with f.infinite_loop() as break_if:
        age.set(older := age.get() + 1)
        break_if(older.compare("ugt", remembered))
        entry, difference = _key_of(table, misses - older, len(key)), f.integer(0)
        for position, word in enumerate(key):
            difference |= get(entry, position) ^ word
        break_if(difference.compare("eq", 0))
    return age.get().compare("ugt", remembered).select(f.integer(0), age.get())
