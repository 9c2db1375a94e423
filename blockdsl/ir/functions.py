"""The functions that `Op.MATH` can name, with their types. Names follow CUDA's libdevice."""

from __future__ import annotations

from blockdsl.ir.dtypes import DType, fp32, fp64

# For each function, the result type of each accepted list of operand types.
Overloads = dict[tuple[DType, ...], DType]

FUNCTIONS: dict[str, Overloads] = {
    name: {(fp32,): fp32, (fp64,): fp64} for name in ("exp", "log", "sin", "cos", "erf", "tanh")
}
FUNCTIONS["pow"] = {(fp32, fp32): fp32, (fp64, fp64): fp64}
