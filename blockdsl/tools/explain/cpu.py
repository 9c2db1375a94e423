"""Says what the CPU back end made of a kernel's accesses, dots, blocks and programs, and why."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from blockdsl.analysis.conjuncts import conjuncts
from blockdsl.backends.cpu.fusion.fused_program import FusedProgram
from blockdsl.backends.cpu.fusion.plan import FusionPlan
from blockdsl.backends.cpu.ops import CpuOp
from blockdsl.backends.cpu.passes.merge_plan import Refusal, decide_merge
from blockdsl.backends.cpu.runtime.binary import CpuBinary
from blockdsl.backends.cpu.target import describe
from blockdsl.backends.options import Options
from blockdsl.ir.declaration import OpKind
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.traverse import all_effects, incoming_values, toposort
from blockdsl.ir.uop import Program, UOp
from blockdsl.passes.common import COMMON_PASSES
from blockdsl.passes.driver import Trace
from blockdsl.tools.explain.sections import Row, Section

_WIDEST_SHUFFLED_STRIDE = 4
_SMALLEST_BUFFER = 1024  # bytes; a smaller one costs too little to list

_ALWAYS_KEPT: dict[OpKind, str] = {
    Op.ARG: "a loop carries it",
    Op.RESULT: "it is the result of a reduction, a scan, a loop or a branch",
    Op.ATOMIC: "it holds the old values of an atomic",
    Op.HISTOGRAM: "it holds the counts of a histogram",
    CpuOp.MATMUL: "it holds the sums of a `dot`",
    CpuOp.STREAMED: "it holds the sums of a `dot`",
}


def _cause(block: UOp, program: Program) -> str | None:
    """Return what keeps the elements of a block from following a pattern, if that is plain."""
    incoming = incoming_values(program.body)

    def sources(node: UOp) -> list[UOp]:
        return [] if node.is_effect else [x for x in incoming.get(node, node.src) if x.numel > 1]

    found = {node.op for node in toposort([block], sources)}
    if found & {Op.LOAD, Op.ATOMIC}:
        return "on loaded values"
    return "on `//` or `%`" if found & {Op.IDIV, Op.MOD} else None


def _long_axis(block: UOp) -> int:
    """Return the last axis that has more than one element."""
    return max(axis for axis, size in enumerate(block.shape) if size > 1)


def _addresses(pointer: UOp, slow: str, program: Program) -> str:
    """Return in words how an access moves its elements. `slow` is "gather" or "scatter"."""
    if pointer.numel == 1:
        return "is scalar: it has one address"
    if pointer.op is CpuOp.GUARDED:
        usual = _addresses(pointer.operand("usual"), slow, program)
        return f"{usual}. A block whose indices wrap around takes a {slow}"
    if pointer.op is CpuOp.RUNS:
        step = pointer.operand("stride")
        how = "in vectors" if step.is_const(1) else f"by a {slow}, since its stride is not 1"
        return f"follows a flat index row by row, and moves each row {how}"
    if pointer.op is not CpuOp.STRIDED:
        cause = _cause(pointer, program)
        why = f"depend {cause}" if cause else "are not evenly spaced along any axis"
        return f"is a {slow}: its addresses {why}"
    axis, origin = _long_axis(pointer), pointer.operand("origin")
    stride = pointer.operands("strides")[axis]
    if stride.op is not Op.CONST:
        return (
            f"is a {slow}: no axis has the stride 1, and the last one's is known only at run time"
        )
    if abs(stride.arg) > _WIDEST_SHUFFLED_STRIDE:
        return f"is a {slow}: no axis has the stride 1, and the last one's is {stride.arg}"
    if stride.arg == 0:
        return "has one address for each row"
    if abs(stride.arg) > 1:
        return f"moves vectors with gaps, and shuffles them: its stride is {stride.arg}"
    return "moves whole vectors" + ", and finds and checks each row apart" * (origin.numel > 1)


def _is_per_lane(test: UOp) -> bool:
    """Return whether a part of a mask must be computed for each element of each vector."""
    if test.op is CpuOp.GUARDED:
        return any(map(_is_per_lane, conjuncts(test.operand("usual"))))
    if test.op in (Op.PERMUTE, Op.RESHAPE):
        return any(map(_is_per_lane, conjuncts(test.operand("x"))))
    if test.op is Op.EXPAND and test.numel > 1:
        source = test.operand("x")
        return bool(source.shape) and source.shape[_long_axis(test)] > 1
    return test.numel > 1 and test.op not in (Op.CONST, CpuOp.BOX, CpuOp.SPAN)


def _masking(mask: UOp, program: Program) -> str:
    if mask.is_const(True) or mask.numel == 1:
        return ""
    tests = [test for test in conjuncts(mask) if _is_per_lane(test)]
    if not tests:
        return " Its mask costs little: only a vector at an edge is masked."
    cause = next(filter(None, (_cause(test, program) for test in tests)), None)
    why = f"depends {cause}" if cause else "is not a range of indices on each axis"
    return f" Every vector is masked, since the mask {why}."


def _accesses(program: Program) -> Iterator[Row]:
    for access in all_effects(program.body):
        if access.op in Group.MEMORY:
            pointer, mask = access.operands("pointer", "mask")
            how = _addresses(pointer, "gather" if access.op is Op.LOAD else "scatter", program)
            block = f" of {list(pointer.shape)}" if pointer.shape else ""
            yield access.loc, f"The {access.op.name.lower()}{block} {how}.{_masking(mask, program)}"


def _products(plan: FusionPlan) -> Iterator[Row]:
    for node in plan.nests:
        if node.op is CpuOp.STREAMED:
            rows = f"{node.arg.height} rows" if node.arg.height > 1 else "one row"
            yield (
                node.loc,
                f"As a thin product, it streams its large operand, for {rows} at a time.",
            )
        elif node.op is CpuOp.MATMUL:
            instruction = node.arg.instruction
            means = instruction.name.format(bits="") if instruction else "multiply-adds"
            where = "once for each `dot`" if node.operand("b").shape else "for several iterations"
            yield node.loc, f"It packs its operands {where}, and multiplies them with {means}."


def _buffers(plan: FusionPlan) -> Iterator[Row]:
    for block in sorted(plan.materialized, key=lambda node: plan.times.get(node, 0)):
        if block.numel * block.dtype.itemsize >= _SMALLEST_BUFFER:
            reason = plan.reasons.get(block)
            why = (
                reason.value if reason else "a `dot`, a gather or a transpose reads it out of order"
            )
            elided = " The copy is skipped where no lane is masked off." * (block in plan.elidable)
            yield block.loc, f"{block.type}: {_ALWAYS_KEPT.get(block.op, why)}.{elided}"


def _programs(binary: CpuBinary, source: Program, options: Options, trace: Trace) -> str:
    calls = "They run in one loop, with no call for each." if binary.loops else "Each is one call."
    if (grouping := binary.grouping) is not None:
        sizes = " or ".join(map(str, grouping.sizes))
        return (
            f"Programs are merged in groups of {sizes} along axis {grouping.axis}, "
            f"{grouping.need.value}. The rest of this report is about one that runs alone."
        )
    simplified, cpu = trace.after(COMMON_PASSES[-1].name), describe(binary.machine)
    refusal = decide_merge(source, simplified, options.merge_programs, cpu)
    assert isinstance(refusal, Refusal)
    return f"Programs are not merged, since {refusal.value}. {calls}"


def _in_source_order(rows: Iterable[Row]) -> list[Row]:
    """Return each row once, since a pass may copy a line's code."""
    found = {(at and at[:2], text): (at, text) for at, text in rows}
    return [found[key] for key in sorted(found, key=lambda key: key[0] or ())]


def sections(binary: CpuBinary, options: Options, trace: Trace) -> Iterator[Section]:
    fused = trace.after("plan_fusion")
    assert isinstance(fused, FusedProgram)
    yield Section("Programs", _programs(binary, trace.after("frontend"), options, trace))
    tables = {
        "Accesses": _accesses(trace.after("lower_accesses")),
        "Products": _products(fused.plan),
        "Blocks that are materialized in scratch memory": _buffers(fused.plan),
    }
    for heading, rows in tables.items():
        if listed := _in_source_order(rows):
            yield Section(heading, columns=["Reason"], rows=listed)
