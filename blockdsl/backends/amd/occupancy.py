"""`waves_per_eu` and `maxnreg`: launch options in, a limit on registers for LLVM to obey out."""

from __future__ import annotations

from blockdsl.backends.amd.chips import AmdChip
from blockdsl.backends.options import Options

MFMA_REGISTERS = 64  # LLVM ends the process if an instruction's operands do not fit.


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
