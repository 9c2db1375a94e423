"""Python's built-in names in a kernel: as in Python on constants, and elementwise on tensors."""

from __future__ import annotations

import builtins
import functools
import operator
from collections.abc import Callable
from typing import Any

from blockdsl.frontend.frame import current_compilation
from blockdsl.frontend.limits import checked_binary
from blockdsl.frontend.purity import MISSING
from blockdsl.ir import dtypes
from blockdsl.language import debugging, math, ranges
from blockdsl.language.composite import leaves
from blockdsl.language.tensors import block_type, tensor


def _min_or_max(on_constants: Callable[..., Any], on_tensors: Callable[..., Any]) -> Any:
    """Build the kernel's version of `min` or `max`."""

    def extreme(*args: Any, **options: Any) -> Any:
        values = args if len(args) > 1 or isinstance(args[0], tensor) else tuple(args[0])
        if not any(isinstance(value, tensor) for value in values):
            return on_constants(values, **options)
        if len(args) == 1 and isinstance(args[0], tensor):
            name = on_constants.__name__
            raise TypeError(f"`{name}` takes two or more values; `bl.{name}` reduces a block")
        return functools.reduce(functools.partial(on_tensors, **options), values)

    return extreme


def _conversion(on_constants: type, dtype: dtypes.DType) -> Any:
    """Build the kernel's `bool`, `int` or `float`.

    The last two return a tensor unchanged if it is of their kind and has at least 32 bits.
    """

    def convert(*args: Any) -> Any:
        if not args or not isinstance(args[0], tensor):
            return on_constants(*args)
        value = args[0]
        stays = value.dtype.bits >= 32 and value.dtype.is_floating() == dtype.is_floating()
        return value if stays and dtype is not dtypes.u1 else value.to(dtype)

    return convert


def _print(*args: Any, hex: bool = False) -> None:
    text = " ".join(str(arg).strip() for arg in leaves(args) if not isinstance(arg, tensor))
    debugging.device_print(text, *(a for a in leaves(args) if isinstance(a, tensor)), hex=hex)


def _reversed(values: Any) -> Any:
    if isinstance(values, ranges.range):
        return ranges.reversed_range(values)
    return tuple(values)[::-1]


def _getattr(holder: Any, name: str, *default: Any) -> Any:
    try:
        return current_compilation().attribute(holder, name)
    except AttributeError:
        if not default:
            raise
        return default[0]


def _hasattr(holder: Any, name: str) -> bool:
    return _getattr(holder, name, MISSING) is not MISSING


def _isinstance(value: Any, kinds: Any) -> bool:
    """Do `isinstance`, where a block's type counts as a dtype, as it does in Triton."""
    is_type = isinstance(value, block_type) and issubclass(dtypes.DType, kinds)
    return is_type or isinstance(value, kinds)


def _pow(base: Any, exp: Any, mod: Any = None) -> Any:
    return checked_binary(operator.pow, base, exp) if mod is None else pow(base, exp, mod)


# The function that runs in place of each of these built-ins.
REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    min: _min_or_max(min, math.minimum),
    max: _min_or_max(max, math.maximum),
    bool: _conversion(bool, dtypes.u1),
    int: _conversion(int, dtypes.i32),
    float: _conversion(float, dtypes.fp32),
    divmod: lambda a, b: (a // b, a % b),
    getattr: _getattr,
    hasattr: _hasattr,
    isinstance: _isinstance,
    pow: _pow,
    print: _print,
    range: ranges.range,
    reversed: _reversed,
}
# These record their own reads, or read nothing that can change.
RECORD_OWN_READS = (_getattr, _hasattr, _isinstance, callable, type)

_UNCHANGED = (
    "abs all any callable dict enumerate len list map round slice sorted str sum "
    "tuple type zip "
    "AssertionError Exception NotImplementedError RuntimeError TypeError ValueError"
)
BUILTINS: dict[str, Any] = {
    **{function.__name__: function for function in REPLACEMENTS},
    **{name: getattr(builtins, name) for name in _UNCHANGED.split()},
}
