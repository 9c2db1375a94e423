"""Kernels pickle by name, as functions do, even where the name is that of a wrapper around them."""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Callable
from typing import Any


def by_name(value: Any, function: Callable[..., Any]) -> tuple[Any, ...] | None:
    """Return `value.__reduce__()`, if the name of `function` leads to `value` through any `.fn`."""
    found: Any = sys.modules.get(function.__module__)
    for part in function.__qualname__.split("."):
        found = getattr(found, part, None)
    name = f"{function.__module__}:{function.__qualname__}"
    while found is not value and hasattr(found, "fn"):
        found, name = found.fn, f"{name}.fn"
    return (pkgutil.resolve_name, (name,)) if found is value else None
