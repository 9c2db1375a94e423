"""A drop-in for Triton: after `install()`, `import triton` gives blockdsl.

Triton itself need not be installed.
"""

from __future__ import annotations

import sys

__all__ = ["install"]


def install() -> None:
    """Make `triton` and its submodules resolve to blockdsl, for the rest of this process.

    Call it before anything imports Triton. Calling it again does nothing.
    """
    from blockdsl.compat import modules

    if modules.FINDER in sys.meta_path:
        return
    if (loaded := sys.modules.get("triton")) is not None:
        raise RuntimeError(
            f"Triton is already imported ({loaded!r}), and its importers would keep it. "
            "Call blockdsl.compat.install() first, or run `python -m blockdsl.compat script.py`."
        )
    sys.modules.update(modules.build())
    sys.meta_path.insert(0, modules.FINDER)
