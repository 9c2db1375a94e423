"""What a feature and its checks are. features.py lists them, and execution.py runs them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np

from blockdsl.backends.target import Target
from blockdsl.ir import dtypes
from blockdsl.ir.dtypes import DType
from blockdsl.runtime.kernel import Kernel

DISTINCT_SLABS = 3  # independent programs get copies of so many slabs, in turn
_NUMPY_TYPES: dict[DType, Any] = {
    dtypes.fp16: np.float16,
    dtypes.bf16: ml_dtypes.bfloat16,
    dtypes.fp32: np.float32,
    dtypes.fp64: np.float64,
    dtypes.fp8e4nv: ml_dtypes.float8_e4m3fn,
    dtypes.fp8e5: ml_dtypes.float8_e5m2,
    dtypes.fp8e4b8: ml_dtypes.float8_e4m3fnuz,
    dtypes.fp8e5b16: ml_dtypes.float8_e5m2fnuz,
    **{dtype: np.dtype(dtype.name) for dtype in dtypes.INTS},
}


def spelt(target: Target, *, nvidia: str, amd: str, cpu: str) -> str:
    """Return the pattern that finds an instruction in the code for `target`."""
    return {"cuda": nvidia, "hip": amd, "cpu": cpu}[target.kind]


class Data(NamedTuple):
    """An array argument: a slab of `shape` for each program, or one that they all share.

    It holds random values from `low` to `high`, outputs too. Small whole numbers make sums exact
    in any order, so that one wrong element shows.
    """

    dtype: DType
    shape: tuple[int, ...]
    low: float = -3
    high: float = 3
    whole: bool = True
    shared: bool = False

    def draw(self, rng: np.random.Generator, slabs: int) -> np.ndarray[Any, Any]:
        shape = self.shape if self.shared else (slabs, *self.shape)
        if self.whole:
            values: Any = rng.integers(int(self.low), int(self.high), shape, endpoint=True)
        else:
            values = rng.uniform(self.low, self.high, shape)
        return np.asarray(values).astype(_NUMPY_TYPES[self.dtype])


@dataclasses.dataclass(frozen=True)
class Check:
    """A kernel to launch with `arrays`, and then `keywords`."""

    name: str
    kernel: Kernel
    arrays: Sequence[Data]
    keywords: Mapping[str, Any]
    uses: Sequence[str] = ()  # patterns that its code must match, besides the feature's
    tolerance: float = 0  # relative and absolute

    def using(self, *patterns: str) -> Check:
        return dataclasses.replace(self, uses=(*self.uses, *patterns))


@dataclasses.dataclass(frozen=True)
class Feature:
    """One line of the table.

    The launch options `avoided_by` keep it out of a kernel. Where there are none, `advice` says
    what a user can do instead.
    """

    name: str
    checks: Sequence[Check]
    # Regular expressions that each check's PTX or LLVM IR must match. A feature that has no
    # instruction of its own has none, and then `avoided_by` must change the code.
    uses: Sequence[str] = ()
    avoided_by: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    advice: str = "No option avoids it: run such kernels on another back end."
    submit: Literal["directly", "on a stream", "in a graph", "cooperatively"] = "directly"
    prints: bool = False  # then what a launch prints is compared too
    faults_with: Mapping[str, Any] | None = None  # keywords with which a last launch must fault

    @property
    def option(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.avoided_by.items())
