"""Legal block UOps in; the LLVM IR of one program out. Here are its scalars and control flow."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from blockdsl.backends.cpu.codegen import atomics, effects, microkernel
from blockdsl.backends.cpu.codegen import reduce_scan as folds
from blockdsl.backends.cpu.codegen.index import Index
from blockdsl.backends.cpu.codegen.instructions import instruction_rules
from blockdsl.backends.cpu.codegen.loop_nest import Nest, memory_order
from blockdsl.backends.cpu.codegen.polling import Polls
from blockdsl.backends.cpu.codegen.vectorize import Frame, Lanes
from blockdsl.backends.cpu.fusion.allocation import Holder, Scratch
from blockdsl.backends.cpu.fusion.copy_elision import can_borrow
from blockdsl.backends.cpu.fusion.plan import Plan, Step, initial_values, outputs
from blockdsl.backends.cpu.ops import CpuOp
from blockdsl.backends.cpu.passes.grid_order import walked_axis
from blockdsl.backends.cpu.runtime import abi
from blockdsl.backends.cpu.runtime.binary import CpuBinary
from blockdsl.backends.cpu.target import Cpu
from blockdsl.backends.llvm.alu import Alu, Dialect
from blockdsl.backends.llvm.builder import Function, Module, Value, Variable
from blockdsl.backends.llvm.line_table import DebugFunction
from blockdsl.ir.ops import Group, Op, OpKind
from blockdsl.ir.traverse import all_effects
from blockdsl.ir.uop import Program, Region, UOp, results_of

# For the guess at a program's time, by which the pool shares out the grid.
_CALL_CYCLES = 16
_ASSUMED_TRIPS = 16  # of each loop,
_DEEPEST_NEST = 8  # up to this depth
_MOST_CYCLES = 1 << 40  # The pool multiplies them by a number of programs.

# The scalars among the values that a loop or IF hands on, by position. Blocks are copied.
_Variables = dict[int, Variable]

# Any other step just computes its node.
_STEPS: dict[OpKind, Callable[[Frame, Step], None]] = {
    Op.STORE: effects.store,
    Op.PRINT: effects.print_values,
    CpuOp.FAULT: effects.fault,
    Op.ATOMIC: atomics.atomic,
    Op.REDUCE: folds.reduce,
    Op.SCAN: folds.scan,
    CpuOp.MATMUL: microkernel.matmul,
}


def generate(program: Program, cpu: Cpu, contract: bool, line_table: bool = False) -> CpuBinary:
    """`contract` lets LLVM fuse the sums that contraction.py has left open.

    A `line_table` marks each instruction with its source line. Only the report wants one.
    """
    with program.graph.active():
        writer = _Writer(program, cpu, contract, line_table)
        writer.region(program.body)
        writer.f.ret(writer.f.integer(abi.Outcome.DONE, "i32"))
    plan = writer.frame.plan
    cycles = _CALL_CYCLES + sum(_cycles(step, plan, program, cpu) for step in plan.all_steps())
    return CpuBinary(
        machine=cpu.machine,
        params=tuple((param.arg.name, param.dtype) for param in program.params),
        llir=str(writer.f.module),
        scratch_bytes=writer.frame.scratch.size,
        cycles=int(min(cycles, _MOST_CYCLES)),
        unbounded=any(e.op in Group.LOOP or e.op is Op.PRINT for e in all_effects(program.body)),
        may_wait=bool(writer.polls.waits),
        walked_axis=walked_axis(program),
        sites=tuple(writer.frame.sites),
        prints=tuple(writer.frame.prints),
    )


def _cycles(step: Step, plan: Plan, program: Program, cpu: Cpu) -> float:
    if step.node.op is CpuOp.FAULT and step.node.arg.certain:
        return 0
    loops = sum(1 for _ in plan.loops_between(program.body, step.region))
    trips = math.pow(_ASSUMED_TRIPS, min(loops, _DEEPEST_NEST))
    return max(step.cost, step.work / cpu.lanes()) * trips


class _Writer:
    def __init__(self, program: Program, cpu: Cpu, contract: bool, line_table: bool) -> None:
        params = ["ptr, noalias", "ptr", "ptr, noalias align 64", "i32", "i32", "i32"]
        attributes = f'nounwind "min-legal-vector-width"="{8 * cpu.vector_bytes}"'
        self.f: Function
        if line_table and program.location is not None:
            self.f = DebugFunction(program.location, abi.ENTRY, "i32", params, "", attributes)
        else:
            self.f = Module().define(abi.ENTRY, "i32", params, "", attributes)
        plan = Plan(program)
        alu = Alu(self.f, Dialect(contract=contract), instruction_rules)
        positions = (param.arg.position for param in program.params)
        words = dict(zip(positions, abi.first_words(param.dtype for param in program.params)))
        self.frame = Frame(cpu, alu, plan, Scratch(plan, program.location), words)
        self.polls = Polls(self.frame)

    def region(self, region: Region) -> None:
        frame = self.frame
        for node in frame.plan.schedule[region]:
            self.f.locate(node.loc)
            if node in frame.plan.borrowed:
                self.borrow(node)
            elif (step := frame.plan.steps.get(node)) is not None:
                _STEPS.get(node.op, _compute)(frame, step)
                self.polls.after_step(step)
            elif node.op is Op.IF:
                self.branch(node)
            elif node.op in Group.LOOP:
                self.loop(node)
            elif node.dtype.bits and not node.shape and node not in frame.scalars:
                frame.scalars[node] = self.scalar(node)

    def borrow(self, load: UOp) -> None:
        """Copy a load into scratch memory, unless it turns out that it can be read in place."""
        frame, stores = self.frame, self.frame.plan.borrowed[load]
        for node in frame.plan.not_yet_known([x for s in stores for x in s.src[0].src], load):
            frame.scalars[node] = self.scalar(node)
        frame.borrowing[load] = borrows = can_borrow(self.f, frame.scalars, load, stores)
        self.f.if_else(borrows, lambda: None, lambda: _fill(frame, frame.plan.steps[load], load))

    def scalar(self, node: UOp) -> Value:
        frame, arguments = self.frame, self.frame.arguments
        element = frame.alu.dialect.type(node.dtype)
        if node.op is Op.PARAM:
            word = frame.words[node.arg.position]
            if node.dtype.is_int():
                return abi.get(arguments, word).convert("trunc", element)
            return abi.get(arguments, word, element)
        if node.op is CpuOp.EXTENT:
            return frame.extent(node.arg)
        if node.op is Op.PROGRAM_ID:
            return frame.program_id[int(node.arg)]
        if node.op is Op.NUM_PROGRAMS:
            return abi.get(frame.thread, abi.Thread.GRID_X + node.arg).convert("trunc", "i32")
        sources = [frame.scalars[source] for source in node.src]
        return sources[0] if node.op in Group.VIEW else frame.alu.render(node, sources)

    def variables(self, nodes: Sequence[UOp]) -> _Variables:
        dialect = self.frame.alu.dialect
        types = {at: dialect.type(node.dtype) for at, node in enumerate(nodes) if not node.shape}
        return {at: Variable(self.f.alloca(type), type, 1) for at, type in types.items()}

    def assign(self, variables: _Variables, nodes: Sequence[UOp]) -> None:
        for position, variable in variables.items():
            variable.set(self.frame.scalars[nodes[position]])

    def define(self, nodes: Sequence[UOp], variables: _Variables) -> None:
        for position, variable in variables.items():
            self.frame.scalars[nodes[position]] = variable.get()

    def run(self, region: Region, variables: _Variables) -> None:
        """A region, and the handing on of its results."""
        self.region(region)
        self.copy(self.frame.plan.leaving[region])
        self.f.locate(self.frame.plan.schedule.owner[region].loc)
        self.assign(variables, region.results)

    def branch(self, node: UOp) -> None:
        variables = self.variables(results_of(node))
        then, otherwise = node.regions
        is_check = [effect.op for effect in then.effects] == [CpuOp.FAULT]
        self.f.if_else(
            self.frame.scalars[node.src[0]],
            lambda: self.run(then, variables),
            lambda: self.run(otherwise, variables),
            likely=False if is_check else None,
        )
        self.define(results_of(node), variables)

    def loop(self, node: UOp) -> None:
        f, frame, body = self.f, self.frame, node.body
        variables = self.variables(outputs(node))
        self.copy(frame.plan.entering[node])
        self.assign(variables, initial_values(node))
        if node.op is Op.FOR:
            trips = frame.scalars[node.src[0]]
            with (
                self.polls.loop(node, variables, lambda: trips) as poll,
                f.for_range(trips) as counter,
            ):
                frame.scalars[body.args[0]] = counter
                self.define(outputs(node), variables)
                self.run(body, variables)
                poll(counter)
        else:
            done = f.variable(f.integer(0))
            with self.polls.loop(node, variables, done.get) as poll, f.loop() as break_if:
                self.define(outputs(node), variables)
                self.run(body, variables)
                done.set(done.get() + 1)
                break_if(~frame.scalars[body.results[-1]])
                poll(done.get())
        self.define(results_of(node), variables)

    def copy(self, copies: Sequence[Step]) -> None:
        """Copy blocks as if all at once."""
        frame, staged = self.frame, self.frame.scratch.staged
        for step in copies:
            if step.into is not None and not frame.scratch.in_place(step):
                _fill(frame, step, step if step in staged else step.into)
        for step in copies:
            if step.into is not None and step in staged:
                size = self.f.integer(step.node.numel * step.node.dtype.itemsize)
                args = [frame.address(step.into), frame.address(step), size]
                self.f.call("llvm.memcpy.p0.p0.i64", "void", [*args, self.f.integer(0, "i1")])


def _compute(frame: Frame, step: Step) -> None:
    if step.node.shape:
        _fill(frame, step, step.node)
    else:
        frame.scalars[step.node] = Lanes(frame, step, 1).value(step.node, ())


def _fill(frame: Frame, step: Step, holder: Holder) -> None:
    """Compute a step's block into scratch memory."""

    def vector(lanes: Lanes, index: Index) -> None:
        lanes.keep(holder, step.node.dtype, index, lanes.value(step.node, index))

    Nest(frame, step, memory_order(step, frame.cpu.lanes())).run(vector)
