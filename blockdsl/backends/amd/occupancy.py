"""Occupancy: the limits on registers that LLVM is to obey, as attributes of the kernel.

They come from `waves_per_eu` and `maxnreg`, or else from what LLVM took when it had none.
"""

from __future__ import annotations

import re

from blockdsl.backends.amd.chips import AmdChip
from blockdsl.backends.options import Options

MFMA_REGISTERS = 64  # LLVM ends the process if an instruction's operands do not fit.
FEW_REGISTERS = 16  # Giving up more than so many would cost the scheduler too much.

_VALUE = re.compile(r"%v\d+")
_COMPUTES = re.compile(
    r"  (%v\d+) = (\w+element|shufflevector|bitcast|select|f\w+|and|x?or"
    r"|call [^@]*@llvm\.(fma|fabs|maxnum|minnum|exp2|amdgcn\.exp2|amdgcn\.rcp)\.\w+\()"
)
_ENDS_BLOCK = re.compile(r"  (br|ret|switch|unreachable)\b|\S")


def register_limit(chip: AmdChip, threads: int, options: Options) -> int | None:
    """Return the most registers that the options leave a thread, or None if they set no limit."""
    limits = [max(options.maxnreg, MFMA_REGISTERS)] if options.maxnreg else []
    if options.waves_per_eu:
        limits.append(chip.registers_for(chip.waves_per_simd(threads, options.waves_per_eu)))
    return min(limits, default=None)


def occupancy_attributes(chip: AmdChip, threads: int, options: Options) -> str:
    """Return the kernel's attributes that make LLVM keep to that limit, which is `maxnreg`."""
    limit, attributes = options.maxnreg, ""
    waves = chip.waves_per_simd(threads, options.waves_per_eu)
    if options.waves_per_eu and limit == chip.registers_for(waves):
        # With a maximum too, the scheduler does not give up registers for waves that nobody wants.
        attributes = f' "amdgpu-waves-per-eu"="{waves},{waves}"'
    elif limit is not None and limit < chip.registers_for(waves):
        # On CDNA, LLVM doubles the number, for the accumulators' half of the registers.
        attributes = f' "amdgpu-num-vgpr"="{min(limit, 256) if chip.rdna else limit // 2}"'
    return attributes


def with_one_more_program(llir: str, chip: AmdChip, used: int, shared_bytes: int) -> str | None:
    """Return the kernel with a limit that fits one more program, if that is a little below `used`.

    The result is None otherwise, and if the launch has set a limit of its own.
    """
    size = re.search(r'"amdgpu-flat-work-group-size"="(\d+),\d+"', llir)
    if size is None or re.search('"amdgpu-(waves-per-eu|num-vgpr)"', llir):
        return None
    threads = int(size[1])
    programs = chip.resident(threads, max(used, 1), shared_bytes) + 1
    waves = chip.waves_per_simd(programs * threads, 0)
    limit = chip.registers_for(waves)
    if used - limit > FEW_REGISTERS or chip.resident(threads, limit, shared_bytes) < programs:
        return None
    return _depth_first(llir).replace(size[0], f'{size[0]} "amdgpu-waves-per-eu"="{waves}"')


def _depth_first(llir: str) -> str:
    """Move each instruction that only computes down to its first use in its basic block.

    The renderer applies an op to all of a thread's elements before the next op. LLVM's scheduler
    stays near that order, and would spill sooner than finish one element first.
    """
    lines: list[str] = []
    waiting: dict[str, str] = {}  # the line that computes each value

    def place(line: str) -> None:
        stack = [(line, iter(_VALUE.findall(line)))]
        while stack:
            if needed := next((name for name in stack[-1][1] if name in waiting), None):
                text = waiting.pop(needed)
                stack.append((text, iter(_VALUE.findall(text))))
            else:
                lines.append(stack.pop()[0])

    for line in llir.splitlines():
        if computed := _COMPUTES.match(line):
            waiting[computed[1]] = line
            continue
        while waiting and _ENDS_BLOCK.match(line):
            place(waiting.popitem()[1])
        place(line)
    return "\n".join(lines)
