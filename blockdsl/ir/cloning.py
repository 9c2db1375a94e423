"""Clones a slice of a graph, with some of its inputs replaced.

A backward slice is the set of nodes that some values depend on: `toposort(roots, follow)` returns
one, and `follow` says where it ends. Cloning it computes the same values from other inputs:

    copies = clone_slice(toposort([pointer], follow), {counter: counter + 1})
    copies[pointer]   # the pointer of the next iteration

Software pipelining, prefetching, `substitute` and `inline` are all built on this.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping

from blockdsl.ir.uop import UOp, located


class Copies(dict[UOp, UOp]):
    """Maps each node to its clone. A node that was not cloned maps to itself."""

    def __missing__(self, node: UOp) -> UOp:
        return node


def clone_slice(
    nodes: Iterable[UOp],
    replacements: Mapping[UOp, UOp],
    always: Container[UOp] = (),
    rebuild: Callable[[UOp, tuple[UOp, ...]], UOp] = UOp.with_src,
) -> Copies:
    """Clone each of `nodes` that depends on a key of `replacements`, or is in `always`.

    `nodes` must be in topological order. `rebuild(node, sources)` makes one clone, which gets the
    source location of its original. The result also holds `replacements`.
    """
    copies = Copies(replacements)
    for node in located(nodes):
        if node not in copies:
            src = tuple([copies.get(source, source) for source in node.src])
            if src != node.src or node in always:
                copies[node] = rebuild(node, src)
    return copies
