"""Alias analysis of shared memory: finds the allocations that each address may point into.

An address points wherever the int32 values that it is computed from do. That covers sums in either
order, selects, and the values that loops carry and branches return.
"""

from __future__ import annotations

from blockdsl.gpu.ir.addresses import address_operands
from blockdsl.gpu.ir.thread_ops import ThreadOp
from blockdsl.ir.dtypes import i32
from blockdsl.ir.traverse import all_effects, dependents, incoming_values, toposort
from blockdsl.ir.uop import Region, UOp


class SharedAliases:
    """`points_to` has the SHARED_ALLOCs of each address that an effect in `body` depends on."""

    def __init__(self, body: Region) -> None:
        incoming = incoming_values(body)
        inputs: dict[UOp, list[UOp]] = {}

        def follow(node: UOp) -> list[UOp]:
            sources = () if node.is_effect else incoming.get(node, node.src)
            inputs[node] = [source for source in sources if source.dtype is i32]
            return inputs[node]

        self._addresses = {effect: address_operands(effect) for effect in all_effects(body)}
        addresses = [x for operands in self._addresses.values() for x in operands]
        nodes = toposort(addresses, follow)
        self.points_to: dict[UOp, list[UOp]] = {}
        for alloc in (node for node in nodes if node.op is ThreadOp.SHARED_ALLOC):
            for address in dependents([alloc], inputs):
                self.points_to.setdefault(address, []).append(alloc)

    def accessed_by(self, effect: UOp) -> list[UOp]:
        """Return the SHARED_ALLOCs that `effect` may access."""
        return [
            alloc for x in self._addresses.get(effect, ()) for alloc in self.points_to.get(x, ())
        ]
