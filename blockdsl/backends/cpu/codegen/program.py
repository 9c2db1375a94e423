"""Emits the LLVM function of one program: its scalars, its control flow and each loop nest.

A `FusedProgram` comes in, and a `CpuBinary` with its LLVM IR goes out.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from blockdsl.backends.cpu.codegen import (
    atomics,
    effects,
    microkernel,
    panels,
    plain_atomics,
    reduce_scan,
    runs,
    streamed,
)
from blockdsl.backends.cpu.codegen.copy_elision import can_elide
from blockdsl.backends.cpu.codegen.instructions import instruction_rules
from blockdsl.backends.cpu.codegen.loop_nest import EVERY_BIT, NestEmitter, memory_order
from blockdsl.backends.cpu.codegen.polling import Polls
from blockdsl.backends.cpu.codegen.program_loop import each_program, launch_invariants
from blockdsl.backends.cpu.codegen.vectorize import Codegen, Vectorizer
from blockdsl.backends.cpu.fusion.allocation import BufferOwner
from blockdsl.backends.cpu.fusion.fused_program import FusedProgram
from blockdsl.backends.cpu.fusion.plan import LoopNest, yield_targets
from blockdsl.backends.cpu.index import Index
from blockdsl.backends.cpu.ops import CpuOp
from blockdsl.backends.cpu.passes.grid_order import fastest_axis
from blockdsl.backends.cpu.runtime import abi
from blockdsl.backends.cpu.runtime.binary import CpuBinary
from blockdsl.backends.cpu.target import Cpu
from blockdsl.backends.llvm.alu import Alu, Dialect
from blockdsl.backends.llvm.builder import Function, Module, Value, Variable
from blockdsl.backends.llvm.line_table import DebugFunction
from blockdsl.backends.options import Merge
from blockdsl.ir.declaration import GLOBAL, OpKind
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.traverse import all_effects
from blockdsl.ir.uop import Region, UOp, results_of

# These go into the estimate of a program's time, by which the pool shares out the grid.
_CALL_CYCLES = 16
_ASSUMED_TRIP_COUNT = 16  # for a loop whose count is not a constant
_MOST_CYCLES = 1 << 40  # The pool multiplies the estimate by a number of programs.
_SHORT_PROGRAM_CYCLES = 1024  # if each such loop makes one iteration

# The variables for the scalars that a loop or an IF yields, by position. Blocks are copied between
# buffers.
_Variables = dict[int, Variable]

# The loop nest of any other op computes its node into a buffer.
_EMITTERS: dict[OpKind, Callable[[Codegen, LoopNest], None]] = {
    Op.STORE: effects.store,
    Op.PRINT: effects.print_values,
    CpuOp.FAULT: effects.fault,
    CpuOp.ANY_RUN: runs.any_run,
    Op.ATOMIC: atomics.atomic,
    Op.REDUCE: reduce_scan.reduce,
    Op.HISTOGRAM: reduce_scan.histogram,
    Op.SCAN: reduce_scan.scan,
    CpuOp.MATMUL: microkernel.matmul,
    CpuOp.STREAMED: streamed.streamed,
    CpuOp.PANELS: panels.panels,
    CpuOp.PACK: panels.pack,
    CpuOp.PACKED: panels.packed,
}


def generate(
    program: FusedProgram,
    cpu: Cpu,
    contract: bool,
    line_table: bool = False,
    grouping: abi.Grouping | None = None,
    merge: Merge | None = None,
) -> CpuBinary:
    """Emit a program. `contract` lets LLVM fuse the adds that FMA contraction has left open.

    With `line_table`, each instruction carries its source line. Only `explain` wants that.
    A single program has a `grouping` if it may be merged, and a group's program has its `merge`.
    """
    effects, is_merged = list(all_effects(program.body)), merge is not None
    # The programs that the groups of a row leave over are run along that row too.
    axis = 0 if is_merged else grouping.axis if grouping else fastest_axis(program)
    with program.graph.active():
        writer = _Writer(program, cpu, contract, line_table)
        is_short = _cycles(program, cpu, assumed_trip_count=1) <= _SHORT_PROGRAM_CYCLES
        runs_alone = bool(writer.polls.waits) or any(effect.op is Op.PRINT for effect in effects)
        loops = is_merged or (is_short and not runs_alone)
        if (plan := grouping or merge) and not plan.repeatable:
            writer.replay_word = abi.Thread.WROTE if is_merged else abi.Thread.DRY
        with writer.programs(program.body, axis, not is_merged) if loops else nullcontext():
            if writer.replay_word is abi.Thread.WROTE:
                abi.put(writer.codegen.thread, abi.Thread.WROTE, 0)
            writer.region(program.body)
        writer.f.ret(writer.f.integer(abi.Outcome.DONE, "i32"))
        share = plain_atomics.share_of_work(writer.codegen, program.body)
    return CpuBinary(
        machine=cpu.machine,
        params=tuple((param.arg.name, param.dtype) for param in program.params),
        llir=str(writer.f.module),
        scratch_bytes=program.scratch.size,
        cycles=_cycles(program, cpu, _ASSUMED_TRIP_COUNT),
        unbounded=runs_alone or any(x.op in Group.LOOP and not _trip_count(x) for x in effects),
        may_wait=bool(writer.polls.waits),
        fastest_axis=axis,
        sites=tuple(writer.codegen.sites),
        prints=tuple(writer.codegen.prints),
        loops=loops,
        atomics=min(share, abi.Atomics.SOME) if runs_alone else share,
        grouping=grouping,
    )


def _trip_count(loop: UOp) -> int | None:
    """Return a loop's trip count, if that is a constant."""
    if loop.op is not Op.FOR or (count := loop.operand("trip_count")).op is not Op.CONST:
        return None
    return int(count.arg) % (1 << count.dtype.bits)


def _cycles(program: FusedProgram, cpu: Cpu, assumed_trip_count: int) -> int:
    """Estimate the cycles that one run of the program takes."""
    total: float = _CALL_CYCLES
    for nest in program.plan.all_nests():
        if nest.node.op is not CpuOp.FAULT or not nest.node.arg.certain:
            loops = program.plan.loops_between(program.body, nest.region)
            repeats = math.prod(_trip_count(loop) or assumed_trip_count for loop in loops)
            total += max(nest.cost, nest.work / cpu.lanes()) * min(repeats, _MOST_CYCLES)
    return int(min(total, _MOST_CYCLES))


class _Writer:
    def __init__(self, program: FusedProgram, cpu: Cpu, contract: bool, line_table: bool) -> None:
        params = ["ptr, noalias", "ptr", "ptr, noalias align 64", *["i32"] * 4]
        attributes = f'nounwind "min-legal-vector-width"="{8 * cpu.vector_bytes}"'
        self.f: Function
        if line_table and program.location is not None:
            self.f = DebugFunction(program.location, abi.ENTRY, "i32", params, "", attributes)
        else:
            self.f = Module().define(abi.ENTRY, "i32", params, "", attributes)
        alu = Alu(self.f, Dialect(contract=contract), instruction_rules)
        positions = (param.arg.position for param in program.params)
        words = dict(zip(positions, abi.first_words(param.dtype for param in program.params)))
        self.codegen = Codegen(cpu, alu, program.plan, program.scratch, words, self.f.params[3:6])
        self.polls = Polls(self.codegen)
        self.replay_word: abi.Thread | None = None  # that each write sets, or obeys

    @contextmanager
    def programs(self, body: Region, fastest_axis: int, wraps: bool) -> Iterator[None]:
        """Enclose a program's code in the loop over programs."""
        for node in launch_invariants(self.codegen.plan, body):
            self.f.locate(node.loc)
            self.codegen.scalars[node] = self.scalar(node)
        self.polls.enter_program_loop()
        with each_program(self.codegen, fastest_axis, wraps):
            yield

    def nest(self, nest: LoopNest) -> None:
        """Emit a loop nest. A write also does its part for the replay of a group that faults."""
        codegen, word = self.codegen, self.replay_word if GLOBAL in nest.node.op.writes else None
        emit = functools.partial(_EMITTERS.get(nest.node.op, _compute), codegen, nest)
        if word is abi.Thread.WROTE:
            abi.put(codegen.thread, word, 1)
        if word is abi.Thread.DRY:
            self.f.if_else(abi.get(codegen.thread, word).compare("eq", 0), emit, likely=True)
        else:
            emit()

    def region(self, region: Region) -> None:
        self.nodes(self.codegen.plan.schedule[region])

    def nodes(self, nodes: Sequence[UOp]) -> None:
        codegen = self.codegen
        for node in nodes:
            self.f.locate(node.loc)
            if node in codegen.plan.elidable:
                self.copy_unless_elided(node)
            elif (nest := codegen.plan.nests.get(node)) is not None:
                self.nest(nest)
                self.polls.after_nest(nest)
            elif node.op is Op.IF:
                self.branch(node)
            elif node.op in Group.LOOP:
                self.loop(node)
            elif node.dtype.bits and not node.shape and node not in codegen.scalars:
                codegen.scalars[node] = self.scalar(node)

    def copy_unless_elided(self, load: UOp) -> None:
        """Copy a load into its buffer, unless the run-time test lets it be read in place."""
        codegen, stores = self.codegen, self.codegen.plan.elidable[load]
        needed = [scalar for store in stores for scalar in store.operand("pointer").src]
        for node in codegen.plan.not_yet_known(needed, load):
            codegen.scalars[node] = self.scalar(node)
        codegen.elided[load] = elided = can_elide(self.f, codegen.scalars, load, stores)
        self.f.if_else(elided, lambda: None, lambda: _fill(codegen, codegen.plan.nests[load], load))

    def scalar(self, node: UOp) -> Value:
        codegen, arguments = self.codegen, self.codegen.arguments
        element = codegen.alu.dialect.type(node.dtype)
        if node.op is Op.PARAM:
            word = codegen.words[node.arg.position]
            if node.dtype.is_int():
                return abi.get(arguments, word).convert("trunc", element)
            return abi.get(arguments, word, element)
        if node.op is CpuOp.EXTENT:
            return codegen.extent(node.arg)
        if node.op is Op.PROGRAM_ID:
            return codegen.program_id[int(node.arg)]
        if node.op is Op.NUM_PROGRAMS:
            return abi.get(codegen.thread, abi.Thread.GRID_X + node.arg).convert("trunc", "i32")
        sources = [codegen.scalars[source] for source in node.src]
        return sources[0] if node.op in Group.VIEW else codegen.alu.render(node, sources)

    def variables(self, nodes: Sequence[UOp]) -> _Variables:
        dialect = self.codegen.alu.dialect
        types = {at: dialect.type(node.dtype) for at, node in enumerate(nodes) if not node.shape}
        return {at: Variable(self.f.alloca(type), type, 1) for at, type in types.items()}

    def assign(self, variables: _Variables, nodes: Sequence[UOp]) -> None:
        for position, variable in variables.items():
            variable.set(self.codegen.scalars[nodes[position]])

    def define(self, nodes: Sequence[UOp], variables: _Variables) -> None:
        for position, variable in variables.items():
            self.codegen.scalars[nodes[position]] = variable.get()

    def run(self, region: Region, variables: _Variables) -> None:
        """Emit a region, and pass what it yields to the buffers and `variables` of its owner."""
        self.region(region)
        self.copy(self.codegen.plan.exit_copies[region])
        self.f.locate(self.codegen.plan.schedule.owner[region].loc)
        self.assign(variables, region.results)

    def branch(self, node: UOp) -> None:
        variables = self.variables(results_of(node))
        then, otherwise = node.regions
        is_check = [effect.op for effect in then.effects] == [CpuOp.FAULT]
        self.f.if_else(
            self.codegen.scalars[node.operand("condition")],
            lambda: self.run(then, variables),
            lambda: self.run(otherwise, variables),
            likely=False if is_check else None,
        )
        self.define(results_of(node), variables)

    def loop(self, node: UOp) -> None:
        f, codegen, body = self.f, self.codegen, node.body
        variables = self.variables(yield_targets(node))
        self.copy(codegen.plan.entry_copies[node])
        self.assign(variables, node.operands("initial"))
        if streamed.can_interchange(codegen, node):
            with self.polls.loop(node, variables, lambda: codegen.scalars[node.src[0]]):
                streamed.interchanged(codegen, node, self.nodes)
        elif node.op is Op.FOR:
            trip_count = codegen.scalars[node.operand("trip_count")]
            with (
                self.polls.loop(node, variables, lambda: trip_count) as poll,
                f.for_range(trip_count) as counter,
            ):
                codegen.scalars[body.args[0]] = counter
                self.define(yield_targets(node), variables)
                self.run(body, variables)
                poll(counter)
        else:
            done = f.variable(f.integer(0))
            with self.polls.loop(node, variables, done.get) as poll, f.infinite_loop() as break_if:
                self.define(yield_targets(node), variables)
                self.run(body, variables)
                done.set(done.get() + 1)
                break_if(~codegen.scalars[body.results[-1]])
                poll(done.get())
        self.define(results_of(node), variables)

    def copy(self, copies: Sequence[LoopNest]) -> None:
        """Emit a parallel copy: every source is read before its buffer is overwritten."""
        codegen, staged = self.codegen, self.codegen.scratch.staged
        for nest in copies:
            if nest.into is not None and not codegen.scratch.in_place(nest):
                _fill(codegen, nest, nest if nest in staged else nest.into)
        for nest in copies:
            if nest.into is not None and nest in staged:
                size = self.f.integer(nest.node.numel * nest.node.dtype.itemsize)
                args = [codegen.address(nest.into), codegen.address(nest), size]
                self.f.call("llvm.memcpy.p0.p0.i64", "void", [*args, self.f.integer(0, "i1")])


def _compute(codegen: Codegen, nest: LoopNest) -> None:
    if nest.check is not None:
        effects.checked_gather(codegen, nest)
    elif nest.node.shape:
        _fill(codegen, nest, nest.node)
    else:
        codegen.scalars[nest.node] = Vectorizer(codegen, nest, 1).value(nest.node, ())


def _fill(codegen: Codegen, nest: LoopNest, owner: BufferOwner) -> None:
    """Emit a loop nest that computes its block into the buffer of `owner`."""

    def vector(vectorizer: Vectorizer, index: Index) -> None:
        vectorizer.write_buffer(owner, nest.node.dtype, index, vectorizer.value(nest.node, index))

    NestEmitter(codegen, nest, memory_order(nest, codegen.cpu.lanes()), may_walk=EVERY_BIT).run(
        vector
    )
