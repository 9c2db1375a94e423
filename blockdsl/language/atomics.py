"""Atomic memory operations. A read-modify-write returns the old value, or 0 where masked off.

`sem` is the memory ordering: "acq_rel" (the default), "acquire", "release" or "relaxed". `scope`
says which threads observe it: "gpu" (the default), "cta" or "sys".
"""

from __future__ import annotations

from blockdsl.errors import CompilationError
from blockdsl.ir import dtypes
from blockdsl.ir.dtypes import DType, PointerType, pointee
from blockdsl.ir.ops import Atomic, AtomicKind, Op
from blockdsl.ir.uop import UOp, const
from blockdsl.language import semantic
from blockdsl.language.builder import current_builder, emit
from blockdsl.language.constants import one_of
from blockdsl.language.mapping import any_true, emit_while
from blockdsl.language.memory import element_node, mask_node, pointer_node
from blockdsl.language.target_info import current_target
from blockdsl.language.tensors import Value, node, tensor

_WORDS = (dtypes.i32, dtypes.u32, dtypes.i64, dtypes.u64)
_NUMBERS = (*_WORDS, dtypes.fp32, dtypes.fp64)
_HALVES = (dtypes.fp16, dtypes.bf16)
_ANY = (dtypes.u1, *dtypes.INTS, *dtypes.FLOATS)
_TYPES: dict[AtomicKind, tuple[DType, ...]] = {
    **dict.fromkeys(("and", "or", "xor"), _WORDS),
    **dict.fromkeys(("load", "store"), _ANY),
    **dict.fromkeys(("add", "max", "min"), (*_NUMBERS, *_HALVES)),
    "xchg": _NUMBERS,
    "cas": (*_NUMBERS, *_HALVES, dtypes.i16, dtypes.u16),
}
_ORDERINGS = {"load": ("acquire", "relaxed"), "store": ("release", "relaxed")}
_GPU_POLL_NS = 50  # less than any round trip to a GPU's L2 cache
_INTERPRETED_POLL_NS = 10_000  # less than NumPy takes for one iteration of the loop


def _emit(atomic: Atomic, dtype: DType, at: UOp, active: UOp, *values: UOp) -> UOp:
    """Emit the atomic with its operands bitcast to `dtype`, and bitcast the old value back."""
    src = (at.bitcast(PointerType(dtype)), active, *(value.bitcast(dtype) for value in values))
    return emit(UOp(Op.ATOMIC, src[2].type, src, atomic)).bitcast(values[0].dtype)


def _float_min_max(atomic: Atomic, at: UOp, active: UOp, value: UOp) -> UOp:
    """Emit a float max or min as two integer atomics, one for each sign of `value`.

    Positive floats order as signed integers do, and negative ones as unsigned integers reversed.
    """
    signed, unsigned = (dtypes.integer(value.dtype.bits, signed=s) for s in (True, False))
    negative = value.bitcast(signed).lt(0)
    reverse = atomic._replace(kind="min" if atomic.kind == "max" else "max")
    if_positive = _emit(atomic, signed, at, active & ~negative, value)
    return negative.where(_emit(reverse, unsigned, at, active & negative, value), if_positive)


def _half_min_max(atomic: Atomic, at: UOp, active: UOp, value: UOp) -> UOp:
    """Emit a 16-bit float max or min, which no target has, as a compare-and-swap loop."""
    bits = value.bitcast(dtypes.i16)

    def rank(x: UOp) -> UOp:
        return x.lt(0).where(x ^ 0x7FFF, x)

    def attempt(waiting: UOp, seen: UOp) -> list[UOp]:
        wins = rank(bits).gt(rank(seen)) if atomic.kind == "max" else rank(bits).lt(rank(seen))
        swap = atomic._replace(kind="cas")
        old = _emit(swap, dtypes.i16, at, waiting, wins.where(bits, seen), seen)
        again = waiting & old.ne(seen)
        return [again, waiting.where(old, seen), any_true(again)]

    first = _emit(Atomic("load", "relaxed", atomic.scope), dtypes.i16, at, active, bits)
    return emit_while(attempt, [active, first])[1].bitcast(value.dtype)


def _atomic(
    kind: AtomicKind,
    pointer: tensor,
    values: tuple[Value, ...],
    mask: Value | None,
    sem: str | None,
    scope: str | None,
) -> tensor:
    """Check an atomic's arguments, and emit it on the types that the IR supports."""
    at = pointer_node(pointer)
    dtype = pointee(at.dtype)
    if dtype not in _TYPES[kind]:
        accepted = ", ".join(map(str, _TYPES[kind]))
        raise CompilationError(f"`atomic_{kind}` cannot take {dtype}", f"It takes {accepted}.")
    orderings = _ORDERINGS.get(kind, ("acq_rel", "acquire", "release", "relaxed"))
    atomic = Atomic(
        kind,
        one_of(sem or orderings[0], "sem", *orderings),
        one_of(scope or "gpu", "scope", "gpu", "cta", "sys"),
    )
    src = semantic.broadcast(at, mask_node(mask), *(element_node(value, at) for value in values))
    if dtype is dtypes.u1:  # a bool is one byte in memory
        return tensor(_emit(atomic, dtypes.u8, *src[:2], src[2].cast(dtypes.u8)).cast(dtype))
    if dtype.is_floating() and kind in ("max", "min"):
        return tensor((_half_min_max if dtype in _HALVES else _float_min_max)(atomic, *src))
    if dtype.is_floating() and kind != "add":
        dtype = dtypes.integer(dtype.bits, signed=True)
    return tensor(_emit(atomic, dtype, *src))


def atomic_add(
    pointer: tensor,
    val: Value,
    mask: Value | None = None,
    sem: str | None = None,
    scope: str | None = None,
) -> tensor:
    """Atomically add `val` to the elements at `pointer`, and return their old values.

    `pointer`, `val` and `mask` broadcast together. Where `mask` is false, memory is not touched and
    the result is 0. `sem` is the memory ordering: "acq_rel" (the default), "acquire", "release" or
    "relaxed". `scope` says which threads observe it: "gpu" (the default), "cta" or "sys".
    """
    return _atomic("add", pointer, (val,), mask, sem, scope)


def atomic_max(
    pointer: tensor,
    val: Value,
    mask: Value | None = None,
    sem: str | None = None,
    scope: str | None = None,
) -> tensor:
    """Atomically store the maximum of memory and `val`, and return the old values.

    Floats are ordered by their sign and bits. See `atomic_add` for the other arguments.
    """
    return _atomic("max", pointer, (val,), mask, sem, scope)


def atomic_min(
    pointer: tensor,
    val: Value,
    mask: Value | None = None,
    sem: str | None = None,
    scope: str | None = None,
) -> tensor:
    """Atomically store the minimum of memory and `val`, and return the old values.

    Floats are ordered by their sign and bits. See `atomic_add` for the other arguments.
    """
    return _atomic("min", pointer, (val,), mask, sem, scope)


def atomic_and(
    pointer: tensor,
    val: Value,
    mask: Value | None = None,
    sem: str | None = None,
    scope: str | None = None,
) -> tensor:
    """Atomically AND `val` into memory, and return the old values. See `atomic_add`."""
    return _atomic("and", pointer, (val,), mask, sem, scope)


def atomic_or(
    pointer: tensor,
    val: Value,
    mask: Value | None = None,
    sem: str | None = None,
    scope: str | None = None,
) -> tensor:
    """Atomically OR `val` into memory, and return the old values. See `atomic_add`."""
    return _atomic("or", pointer, (val,), mask, sem, scope)


def atomic_xor(
    pointer: tensor,
    val: Value,
    mask: Value | None = None,
    sem: str | None = None,
    scope: str | None = None,
) -> tensor:
    """Atomically XOR `val` into memory, and return the old values. See `atomic_add`."""
    return _atomic("xor", pointer, (val,), mask, sem, scope)


def atomic_xchg(
    pointer: tensor,
    val: Value,
    mask: Value | None = None,
    sem: str | None = None,
    scope: str | None = None,
) -> tensor:
    """Atomically replace memory with `val`, and return the old values. See `atomic_add`."""
    return _atomic("xchg", pointer, (val,), mask, sem, scope)


def atomic_cas(
    pointer: tensor, cmp: Value, val: Value, sem: str | None = None, scope: str | None = None
) -> tensor:
    """Compare and swap: store `val` where memory has the bits of `cmp`. Return the old values.

    See `atomic_add` for `sem` and `scope`.
    """
    return _atomic("cas", pointer, (val, cmp), None, sem, scope)


def atomic_load(
    pointer: tensor, mask: Value | None = None, sem: str | None = None, scope: str | None = None
) -> tensor:
    """Load the elements at `pointer` atomically. `sem` is "acquire" (the default) or "relaxed"."""
    return _atomic("load", pointer, (0,), mask, sem, scope)


def atomic_store(
    pointer: tensor,
    val: Value,
    mask: Value | None = None,
    sem: str | None = None,
    scope: str | None = None,
) -> None:
    """Store `val` at `pointer` atomically. `sem` is "release" (the default) or "relaxed"."""
    _atomic("store", pointer, (val,), mask, sem, scope)


def atomic_poll(
    pointer: tensor,
    expected_value: Value,
    sem: str | None = None,
    scope: str | None = None,
    timeout_ns: Value | None = None,
) -> tensor:
    """Spin until each integer at `pointer` has been seen to equal `expected_value`.

    The result is a bool for each element, which is false if it timed out. No clock is read:
    `timeout_ns` allows as many polls as would fit in that time at the fastest, so the wait may be
    much longer.
    """
    at = pointer_node(pointer)
    if pointee(at.dtype) not in dtypes.INTS:
        raise CompilationError(f"`atomic_poll` waits on integers, not on {pointee(at.dtype)}")
    if isinstance(timeout_ns, int) and timeout_ns < 0:
        raise CompilationError(f"`timeout_ns` cannot be negative, but it is {timeout_ns}")
    at, expected = semantic.broadcast(at, element_node(expected_value, at))
    poll_ns = 1 if current_target().backend == "cpu" else _GPU_POLL_NS
    if current_builder().target.is_interpreted:
        poll_ns = _INTERPRETED_POLL_NS

    def poll(waiting: UOp, spent: UOp) -> list[UOp]:
        waiting &= atomic_load(tensor(at), tensor(waiting), sem, scope).uop.ne(expected)
        again = any_true(waiting)
        if timeout_ns is not None:
            again &= spent.lt(node(timeout_ns).reshape(()).cast(dtypes.u64))
        return [waiting, spent + poll_ns, again]

    missed, _ = emit_while(poll, [const(True, dtypes.u1, at.shape), const(0, dtypes.u64)])
    return tensor(~missed)
