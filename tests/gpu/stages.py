"""Runs a GPU back end's pass table up to one pass, for tests that read the UOps it leaves."""

from blockdsl.backends import amd, nvidia
from blockdsl.backends.amd.compile import AMD_PASSES
from blockdsl.backends.nvidia.compile import NVIDIA_PASSES
from blockdsl.backends.options import Options
from blockdsl.gpu.compile import BLOCK_PASSES
from blockdsl.gpu.context import Context
from blockdsl.ir.ops import Op
from blockdsl.ir.traverse import all_effects
from blockdsl.passes.driver import Trace, run_passes


def after(name, kernel, args, target, **options):
    """Return the verified program and the context, as the pass of that name leaves them."""
    if target in amd.CHIPS:
        chip, passes = amd.CHIPS[target], (*BLOCK_PASSES, *AMD_PASSES)
    else:
        chip, passes = nvidia.CHIPS[target], (*BLOCK_PASSES, *NVIDIA_PASSES)
    end = [step.name for step in passes].index(name) + 1
    context = Context(chip, Options(**options))
    program = kernel.compile(*args, target=target).program
    return run_passes(program, passes[:end], context, Trace(verify=True)), context


def effects(region, *ops):
    """Return the effects with one of `ops`, in `region` and the regions inside it."""
    return [effect for effect in all_effects(region) if effect.op in ops]


def names(region):
    return [effect.op.name for effect in region.effects]


def last_loop(program):
    return effects(program.body, Op.FOR)[-1]
