"""What a kernel can ask about the target that it is compiled for. All answers are constants."""

from __future__ import annotations

import dataclasses

from blockdsl.language.builder import current_builder


@dataclasses.dataclass(frozen=True)
class Target:
    """`backend` is "cuda", "hip" or "cpu"; `arch` is like 90 for "cuda" and "gfx942" for "hip"."""

    backend: str
    arch: int | str
    warp_size: int

    @staticmethod
    def named(target: str) -> Target:
        if target.startswith("sm_"):
            return Target("cuda", int(target.removeprefix("sm_").rstrip("af")), 32)
        if target.startswith("gfx"):
            return Target("hip", target, 64 if target.startswith("gfx9") else 32)
        return Target("cpu", 0, 1)


def current_target() -> Target:
    """The target of the kernel being compiled."""
    return Target.named(current_builder().target)


def is_cuda() -> bool:
    """Whether the target is an NVIDIA GPU."""
    return current_target().backend == "cuda"


def cuda_capability_geq(major: int, minor: int = 0) -> bool:
    """Whether the target is an NVIDIA GPU of at least this compute capability."""
    return is_cuda() and int(current_target().arch) >= major * 10 + minor


def is_hip() -> bool:
    """Whether the target is an AMD GPU."""
    return current_target().backend == "hip"


def is_hip_cdna3() -> bool:
    return current_target().arch == "gfx942"


def is_hip_cdna4() -> bool:
    return current_target().arch == "gfx950"


def is_hip_gfx1250() -> bool:
    return current_target().arch == "gfx1250"
