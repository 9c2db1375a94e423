"""PTX for global and shared memory: accesses, atomics, copies, and what waits for them."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from blockdsl.backends.nvidia.alu import Function, Sources, type_name
from blockdsl.backends.nvidia.writer import FALSE, TRUE, Operands, braces, chunks, kind_of
from blockdsl.ir.dtypes import DType
from blockdsl.ir.ops import Access, Op
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.uop import UOp
from blockdsl.simt.ops import ThreadOp

SHARED_MEMORY = "$shared"

rules = Rules[Operands]()


def tensor_map_name(position: int) -> str:
    return f"$map{position}"


def _at(register: str, offset: int) -> str:
    return f"[{register}+{offset}]" if offset else f"[{register}]"


class Vector(NamedTuple):
    """How `width` consecutive elements travel: as they are if they fill a register, else packed."""

    dtype: DType
    width: int

    @property
    def packed(self) -> bool:
        return 1 < self.dtype.bits < 32 and self.width > 1

    @property
    def kind(self) -> str:
        return "b32" if self.packed else kind_of(self.dtype)

    @property
    def length(self) -> int:
        """In registers."""
        return max(1, self.width * self.dtype.bits // 32) if self.packed else self.width

    @property
    def suffix(self) -> str:
        bits = self.width * self.dtype.bits // self.length
        return f"{f'.v{self.length}' if self.length > 1 else ''}.b{bits}"

    def pack(self, f: Function, elements: Operands) -> Operands:
        if self.packed:
            return f.words(elements, self.dtype)
        return [f.held(element, self.kind) for element in elements]

    def unpack(self, f: Function, registers: Operands) -> Operands:
        return f.elements(registers, self.dtype, self.width) if self.packed else registers

    def results(self, f: Function, mask: str, otherwise: Operands) -> Operands:
        """The registers for an instruction to fill, if `mask` lets it run."""
        if mask == TRUE:
            return [f.register(self.kind) for _ in range(self.length)]
        return f.fresh(self.pack(f, otherwise), self.kind)


def _listed(registers: Operands) -> str:
    return braces(registers) if len(registers) > 1 else registers[0]


def _global_addresses(f: Function, pointers: Operands, offsets: tuple[int, ...]) -> list[str]:
    return [_at(f.held(pointer, "b64"), offset) for pointer, offset in zip(pointers, offsets)]


def _space(how: Access) -> str:
    """PTX takes one kind of advice at a time."""
    if how.volatile:
        return ".volatile.global"
    return f".global{how.cache or (how.evict and f'.L1::{how.evict}')}"


@rules.rule(Pat(ThreadOp.LOAD))
def _load(f: Function, sources: Sources, node: UOp) -> Operands:
    pointers, masks, others = sources
    vector, loaded = Vector(node.dtype, node.numel // len(masks)), []
    places = _global_addresses(f, pointers, node.arg.offsets)
    for place, mask, other in zip(places, masks, chunks(others, len(masks))):
        loaded.append(vector.results(f, mask, other))
        f.do(f"ld{_space(node.arg.how)}{vector.suffix}", _listed(loaded[-1]), place, when=mask)
    return [element for registers in loaded for element in vector.unpack(f, registers)]


@rules.rule(Pat(ThreadOp.STORE))
def _store(f: Function, sources: Sources, node: UOp) -> Operands:
    pointers, masks, values = sources
    vector = Vector(node.src[2].dtype, len(values) // len(masks))
    places = _global_addresses(f, pointers, node.arg.offsets)
    for place, mask, value in zip(places, masks, chunks(values, len(masks))):
        f.do(
            f"st{_space(node.arg.how)}{vector.suffix}",
            place,
            _listed(vector.pack(f, value)),
            when=mask,
        )
    return ()


def _atomic_operation(kind: str, vector: Vector) -> str:
    dtype = vector.dtype
    if dtype.is_floating():
        name = type_name(dtype) + "x2" * vector.packed
        lanes = f".v{vector.length}" * (vector.length > 1)
        return f"add{'.noftz' * (dtype.bits == 16)}{lanes}.{name}"
    sign = "u" if kind == "add" else type_name(dtype)[0] if kind in ("min", "max") else "b"
    return f"{'exch' if kind == 'xchg' else kind}.{sign}{dtype.bits}"


@rules.rule(Pat(ThreadOp.ATOMIC))
def _atomic(f: Function, sources: Sources, node: UOp) -> Operands:
    pointers, masks, *operands = sources
    (kind, ordering, scope), dtype = node.arg.how, node.src[2].dtype
    vector, olds = Vector(dtype, len(operands[0]) // len(masks)), []
    zeros, operation = [f.constant(0, dtype)] * vector.width, _atomic_operation(kind, vector)
    if kind in ("load", "store") and ordering != "relaxed":
        ordering = "acquire" if kind == "load" else "release"
    how = f"{ordering}.{scope}.global"
    wanted = node.dtype is dtype
    places = _global_addresses(f, pointers, node.arg.offsets)
    for place, mask, *values in zip(places, masks, *(chunks(x, len(masks)) for x in operands)):
        data = [_listed(vector.pack(f, value)) for value in reversed(values)]
        if kind == "store":
            olds.append(vector.pack(f, zeros))
            f.do(f"st.{how}{vector.suffix}", place, *data, when=mask)
        elif (
            not wanted
            and ordering in ("relaxed", "release")
            and kind not in ("load", "xchg", "cas")
        ):
            f.do(f"red.{how}.{operation}", place, *data, when=mask)
        else:
            olds.append(vector.results(f, mask if wanted else TRUE, zeros))
            if kind == "load":
                f.do(f"ld.{how}{vector.suffix}", olds[-1][0], place, when=mask)
            else:
                f.do(f"atom.{how}.{operation}", _listed(olds[-1]), place, *data, when=mask)
    return [element for registers in olds for element in vector.unpack(f, registers)]


@rules.rule(Pat(ThreadOp.SHARED))
def _shared_address(f: Function, sources: Sources, node: UOp) -> Operands:
    base = f.pure("b32", "mov.u32", SHARED_MEMORY)
    return [f.pure("b32", "add.s32", base, str(node.arg)) if node.arg else base]


def _shared_addresses(f: Function, sources: Sources, offsets: tuple[int, ...]) -> list[str]:
    [start], addresses = sources[:2]
    sums = [start if each == "0" else f.pure("b32", "add.s32", start, each) for each in addresses]
    return list(map(_at, sums, offsets))


def _matrix_form(node: UOp, words: int) -> str:
    return f"sync.aligned.m8n8.x{words}{'.trans' * (node.arg.matrix == 'transposed')}.shared.b16"


@rules.rule(Pat(ThreadOp.SHARED_LOAD))
def _shared_load(f: Function, sources: Sources, node: UOp) -> Operands:
    places = _shared_addresses(f, sources, node.arg.offsets)
    vector, loaded = Vector(node.dtype, node.numel // len(places)), list[str]()
    for place in places:
        registers = vector.results(f, TRUE, ())
        if node.arg.matrix:
            f.do(f"ldmatrix.{_matrix_form(node, vector.length)}", braces(registers), place)
        else:
            f.do(f"ld.shared{vector.suffix}", _listed(registers), place)
        loaded += vector.unpack(f, registers)
    return loaded


@rules.rule(Pat(ThreadOp.SHARED_STORE))
def _shared_store(f: Function, sources: Sources, node: UOp) -> Operands:
    places, [first], values = _shared_addresses(f, sources, node.arg.offsets), *sources[2:]
    vector = Vector(node.src[3].dtype, len(values) // len(places))
    for place, value in zip(places, chunks(values, len(places))):
        registers = vector.pack(f, value)
        if node.arg.matrix:
            f.do(
                f"stmatrix.{_matrix_form(node, vector.length)}",
                place,
                braces(registers),
                when=first,
            )
        else:
            f.do(f"st.shared{vector.suffix}", place, _listed(registers), when=first)
    return ()


@rules.rule(Pat(ThreadOp.COPY))
def _copy(f: Function, sources: Sources, node: UOp) -> Operands:
    """Only a copy of 16 bytes may bypass the first-level cache. Reading no bytes gives zeros."""
    size, pointers, masks, [first] = str(node.arg.size), *sources[2:]
    targets = _shared_addresses(f, sources, node.arg.shared_offsets)
    opcode = f"cp.async.{'cg' if node.arg.size == 16 else 'ca'}.shared.global"
    for target, place, mask in zip(
        targets, _global_addresses(f, pointers, node.arg.source.offsets), masks
    ):
        read = (
            size
            if mask == TRUE
            else "0"
            if mask == FALSE
            else f.pure("b32", "selp.b32", size, "0", mask)
        )
        f.do(opcode, target, place, size, read, when=first)
    return ()


_PLAIN = {
    Op.BARRIER: "bar.sync 0",
    ThreadOp.COPY_COMMIT: "cp.async.commit_group",
    ThreadOp.PROXY_FENCE: "fence.proxy.async.shared::cta",
}


@rules.rule(Pat(_PLAIN.keys()))
def _plain(f: Function, sources: Sources, node: UOp) -> Operands:
    f.do(_PLAIN[node.op])
    return ()


@rules.rule(Pat(ThreadOp.COPY_WAIT))
def _copy_wait(f: Function, sources: Sources, node: UOp) -> Operands:
    f.do("cp.async.wait_group", str(node.arg))
    return ()


@rules.rule(Pat((ThreadOp.SIGNAL_INIT, ThreadOp.SIGNAL_DROP)))
def _signal(f: Function, sources: Sources, node: UOp) -> Operands:
    """A phase has one arrival: that of the thread which says how many bytes to expect."""
    [wanted], [signal] = sources
    if node.op is ThreadOp.SIGNAL_INIT:
        f.do("mbarrier.init.shared::cta.b64", f"[{signal}]", "1", when=wanted)
    else:
        f.do("mbarrier.inval.shared::cta.b64", f"[{signal}]", when=wanted)
    return ()


@rules.rule(Pat(ThreadOp.SIGNAL_EXPECT))
def _signal_expect(f: Function, sources: Sources, node: UOp) -> Operands:
    opcode = "mbarrier.arrive.expect_tx.shared::cta.b64"
    f.do(opcode, "_", f"[{sources[0][0]}]", str(node.arg), when=f.elected())
    return ()


@rules.rule(Pat(ThreadOp.SIGNAL_WAIT))
def _signal_wait(f: Function, sources: Sources, node: UOp) -> Operands:
    [wanted], [signal], [parity] = sources
    again, done, ended = f.label(), f.label(), f.register("pred")
    if wanted != TRUE:
        f.do("bra.uni", done, when=f"!{f.held(wanted, 'pred')}")
    f.verbatim(f"{again}:")
    f.do("mbarrier.try_wait.parity.shared::cta.b64", ended, f"[{signal}]", parity)
    f.do("bra.uni", again, when=f"!{ended}")
    f.verbatim(f"{done}:")
    return ()


@rules.rule(Pat((ThreadOp.BULK_LOAD, ThreadOp.BULK_STORE)))
def _bulk_copy(f: Function, sources: Sources, node: UOp) -> Operands:
    wanted, signal = f.elected(), None
    if node.op is ThreadOp.BULK_LOAD:
        start, signal, *rest = (source[0] for source in sources)
    else:
        warp, start, *rest = (source[0] for source in sources)
        wanted = f.pure("pred", "and.pred", wanted, f.held(warp, "pred"))
    parameter = f.pure("b64", "mov.b64", tensor_map_name(node.arg.tensor_map))
    tensor_map = f.pure("b64", "cvta.param.u64", parameter)
    opcode = f"cp.async.bulk.tensor.{len(rest)}d"
    for offset, corner in node.arg.places:
        moved = [
            f.pure("b32", "add.s32", x, str(by)) if by else f.held(x, "b32")
            for x, by in zip(rest, itertools.chain(corner, itertools.repeat(0)))
        ]
        box, tile = f"[{tensor_map}, {braces(moved)}]", _at(start, offset)
        if signal is None:
            f.do(f"{opcode}.global.shared::cta.bulk_group", box, tile, when=wanted)
        else:
            completion = "mbarrier::complete_tx::bytes"
            f.do(
                f"{opcode}.shared::cluster.global.{completion}",
                tile,
                box,
                f"[{signal}]",
                when=wanted,
            )
    return ()


@rules.rule(Pat(ThreadOp.BULK_WAIT))
def _bulk_wait(f: Function, sources: Sources, node: UOp) -> Operands:
    f.do("cp.async.bulk.commit_group")
    f.do("cp.async.bulk.wait_group.read", "0")
    return ()
