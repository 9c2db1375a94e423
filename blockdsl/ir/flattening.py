"""A program as a flat list of plain values, which pickles however deep its graph is."""

from __future__ import annotations

from typing import Any, NamedTuple

from blockdsl.errors import Location
from blockdsl.ir.declaration import OpKind
from blockdsl.ir.traverse import toposort
from blockdsl.ir.uop import Graph, Program, Region, Type, UOp


class FlatProgram(NamedTuple):
    """Each node names its sources by their positions in `nodes`. The body is the last."""

    name: str
    location: Location | None
    params: list[int]
    nodes: list[tuple[OpKind, Type, list[int], Any, Location | None]]

    def restored(self) -> Program:
        """Return the program again, in a graph of its own."""
        made: list[UOp] = []
        with Graph().active() as graph:
            for op, type, src, arg, loc in self.nodes:
                made.append(UOp(op, type, tuple([made[at] for at in src]), arg, loc))
        body = made[-1]
        assert isinstance(body, Region)
        return Program(self.name, tuple(made[at] for at in self.params), body, graph, self.location)


def flattened(program: Program) -> FlatProgram:
    numbers = {node: at for at, node in enumerate(toposort([*program.params, program.body]))}
    nodes = [(x.op, x.type, [numbers[each] for each in x.src], x.arg, x.loc) for x in numbers]
    return FlatProgram(program.name, program.location, [numbers[x] for x in program.params], nodes)
