"""Functions beyond the core language: `libdevice`, and what Triton keeps under each GPU's name."""

from blockdsl.language.extra import cuda, hip, libdevice

__all__ = ["cuda", "hip", "libdevice"]
