"""The private names of `triton.language` that libraries use all the same."""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from blockdsl import language
from blockdsl.errors import CompilationError
from blockdsl.ir import dtypes
from blockdsl.ir.dtypes import DType
from blockdsl.language.constants import constexpr, constexpr_function, is_power_of_2, unwrap
from blockdsl.language.extra import libdevice
from blockdsl.language.tensors import tensor


def get_int_dtype(bitwidth: int, signed: bool) -> DType:
    return dtypes.integer(unwrap(bitwidth), signed=signed)


def builtin(fn: Callable[..., Any]) -> constexpr_function:
    """Plain Python that a kernel calls on its tensors. There is no `_semantic` to give it."""
    hidden = {"_semantic", "_builder", "_generator"} & inspect.signature(fn).parameters.keys()
    return constexpr_function(functools.wraps(fn)(functools.partial(fn, **dict.fromkeys(hidden))))


def extern_elementwise(
    lib_name: str,
    lib_path: str,
    args: Sequence[Any],
    arg_type_symbol_dict: Mapping[tuple[DType, ...], tuple[str, DType]],
    is_pure: bool,
    _semantic: None = None,
) -> tensor:
    """Call the symbol that takes these types, if it is one of CUDA's libdevice."""
    operands = [language.to_tensor(x) for x in args]
    types = tuple(x.dtype for x in operands)
    if types not in arg_type_symbol_dict:
        raise CompilationError(f"this external function has no symbol for the types {types}")
    symbol, result = arg_type_symbol_dict[types]
    name = symbol.removeprefix("__nv_")
    function = getattr(libdevice, name, None) or getattr(libdevice, name.removesuffix("f"), None)
    if function is None or name == symbol:
        raise CompilationError(
            f"the external function `{symbol}` is not supported: blockdsl links no libraries",
            "See whether `bl.extra.libdevice` has it.",
        )
    return language.cast(function(*operands), result)


def must_use_result(x: Any, s: Any = True) -> Any:
    """A decorator, bare or with a message. Nothing is checked."""
    return (lambda fn: fn) if isinstance(x, str) else x


# What `triton.language.core` and `triton.language.standard` have beyond the public names.
CORE = {
    "CONSTEXPR_0": constexpr(0),
    "_aggregate": language.aggregate,
    "_constexpr_to_value": unwrap,
    "_unwrap_if_constexpr": unwrap,
    "builtin": builtin,
    "extern": builtin,
    "extern_elementwise": extern_elementwise,
    "get_int_dtype": get_int_dtype,
    "tensor_descriptor_base": language.tensor_descriptor,
    "must_use_result": must_use_result,
}

STANDARD = {
    "_log2": lambda i: max(0, unwrap(i).bit_length() - 1),
    "_is_power_of_two": lambda i: is_power_of_2(unwrap(i)),
    "_get_int_dtype": get_int_dtype,
    "_elementwise_max": language.maximum,
    "_elementwise_min": language.minimum,
    "_sum_combine": language.add,
    "_prod_combine": language.mul,
}


class Signedness(enum.Enum):
    SIGNED = 0
    UNSIGNED = 1


def _names(*types: DType) -> list[str]:
    return [dtype.name for dtype in types]


def _attribute_name(dtype: DType) -> str:
    """A dtype's name in `triton.language`, such as "bfloat16"."""
    return dtype.name.replace("fp", "float").replace("bf1", "bfloat1")


def extend_dtypes() -> None:
    """Give dtypes the attributes that only Triton's own tooling would be expected to read."""
    additions = {
        "SINT_TYPES": _names(*dtypes.SIGNED),
        "UINT_TYPES": _names(dtypes.u1, *dtypes.UNSIGNED),
        "FP_TYPES": _names(*dtypes.FLOATS),
        "STANDARD_FP_TYPES": _names(*filter(DType.is_standard_floating, dtypes.FLOATS)),
        "OTHER_TYPES": _names(dtypes.void),
        "SIGNEDNESS": Signedness,
        "int_signedness": property(lambda self: Signedness(self.is_int_unsigned())),
        "cache_key_part": property(lambda self: self.name),
        "codegen_name": _attribute_name,
        "is_dtype": staticmethod(
            lambda name: name in _names(*dtypes.INTS, *dtypes.FLOATS, dtypes.u1, dtypes.void)
        ),
        "mangle": lambda self: self.canonical,
        "with_element_ty": lambda self, element_ty: element_ty,
    }
    for name, value in additions.items():
        setattr(DType, name, value)
