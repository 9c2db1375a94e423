"""The pass table for AMD GPUs: block UOps in, a binary for one chip out."""

from __future__ import annotations

import dataclasses
import re

from blockdsl.analysis.raw_pointers import makes_raw_pointers
from blockdsl.backends.amd.binary import AmdgpuBinary
from blockdsl.backends.amd.buffers import AMD_THREAD, use_buffers
from blockdsl.backends.amd.chips import AmdChip
from blockdsl.backends.amd.legalize import legalize
from blockdsl.backends.amd.occupancy import register_limit
from blockdsl.backends.amd.prefetch import delay_prefetches
from blockdsl.backends.amd.render import render
from blockdsl.backends.amd.reports import Reports
from blockdsl.backends.options import Options
from blockdsl.gpu.compile import BLOCK_PASSES, GPU_PASSES
from blockdsl.gpu.context import Context
from blockdsl.gpu.retries import compile_to_fit
from blockdsl.ir.dtypes import PointerType, u32
from blockdsl.ir.traverse import all_effects
from blockdsl.ir.uop import Program
from blockdsl.passes.driver import Pass, Trace, run_passes

AMD_PASSES: tuple[Pass[Context], ...] = (
    *GPU_PASSES,
    Pass(delay_prefetches),
    Pass(legalize),
    Pass(use_buffers, AMD_THREAD),
)


def compile_for(program: Program, chip: AmdChip, options: Options, trace: Trace) -> AmdgpuBinary:
    # Kernels that were tuned for waves of 32 ask for up to 32 of them: give those as many threads.
    warps = min(options.num_warps, chip.max_threads // chip.wave_size)
    limit = register_limit(chip, warps * chip.wave_size, options)
    options = dataclasses.replace(options, num_warps=warps, maxnreg=limit)
    raw_pointers = makes_raw_pointers(program)
    blocks = run_passes(program, BLOCK_PASSES, Context(chip, options), trace)
    program, context = compile_to_fit(
        lambda tma: Context(chip, options),
        lambda context: (run_passes(blocks, AMD_PASSES, context, trace), context),
        trace,
    )
    entry = re.sub(r"^\d|\W", "_", program.name, flags=re.ASCII)
    reports = Reports.of(list(all_effects(program.body)), options.debug)
    param_types = [param.dtype for param in program.params]
    if reports is not None:
        param_types.append(PointerType(u32))
    return AmdgpuBinary(
        target=chip.name,
        llir=render(program, entry, chip, context.threads, options, reports),
        entry=entry,
        name=program.name,
        param_names=tuple(param.arg.name for param in program.params),
        param_types=tuple(param_types),
        threads=context.threads,
        shared_bytes=context.shared_bytes,
        reports=reports,
        raw_pointers=raw_pointers,
        notes=tuple(context.notes),
        cooperative=options.launch_cooperative_grid,
    )
