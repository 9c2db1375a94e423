"""`triton.knobs`. The knobs that blockdsl obeys or refuses are backed by environment variables."""

from __future__ import annotations

import contextlib
import os
import types
from collections.abc import Iterator
from typing import Any

from blockdsl.runtime import cache
from blockdsl.runtime.options import parse_flag


class _Variable:
    """A knob stored in an environment variable, which launches read. Its type is its default's."""

    def __init__(self, name: str, default: bool | str | None) -> None:
        self.name, self.default = name, default

    def __get__(self, group: Any, owner: type | None = None) -> Any:
        if isinstance(self.default, bool):
            return parse_flag(self.name, os.environ.get(self.name), self.default)
        return os.environ.get(self.name, self.default)

    def __set__(self, group: Any, value: bool | str | None) -> None:
        if value is None:
            self.__delete__(group)
        else:
            os.environ[self.name] = str(int(value) if isinstance(value, bool) else value)

    def __delete__(self, group: Any) -> None:
        os.environ.pop(self.name, None)


class _Group(types.SimpleNamespace):
    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Restore the group's knobs when the `with` block ends."""
        variables = [knob for knob in vars(type(self)).values() if isinstance(knob, _Variable)]
        before, texts = dict(vars(self)), [os.environ.get(knob.name) for knob in variables]
        try:
            yield
        finally:
            vars(self).clear()
            vars(self).update(before)
            for knob, text in zip(variables, texts):
                knob.__set__(self, text)


class _Compilation(_Group):
    enable_asan = _Variable("TRITON_ENABLE_ASAN", False)
    instrumentation_mode = _Variable("TRITON_INSTRUMENTATION_MODE", "")
    override = _Variable("TRITON_KERNEL_OVERRIDE", False)


class _Language(_Group):
    default_fp_fusion = _Variable("TRITON_DEFAULT_FP_FUSION", True)
    force_disable_fp_fusion = _Variable("TRITON_FORCE_DISABLE_FP_FUSION", False)
    fp32_default = _Variable("TRITON_F32_DEFAULT", None)


class _Nvidia(_Group):
    ptxas_options = _Variable("PTXAS_OPTIONS", None)


class _Runtime(_Group):
    debug = _Variable("TRITON_DEBUG", False)


def groups() -> dict[str, Any]:
    """Return the module's names. The plain attributes only exist for libraries to read."""
    hooks = dict.fromkeys(("launch_enter_hook", "launch_exit_hook", "jit_post_compile_hook"))
    return {
        "autotuning": _Group(cache=False, print=False),
        "cache": _Group(dir=os.fspath(cache.directory())),
        "compilation": _Compilation(always_compile=False),
        "language": _Language(),
        "nvidia": _Nvidia(libdevice_path=None),
        "runtime": _Runtime(interpret=False, **hooks),
    }
