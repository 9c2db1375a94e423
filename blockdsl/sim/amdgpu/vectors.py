"""Vectors and structs: moving their elements, and bitcasts."""

from __future__ import annotations

import functools

import numpy as np

from blockdsl.errors import KernelFault
from blockdsl.sim.amdgpu.decoder import Decoder, Value, instruction
from blockdsl.sim.amdgpu.integers import cast_operands
from blockdsl.sim.amdgpu.syntax import Cursor, Type
from blockdsl.sim.batch import Batch
from blockdsl.sim.lanes import Array, Lanes


@instruction("extractelement")
def extract_element(decoder: Decoder, opcode: str, cursor: Cursor) -> Value:
    vector, index = decoder.operands(cursor)
    type = vector.type[:1]
    if index.slots[0] in decoder.known:
        return Value(type, (vector.slots[decoder.immediate(index)],))

    def choose(at: Array, *elements: Array) -> Array:
        return np.select([at == n for n in range(len(elements))], elements, elements[0])

    elements = [Value(type, (slot,)) for slot in vector.slots]
    return decoder.elementwise(type, choose, index, *elements, poison=lambda at, *x: at >= len(x))


@instruction("insertelement")
def insert_element(decoder: Decoder, opcode: str, cursor: Cursor) -> Value:
    vector, element, index = decoder.operands(cursor)
    slots = list(vector.slots)
    slots[decoder.immediate(index)] = element.slots[0]
    return Value(vector.type, tuple(slots))


@instruction("shufflevector")
def shuffle_vector(decoder: Decoder, opcode: str, cursor: Cursor) -> Value:
    a, b, picks = decoder.operands(cursor)
    both, poison = a.slots + b.slots, decoder.constant(a.type[0], None)
    known = decoder.known
    slots = tuple(both[known[pick]] if pick in known else poison for pick in picks.slots)
    return Value(a.type[:1] * len(slots), slots)


@instruction("extractvalue")
def extract_value(decoder: Decoder, opcode: str, cursor: Cursor) -> Value:
    """Decode `extractvalue`. The structs that intrinsics return have only scalar members."""
    struct = decoder.typed(cursor)
    cursor.expect(",")
    at = int(cursor.take())
    return Value((struct.type[at],), (struct.slots[at],))


@instruction("bitcast")
def bitcast(decoder: Decoder, opcode: str, cursor: Cursor) -> Value:
    _, value, type = cast_operands(decoder, cursor)
    return reinterpret(decoder, value, type)


def reinterpret(decoder: Decoder, value: Value, type: Type) -> Value:
    source, target = value.type[0], type[0]
    if source.bits * len(value.type) != target.bits * len(type):
        raise KernelFault("a bitcast must keep the number of bits")
    if source.bits == target.bits:
        return Value(type, value.slots)
    result = decoder.fresh(type)
    whole_bytes = all(scalar.bits == 8 * scalar.dtype.itemsize for scalar in (source, target))
    regroup = functools.partial(_regroup_bits, source=source.bits, target=type)

    def step(batch: Batch, lanes: Lanes) -> None:
        rows, undefined = batch.registers.read_columns(value.slots)
        convert = (lambda x: x.view(target.dtype)) if whole_bytes else regroup
        undefined = None if undefined is None else convert(undefined)
        batch.registers.write_columns(result.slots, convert(rows), undefined, lanes)

    decoder.emit(step)
    return result


def _regroup_bits(rows: Array, source: int, target: Type) -> Array:
    bits = rows.astype(np.uint64)[:, :, None] >> np.arange(source, dtype=np.uint64) & np.uint64(1)
    groups = bits.reshape(len(rows), len(target), -1) << np.arange(target[0].bits, dtype=np.uint64)
    regrouped: Array = groups.sum(axis=2).astype(target[0].dtype)
    return regrouped
