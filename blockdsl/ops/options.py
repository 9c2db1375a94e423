"""Checks the keywords that GEMM and the convolutions share, and makes them operator arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from blockdsl.errors import checked_name
from blockdsl.ir.dtypes import to_dtype
from blockdsl.ops import activations, catalogue
from blockdsl.ops.arrays import Array

GROUPS = (1, 2, 4, 8)


class Options(NamedTuple):
    """The keywords of GEMM and the convolutions, which docs/ops.md describes and SCHEMA repeats."""

    c: Array = None
    bias: Array = None
    residual: Array = None
    a_scale: Array = None
    b_scale: Array = None
    alpha: float = 1.0
    beta: float = 0.0
    activation: Any = None
    residual_op: str = "add"
    final_activation: Any = None
    out_dtype: Any = None
    precision: str = "ieee"
    tile: Any = None
    tune: bool = False
    split_k: int | None = None
    group: int = 8
    persistent: bool = False

    def arrays(self) -> dict[str, Array]:
        """Return the array options that are not None, by name."""
        return {name: x for name in _ARRAYS if (x := getattr(self, name)) is not None}

    def needs_residual(self) -> bool:
        """Return whether the backward pass needs the values of `residual`."""
        return self.residual_op == "multiply" or self.final_activation is not None

    def needs_z(self) -> bool:
        """Return whether the backward pass needs `z`, the values before the activation."""
        return self.activation is not None or self.needs_residual()


SCHEMA = (
    "Tensor? c, Tensor? bias, Tensor? residual, Tensor? a_scale, Tensor? b_scale, float alpha, "
    "float beta, str? activation, str residual_op, str? final_activation, str? out_dtype, "
    "str precision, str? tile, bool tune, int? split_k, int group, bool persistent"
)
_NAMES = frozenset(Options._fields)
_ARRAYS = ("c", "bias", "residual", "a_scale", "b_scale")
_NUMBERS = (int, float, np.floating, np.integer)


def _as_text(name: str, value: Any) -> str:
    """Convert an option to a string, since an operator cannot take a kernel or a NumPy dtype."""
    if name == "out_dtype":
        try:
            return to_dtype(value).name
        except (TypeError, ValueError) as error:
            raise TypeError(f"`out_dtype`: {error}") from None
    return activations.name_of(name, value)


def from_keywords(given: dict[str, Any], evaluate: Callable[..., Any]) -> Options:
    """Build `Options` from the user's keywords.

    `evaluate(function, *args)` makes a call that `torch.compile` must not trace.
    """
    for name in given:
        if name not in _NAMES:
            checked_name(name, "option", Options._fields)
    for name in ("activation", "final_activation", "out_dtype"):
        if given.get(name) is not None:
            given[name] = evaluate(_as_text, name, given[name])
    if "tile" in given and isinstance(given["tile"], catalogue.Tile):
        given["tile"] = given["tile"].name
    for name in ("a_scale", "b_scale"):
        if name in given and isinstance(given[name], _NUMBERS):
            given["alpha"] = given.get("alpha", 1.0) * float(given.pop(name))
    return Options(**given)


def check_options(options: Options) -> None:
    """Check all that can be checked of the options without the operands."""
    checked_name(options.residual_op, "`residual_op`", ("add", "multiply"))
    checked_name(options.precision, "`precision`", catalogue.PRECISIONS)
    if options.beta != 0 and options.c is None:
        raise ValueError(f"`beta` is {options.beta}, but there is no `c` for it to multiply")
    if options.residual_op == "multiply" and options.residual is None:
        raise ValueError("`residual_op` is 'multiply', but there is no `residual`")
    if options.group not in GROUPS:
        raise ValueError(f"`group` is {options.group}, but must be 1, 2, 4 or 8")
    if options.split_k is not None and options.split_k < 1:
        raise ValueError(f"`split_k` is {options.split_k}, but must be 1 or more")
    if options.tile is not None:
        catalogue.check_name(options.tile)
        if options.tune:
            raise ValueError("`tile` pins a tile and `tune` searches for one: pass one of them")
