"""Evaluates a kernel's `TensorFormulas` natively, and has the driver encode its tensor maps.

The native code reads a table of words from first to last:

    table     the address of cuTensorMapEncodeTiled, a count, and that many maps
    map       a count, and that many bounds; the five enums; the box; the rank; then the formulas
              of the address, the reach, two sizes, and each stride
    bound     a formula, its lowest and highest value, and the bits that it must not have
    formula   a count, and that many terms
    term      a factor, a count, and the positions of that many of the launch's words
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from blockdsl.backends.cpu.runtime.abi import get, put
from blockdsl.backends.device.parameters import OPAQUE_BYTES
from blockdsl.backends.llvm.builder import Function, Module, Value
from blockdsl.backends.nvidia.driver import DRIVER, LARGE_TENSOR_BIT, LARGE_TENSOR_BYTES
from blockdsl.backends.nvidia.tensor_maps import TensorFormulas
from blockdsl.gpu.tma.tensor_map import LARGEST_SIZE, Formula
from blockdsl.runtime.fast_launch.cpython import at, same
from blockdsl.runtime.fast_launch.layout import INT64, Unrecordable

MAX_MAPS = 32
MEMORY_BYTES = (MAX_MAPS + 1) * OPAQUE_BYTES  # one more, for their alignment
_MAX_RANK = 5


def _take(cursor: Value) -> Value:
    """Return the table's next word. `cursor` points at a pointer to it."""
    put(cursor, 0, (place := get(cursor, 0, "ptr")).gep(1, "i64"))
    return get(place, 0)


def _evaluate(f: Function) -> None:
    """Write `i1 evaluate(cursor, words, result)`, which reads a formula. Overflow gives false."""
    cursor, words, result = f.params

    def checked(instruction: str, a: Value, b: Value) -> Value:
        exact = a.convert("sext", "i128").binary(instruction, b.convert("sext", "i128"))
        value = exact.convert("trunc", "i64")
        with f.if_then(~same(value.convert("sext", "i128"), exact), likely=False):
            f.ret(f.integer(0, "i1"))
        return value

    total = f.variable(f.integer(0))
    with f.for_range(_take(cursor)):
        term = f.variable(_take(cursor))
        with f.for_range(_take(cursor)):
            term.set(checked("mul", term.get(), at(words, _take(cursor))))
        total.set(checked("add", total.get(), term.get()))
    put(result, 0, total.get())
    f.ret(f.integer(1, "i1"))


def _encode_maps(f: Function) -> None:
    """Write `i1 encode_maps(table, words, memory, parameters)`: false if a map is not valid."""
    table, words, memory, parameters = f.params
    cursor, result = f.variable(table).slot, f.variable(f.integer(0))

    def require(condition: Value) -> None:
        with f.if_then(~condition, likely=False):
            f.ret(f.integer(0, "i1"))

    def formula() -> Value:
        require(f.call("evaluate", "i1", [cursor, words, result.slot]))
        return result.get()

    def take32() -> Value:
        return _take(cursor).convert("trunc", "i32")

    sizes, strides, box, steps = (f.alloca(f"[{_MAX_RANK} x i64]") for _ in range(4))
    for axis in range(_MAX_RANK):
        for array in box, steps:
            array.gep(axis, "i32").store(f.integer(1, "i32"), align=4)
    first = memory.gep((f.integer(0) - memory.convert("ptrtoint", "i64")) & (OPAQUE_BYTES - 1))
    encode = _take(cursor).convert("inttoptr", "ptr")
    with f.for_range(_take(cursor)) as number:
        with f.for_range(_take(cursor)):
            value, low, high, bits = formula(), _take(cursor), _take(cursor), _take(cursor)
            require(value.compare("sge", low) & value.compare("sle", high) & same(value & bits, 0))
        data_type, *modes = (take32() for _ in range(5))
        for axis in range(2):
            box.gep(axis, "i32").store(take32(), align=4)
        rank, address, reach = _take(cursor), formula(), formula()
        for axis in range(2):
            put(sizes, axis, formula())
        put(strides, 0, formula())
        with f.for_range(rank - 2) as batch:
            put(strides.gep(batch, "i64"), 1, stride := formula())
            count = (reach + stride - 1).binary("udiv", stride)
            require(count.compare("ult", LARGEST_SIZE))
            put(sizes.gep(batch, "i64"), 2, count)
        encoded = first.gep(number * OPAQUE_BYTES)
        shape = [rank.convert("trunc", "i32"), address, sizes, strides, box, steps]
        require(same(f.call(encode, "i32", [encoded, data_type, *shape, *modes]), 0))
        with f.if_then(reach.compare("ult", LARGE_TENSOR_BYTES)):
            word, bit = divmod(LARGE_TENSOR_BIT.bit_length() - 1, 64)
            put(encoded, word, get(encoded, word) & ~(1 << bit))
        parameters.gep(number, "ptr").store(encoded, align=8)
    f.ret(f.integer(1, "i1"))


def define(module: Module) -> None:
    _evaluate(module.define("evaluate", "i1", ["ptr"] * 3, "internal"))
    _encode_maps(module.define("encode_maps", "i1", ["ptr"] * 4, "internal"))


def table(binary: Any, words: Sequence[int]) -> list[int]:
    """Return the table for a `PtxBinary`. `words` says where each of its parameters starts."""
    found = [DRIVER.entry_point("cuTensorMapEncodeTiled"), len(binary.tensor_maps)]
    for tensor in map(TensorFormulas.of, binary.tensor_maps):
        spec, rank = tensor.spec, 1 + len(tensor.strides)
        if len(binary.tensor_maps) > MAX_MAPS or rank > _MAX_RANK:
            raise Unrecordable
        places = [*words[:-1], *range(words[spec.argument], words[spec.argument + 1])]
        found.append(len(tensor.bounds))
        for bound in tensor.bounds:
            found += [*_words(bound.value, places), bound.low, bound.high, bound.multiple - 1]
        found += [*DRIVER.map_enums(spec.itemsize, spec.box[0] * spec.itemsize)]
        found += [*spec.box, rank]
        for each in tensor.address, tensor.reach, *spec.sizes, *tensor.strides:
            found += _words(each, places)
    if not all(int(word) in INT64 for word in found):
        raise Unrecordable
    return found


def _words(formula: Formula, places: Sequence[int]) -> list[int]:
    found = [len(formula.terms)]
    for factor, positions in formula.terms:
        found += [factor, len(positions), *(places[position] for position in positions)]
    return found
