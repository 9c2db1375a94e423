"""`custom_op`: one function for NumPy arrays and for tensors, which PyTorch sees as an operator.

Every op of the library is made this way. Nothing here imports PyTorch: pytorch.py registers the
operators, once it is known to be in use.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from blockdsl.ops.arrays import check_together, is_tensor

_SCHEMA = re.compile(r"(\w+::\w+)(\((.*?)\) *-> *(.+))", re.S)
_PARAMETER = re.compile(r"(\w+(?:\[\])?)(\(\w+!\))?(\??) +(\w+)")
_SCALARS: dict[str, tuple[type, ...]] = {
    "float": (float, int, np.floating, np.integer),
    "int": (int, np.integer),
    "bool": (bool, np.bool_),
    "str": (str,),
}

unregistered: list[CustomOp] = []


class CustomOp:
    """What `custom_op` returns."""

    def __init__(
        self,
        schema: str,
        allocate: Callable[..., Any],
        launch: Callable[..., object],
        backward: Callable[..., Any] | None = None,
        save: Callable[..., tuple[Any, ...]] | None = None,
    ) -> None:
        parts = _SCHEMA.fullmatch(schema.strip())
        listed = parts[3].split(",") if parts else [""]
        found = [match for text in listed if (match := _PARAMETER.fullmatch(text.strip()))]
        if not parts or len(found) < len(listed) or found[0].group(1, 3) != ("Tensor", ""):
            raise ValueError(
                f"`schema` is {schema!r}, but must be like 'lib::name(Tensor x, float factor) -> "
                "Tensor': with a tensor first, and with no defaults"
            )
        self.name, self.signature = parts[1], parts[2]
        self.parameters = [(each[4], each[1], bool(each[3])) for each in found]
        self.mutated = [each[4] for each in found if each[2]]
        self.allocate, self.launch, self.backward, self.save = allocate, launch, backward, save
        unregistered.append(self)
        if "torch" in sys.modules:
            from blockdsl.ops import pytorch

            pytorch.register_all()

    def __call__(self, *args: Any) -> Any:
        self._check(args)
        if is_tensor(args[0]):
            from blockdsl.ops import pytorch

            return pytorch.operator(self.name)(*args)
        return self.run(*args)

    def run(self, *args: Any) -> Any:
        results = self.allocate(*args)
        self.launch(results, *args)
        return results

    def _check(self, args: tuple[Any, ...]) -> None:
        if len(args) != len(self.parameters):
            raise TypeError(f"{self.name}{self.signature} was given {len(args)} arguments")
        arrays = {}
        for (name, kind, optional), value in zip(self.parameters, args):
            if value is None and optional:
                continue
            if kind == "Tensor":
                arrays[name] = value
            elif kind in _SCALARS and not isinstance(value, _SCALARS[kind]):
                raise TypeError(f"`{name}` is a {type(value).__name__}, but must be {kind}")
        check_together(arrays)


def custom_op(
    schema: str,
    allocate: Callable[..., Any],
    launch: Callable[..., object],
    backward: Callable[..., Any] | None = None,
    save: Callable[..., tuple[Any, ...]] | None = None,
) -> CustomOp:
    """Make kernels a `torch.library` operator, with autograd, that `torch.compile` can trace.

    `schema` is in PyTorch's notation: "lib::scale(Tensor x, float factor) -> Tensor".
    `allocate(*args)` checks the arguments and returns the empty results; it must read no data.
    `launch(results, *args)` fills them.
    `backward(*grads, *saved)` gets a gradient for each result (None for one that was not used),
    and returns those of the first arguments. `saved` is `save(results, *args)`, or else `args`.

    The result takes the schema's arguments by position. On NumPy arrays it allocates and launches.
    """
    return CustomOp(schema, allocate, launch, backward, save)
