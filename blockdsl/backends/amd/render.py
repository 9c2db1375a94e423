"""Legalised thread UOps in; the LLVM IR of one `amdgpu_kernel` out.

This file walks the schedule and renders control flow. The other instructions are rules in
`arithmetic`, `memory`, `waves` and `reports`.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence

from blockdsl.backends.amd.arithmetic import SCALAR_RULES, arithmetic_rules
from blockdsl.backends.amd.chips import AmdChip
from blockdsl.backends.amd.kernel import GLOBAL_POINTER, Kernel
from blockdsl.backends.amd.memory import bypasses_caches, memory_rules
from blockdsl.backends.amd.occupancy import occupancy_attributes
from blockdsl.backends.amd.registers import Register, Registers, from_carried, to_carried, unpack
from blockdsl.backends.amd.reports import Reports, report_rules, stop_after_failure
from blockdsl.backends.amd.thread import Thread
from blockdsl.backends.amd.waves import wave_rules
from blockdsl.backends.llvm.alu import Alu, Dialect
from blockdsl.backends.llvm.builder import Value
from blockdsl.backends.options import Options
from blockdsl.errors import Location
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.ir.dtypes import fp16, fp32, fp64, u1
from blockdsl.ir.ops import Op
from blockdsl.ir.pattern import Pat, Rules
from blockdsl.ir.traverse import Schedule, all_effects, toposort
from blockdsl.ir.uop import Program, Region, UOp
from blockdsl.libm.unlikely_branch import UNLIKELY, likely_sources

_HEADER = 'target triple = "amdgcn-amd-amdhsa"\n\n'
# The field that numbers the compute unit: its hardware register, first bit and count of bits.
_CDNA_UNIT, _RDNA_UNIT = (4, 8, 8), (23, 10, 4)
_GET_REALTIME = 131  # a message of `s_sendmsg_rtn`
_rules = Rules(arithmetic_rules, memory_rules, wave_rules)


def render(
    program: Program,
    entry: str,
    chip: AmdChip,
    threads: int,
    options: Options,
    reports: Reports | None,
) -> str:
    dialect = Dialect((fp16, fp32, fp64), GLOBAL_POINTER, options.enable_fp_fusion)
    types = [dialect.stored_type(param.dtype) for param in program.params]
    if reports is not None:
        types.append(GLOBAL_POINTER)
    limits = occupancy_attributes(chip, threads, options)
    kernel = Kernel(entry, types, threads, program.location or Location("<kernel>", 0), limits)
    stores = [effect for effect in all_effects(program.body) if effect.op is ThreadOp.STORE]
    writes_through = any(bypasses_caches(store.arg.how) for store in stores)
    thread = Thread(chip, kernel, Alu(kernel, dialect, SCALAR_RULES), writes_through)
    for param, value in zip(program.params, kernel.params):
        thread.registers[param] = unpack(value.compare("ne", 0) if param.dtype is u1 else value)
    _Walk(thread, program.body, reports).region(program.body)
    kernel.ret()
    return _HEADER + str(kernel.module)


def _counter(thread: Thread, name: str) -> Value:
    """Read the hardware counter that a function of `language.extra.hip` names."""
    f, rdna = thread.kernel, thread.chip.rdna
    if name == "smid":
        register, offset, width = _RDNA_UNIT if rdna else _CDNA_UNIT
        return f.amdgcn("s.getreg", "i32", register | offset << 6 | width - 1 << 11)
    if rdna:
        return f.amdgcn("s.sendmsg.rtn.i64", "i64", _GET_REALTIME)
    return f.amdgcn("s.memrealtime", "i64")


@_rules.rule(Pat(Op.PARAM))
def _param(thread: Thread, node: UOp) -> Registers:
    return thread.registers[node]


@_rules.rule(Pat(Op.CONST))
def _const(thread: Thread, node: UOp) -> Registers:
    return [Register(thread.alu.constant(node.arg, node.dtype))] * node.numel


@_rules.rule(Pat(ThreadOp.CONST_VECTOR))
def _table(thread: Thread, node: UOp) -> Registers:
    constants = {value: Register(thread.alu.constant(value, node.dtype)) for value in node.arg}
    return [constants[value] for value in node.arg]


@_rules.rule(Pat(Op.EXPAND, "scalar"))
def _expand(thread: Thread, node: UOp, scalar: UOp) -> Registers:
    return thread.registers[scalar] * node.numel


@_rules.rule(Pat(ThreadOp.SHUFFLE_VECTOR))
def _pick(thread: Thread, node: UOp) -> Registers:
    laid_out = list(itertools.chain(*thread.sources(node)))
    return [laid_out[position] for position in node.arg]


@_rules.rule(Pat(ThreadOp.EVALUATE))
def _evaluate(thread: Thread, node: UOp) -> Registers:
    return []


@_rules.rule(Pat(ThreadOp.THREAD_ID))
def _thread_index(thread: Thread, node: UOp) -> Registers:
    return unpack(thread.index())


@_rules.rule(Pat(Op.PROGRAM_ID))
def _program_id(thread: Thread, node: UOp) -> Registers:
    return unpack(thread.program_id(node.arg))


@_rules.rule(Pat(Op.NUM_PROGRAMS))
def _num_programs(thread: Thread, node: UOp) -> Registers:
    """The runtime's hidden arguments begin with the grid."""
    hidden = thread.kernel.amdgcn("implicitarg.ptr", "ptr addrspace(4)")
    return unpack(hidden.gep(4 * node.arg).load("i32", align=4))


class _Walk:
    """Renders regions in the order of the schedule."""

    def __init__(self, thread: Thread, body: Region, reports: Reports | None) -> None:
        self.thread, self.kernel, self.reports = thread, thread.kernel, reports
        self.schedule = Schedule(body)
        self.common = set(toposort([body], likely_sources))
        self.tuples: dict[UOp, list[Registers]] = {}

    def region(self, region: Region) -> None:
        for node in self.schedule[region]:
            if node in self.common:
                self._node(node)

    def _node(self, node: UOp) -> None:
        self.kernel.locate(node.loc)
        registers: Registers | None = []
        if node.op is Op.FOR:
            self._for(node)
        elif node.op is Op.WHILE:
            self._while(node)
        elif node.op is Op.IF:
            self._if(node)
        elif node.op is Op.CUSTOM_EFFECT:
            self.tuples[node] = [unpack(_counter(self.thread, node.arg.text))]
        elif node.op is Op.RESULT:
            registers = self.tuples[node.operand("whole")][node.arg]
        elif node.arg is UNLIKELY and node in self.common:
            registers = self._unlikely_branch(node)
        elif (registers := _rules.apply(node, self.thread)) is None:
            registers = report_rules.apply(node, self.thread, self.reports)
        assert registers is not None, f"{node} of {node.src} was not legalised"
        self.thread.registers[node] = registers

    def _flatten(self, nodes: Sequence[UOp]) -> list[Value]:
        return [value for node in nodes for value in to_carried(self.thread.registers[node])]

    def _regroup(self, values: Sequence[Value], nodes: Sequence[UOp]) -> list[Registers]:
        """Undo `_flatten`, for nodes of the same types."""
        left = iter(values)
        return [from_carried(left, self.thread.element(node), node.numel) for node in nodes]

    def _for(self, loop: UOp) -> None:
        f, trip_count = self.kernel, self.thread.scalar(loop.operand("trip_count"))
        counter, *carried = loop.body.args
        multiplies = any(node.op is ThreadOp.MMA for node in self.schedule[loop.body])

        def iteration(phis: list[Value], after: str) -> list[Value]:
            self.tuples[loop] = self._regroup(phis[1:], carried)
            self.thread.registers.update(zip(carried, self.tuples[loop]))
            f.cond_br(phis[0].compare("ult", trip_count), inside := f.label(), after)
            f.begin_block(inside)
            # LLVM would turn each offset that grows with the counter into a vector register of its
            # own, and a loop of MMAs has none to spare. `readfirstlane` hides the counter.
            shown = phis[0].intrinsic("amdgcn.readfirstlane") if multiplies else phis[0]
            self.thread.registers[counter] = unpack(shown)
            self.region(loop.body)
            f.locate(loop.loc)
            return [phis[0].binary("add nuw", 1), *self._flatten(loop.body.results)]

        f.loop([trip_count.like(0), *self._flatten(loop.operands("initial"))], iteration)

    def _while(self, loop: UOp) -> None:
        f, body = self.kernel, loop.body
        *results, again = body.results

        def iteration(phis: list[Value], after: str) -> list[Value]:
            self.thread.registers.update(zip(body.args, self._regroup(phis, body.args)))
            self.region(body)
            self.tuples[loop] = [self.thread.registers[result] for result in results]
            f.locate(loop.loc)
            f.cond_br(self.thread.scalar(again), onward := f.label(), after)
            f.begin_block(onward)
            if self.reports and self.reports.assertions:
                stop_after_failure(self.thread)
            return self._flatten(results)

        f.loop(self._flatten(loop.operands("initial")), iteration)

    def _if(self, node: UOp) -> None:
        def arm(region: Region) -> list[Value]:
            self.region(region)
            return self._flatten(region.results)

        then, otherwise = (functools.partial(arm, region) for region in node.regions)
        condition = self.thread.scalar(node.operand("condition"))
        merged = self.kernel.if_else_values(condition, then, otherwise)
        self.tuples[node] = self._regroup(merged, node.body.results)

    def _unlikely_branch(self, where: UOp) -> Registers:
        """Emit an unlikely branch: only the lanes that select the costly side compute it."""

        def uncommon(node: UOp) -> list[UOp]:
            return [source for source in node.src if source not in self.common]

        def select() -> list[Value]:
            for node in toposort(uncommon(where), uncommon):
                self._node(node)
            registers = arithmetic_rules.apply(where, self.thread)
            assert registers is not None
            return to_carried(registers)

        condition, usual = where.operands("condition", "if_false")
        conditions = [register.value for register in self.thread.registers[condition]]
        wanted = functools.reduce(operator.or_, conditions)
        merged = self.kernel.if_else_values(wanted, select, lambda: self._flatten([usual]), False)
        return self._regroup(merged, [where])[0]
