"""Removes the loads, carried values, branches and loops whose results nothing needs."""

from __future__ import annotations

from blockdsl.ir.ops import Group, Op
from blockdsl.ir.traverse import all_effects, toposort
from blockdsl.ir.uop import Program, Region, UOp, current_graph, region, results_of
from blockdsl.passes.control import carried


def _is_observable(effect: UOp) -> bool:
    """A WHILE counts: it may wait for another program, or never end."""
    if effect.op is Op.LOAD:
        return bool(effect.arg.volatile)
    return effect.op is not Op.FOR and effect.op is not Op.IF


def _needs(body: Region) -> tuple[list[UOp], dict[UOp, list[UOp]]]:
    """The effects that must happen, and what control flow makes a node need in place of sources."""
    effects = list(all_effects(body))
    needs: dict[UOp, list[UOp]] = {}
    for effect in effects:
        if effect.op in Group.LOOP:
            needs[effect] = [effect.src[0] if effect.op is Op.FOR else effect.body.results[-1]]
            for result, (initial, arg, following) in zip(results_of(effect), carried(effect)):
                needs[result], needs[arg] = [arg], [effect, result, initial, following]
        elif effect.op is Op.IF:
            needs[effect] = [effect.src[0]]
            for result in results_of(effect):
                needs[result] = [effect, *(side.results[result.arg] for side in effect.regions)]
    for effect in effects:
        for inner in effect.regions:
            for member in inner.effects:
                needs.setdefault(member, list(member.src)).append(effect)
    return list(filter(_is_observable, effects)), needs


def remove_dead_code(program: Program, context: object = None) -> Program:
    roots, needs = _needs(program.body)
    live = set(toposort(roots, lambda node: needs.get(node, node.src)))
    if live.issuperset(needs) and live.issuperset(program.body.effects):
        return program

    # What stays of each branch and loop, and of their regions.
    kept: dict[UOp, list[UOp]] = {}
    shells: dict[UOp, tuple[list[UOp], list[UOp], list[UOp]]] = {
        program.body: ([], [effect for effect in program.body.effects if effect in live], [])
    }
    positions: dict[UOp, int] = {}
    for effect in all_effects(program.body):
        if effect.op in Group.CONTROL and effect in live:
            results = results_of(effect)
            dead = {result.arg for result in results if result not in live}
            positions |= {r: i for i, r in enumerate(_without(results, dead))}
            ahead = effect.op is not Op.WHILE
            kept[effect] = (
                _without(effect.src, dead, ahead) if effect.op in Group.LOOP else [*effect.src]
            )
            for inner in effect.regions:
                effects = [member for member in inner.effects if member in live]
                shells[inner] = (
                    _without(inner.args, dead, ahead),
                    effects,
                    _without(inner.results, dead),
                )
    kept |= {inner: [node for part in parts for node in part] for inner, parts in shells.items()}

    graph = current_graph()
    new: dict[UOp, UOp] = {}
    for node in toposort([program.body], lambda node: kept.get(node, node.src)):
        src = tuple([new[source] for source in kept.get(node, node.src)])
        graph.location = node.loc
        if node in shells:
            new[node] = region(*([new[member] for member in part] for part in shells[node]))
        elif src != node.src:
            new[node] = UOp(node.op, node.type, src, positions.get(node, node.arg))
        else:
            new[node] = node
    return program.with_body(new[program.body])


def _without(nodes: tuple[UOp, ...], dead: set[int], ahead: int = 0) -> list[UOp]:
    """`nodes`, less those at the `dead` positions, which count from `ahead`."""
    return [node for position, node in enumerate(nodes, -ahead) if position not in dead]
