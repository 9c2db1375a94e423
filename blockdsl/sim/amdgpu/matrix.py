"""The matrix cores: MFMA on CDNA and WMMA on RDNA, each `d = a @ b + c` for a whole wave.

Every shape is size x size x K. A lane holds part of row `lane % size` of `a`, and of that column of
`b`, `c` and `d`. Call `lane // size` its group. Then, for E values in a lane:

    a, b    value j has k = E * group + j; on RDNA 3 both groups hold all of k, and must agree
    c, d    value i is in the row that `_rows` gives

(RDNA 4 orders k differently, but in the same way in both operands, so the product is the same.) The
sum is taken in float64 and rounded once; the hardware's order of summation is not published.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from blockdsl.errors import KernelFault
from blockdsl.sim import floats
from blockdsl.sim.amdgpu.chips import CDNA, RDNA, Chip
from blockdsl.sim.amdgpu.decoder import Call, Decoder, Value, intrinsic
from blockdsl.sim.amdgpu.float8 import float8
from blockdsl.sim.batch import Batch
from blockdsl.sim.lanes import UNSIGNED, Array, Lanes, first, some
from blockdsl.sim.registers import all_bits

_NAME = re.compile(r"[a-z]\d\d\.(\d+)x\d+x(\d+)\.?(f8f6f4|[a-z]+\d+)(?:\.(fp8|bf8))?")
# For each operand type, the elements in `a` (size times K) of the instructions that exist.
_CDNA2 = {"f16": [256], "bf16": [256], "f32": [64], "f64": [64]}
_CDNA3 = {**_CDNA2, "i8": [512], "fp8": [512], "bf8": [512]}
_RDNA3 = {"f16": [256], "bf16": [256], "iu8": [256]}
_OPERAND_SIZES = {
    "cdna2": {**_CDNA2, "i8": [256]},
    "cdna3": {**_CDNA3, "xf32": [128]},
    "cdna4": {**_CDNA3, "f16": [256, 512], "bf16": [256, 512], "i8": [512, 1024], "f8f6f4": [2048]},
    "rdna3": _RDNA3,
    "rdna4": {**_RDNA3, "fp8": [256], "bf8": [256]},
}
_FORMATS = {"f16": floats.F16, "bf16": floats.BF16, "f32": floats.F32, "f64": floats.F64}


class _Operand(NamedTuple):
    value: Value
    size: int  # of an element, in bytes
    decode: Callable[[Array], Array]


def _operand(value: Value, kind: str, chip: Chip) -> _Operand:
    if kind in ("i8", "u8"):
        return _Operand(value, 1, lambda bits: bits.view(f"{kind[0]}1").astype(np.float64))
    if kind in ("fp8", "bf8"):
        return _Operand(value, 1, float8(kind, chip).decode)
    if kind == "xf32":
        return _Operand(value, 4, floats.decode_tf32)
    format = _FORMATS[kind]
    if chip.generation == "cdna2" and format.size == 2:  # its matrix cores flush subnormals
        return _Operand(value, 2, lambda bits: format.decode(format.flush(bits)))
    return _Operand(value, format.size, format.decode)


def _rows(chip: Chip, size: int, count: int, is_double: bool) -> Array:
    """Return the row of each accumulator value of each lane."""
    group, i = np.arange(chip.wave_size)[:, None] // size, np.arange(count)
    if chip.generation == "rdna3" or is_double:
        return chip.wave_size // size * i + group
    if chip.generation == "rdna4":
        return 8 * group + i
    return 8 * (i // 4) + 4 * group + i % 4


@intrinsic("amdgcn.mfma", chips=CDNA)
@intrinsic("amdgcn.wmma", chips=RDNA)
def matrix_product(decoder: Decoder, call: Call) -> Value:
    chip, match, args = decoder.chip, _NAME.search(call.name), call.args
    if not match or call.type[0].bits < 32:
        raise KernelFault(f"unknown instruction: a call of `@llvm.{call.name}`")
    size, depth, kinds = int(match[1]), int(match[2]), [match[3], match[4] or match[3]]
    if size * depth not in _OPERAND_SIZES[chip.generation].get(kinds[0], ()):
        raise KernelFault(f"{chip.name} has no `llvm.{call.name}`")
    if kinds[0] == "iu8":
        kinds = ["i8" if decoder.immediate(sign) else "u8" for sign in (args[0], args[2])]
        args = [args[1], *args[3:]]
    elif kinds[0] == "f8f6f4":
        kinds = [{0: "fp8", 1: "bf8"}[decoder.immediate(format)] for format in args[3:5]]
        args = args[:3] + args[5:]
    if any(map(decoder.immediate, args[3:])):
        raise KernelFault("the simulator has no broadcasts, scales or clamps of matrix operands")
    a, b = (_operand(value, kind, chip) for value, kind in zip(args, kinds))
    return _multiply(decoder, a, b, args[2], size, depth)


def _multiply(decoder: Decoder, a: _Operand, b: _Operand, c: Value, size: int, depth: int) -> Value:
    chip, scalar = decoder.chip, c.type[0]
    wave, groups = chip.wave_size, chip.wave_size // size
    replicated = chip.generation == "rdna3"
    for operand in (a, b):
        held = sum(element.bits for element in operand.value.type) // (8 * operand.size)
        if held * (1 if replicated else groups) != depth or len(c.type) * wave != size * size:
            raise KernelFault(f"the operands do not have the sizes that {chip.name} takes")
    is_double = scalar.bits == 64
    places = _rows(chip, size, len(c.type), is_double) * size + np.arange(wave)[:, None] % size
    result = decoder.fresh(c.type)
    decoder.may_yield(a.value, b.value, c, result)

    def matrix(batch: Batch, lanes: Lanes, operand: _Operand) -> tuple[Array, Array | None]:
        """Return each wave's (size, depth) values, and which rows have undefined bits."""
        bits, undefined = batch.registers.read_columns(operand.value.slots)
        parts = bits.view(UNSIGNED[operand.size]).reshape(len(bits) // wave, groups, size, -1)
        bad = None
        if undefined is not None:
            bad = np.asarray(undefined.reshape(*parts.shape[:3], -1).any(axis=(1, 3)))
        if replicated:
            differs: Any = (parts != parts[:, :1]).any(axis=3)
            differs = (differs if bad is None else differs & ~bad[:, None]).ravel() & lanes.mask
            if some(differs):
                who = batch.geometry.describe(first(differs))
                raise KernelFault(f"{who} does not repeat the WMMA operand of the lane 16 below")
            parts = parts[:, :1]
        return operand.decode(parts.transpose(0, 2, 1, 3).reshape(-1, size, depth)), bad

    def step(batch: Batch, lanes: Lanes) -> bool:
        if batch.converge(lanes, wave):
            return True
        present = batch.geometry.by_warp(lanes.mask)
        if not lanes.everyone and some(present != present[:, :1]):
            raise KernelFault("a matrix instruction needs every lane of its wave")
        (left, bad_rows), (right, bad_columns) = matrix(batch, lanes, a), matrix(batch, lanes, b)
        old, undefined = batch.registers.read_columns(c.slots)

        def to_lanes(square: Array) -> Array:
            return square.reshape(len(square), -1)[:, places].reshape(old.shape)

        product = to_lanes(left @ right.transpose(0, 2, 1))
        if scalar.format is None:
            new = old + product.astype(np.int64).astype(old.dtype)
        else:
            new = scalar.format.encode(product + scalar.format.decode(old))
        if bad_rows is not None or bad_columns is not None:
            none = np.zeros((len(left), size), bool)
            rows, columns = (none if bad is None else bad for bad in (bad_rows, bad_columns))
            spoilt = to_lanes(rows[:, :, None] | columns[:, None, :]) * all_bits(old.dtype)
            undefined = spoilt if undefined is None else undefined | spoilt
        batch.registers.write_columns(result.slots, new, undefined, lanes)
        return False

    decoder.emit(step)
    return result
