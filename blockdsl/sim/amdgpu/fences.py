"""Fences and barriers, which order a work-group's accesses, and hints, which order nothing."""

from __future__ import annotations

import re

from blockdsl.sim.amdgpu.decoder import Call, Decoder, instruction, intrinsic
from blockdsl.sim.amdgpu.syntax import Cursor
from blockdsl.sim.batch import Batch
from blockdsl.sim.lanes import Lanes

_ORDERING = re.compile(r" (acquire|release|acq_rel|seq_cst)\b")
_NARROW_SCOPE = re.compile(r'syncscope\("(workgroup|wavefront|singlethread)')


@instruction("fence")
def fence(decoder: Decoder, opcode: str, cursor: Cursor) -> None:
    """Decode a fence. A wave runs in lockstep, so any fence orders its own lanes' accesses."""
    decoder.released |= _orders_block(decoder.site.text, "release")
    ordering = ordering_between_groups(decoder.site.text)

    def step(batch: Batch, lanes: Lanes) -> None:
        batch.shared.clocks.sync_warps(lanes.index)
        if ordering != "relaxed":
            batch.device_fence(lanes, ordering)

    is_part_of_barrier = ordering == "relaxed" and _is_barrier(decoder.following[0])
    if "singlethread" not in decoder.site.text and not is_part_of_barrier:
        decoder.emit(step)


def ordering_between_groups(text: str) -> str:
    """Return the ordering that a fence or an atomic has beyond its own work-group."""
    found = _ORDERING.search(text)
    return found[1] if found and not _NARROW_SCOPE.search(text) else "relaxed"


def _is_barrier(text: str) -> bool:
    return "@llvm.amdgcn.s.barrier" in text


def _orders_block(text: str, half: str) -> bool:
    wide = text.startswith("fence") and "wavefront" not in text and "singlethread" not in text
    return wide and text.endswith((half, "acq_rel", "seq_cst"))


@intrinsic("amdgcn.s.barrier")
def barrier(decoder: Decoder, call: Call) -> None:
    """Decode `s_barrier`, which orders memory only between a release and an acquire fence.

    RDNA 4 may split it into `signal` and `wait`.
    """
    acquired = any(_orders_block(text, "acquire") for text in decoder.following)
    if decoder.released and acquired and not call.name.endswith("signal"):
        decoder.may_yield()
        decoder.emit(lambda batch, lanes: batch.barrier(lanes))


@intrinsic("amdgcn.wave.barrier", "amdgcn.sched.barrier", "amdgcn.sched.group.barrier", "assume")
@intrinsic("amdgcn.iglp.opt", "amdgcn.s.setprio", "amdgcn.s.sleep", "amdgcn.s.waitcnt")
@intrinsic("experimental.noalias.scope.decl")
def hint(decoder: Decoder, call: Call) -> None:
    """Ignore a hint to the optimiser or the scheduler, which changes no result."""
