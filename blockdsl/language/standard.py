"""`bl.standard`: the private helpers of `triton.language.standard` that libraries borrow."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from blockdsl.language import core
from blockdsl.language.constants import is_power_of_2, unwrap
from blockdsl.language.math import maximum, minimum, where
from blockdsl.language.tensors import tensor

Indexed = tuple[tensor, tensor]


def _log2(i: int) -> int:
    return max(0, int(unwrap(i)).bit_length() - 1)


def _is_power_of_two(i: int) -> bool:
    return is_power_of_2(unwrap(i))


def _with_index(beats: Callable[[Any, Any], Any]) -> Callable[..., Indexed]:
    """Return a combiner of (value, index) pairs. Of equal values it keeps the lower index."""

    def combine(a: tensor, i: tensor, b: tensor, j: tensor, tie_break_left: bool = True) -> Indexed:
        keep = beats(a, b) | ((a == b) & (i < j))
        return where(keep, a, b), where(keep, i, j)

    return combine


_argmax_combine = _argmax_combine_tie_break_left = _with_index(operator.gt)
_argmin_combine = _argmin_combine_tie_break_left = _with_index(operator.lt)
_argmax_combine_tie_break_fast, _argmin_combine_tie_break_fast = _argmax_combine, _argmin_combine
_elementwise_max, _elementwise_min = maximum, minimum
_sum_combine, _prod_combine = operator.add, operator.mul
_or_combine, _xor_combine = operator.or_, operator.xor
_get_int_dtype = core.get_int_dtype
__getattr__ = core.__getattr__
