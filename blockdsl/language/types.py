"""The types of values that are not tensors, and the parser of type names in signatures."""

from __future__ import annotations

import builtins
import collections
import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Any

from blockdsl.ir.dtypes import to_dtype
from blockdsl.language.composite import Composite
from blockdsl.language.constants import constexpr_type, unwrap
from blockdsl.language.descriptors import tensor_descriptor, tensor_descriptor_type
from blockdsl.language.tensors import block_type, tensor


class const:
    """An annotation for a pointer that the kernel only reads. A write through it is refused."""


@dataclasses.dataclass(frozen=True)
class tuple_type:
    """The types of a tuple's members, and their names if it has them."""

    types: Sequence[Any]
    fields: Sequence[str] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "types", list(unwrap(self.types)))
        object.__setattr__(self, "fields", self.fields and list(unwrap(self.fields)))

    def __getitem__(self, position: int) -> Any:
        return self.types[position]

    def __str__(self) -> str:
        labels = [f"{field}:" for field in self.fields or ()] or [""] * len(self.types)
        return f"[{','.join(f'{label}{type}' for label, type in zip(labels, self.types))}]"


@dataclasses.dataclass(frozen=True)
class aggregate_type:
    """The class of an aggregate, and the name and type of each of its fields."""

    base_cls: type
    fields: Sequence[builtins.tuple[str, Any]]


def type_of(value: Any) -> Any:
    """Return what `value.type` is in Triton. Plain constants and tuples have no `.type`."""
    if isinstance(value, tensor | tensor_descriptor):
        return value.type
    if isinstance(value, builtins.tuple):
        return tuple_type([type_of(member) for member in value], getattr(value, "_fields", None))
    if isinstance(value, Composite):
        fields = ((name, type_of(member)) for name, member in vars(value).items())
        return aggregate_type(type(value), builtins.tuple(fields))
    return constexpr_type(value)


class _AnyTuple(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, builtins.tuple)


class tuple(metaclass=_AnyTuple):
    """Triton's `tuple` type. In blockdsl, a kernel's tuples are plain Python tuples.

    Calling this class makes one, and `isinstance` accepts any Python tuple.
    """

    def __new__(cls, args: Iterable[Any], type: tuple_type | None = None) -> Any:
        members = unwrap(list(args))
        if not isinstance(type, tuple_type) or type.fields is None:
            return members
        return collections.namedtuple("tuple", type.fields)(*members)


def str_to_ty(name: Any, c: Any) -> Any:
    """Return the type that a name such as "i32", "*fp16" or "tensordesc<fp16[64, 32]>" means.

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
