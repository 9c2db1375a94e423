"""Counter-based random numbers: the same seed and offset give the same bits on every back end.

Both generators are from Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3" (SC 2011).
The `rand` family uses Philox 4x32, and gives the bits that Triton gives.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from blockdsl.errors import CompilationError
from blockdsl.ir import dtypes
from blockdsl.ir.dtypes import fp32, u32, u64
from blockdsl.language.constants import constant_int
from blockdsl.language.math import cos, log, maximum, sin, sqrt, umulhi, where
from blockdsl.language.tensors import Value, tensor, to_tensor

Pair = tuple[tensor, tensor]
Quad = tuple[tensor, tensor, tensor, tensor]


class _Philox(NamedTuple):
    multipliers: tuple[int, int]
    key_steps: tuple[int, int]


_PHILOX = {
    u32: _Philox((0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)),
    u64: _Philox(
        (0xD2E7470EE14C6C93, 0xCA5A826395121157), (0x9E3779B97F4A7C15, 0xBB67AE8584CAA73B)
    ),
}
_THREEFRY_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_THREEFRY_PARITY = 0x1BD11BDA


def _integer(value: Value, what: str) -> tensor:
    x = to_tensor(value)
    if not x.dtype.is_int():
        raise CompilationError(f"{what} must be an integer, not {x.dtype}")
    return x


def _word(value: Value) -> tensor:
    """Return the bits of a 32- or 64-bit integer as an unsigned integer."""
    x = to_tensor(value)
    if not x.dtype.is_int() or x.dtype.bits < 32:
        raise CompilationError(f"a 32- or 64-bit integer is needed here, not {x.dtype}")
    return x.to(dtypes.integer(x.dtype.bits, signed=False))


def _halves(wide: tensor) -> Pair:
    return wide.to(u32), (wide >> 32).to(u32)


def philox_impl(
    c0: Value, c1: Value, c2: Value, c3: Value, k0: Value, k1: Value, n_rounds: int = 10
) -> Quad:
    """Run Philox on a counter of four words and a key of two, all as wide as `c0` (32 or 64)."""
    dtype = _word(c0).dtype
    a, b, c, d, low, high = (_word(x).to(dtype) for x in (c0, c1, c2, c3, k0, k1))
    (first, second), (low_step, high_step) = _PHILOX[dtype]
    for _ in range(constant_int(n_rounds, "`n_rounds`")):
        a, b, c, d = umulhi(c, second) ^ b ^ low, c * second, umulhi(a, first) ^ d ^ high, a * first
        low, high = low + low_step, high + high_step
    return a, b, c, d


def philox(seed: Value, c0: Value, c1: Value, c2: Value, c3: Value, n_rounds: int = 10) -> Quad:
    """Return four random words for `seed` and a counter of four 32-bit or four 64-bit words."""
    wide = _integer(seed, "a seed").to(u64)
    low, high = _halves(wide) if _word(c0).dtype is u32 else (wide, 0)
    return philox_impl(c0, c1, c2, c3, low, high, n_rounds)


def threefry(seed: Value, c0: Value, c1: Value = 0, n_rounds: int = 20) -> Pair:
    """Return two random uint32 for a counter of two 32-bit words, by Threefry 2x32.

    The key is the low word of `seed`, then its high word.
    """
    low, high = _halves(_integer(seed, "a seed").to(u64))
    key = (low, high, low ^ high ^ _THREEFRY_PARITY)
    a, b = (_integer(word, "a counter").to(u32) + k for word, k in zip((c0, c1), key))
    rounds = range(1, constant_int(n_rounds, "`n_rounds`") + 1)
    for done, rotation in zip(rounds, itertools.cycle(_THREEFRY_ROTATIONS)):
        a = a + b
        b = ((b << rotation) | (b >> (32 - rotation))) ^ a
        if done % 4 == 0:
            injection = done // 4
            a, b = a + key[injection % 3], b + (key[(injection + 1) % 3] + injection)
    return a, b


def randint4x(seed: Value, offset: Value, n_rounds: int = 10) -> Quad:
    """Return four blocks of random uint32 for `seed` and `offset`, at the cost of one `randint`."""
    at = _integer(offset, "an offset")
    low, high = _halves(at) if at.dtype.bits == 64 else (at.to(u32), 0)
    zero = tensor(low.uop.const_like(0))
    return philox(seed, low, high, zero, zero, n_rounds)


def randint(seed: Value, offset: Value, n_rounds: int = 10) -> tensor:
    """Return a random uint32 for each element of `offset`. See `rand` for the arguments."""
    return randint4x(seed, offset, n_rounds)[0]


def uint_to_uniform_float(x: Value) -> tensor:
    """Convert random 32- or 64-bit integers to uniform float32 in [0, 1)."""
    bits = _word(x).dtype.bits
    signed = _word(x).to(dtypes.integer(bits, signed=True))
    # The greatest magnitudes round up to 2 ** (bits - 1), so the scale is just under its inverse.
    scale = math.ldexp(1 - (2**-24 if bits == 32 else 2**-23), 1 - bits)
    return where(signed < 0, ~signed, signed).to(fp32) * scale


def rand(seed: Value, offset: Value, n_rounds: int = 10) -> tensor:
    """Return a uniform random float32 in [0, 1) for each element of `offset`.

    There is no state: the result depends only on the integers `seed` and `offset`, on every back
    end. Give each element its own offset, such as its index in the array.
    """
    return uint_to_uniform_float(randint(seed, offset, n_rounds))


def rand4x(seed: Value, offsets: Value, n_rounds: int = 10) -> Quad:
    """Return four blocks of uniform float32 in [0, 1), at the cost of one `rand`."""
    a, b, c, d = map(uint_to_uniform_float, randint4x(seed, offsets, n_rounds))
    return a, b, c, d


def pair_uniform_to_normal(u1: Value, u2: Value) -> Pair:
    """Turn two uniform numbers into two standard normal ones, by the Box-Muller transform."""
    radius, angle = sqrt(-2.0 * log(maximum(u1, 1e-7))), to_tensor(u2) * math.tau
    return radius * cos(angle), radius * sin(angle)


def randn(seed: Value, offset: Value, n_rounds: int = 10) -> tensor:
    """Return a standard normal float32 for each element of `offset`. See `rand`."""
    return randn4x(seed, offset, n_rounds)[0]


def randn4x(seed: Value, offset: Value, n_rounds: int = 10) -> Quad:
    """Return four blocks of standard normal float32, at the cost of one `randn`."""
    a, b, c, d = rand4x(seed, offset, n_rounds)
    return *pair_uniform_to_normal(a, b), *pair_uniform_to_normal(c, d)
