"""Functions beyond the core language: `libdevice`, and Triton's `cuda` and `hip` extras."""

from blockdsl.language.extra import cuda, hip, libdevice

__all__ = ["cuda", "hip", "libdevice"]
