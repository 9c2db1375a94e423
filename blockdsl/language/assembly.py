"""Inline PTX, applied to each element of a block."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

from blockdsl.errors import CompilationError
from blockdsl.ir import dtypes
from blockdsl.ir.ops import Assembly, Op
from blockdsl.ir.uop import VOID, UOp, results_of
from blockdsl.language import semantic
from blockdsl.language.builder import current_builder, emit
from blockdsl.language.constants import constant_dtype
from blockdsl.language.mapping import pack_size
from blockdsl.language.target_info import is_cuda
from blockdsl.language.tensors import Value, node, tensor


def _registers(types: Sequence[dtypes.DType], pack: int) -> int:
    """Return how many registers hold `pack` elements of each type. Narrow types share 32 bits."""
    return sum(math.ceil(pack * min(dtype.bits, 32) / 32) for dtype in types)


def inline_asm_elementwise(
    asm: str, constraints: str, args: Sequence[Value], dtype: Any, is_pure: bool, pack: int
) -> Any:
    """Run the inline PTX `asm` on the elements of `args`, `pack` elements at a time.

    `$0`, `$1`, ... name the result registers and then the operand registers. `constraints` has one
    LLVM constraint for each, such as "=r" or "f". Elements under 32 bits are packed into registers.
    The result is a block of `dtype`, or a tuple of blocks if `dtype` is a sequence. Pass
    `is_pure=False` if the code has side effects. It compiles only for NVIDIA GPUs.

        y = bl.inline_asm_elementwise("ex2.approx.f32 $0, $1;", "=f,f", [x], bl.float32, True, 1)
    """
    if not is_cuda():
        raise CompilationError(
            f"`inline_asm_elementwise` holds PTX, which cannot run on "
            f"{current_builder().target.name}",
            "Run on an NVIDIA GPU or in the simulator (`sim:sm_80`), "
            "or give other targets a portable branch with `bl.target_info.is_cuda()`.",
        )
    several = isinstance(dtype, Sequence) and not isinstance(dtype, str)
    results = tuple(map(constant_dtype, dtype if several else (dtype,)))
    src = semantic.broadcast(*map(node, args if isinstance(args, Sequence) else (args,)))
    pack = pack_size(pack)
    outputs, inputs = _registers(results, pack), _registers([x.dtype for x in src], pack)
    operands = [part for part in re.findall(r"[^,\s]+", constraints) if not part.startswith("~")]
    if [part.startswith("=") for part in operands] != [True] * outputs + [False] * inputs:
        raise CompilationError(
            f"the constraints {constraints!r} do not fit: this needs {outputs} for results "
            f"(each with '='), then {inputs} for operands"
        )
    op = Op.CUSTOM if is_pure else Op.CUSTOM_EFFECT
    custom = UOp(op, VOID, tuple(src), Assembly(asm, constraints, results, pack))
    values = tuple(map(tensor, results_of(custom if is_pure else emit(custom))))
    return values if several else values[0]
