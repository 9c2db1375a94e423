"""PTX for TMA loads and stores (`cp.async.bulk.tensor`), and for the mbarriers of the loads."""

from __future__ import annotations

import itertools

from blockdsl.backends.nvidia.function import Function, Sources
from blockdsl.backends.nvidia.memory import address
from blockdsl.backends.nvidia.writer import TRUE, Operands, braces
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.uop import UOp

_LOAD_FORM = "shared::cluster.global.mbarrier::complete_tx::bytes"
_STORE_FORM = "global.shared::cta.bulk_group"

rules = Rules[Operands]()


def tensor_map_name(position: int) -> str:
    """Return the name of the kernel parameter that holds a tensor map."""
    return f"$map{position}"


@rules.rule(Pat((ThreadOp.MBARRIER_INIT, ThreadOp.MBARRIER_INVAL)))
def _mbarrier_init_or_inval(f: Function, sources: Sources, node: UOp) -> Operands:
    """The arrival count is 1: only the thread that says how many bytes to expect arrives."""
    [wanted], [mbarrier] = sources
    if node.op is ThreadOp.MBARRIER_INIT:
        f.do("mbarrier.init.shared::cta.b64", f"[{mbarrier}]", "1", when=wanted)
    else:
        f.do("mbarrier.inval.shared::cta.b64", f"[{mbarrier}]", when=wanted)
    return ()


@rules.rule(Pat(ThreadOp.MBARRIER_EXPECT_TX))
def _mbarrier_expect_tx(f: Function, sources: Sources, node: UOp) -> Operands:
    opcode = "mbarrier.arrive.expect_tx.shared::cta.b64"
    f.do(opcode, "_", f"[{sources[0][0]}]", str(node.arg), when=f.elected())
    return ()


@rules.rule(Pat(ThreadOp.MBARRIER_WAIT))
def _mbarrier_wait(f: Function, sources: Sources, node: UOp) -> Operands:
    [wanted], [mbarrier], [parity] = sources
    again, done, ended = f.label(), f.label(), f.register("pred")
    if wanted != TRUE:
        f.do("bra.uni", done, when=f"!{f.held(wanted, 'pred')}")
    f.verbatim(f"{again}:")
    f.do("mbarrier.try_wait.parity.shared::cta.b64", ended, f"[{mbarrier}]", parity)
    f.do("bra.uni", again, when=f"!{ended}")
    f.verbatim(f"{done}:")
    return ()


@rules.rule(Pat((ThreadOp.TMA_LOAD, ThreadOp.TMA_STORE)))
def _tma_copy(f: Function, sources: Sources, node: UOp) -> Operands:
    wanted, mbarrier = f.elected(), None
    if node.op is ThreadOp.TMA_LOAD:
        start, mbarrier, *coordinates = (source[0] for source in sources)
    else:
        start, *coordinates = (source[0] for source in sources)
    parameter = f.pure("b64", "mov.b64", tensor_map_name(node.arg.tensor_map))
    tensor_map = f.pure("b64", "cvta.param.u64", parameter)
    opcode = f"cp.async.bulk.tensor.{len(coordinates)}d"
    for offset, corner in node.arg.places:
        moved = [
            f.pure("b32", "add.s32", x, str(by)) if by else f.held(x, "b32")
            for x, by in zip(coordinates, itertools.chain(corner, itertools.repeat(0)))
        ]
        box, tile = f"[{tensor_map}, {braces(moved)}]", address(start, offset)
        if mbarrier is None:
            f.do(f"{opcode}.{_STORE_FORM}", box, tile, when=wanted)
        else:
            f.do(f"{opcode}.{_LOAD_FORM}", tile, box, f"[{mbarrier}]", when=wanted)
    return ()


@rules.rule(Pat(ThreadOp.TMA_STORE_WAIT))
def _tma_store_wait(f: Function, sources: Sources, node: UOp) -> Operands:
    f.do("cp.async.bulk.commit_group")
    f.do("cp.async.bulk.wait_group.read", "0")
    return ()
