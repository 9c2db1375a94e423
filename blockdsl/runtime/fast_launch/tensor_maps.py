"""Evaluates a kernel's `TensorFormulas` natively, and has the driver encode its tensor maps.

The native code reads a table of words from first to last:

    table     the address of cuTensorMapEncodeTiled, a count, and that many maps
    map       a count, and that many bounds; the five enums; the box; the rank; the count of
              sizes; then the formulas of the address, the reach, each size, and each stride
    bound     a formula, its lowest and highest value, and the bits that it must not have
    formula   a count, and that many terms
    term      a factor, a count, and the positions of that many of the launch's words

The maps depend only on the launch's words, so a memo keeps the last words and their maps. It is
read and written while the GIL is held, and the driver gets a copy.
"""

from __future__ import annotations

import ctypes
import enum
from collections.abc import Sequence
from typing import Any

from blockdsl.backends.cpu.runtime.abi import field, get, put
from blockdsl.backends.device.parameters import OPAQUE_BYTES
from blockdsl.backends.llvm.builder import Function, Module, Value
from blockdsl.backends.nvidia.driver import DRIVER, LARGE_TENSOR_BIT, LARGE_TENSOR_BYTES
from blockdsl.backends.nvidia.tensor_maps import TensorFormulas
from blockdsl.gpu.tma.tensor_map import LARGEST_SIZE, Formula
from blockdsl.runtime.fast_launch.cpython import at, same
from blockdsl.runtime.fast_launch.layout import INT64, Keeper, Unrecordable

MAX_MAPS = 32
MEMORY_BYTES = (MAX_MAPS + 1) * OPAQUE_BYTES  # one more, for their alignment
_MAX_RANK = 5


class _Memo(enum.IntEnum):
    """After these words come the maps, and then the words of the launch that they are for."""

    IS_FILLED = 0
    MAPS = 1
    WORD_BYTES = 2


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
    """Write `i1 encode_maps(table, words, first)`: false if a map is not valid."""
    table, words, first = f.params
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
    encode = _take(cursor).convert("inttoptr", "ptr")
    with f.for_range(_take(cursor)) as number:
        with f.for_range(_take(cursor)):
            value, low, high, bits = formula(), _take(cursor), _take(cursor), _take(cursor)
            require(value.compare("sge", low) & value.compare("sle", high) & same(value & bits, 0))
        data_type, *modes = (take32() for _ in range(5))
        for axis in range(2):
            box.gep(axis, "i32").store(take32(), align=4)
        rank, sized, address, reach = _take(cursor), _take(cursor), formula(), formula()
        with f.for_range(sized) as dimension:
            put(sizes.gep(dimension, "i64"), 0, formula())
        with f.for_range(rank - 1) as dimension:
            put(strides.gep(dimension, "i64"), 0, stride := formula())
            with f.if_then((dimension + 1).compare("uge", sized)):
                count = (reach + stride - 1).binary("udiv", stride)
                require(count.compare("ult", LARGEST_SIZE))
                put(sizes.gep(dimension, "i64"), 1, count)
        encoded = first.gep(number * OPAQUE_BYTES)
        shape = [rank.convert("trunc", "i32"), address, sizes, strides, box, steps]
        require(same(f.call(encode, "i32", [encoded, data_type, *shape, *modes]), 0))
        with f.if_then(reach.compare("ult", LARGE_TENSOR_BYTES)):
            word, bit = divmod(LARGE_TENSOR_BIT.bit_length() - 1, 64)
            put(encoded, word, get(encoded, word) & ~(1 << bit))
    f.ret(f.integer(1, "i1"))


def _pass_maps(f: Function) -> None:
    """Write `i1 pass_maps(table, memo, words, memory, parameters)`: false if a map is not valid."""
    table, memo, words, memory, parameters = f.params
    first = memory.gep((f.integer(0) - memory.convert("ptrtoint", "i64")) & (OPAQUE_BYTES - 1))
    count, word_bytes = get(memo, _Memo.MAPS), get(memo, _Memo.WORD_BYTES)
    last_maps, map_bytes = field(memo, len(_Memo)), count * OPAQUE_BYTES
    last_words = last_maps.gep(map_bytes)
    differs = ~same(f.call("memcmp", "i32", [words, last_words, word_bytes]), 0)
    with f.if_then(differs | same(get(memo, _Memo.IS_FILLED), 0)):
        with f.if_then(~f.call("encode_maps", "i1", [table, words, first])):
            f.ret(f.integer(0, "i1"))
        f.call("memcpy", "ptr", [last_maps, first, map_bytes])
        f.call("memcpy", "ptr", [last_words, words, word_bytes])
        put(memo, _Memo.IS_FILLED, 1)
    f.call("memcpy", "ptr", [first, last_maps, map_bytes])
    with f.for_range(count) as number:
        parameters.gep(number, "ptr").store(first.gep(number * OPAQUE_BYTES), align=8)
    f.ret(f.integer(1, "i1"))


def define(module: Module) -> None:
    _evaluate(module.define("evaluate", "i1", ["ptr"] * 3, "internal"))
    _encode_maps(module.define("encode_maps", "i1", ["ptr"] * 3, "internal"))
    _pass_maps(module.define("pass_maps", "i1", ["ptr"] * 5, "internal"))


def empty_memo(binary: Any, words: Sequence[int], keeper: Keeper) -> int:
    """Return the address of a `_Memo`. The last of `words` is where the parameters end."""
    maps = len(binary.tensor_maps)
    size = len(_Memo) + maps * OPAQUE_BYTES // 8 + words[-1]
    keeper.keep(memo := (ctypes.c_int64 * size)(0, maps, words[-1] * 8))
    return ctypes.addressof(memo)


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
        found += [*spec.box, rank, len(spec.sizes)]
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
