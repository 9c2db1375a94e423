"""The check that integer arithmetic does not wrap, for a launch with `sanitize_overflow`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from blockdsl.ir.dtypes import INTS, i64
from blockdsl.ir.ops import Op
from blockdsl.ir.uop import VOID, UOp
from blockdsl.language import semantic
from blockdsl.language.builder import current_builder, emit
from blockdsl.language.tensors import operand, tensor

_SYMBOLS = {operator.add: "+", operator.sub: "-", operator.mul: "*"}


def check_overflow(function: Callable[[Any, Any], Any], a: Any, b: Any, result: Any) -> None:
    """Make the kernel fault if `result`, which is `function(a, b)`, has overflowed.

    Only what the user writes is checked: the library's own hashes wrap on purpose.
    """
    if not current_builder().modes.sanitize_overflow or function not in _SYMBOLS:
        return
    if not all(isinstance(x, tensor | int) for x in (a, b)) or not isinstance(result, tensor):
        return
    if result.dtype in INTS and result.dtype.bits < 64:
        exact = function(*(x.cast(i64) for x in semantic.unify(operand(a), operand(b))))
        message = f"{result.dtype} overflow in `{_SYMBOLS[function]}`"
        emit(UOp(Op.ASSERT, VOID, (exact.eq(result.uop.cast(i64)),), message))
