"""The 8-bit float formats of each chip, and the instructions that convert to and from them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from blockdsl.sim import floats
from blockdsl.sim.amdgpu.chips import Chip
from blockdsl.sim.amdgpu.decoder import Call, Decoder, Value, intrinsic
from blockdsl.sim.amdgpu.syntax import I8, I32
from blockdsl.sim.amdgpu.vectors import reinterpret
from blockdsl.sim.floats import F32, Format
from blockdsl.sim.lanes import Array


class Float8(NamedTuple):
    """An OCP format, or a FNUZ one: its bias is one higher, and the code of -0 is its NaN."""

    format: Format
    fnuz: bool = False

    def decode(self, bits: Array) -> Array:
        values = self.format.decode(bits)
        return np.where(bits == 0x80, np.nan, values) if self.fnuz else values

    def encode(self, values: Array) -> Array:
        """Round as the hardware does by default: an overflow becomes NaN or infinity."""
        bits = self.format.encode(values, saturate=self.fnuz)
        if not self.fnuz:
            return bits
        largest = self.format.largest
        overflow = (largest + 2 ** np.ceil(np.log2(largest))) / 2
        return np.where(np.abs(values) < overflow, bits * (bits != 0x80), np.uint8(0x80))


_OCP = {"fp8": Float8(floats.E4M3), "bf8": Float8(floats.E5M2)}
_FNUZ = {
    "fp8": Float8(Format(1, 3, -7, 240.0, None, has_infinity=False), fnuz=True),
    "bf8": Float8(Format(1, 2, -15, 57344.0, None, has_infinity=False), fnuz=True),
}
HAVE_FLOAT8 = "cdna3 cdna4 rdna4"
# The bit as `s_setreg` names it: one bit at offset 23 of register 1, MODE.
_FP16_OVERFLOW_BIT = 23 << 6 | 1


def float8(name: str, chip: Chip) -> Float8:
    """Return the format that "fp8" or "bf8" in an instruction's name means on `chip`."""
    return (_FNUZ if chip.generation == "cdna3" else _OCP)[name]


@intrinsic("amdgcn.s.setreg")
def set_mode(decoder: Decoder, call: Call) -> None:
    """Decode a write of MODE's FP16_OVFL bit, taken to hold for the rest of the text."""
    if decoder.immediate(call.args[0]) != _FP16_OVERFLOW_BIT:
        raise ValueError("the simulator does not have this hardware register")
    decoder.clamps_overflow = bool(decoder.immediate(call.args[1]))


@intrinsic("amdgcn.cvt.pk.fp8.f32", "amdgcn.cvt.pk.bf8.f32", chips=HAVE_FLOAT8)
def pack_float8(decoder: Decoder, call: Call) -> Value:
    """Convert two floats to fp8, and put them in the low or the high half of a word."""
    a, b, old, high = call.args
    kind, at = float8(call.name.split(".")[3], decoder.chip), 2 * decoder.immediate(high)
    pair = Value(a.type * 2, a.slots + b.slots)
    limit = kind.format.largest if decoder.clamps_overflow else np.inf

    def encode(bits: Array) -> Array:
        x = F32.decode(bits)
        return kind.encode(np.where(np.isinf(x), x, np.clip(x, -limit, limit)))

    codes = decoder.elementwise((I8, I8), encode, pair).slots
    kept = reinterpret(decoder, old, (I8,) * 4).slots
    return reinterpret(decoder, Value((I8,) * 4, kept[:at] + codes + kept[at + 2 :]), (I32,))


@intrinsic("amdgcn.cvt.f32.fp8", "amdgcn.cvt.f32.bf8", chips=HAVE_FLOAT8)
@intrinsic("amdgcn.cvt.pk.f32.fp8", "amdgcn.cvt.pk.f32.bf8", chips=HAVE_FLOAT8)
def unpack_float8(decoder: Decoder, call: Call) -> Value:
    """Convert one fp8 byte of a word, or the two in one half of it, to fp32."""
    kind, count = float8(call.name[-3:], decoder.chip), len(call.type)
    at = count * decoder.immediate(call.args[1])
    codes = reinterpret(decoder, call.args[0], (I8,) * 4).slots[at : at + count]
    return decoder.elementwise(
        call.type, lambda x: F32.encode(kind.decode(x)), Value((I8,) * count, codes)
    )
