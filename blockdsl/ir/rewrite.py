"""Makes a new graph from an old one: by rules, by substitution, or by copying a region.

A rule may replace an effect with anything. If it returns an expression over new effects, such as
a CAST of a new LOAD, those take the old effect's place. To say exactly which effects stand there,
or none, it returns `sequence(effects, value)`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from blockdsl.ir.cloning import clone_slice
from blockdsl.ir.ops import Op
from blockdsl.ir.pattern import Rules
from blockdsl.ir.traverse import all_effects, toposort
from blockdsl.ir.uop import VOID, Region, UOp, current_graph, located, region


def sequence(effects: Iterable[UOp], value: UOp | Iterable[UOp] = ()) -> UOp:
    """Return a replacement for an effect: `effects` take its place, and `value` is its result."""
    if not isinstance(value, UOp):
        value = UOp(Op.TUPLE, VOID, tuple(value))
    return UOp(Op.SEQUENCE, VOID, (*effects, value))


def _value(node: UOp) -> UOp:
    return node.src[-1] if node.op is Op.SEQUENCE else node


def _spliced(effects: Iterable[UOp]) -> list[UOp]:
    return [e for node in effects for e in (node.src[:-1] if node.op is Op.SEQUENCE else [node])]


def _rebuilt(node: UOp, src: tuple[UOp, ...]) -> UOp:
    """Return `node` with new sources, dissolving any SEQUENCE and TUPLE among them."""
    if isinstance(node, Region):
        start, end = node.arg.args, node.arg.args + node.arg.effects
        return region(src[:start], _spliced(src[start:end]), [_value(s) for s in src[end:]])
    if node.op is Op.SEQUENCE:
        return sequence(_spliced(src[:-1]), _value(src[-1]))
    src = tuple(map(_value, src))
    if node.op is Op.RESULT and src[0].op is Op.TUPLE:
        member: UOp = src[0].src[node.arg]
        return member
    return node.with_src(src)


def rewrite(root: UOp, rules: Rules[UOp], *context: Any, done: dict[UOp, UOp] | None = None) -> UOp:
    """Apply `rules` from the leaves up, and to what they return, until none applies.

    New nodes get the location of the node that they replace. `done` says what nodes have become:
    pass one in to fix some beforehand, or to share the work between calls.
    """
    graph = current_graph()
    outer = graph.location
    done = {} if done is None else done
    becomes: dict[UOp, UOp] = {}  # nodes that wait for their replacement to be rewritten
    stack = [root]
    while stack:
        node = stack[-1]
        if node in done:
            stack.pop()
            continue
        if node in becomes:
            assert becomes[node] in done, f"the rules rewrite {node} into an expression of itself"
            done[node] = done[becomes.pop(node)]
            continue
        waiting = [source for source in node.src if source not in done]
        if waiting:
            stack += reversed(waiting)
            continue
        graph.location = node.loc
        src = tuple([done[source] for source in node.src])
        new = _rebuilt(node, src) if src != node.src else rules.apply(node, *context)
        if new is None or new is node:
            done[node] = node
            continue
        if node.is_effect and new.op is not Op.SEQUENCE and (src == node.src):
            fresh = toposort([new], lambda n: () if n in done or isinstance(n, Region) else n.src)
            new = sequence([n for n in fresh if n.is_effect and n not in done], new)
        becomes[node] = new
        stack.append(new)
    graph.location = outer
    return done[root]


def transform(root: UOp, change: Callable[[UOp, UOp], UOp | None]) -> UOp:
    """Remake the graph once, from the leaves up, for a pass that has analysed the old nodes.

    `change(old, new)` gets each node and its copy on the new sources, and may return a replacement.
    The nodes that it makes get the source line of `old`.
    """
    done: dict[UOp, UOp] = {}
    for node in located(toposort([root])):
        src = tuple([done[source] for source in node.src])
        new = node if src == node.src else _rebuilt(node, src)
        done[node] = change(node, new) or new
    return done[root]


def substitute(roots: Sequence[UOp], replacements: Mapping[UOp, UOp]) -> list[UOp]:
    """Return `roots`, with each key of `replacements` replaced by its value as it is.

    Effects that depend on a key are remade and all others are shared, so to replace an effect, or
    anything that one uses, pass the region that holds it. An effect's value may be a `sequence`.
    """
    return _copy(roots, dict(replacements), None)


def inline(body: Region, values: Sequence[UOp]) -> tuple[list[UOp], list[UOp]]:
    """Return a fresh copy of a region's effects and results, with `values` for its arguments."""
    own = set(all_effects(body))
    own |= {arg for effect in own for inner in effect.regions for arg in (inner, *inner.args)}
    copies = _copy(body.effects + body.results, dict(zip(body.args, values, strict=True)), own)
    return copies[: len(body.effects)], copies[len(body.effects) :]


def _copy(roots: Sequence[UOp], new: dict[UOp, UOp], own: set[UOp] | None) -> list[UOp]:
    """Remake what depends on the keys of `new`. Given `own`, remake those and no other effects."""

    def is_shared(node: UOp) -> bool:
        return own is not None and node.is_effect and node not in own

    nodes = toposort(roots, lambda node: () if node in new or is_shared(node) else node.src)
    copies = clone_slice((x for x in nodes if not is_shared(x)), new, own or (), _rebuilt)
    return [copies[root] for root in roots]
