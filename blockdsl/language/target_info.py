"""What a kernel can ask about the target that it is compiled for. All answers are constants."""

from __future__ import annotations

from blockdsl.language.builder import GPUTarget as GPUTarget
from blockdsl.language.builder import current_builder


def current_target() -> GPUTarget:
    """Return the target of the kernel being compiled."""
    return current_builder().target.description


def is_cuda() -> bool:
    """Return whether the target is an NVIDIA GPU."""
    return current_target().backend == "cuda"


def cuda_capability_geq(major: int, minor: int = 0) -> bool:
    """Return whether the target is an NVIDIA GPU of at least this compute capability."""
    return is_cuda() and int(current_target().arch) >= major * 10 + minor


def is_hip() -> bool:
    """Return whether the target is an AMD GPU."""
    return current_target().backend == "hip"


def is_hip_cdna3() -> bool:
    return current_target().arch == "gfx942"


def is_hip_cdna4() -> bool:
    return current_target().arch == "gfx950"


def is_hip_gfx1250() -> bool:
    return current_target().arch == "gfx1250"
