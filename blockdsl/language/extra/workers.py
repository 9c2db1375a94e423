"""How many warps and threads run one program. Both are constants."""

from __future__ import annotations

from blockdsl.language.builder import current_builder
from blockdsl.language.target_info import current_target


def num_warps() -> int:
    """Return the launch's `num_warps`."""
    return current_builder().num_warps


def num_threads() -> int:
    """Return `num_warps()` times the target's warp size, which is 1 on the CPU."""
    return num_warps() * current_target().warp_size
