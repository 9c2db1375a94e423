"""TMA's tensor map: the arguments of `cuTensorMapEncodeTiled`, checked as the driver checks them.

On a GPU a map is 128 opaque bytes. Here it is too, laid out as `RECORD`, so that a kernel can take
it as a parameter, find it in global memory or edit it.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from blockdsl.sim.arguments import Pointer, pointer_to
from blockdsl.sim.lanes import Array

# Element sizes, in the order of CUtensorMapDataType.
DATA_TYPES = {
    "uint8": 1,
    "uint16": 2,
    "uint32": 4,
    "int32": 4,
    "uint64": 8,
    "int64": 8,
    "float16": 2,
    "float32": 4,
    "float64": 8,
    "bfloat16": 2,
    "float32_ftz": 4,
    "tfloat32": 4,
    "tfloat32_ftz": 4,
}

RECORD = np.dtype(
    [
        ("address", "u8"),
        ("dims", "u8", 5),
        ("strides", "u8", 4),
        ("box", "u4", 5),
        ("element_strides", "u4", 5),
        ("rank", "u1"),
        ("dtype", "u1"),
        ("swizzle", "u1"),
        ("interleave", "u1"),
        ("nan_fill", "u4"),
    ]
)


@dataclass(frozen=True, eq=False)
class TensorMap:
    """A tiled tensor map for TMA. Sizes go innermost first; `strides` omits the innermost.

    `strides`, `swizzle`, `interleave` and `l2_promotion` count bytes; 0 means none. `dtype` is a
    key of `DATA_TYPES`.
    """

    base: Array | Pointer = field(repr=False)
    dtype: str
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    element_strides: tuple[int, ...] | None = None
    swizzle: int = 0
    interleave: int = 0
    l2_promotion: int = 0
    nan_fill: bool = False

    def __post_init__(self) -> None:
        if self.dtype not in DATA_TYPES:
            raise ValueError(f"a tensor map's dtype is one of {', '.join(DATA_TYPES)}: {self}")
        rank, unit = len(self.dims), 32 if self.interleave == 32 else 16
        lengths = {len(self.strides) + 1, len(self.box), len(self.steps)}
        inner = self.box[0] * self.itemsize if self.box else 0
        rules = {
            "have rank 1 to 5": 1 <= rank <= 5,
            "have a box size and element stride for each dimension, and one stride fewer": (
                lengths == {rank}
            ),
            f"start at a multiple of {unit} bytes": self.pointer.address % unit == 0,
            "have sizes of 1 to 2^32": all(1 <= size <= 1 << 32 for size in self.dims),
            f"have strides that are multiples of {unit} below 2^40": all(
                stride % unit == 0 and 0 <= stride < 1 << 40 for stride in self.strides
            ),
            "have box sizes of 1 to 256": all(1 <= size <= 256 for size in self.box),
            "have element strides of 1 to 8": all(1 <= step <= 8 for step in self.steps),
            "have a swizzle of 0, 32, 64 or 128": self.swizzle in (0, 32, 64, 128),
            "have an interleave of 0, 16 or 32": self.interleave in (0, 16, 32),
            "have an L2 promotion of 0, 64, 128 or 256": self.l2_promotion in (0, 64, 128, 256),
            "have rank 3 or more to be interleaved": not self.interleave or rank >= 3,
            "have a swizzle of 32 with an interleave of 32": unit == 16 or self.swizzle == 32,
            "have box rows that are multiples of 16 bytes": self.interleave or inner % 16 == 0,
            "have box rows no longer than its swizzle": (
                self.interleave or not self.swizzle or inner <= self.swizzle
            ),
            "hold floats to fill with NaN": not self.nan_fill or "float" in self.dtype,
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(f"a tensor map must {rule}: {self}")

    @property
    def pointer(self) -> Pointer:
        return self.base if isinstance(self.base, Pointer) else pointer_to(self.base)

    @property
    def itemsize(self) -> int:
        return DATA_TYPES[self.dtype]

    @property
    def steps(self) -> tuple[int, ...]:
        return self.element_strides or (1,) * len(self.dims)

    def encode(self) -> bytes:
        record, rank = np.zeros((), RECORD), len(self.dims)
        record["address"] = self.pointer.address
        record["dims"][:rank] = self.dims
        record["strides"][: rank - 1] = self.strides
        record["box"][:rank] = self.box
        record["element_strides"][:rank] = self.steps
        record["rank"] = rank
        record["dtype"] = list(DATA_TYPES).index(self.dtype)
        record["swizzle"] = self.swizzle
        record["interleave"] = self.interleave
        record["nan_fill"] = self.nan_fill
        return record.tobytes()

    @staticmethod
    def decode(encoded: bytes) -> TensorMap:
        """Decode a map's 128 bytes. They do not say how large the memory at its base is."""
        record = np.frombuffer(encoded, RECORD)[0]
        rank, address = int(record["rank"]), int(record["address"])
        return TensorMap(
            Pointer(address, address, address),
            dict(enumerate(DATA_TYPES)).get(int(record["dtype"]), ""),
            tuple(record["dims"][:rank].tolist()),
            tuple(record["strides"][: rank - 1].tolist()),
            tuple(record["box"][:rank].tolist()),
            tuple(record["element_strides"][:rank].tolist()),
            swizzle=int(record["swizzle"]),
            interleave=int(record["interleave"]),
            nan_fill=bool(record["nan_fill"]),
        )
