"""Gives chosen nodes a second copy in a wider type, and makes chosen users read that copy.

    i = pid * 1024 + lane               i = pid * 1024 + lane
    store(x + i, i)             ->      store(x + (int64(pid) * 1024 + int64(lane)), i)

Every other user keeps the original, so no other value changes. Loops and branches carry both
copies, and dead code elimination later removes an original that nothing needs.
"""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Set

from blockdsl.ir.dtypes import DType
from blockdsl.ir.ops import Group, Op
from blockdsl.ir.traverse import all_effects, toposort
from blockdsl.ir.uop import Program, Region, Type, UOp, located, region, results_of


class Promotion(abc.ABC):
    """Gives each node in `chosen` a wide copy, which the nodes in `readers` then use.

    A reader keeps its own type. A chosen parameter changes its type, and so does the counter of a
    FOR that is a reader.
    """

    def __init__(self, chosen: Set[UOp], readers: Set[UOp]) -> None:
        self.chosen, self.readers = chosen, readers
        self.new: dict[UOp, UOp] = {}  # each node in its own type
        self.copies: dict[UOp, UOp] = {}

    @abc.abstractmethod
    def wider(self, dtype: DType) -> DType:
        """Return the type of a value's wide copy, or `dtype` itself if such values have none."""

    def wide(self, node: UOp) -> UOp:
        """Return the wide copy of `node`, or a cast of it if it was not chosen."""
        return self.copies.get(node) or self.new[node].cast(self.wider(node.dtype))

    def operands(self, user: UOp) -> list[UOp]:
        """Return the sources of a reader, or of a chosen node's copy."""
        return [self.wide(source) for source in user.src]

    def run(self, program: Program) -> Program:
        """Return the promoted program. Its graph must be active."""
        loops = [x for x in all_effects(program.body) if x.op is Op.FOR and x in self.readers]
        retyped = {*(loop.body.args[0] for loop in loops), *(self.chosen & set(program.params))}
        for node in located(toposort([*program.params, program.body])):
            if node in retyped:
                self.copies[node] = node.replace(type=self._wide_type(node))
                self.new[node] = self.copies[node].cast(node.dtype)
                continue
            self.new[node] = self._original(node)
            if node in self.chosen:
                self.copies[node] = self._copy(node)
        params = tuple(self.copies.get(param, param) for param in program.params)
        return dataclasses.replace(program, params=params).with_body(self.new[program.body])

    def _wide_type(self, node: UOp) -> Type:
        return Type(self.wider(node.dtype), node.shape)

    def _on_wide_operands(self, node: UOp, type: Type) -> UOp:
        src = self.operands(node)
        if node.op is Op.CAST:
            return src[0].cast(type.dtype)
        return node.replace(type=type, src=src)

    def _original(self, node: UOp) -> UOp:
        if node.op in Group.CONTROL:
            return self._control(node)
        if node in self.readers:
            return self._on_wide_operands(node, node.type)
        src = tuple(self.new[source] for source in node.src)
        return node if src == node.src else node.with_src(src)

    def _copy(self, node: UOp) -> UOp:
        if node.op is not Op.RESULT:
            return self._on_wide_operands(node, self._wide_type(node))
        control = node.src[0]
        position = len(results_of(control)) + self._doubled(control).index(node.arg)
        return self.new[control].result(position, self._wide_type(node))

    def _doubled(self, control: UOp) -> list[int]:
        """Return the positions of the values that a loop or branch also has a wide copy of."""
        values = control.body.args[control.op is Op.FOR :] or results_of(control)
        return [position for position, value in enumerate(values) if value in self.chosen]

    def _control(self, node: UOp) -> UOp:
        """Rebuild a loop or branch, with the wide copies after its own values."""
        doubled, count = self._doubled(node), len(results_of(node))

        def extended(values: tuple[UOp, ...]) -> list[UOp]:
            own = [self.new[value] for value in values]
            return [*own[:count], *(self.wide(values[at]) for at in doubled), *own[count:]]

        def effects(inner: Region) -> list[UOp]:
            return [self.new[effect] for effect in inner.effects]

        if node.op is Op.IF:
            sides = [region((), effects(side), extended(side.results)) for side in node.regions]
            return node.with_src([self.new[node.src[0]], *sides])
        body, first = node.body, node.op is Op.FOR
        counting = self.wide if node in self.readers else self.new.__getitem__
        args = [*map(counting, body.args[:first]), *extended(body.args[first:])]
        initial = [*map(counting, node.src[:first]), *extended(node.src[first:-1])]
        return node.with_src([*initial, region(args, effects(body), extended(body.results))])
