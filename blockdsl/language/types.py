"""The types of values that are not tensors, and types by the names that signatures give them."""

from __future__ import annotations

import builtins
import collections
import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Any

from blockdsl.ir.dtypes import to_dtype
from blockdsl.language.constants import unwrap
from blockdsl.language.descriptors import tensor_descriptor_type
from blockdsl.language.tensors import block_type


class const:
    """An annotation for a pointer that the kernel only reads. The compiler sees that for itself."""


@dataclasses.dataclass(frozen=True)
class constexpr_type:
    """The type of one compile-time value."""

    value: Any


@dataclasses.dataclass(frozen=True)
class tuple_type:
    """The types of a tuple's members, and their names if it has them."""

    types: Sequence[Any]
    fields: Sequence[str] | None = None


class _AnyTuple(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, builtins.tuple)


class tuple(metaclass=_AnyTuple):
    """A kernel's tuples are Python's: calling this makes one, and each is an instance of it."""

    def __new__(cls, args: Iterable[Any], type: tuple_type | None = None) -> Any:
        members = unwrap(list(args))
        if type is None or type.fields is None:
            return members
        return collections.namedtuple("tuple", type.fields)(*members)


def str_to_ty(name: Any, c: Any) -> Any:
    """The type that a name such as "i32", "*fp16" or "tensordesc<fp16[64, 32]>" stands for.

    "constexpr" gives the type of the value `c`, and a tuple of names a `tuple_type`.
    """
    if isinstance(name, builtins.tuple):
        return tuple_type([str_to_ty(member, c) for member in name], getattr(name, "_fields", None))
    if name == "constexpr":
        return constexpr_type(c)
    if descriptor := re.fullmatch(r"tensordesc<(\w+)\[([\d, ]+)\]>", name):
        shape = builtins.tuple(map(int, descriptor[2].split(",")))
        return tensor_descriptor_type(block_type(to_dtype(descriptor[1]), shape))
    return to_dtype(name.replace("*k", "*"))
