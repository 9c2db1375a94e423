"""PTX for global and shared memory: accesses, atomics, `cp.async` and barriers."""

from __future__ import annotations

from blockdsl.backends.nvidia.function import Function, Sources, Vector, type_name
from blockdsl.backends.nvidia.writer import FALSE, TRUE, Operands, braces, chunks
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.ir.ops import Access, Op
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.uop import UOp

SHARED_MEMORY = "$shared"

rules = Rules[Operands]()


def address(register: str, offset: int) -> str:
    """Return the memory operand at `offset` bytes from `register`."""
    return f"[{register}+{offset}]" if offset else f"[{register}]"


def _listed(registers: Operands) -> str:
    return braces(registers) if len(registers) > 1 else registers[0]


def _global_addresses(f: Function, pointers: Operands, offsets: tuple[int, ...]) -> list[str]:
    return [address(f.held(pointer, "b64"), offset) for pointer, offset in zip(pointers, offsets)]


def _space(how: Access) -> str:
    """Return the state space with its cache modifier. PTX allows only one at a time."""
    if how.volatile:
        return ".volatile.global"
    if how.cache:
        return f".global{how.cache}"
    return f".global.L1::{how.evict}" if how.evict else ".global"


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
    vector = Vector(node.operand("value").dtype, len(values) // len(masks))
    places = _global_addresses(f, pointers, node.arg.offsets)
    opcode = f"st{_space(node.arg.how)}{vector.suffix}"
    for place, mask, value in zip(places, masks, chunks(values, len(masks))):
        f.do(opcode, place, _listed(vector.pack(f, value)), when=mask)
    return ()


def _atomic_operation(kind: str, vector: Vector) -> str:
    dtype = vector.dtype
    if dtype.is_floating():
        add = "add.noftz" if dtype.bits == 16 else "add"
        return f"{add}{vector.multiple}.{type_name(dtype)}{'x2' if vector.packed else ''}"
    signed = type_name(dtype)[0]
    sign = {"add": "u", "min": signed, "max": signed}.get(kind, "b")
    return f"{'exch' if kind == 'xchg' else kind}.{sign}{dtype.bits}"


@rules.rule(Pat(ThreadOp.ATOMIC))
def _atomic(f: Function, sources: Sources, node: UOp) -> Operands:
    pointers, masks, *operands = sources
    (kind, ordering, scope), dtype = node.arg.how, node.operand("value").dtype
    vector, olds = Vector(dtype, len(operands[0]) // len(masks)), []
    zeros, operation = [f.constant(0, dtype)] * vector.width, _atomic_operation(kind, vector)
    if kind in ("load", "store") and ordering != "relaxed":
        ordering = "acquire" if kind == "load" else "release"
    how = f"{ordering}.{scope}.global"
    wanted = node.dtype is dtype
    # `red` is an `atom` that returns nothing, and so cannot acquire.
    reduces = ordering in ("relaxed", "release") and kind not in ("load", "xchg", "cas")
    places = _global_addresses(f, pointers, node.arg.offsets)
    for place, mask, *values in zip(places, masks, *(chunks(x, len(masks)) for x in operands)):
        data = [_listed(vector.pack(f, value)) for value in reversed(values)]
        if kind == "store":
            olds.append(vector.pack(f, zeros))
            f.do(f"st.{how}{vector.suffix}", place, *data, when=mask)
        elif reduces and not wanted:
            f.do(f"red.{how}.{operation}", place, *data, when=mask)
        else:
            olds.append(vector.results(f, mask if wanted else TRUE, zeros))
            if kind == "load":
                f.do(f"ld.{how}{vector.suffix}", olds[-1][0], place, when=mask)
            else:
                f.do(f"atom.{how}.{operation}", _listed(olds[-1]), place, *data, when=mask)
    return [element for registers in olds for element in vector.unpack(f, registers)]


@rules.rule(Pat(ThreadOp.SHARED_ADDRESS))
def _shared_address(f: Function, sources: Sources, node: UOp) -> Operands:
    base = f.pure("b32", "mov.u32", SHARED_MEMORY)
    return [f.pure("b32", "add.s32", base, str(node.arg)) if node.arg else base]


def _shared_addresses(f: Function, sources: Sources, offsets: tuple[int, ...]) -> list[str]:
    [start], addresses = sources[:2]
    sums = [start if each == "0" else f.pure("b32", "add.s32", start, each) for each in addresses]
    return list(map(address, sums, offsets))


def _matrix_form(node: UOp, words: int) -> str:
    turn = ".trans" if node.arg.matrix == "transposed" else ""
    return f"sync.aligned.m8n8.x{words}{turn}.shared.b16"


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
    vector = Vector(node.operand("value").dtype, len(values) // len(places))
    for place, value in zip(places, chunks(values, len(places))):
        registers = vector.pack(f, value)
        if node.arg.matrix:
            opcode = f"stmatrix.{_matrix_form(node, vector.length)}"
            f.do(opcode, place, braces(registers), when=first)
        else:
            f.do(f"st.shared{vector.suffix}", place, _listed(registers), when=first)
    return ()


@rules.rule(Pat(ThreadOp.CP_ASYNC))
def _cp_async(f: Function, sources: Sources, node: UOp) -> Operands:
    """Only a copy of 16 bytes may bypass the first-level cache. Reading no bytes gives zeros."""
    size, pointers, masks, [first] = str(node.arg.size), *sources[2:]
    targets = _shared_addresses(f, sources, node.arg.shared_offsets)
    bypasses = node.arg.size == 16 and node.arg.source.how.cache != ".ca"
    opcode = f"cp.async.{'cg' if bypasses else 'ca'}.shared.global"
    places = _global_addresses(f, pointers, node.arg.source.offsets)
    for target, place, read in zip(targets, places, masks):
        if node.operand("mask").dtype.is_bool():
            read = {TRUE: size, FALSE: "0"}.get(read) or f.pure("b32", "selp.b32", size, "0", read)
        f.do(opcode, target, place, size, read, when=first)
    return ()


_PLAIN = {
    Op.BARRIER: "bar.sync 0",
    ThreadOp.CP_ASYNC_COMMIT: "cp.async.commit_group",
    ThreadOp.PROXY_FENCE: "fence.proxy.async.shared::cta",
}


@rules.rule(Pat(_PLAIN.keys()))
def _plain(f: Function, sources: Sources, node: UOp) -> Operands:
    f.do(_PLAIN[node.op])
    return ()


@rules.rule(Pat(ThreadOp.EVALUATE))
def _evaluate(f: Function, sources: Sources, node: UOp) -> Operands:
    return ()


@rules.rule(Pat(ThreadOp.CP_ASYNC_WAIT))
def _cp_async_wait(f: Function, sources: Sources, node: UOp) -> Operands:
    f.do("cp.async.wait_group", str(node.arg))
    return ()
