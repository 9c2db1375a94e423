"""The dict behind `os.environ`.

`os.environ` takes a microsecond to miss a name. The dict takes nanoseconds, and native code can
read it. A program may also have replaced `os.environ` with a plain dict, which is then the storage.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, cast


def storage() -> dict[Any, Any]:
    return cast(dict[Any, Any], getattr(os.environ, "_data", os.environ))


def keys(names: tuple[str, ...]) -> dict[Any, str]:
    """Return the variables `names`, by their keys in `storage()`."""
    return _encoded(names, getattr(os.environ, "encodekey", str))


@functools.cache
def _encoded(names: tuple[str, ...], encode: Callable[[str], Any]) -> dict[Any, str]:
    return {encode(name): name for name in names}


def read(names: tuple[str, ...]) -> dict[str, str]:
    """Return the values of those of `names` that are set."""
    stored = storage()
    return {name: os.environ[name] for key, name in keys(names).items() if key in stored}
