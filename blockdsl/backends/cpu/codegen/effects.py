"""The steps that leave a mark outside the program: stores, faults and prints."""

from __future__ import annotations

from blockdsl.analysis.addresses import roots_of
from blockdsl.backends.cpu.codegen.index import Index
from blockdsl.backends.cpu.codegen.loop_nest import Nest
from blockdsl.backends.cpu.codegen.memory import Place, any_lane
from blockdsl.backends.cpu.codegen.vectorize import Frame, Lanes
from blockdsl.backends.cpu.fusion.plan import Step
from blockdsl.backends.cpu.ops import CpuOp, Extent
from blockdsl.backends.cpu.runtime import abi
from blockdsl.backends.cpu.runtime.printing import PrintSite
from blockdsl.backends.llvm.builder import Value

# An array of this size does not stay in any cache, so a store need not read its lines first.
_STREAMED_ARRAY_BYTES = 32 << 20
_STREAMED_ROW_BYTES = 1024  # A line that is written in part is slow, so rows must be long.
_SHORTEST_ROW = 4  # elements that are worth a store of their own; shorter rows share a vector


def store(frame: Frame, step: Step) -> None:
    pointer, mask, value = step.node.src
    row = pointer.shape[-1] if pointer.shape else 1
    nest = Nest(frame, step, lanes=min(row, frame.cpu.lanes()) if row >= _SHORTEST_ROW else None)
    streams = None if nest.transposes else _streams(frame, step)

    def vector(lanes: Lanes, index: Index) -> None:
        def write() -> None:
            stored = frame.stored(lanes.value(value, index), value.dtype)
            where = lanes.location(pointer, index)
            if streams is not None and on.known and isinstance(where, Place):
                lanes.memory.stream(where, stored, streams)
            else:
                lanes.memory.store(where, on, stored)

        on = lanes.value(mask, index)
        frame.note_change(step.node, lambda: on)
        if lanes.inside:
            write()
        else:  # Past the edge there is nothing to compute.
            frame.f.if_else(any_lane(on), write)

    nest.run(vector)


def _streams(frame: Frame, step: Step) -> Value | None:
    """Whether a store goes past the caches; None if it never does."""
    pointer, _, value = step.node.src
    roots = list(roots_of(pointer) or ())
    if (
        pointer.op is not CpuOp.STRIDED
        or pointer.src[0].shape
        or not pointer.src[-1].is_const(1)
        or pointer.shape[-1] * value.dtype.itemsize < _STREAMED_ROW_BYTES
        or len(roots) != 1
        or step.region in frame.plan.prefetching
        or not frame.plan.aliasing.is_write_only(roots[0])
    ):
        return None
    position = roots[0].arg.position
    size = frame.extent(Extent(position, "high")) - frame.extent(Extent(position, "low"))
    return size.compare("uge", _STREAMED_ARRAY_BYTES)


def fault(frame: Frame, step: Step) -> None:
    """Leave the program at the first element that has failed a check."""
    f, site, (failed, detail) = frame.f, step.node.arg, step.node.src
    frame.sites.append(site._replace(location=step.node.loc))

    def vector(lanes: Lanes, index: Index) -> None:
        flags = lanes.value(failed, index)
        flags = flags.convert("bitcast", f"i{flags.lanes}", 1)
        with f.if_then(flags.compare("ne", 0), likely=False):
            first = f.call(f"llvm.cttz.{flags.type}", flags.type, [flags, f.integer(0, "i1")])
            abi.put(frame.thread, abi.Thread.SITE, len(frame.sites) - 1)
            abi.put(frame.thread, abi.Thread.DETAIL, lanes.value(detail, index).extract(first))
            f.ret(f.integer(abi.Outcome.FAULT, "i32"))

    nest = Nest(frame, step, lanes=1 if site.certain else None, unroll=1, may_transpose=False)
    nest.run(vector, split=False)


def print_values(frame: Frame, step: Step) -> None:
    """Blocks are in scratch memory already. Each scalar goes into a word of the step's own."""
    f, printed = frame.f, []
    for position, value in enumerate(step.node.src):
        offset = frame.scratch[value] if value.shape else frame.scratch[step] + 8 * position
        if not value.shape:
            slot = frame.scratch_memory.gep(offset)
            slot.store(frame.stored(frame.scalars[value], value.dtype))
        printed.append((offset, value.dtype))
    site = f.integer(len(frame.prints))
    frame.prints.append(PrintSite(step.node.arg, step.domain.shape, tuple(printed)))
    write = abi.get(frame.thread, abi.Thread.PRINT, "ptr")
    f.call(write, "void", [frame.thread, site, frame.scratch_memory, *frame.program_id])
