"""Loads and stores."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any

from blockdsl.errors import CompilationError
from blockdsl.ir.dtypes import pointee, u1
from blockdsl.ir.ops import Access, Op
from blockdsl.ir.uop import VOID, UOp
from blockdsl.language import semantic
from blockdsl.language.builder import emit
from blockdsl.language.composite import Composite
from blockdsl.language.constants import one_of
from blockdsl.language.tensors import Value, node, tensor

_CACHE_MODIFIERS = {"load": (".ca", ".cg", ".cs", ".cv"), "store": (".wb", ".cg", ".cs", ".wt")}


class BlockPointerBase(Composite, abc.ABC):
    """The interface of a block pointer, which `load` and `store` take for pointers and a mask."""

    @abc.abstractmethod
    def pointers_and_mask(self, boundary_check: Sequence[int]) -> tuple[tensor, tensor | None]:
        """Return each element's pointer, and a mask of those in bounds on the checked axes."""


def pointer_node(pointer: Any) -> UOp:
    """Return the node of `pointer`, checking that it is a tensor of pointers."""
    if not isinstance(pointer, tensor) or not pointer.dtype.is_ptr():
        raise CompilationError(
            f"a pointer is needed here, not {pointer!r}",
            "Pass an array for this parameter; adding integers to it gives more pointers.",
        )
    return pointer.uop


def mask_node(mask: Value | None) -> UOp:
    """Return the node of `mask`, checking that it is bool. None means all true."""
    active = node(True if mask is None else mask)
    if active.dtype is not u1:
        raise CompilationError(
            f"a mask must be of type int1 (bool), not {active.dtype}",
            "Make one with a comparison, as in `flags != 0`.",
        )
    return active


def element_node(value: Value, pointer: UOp) -> UOp:
    """Return the node of `value`, cast to the element type of `pointer`."""
    return semantic.cast(node(value), pointee(pointer.dtype))


def _resolve(pointer: Any, mask: Value | None, boundary_check: Sequence[int]) -> tuple[UOp, UOp]:
    if isinstance(pointer, BlockPointerBase):
        if mask is not None:
            raise CompilationError("a block pointer takes `boundary_check`, not `mask`")
        pointer, mask = pointer.pointers_and_mask(boundary_check)
    elif boundary_check not in ((), None):
        raise CompilationError("`boundary_check` is for block pointers", "Use `mask`.")
    return pointer_node(pointer), mask_node(mask)


def _access(kind: str, cache: str, evict: str, volatile: bool = False) -> Access:
    """Return the cache hints. A modifier's dot is optional, and the defaults have names too."""
    cache = "" if not cache or cache == "none" else "." + str(cache).removeprefix(".")
    evict = "" if not evict or evict == "evict_normal" else evict
    return Access(
        one_of(cache, f"a {kind}'s cache_modifier", "", *_CACHE_MODIFIERS[kind]),
        one_of(evict, "eviction_policy", "", "evict_first", "evict_last"),
        bool(volatile),
    )


def load(
    pointer: tensor | BlockPointerBase,
    mask: Value | None = None,
    other: Value | None = None,
    *,
    cache_modifier: str = "",
    eviction_policy: str = "",
    volatile: bool = False,
    boundary_check: Sequence[int] = (),
    padding_option: str = "",
) -> tensor:
    """Load the elements at `pointer`, which is one pointer or a block of them.

    Where `mask` is false, nothing is read, and the result is `other`, or 0 without it. `pointer`,
    `mask` and `other` broadcast together.

        x = bl.load(x_ptr + offsets, mask=offsets < n, other=0.0)

    A block pointer takes no mask. It is checked on the axes in `boundary_check`, and padded as
    `padding_option` says: "zero" or "nan".

    `cache_modifier` (".ca", ".cg", ".cs" or ".cv") and `eviction_policy` ("evict_first" or
    "evict_last") are PTX's cache hints. `volatile` makes every execution read memory again.
    """
    if other is not None and mask is None:
        raise CompilationError("`other` has no meaning without `mask`")
    at, active = _resolve(pointer, mask, boundary_check)
    if one_of(padding_option or "", "padding_option", "", "zero", "nan") == "nan":
        if not pointee(at.dtype).is_floating():
            raise CompilationError(f"{pointee(at.dtype)} has no NaN to pad with")
        other = float("nan")
    access = _access("load", cache_modifier, eviction_policy, volatile)
    src = semantic.broadcast(at, active, element_node(0 if other is None else other, at))
    return tensor(emit(UOp(Op.LOAD, src[2].type, tuple(src), access)))


def store(
    pointer: tensor | BlockPointerBase,
    value: Value,
    mask: Value | None = None,
    *,
    cache_modifier: str = "",
    eviction_policy: str = "",
    boundary_check: Sequence[int] = (),
) -> None:
    """Store `value` at `pointer` wherever `mask` is true, cast to the pointer's element type.

    `value` and `mask` broadcast to the shape of `pointer`. A block pointer takes no mask, and is
    checked on the axes in `boundary_check`.

    `cache_modifier` (".wb", ".cg", ".cs" or ".wt") and `eviction_policy` ("evict_first" or
    "evict_last") are PTX's cache hints.
    """
    at, active = _resolve(pointer, mask, boundary_check)
    access = _access("store", cache_modifier, eviction_policy)
    active = semantic.broadcast_to(active, at.shape, "a mask")
    data = semantic.broadcast_to(element_node(value, at), at.shape, "a value")
    emit(UOp(Op.STORE, VOID, (at, active, data), access))


def debug_barrier() -> None:
    """Make all of this program's earlier memory accesses finish before any later one starts."""
    emit(UOp(Op.BARRIER, VOID))
