"""The passes that every GPU shares, from the front end's block UOps to thread UOps."""

from __future__ import annotations

from blockdsl.gpu.context import Context
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.gpu.layouts.mma import fit_dots
from blockdsl.gpu.lower.lowering import lower_to_threads
from blockdsl.gpu.memory.allocation import order_shared
from blockdsl.gpu.memory.membar import place_shared
from blockdsl.gpu.pipeline.loops import pipeline_loops
from blockdsl.gpu.pipeline.mask_skipping import skip_full_masks
from blockdsl.gpu.pipeline.operand_prefetch import prefetch_operands
from blockdsl.gpu.pipeline.wgmma import make_dots_async, sink_dot_waits
from blockdsl.gpu.tma.accesses import find_tma_candidates
from blockdsl.gpu.tma.unpipelined import convert_to_tma
from blockdsl.ir.ops import Op
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.uop import UOp
from blockdsl.ir.verify import block_types
from blockdsl.passes.common import COMMON_PASSES
from blockdsl.passes.division import guard_divisions
from blockdsl.passes.driver import Pass
from blockdsl.passes.modulo_guard import insert_modulo_guards

_own_types = Rules[bool]()


@_own_types.rule(Pat(ThreadOp.SHUFFLE_VECTOR))
def _pick(node: UOp) -> bool:
    total = sum(source.numel for source in node.src)
    one_dtype = all(source.dtype is node.dtype for source in node.src)
    return one_dtype and len(node.arg) == node.numel and max(node.arg) < total


@_own_types.rule(Pat((ThreadOp.LOAD, ThreadOp.STORE, ThreadOp.ATOMIC)))
def _global_access(node: UOp) -> bool:
    pointers, masks, values = node.src[:3]
    return pointers.numel == masks.numel == len(node.arg.offsets) <= values.numel


@_own_types.rule(Pat((ThreadOp.PURE_SHARED_LOAD, ThreadOp.SHARED_LOAD, ThreadOp.SHARED_STORE)))
def _shared_access(node: UOp) -> bool:
    return node.src[1].numel == len(node.arg.offsets)


@_own_types.rule(Pat(Op.RESULT, "whole"))
def _result(node: UOp, whole: UOp) -> bool | None:
    return True if whole.op in (Op.CUSTOM, Op.CUSTOM_EFFECT) and not whole.src else None


# The verifier's rules for thread UOps.
thread_types = Rules(_own_types, block_types)

# These come first. They leave nothing in the context, so a back end may go on from them twice.
BLOCK_PASSES: tuple[Pass[Context], ...] = (*COMMON_PASSES, Pass(insert_modulo_guards))

GPU_PASSES: tuple[Pass[Context], ...] = (
    Pass(fit_dots),
    Pass(skip_full_masks),
    Pass(find_tma_candidates),  # before any barrier that is not the user's
    Pass(make_dots_async),
    Pass(pipeline_loops),  # after products: it moves their waits
    Pass(convert_to_tma),  # what the pipelines have left
    Pass(sink_dot_waits),
    Pass(lower_to_threads, thread_types),
    Pass(guard_divisions, thread_types),
    Pass(order_shared, thread_types),
    Pass(prefetch_operands, thread_types),
    Pass(place_shared, thread_types),
)
