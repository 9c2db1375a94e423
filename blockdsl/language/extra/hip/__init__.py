"""What Triton has as `extra.hip`, except `memrealtime` and `smid`, which are AMD assembly."""

from blockdsl.language.extra.hip import libdevice
from blockdsl.language.extra.workers import num_threads, num_warps

__all__ = ["libdevice", "num_threads", "num_warps"]
