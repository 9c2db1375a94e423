"""The tiles that each target offers a GEMM or a convolution. heuristic.py picks among them."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from blockdsl.ir import dtypes
from blockdsl.ir.dtypes import DType, to_dtype
from blockdsl.ir.shapes import MAX_BLOCK_NUMEL
from blockdsl.runtime.targets import TARGETS, checked_name

PRECISIONS = ("ieee", "tf32", "tf32x3")
_EIGHT_WARPS_FROM = 128 * 128  # results in a tile


class Tile(NamedTuple):
    """A program computes `m` by `n` results, from `k` of the depth at a time."""

    m: int
    n: int
    k: int
    stages: int
    warps: int
    instruction: str  # "wgmma", "mma", "mfma", "wmma", or "fma" for plain multiply-adds
    alignment: int  # the bytes to which operands' rows must be aligned, for the tile to suit them
    chips: tuple[str, ...]
    operands: tuple[str, ...]  # the kinds that `kind_of` names

    @property
    def name(self) -> str:
        return f"{self.m}x{self.n}_{self.k}x{self.stages}"


def _parse(name: str) -> tuple[int, ...] | None:
    """The m, n, k and stages in a tile's name."""
    match = re.fullmatch(r"([0-9]{1,4})x([0-9]{1,4})_([0-9]{1,3})x([1-9])", name)
    return tuple(map(int, match.groups())) if match else None


def _family(chips: str, operands: str, instruction: str, alignment: int, names: str) -> list[Tile]:
    """`names` lists tiles as name/warps."""
    common = instruction, alignment, tuple(chips.split()), tuple(operands.split())
    pairs = (entry.split("/") for entry in names.split())
    return [Tile._make((*(_parse(name) or ()), int(warps), *common)) for name, warps in pairs]


_ALL = "fp16 bf16 tf32 tf32x3 fp32 fp64 fp8 int8"
_AMPERE, _SMALL = "sm_80 sm_100a", "sm_86 sm_89 sm_120"  # by their shared memory
_MMA = f"{_AMPERE} {_SMALL}"
_CDNA, _RDNA = "gfx90a gfx942 gfx950", "gfx1100 gfx1151 gfx1200 gfx1201"
_CPU = """
    256x256_128x1/1 256x256_64x1/1 256x128_128x1/1 256x128_64x1/1 128x256_128x1/1 128x256_64x1/1
    128x128_128x1/1 128x128_32x1/1 256x64_128x1/1 256x64_64x1/1 256x64_32x1/1 64x256_128x1/1
    64x256_64x1/1 64x64_128x1/1 64x64_16x1/1 32x256_64x1/1 16x256_64x1/1 4x256_32x1/1
    128x32_128x1/1 128x32_32x1/1 64x32_128x1/1 64x16_128x1/1 16x16_16x1/1
    1x1024_16x1/1 1x128_16x1/1 1x8_512x1/1 1024x1_16x1/1 128x1_16x1/1 8x1_512x1/1
"""
_HOPPER_16 = "128x256_64x3/8 256x128_64x3/8 128x128_64x4/8 128x64_64x4/4 64x128_64x4/4 64x64_64x4/4"
_HOPPER_8 = "128x256_128x3/8 128x128_128x4/8 128x64_128x4/4 64x128_128x4/4 64x64_128x4/4"
_MMA_16 = "128x128_32x4/4 128x64_32x4/4 64x128_32x4/4 64x64_64x4/4"
_MMA_8 = "128x128_64x4/4 128x64_64x4/4 64x128_64x4/4 64x64_128x4/4"
_AMD_16 = "128x128_64x2/4 128x128_32x2/4 128x64_64x2/4 64x128_64x2/4"
_PLAIN = "128x128_16x2/8 128x64_16x2/4 64x64_16x2/4 32x32_32x2/4 16x64_32x2/4"
_ANY = "128x64_32x2/8 64x64_32x2/4 64x32_32x2/4"  # for rows that are not aligned, too
_THIN = "32x64_64x3/4 16x64_64x3/4"
_DOUBLE = "64x64_16x3/4 32x32_16x3/4 16x64_16x3/4"

CATALOGUE = (
    *_family("cpu", _ALL, "fma", 1, _CPU),
    # NVIDIA
    *_family("sm_90a", "fp16 bf16", "wgmma", 16, f"{_HOPPER_16} 128x128_32x4/8"),
    *_family("sm_90a", "fp8 int8", "wgmma", 16, _HOPPER_8),
    *_family("sm_90a", "tf32", "wgmma", 16, "128x128_32x4/8 128x64_32x4/4 64x64_32x4/4"),
    *_family("sm_90a", "fp16 bf16 tf32 tf32x3 fp8 int8", "wgmma", 1, _ANY),
    *_family(_AMPERE, "fp16 bf16", "mma", 16, "128x256_64x3/8 256x128_64x3/8"),
    *_family(_AMPERE, "fp8 int8", "mma", 16, "128x256_128x3/8 256x128_128x3/8"),
    *_family(_SMALL, "fp16 bf16", "mma", 16, "128x256_32x3/8 256x128_32x3/8"),
    *_family(_MMA, "fp16 bf16", "mma", 16, _MMA_16),
    *_family(_MMA, "fp8 int8", "mma", 16, _MMA_8),
    *_family(_MMA, "tf32", "mma", 16, "128x128_16x4/4 128x64_32x3/4 64x64_32x3/4"),
    *_family(_MMA, "fp16 bf16 tf32 tf32x3 fp8 int8", "mma", 1, _ANY),
    *_family(f"{_MMA} sm_90a", "fp16 bf16 tf32 tf32x3 fp8 int8", "mma", 1, _THIN),
    *_family(f"{_MMA} sm_90a", "fp64", "mma", 1, _DOUBLE),
    *_family(f"{_MMA} sm_90a", "fp32", "fma", 1, _PLAIN),
    *_family("sm_75", "fp16 int8", "mma", 16, "128x256_32x2/8 128x128_32x2/4"),
    *_family("sm_75", "fp16 fp8 int8", "mma", 1, f"{_ANY} {_THIN}"),
    *_family("sm_75", "bf16 tf32 tf32x3 fp32", "fma", 1, _PLAIN),
    *_family(f"sm_75 {_RDNA}", "fp64", "fma", 1, _DOUBLE),
    # AMD
    *_family(_CDNA, "fp16 bf16 fp8 int8", "mfma", 16, f"256x128_32x2/8 {_AMD_16}"),
    *_family(_CDNA, "fp16 bf16 fp8 int8", "mfma", 1, f"{_ANY} {_THIN}"),
    *_family(_CDNA, "tf32 tf32x3 fp32", "mfma", 1, _PLAIN),
    *_family(_CDNA, "fp64", "mfma", 1, _DOUBLE),
    *_family(_RDNA, "fp16 bf16 fp8 int8", "wmma", 16, "128x128_32x2/8 64x128_64x2/8"),
    *_family(_RDNA, "fp16 bf16 fp8 int8", "wmma", 1, f"{_ANY} {_THIN}"),
    *_family(_RDNA, "tf32 tf32x3 fp32", "fma", 1, _PLAIN),
)


def kind_of(dtype: DType, precision: str) -> str:
    """The word for such operands in `Tile.operands`."""
    if dtype is dtypes.fp32 and precision != "ieee":
        return precision
    return "int8" if dtype.is_int() else "fp8" if dtype.is_fp8() else dtype.name


def tiles(target: str, dtype: Any = None, precision: str = "ieee") -> list[Tile]:
    """The catalogue's tiles for `target`; with `dtype`, those for operands of that type."""
    checked_name(target, "`target`", TARGETS)
    checked_name(precision, "`precision`", PRECISIONS)
    kind = None if dtype is None else kind_of(to_dtype(dtype), precision)
    return [tile for tile in CATALOGUE if target in tile.chips and kind in (None, *tile.operands)]


def check_name(name: str) -> tuple[int, ...]:
    """As `_parse`, for a name from the user."""
    m, n, k, stages = sizes = _parse(name) or (0, 0, 0, 0)
    if any(size.bit_count() != 1 for size in (m, n, k)) or m * n > MAX_BLOCK_NUMEL:
        raise ValueError(
            f"`tile` is {name!r}, but must be like '128x256_64x3': rows, columns and depth, which "
            "are powers of two, and stages. `ops.tiles(target)` lists those that suit a target."
        )
    return sizes


def pinned(name: str, target: str, dtype: DType, precision: str) -> Tile:
    """The tile of that name. One that is not in the catalogue gets warps for its size."""
    m, n, k, stages = check_name(name)
    listed = tiles(target, dtype, precision)
    warps = 8 if m * n >= _EIGHT_WARPS_FROM else 4
    other = listed[0]._replace(m=m, n=n, k=k, stages=stages, warps=warps)
    return next((tile for tile in listed if tile.name == name), other)
