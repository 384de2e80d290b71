"""Applies rules to a graph until none of them matches."""

from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from deploykit.formats.manifest import Rewrite
from deploykit.graph.builder import Builder, copy_module, erase_dead_nodes, replace, tidied
from deploykit.graph.nodes import constant, is_tensor, label
from deploykit.graph.normalize import simplify
from deploykit.rules.rulebook.rule import Context, Phase, Rule

_MAX_SWEEPS = 200  # A slice moves up one op a sweep. Only rules that undo each other get here.
_COMPARED_CONSTANT_SIZE = 16


def rewrite(
    module: GraphModule, rules: Sequence[Rule], context: Context
) -> tuple[GraphModule, list[Rewrite]]:
    """Returns a rewritten copy, and where each rule applied."""
    module, rules = copy_module(module), [rule for rule in rules if not rule.planned]
    places: dict[Rule, dict[str, None]] = {}
    for phase in Phase:
        chosen = [
            rule for rule in rules if rule.phase is phase or (rule.phase < phase < Phase.LATE)
        ]
        for _ in range(_MAX_SWEEPS):
            applied = [(rule, place) for rule in chosen for place in _sweep(module, rule, context)]
            for rule, place in applied:
                places.setdefault(rule, {})[place] = None
            if not applied:
                break
    return tidied(module), [
        Rewrite(code=rule.explanation.code, rule=rule.name, modules=tuple(places[rule]))
        for rule in rules
        if rule in places
    ]


def _sweep(module: GraphModule, rule: Rule, context: Context) -> list[str]:
    assert rule.match is not None
    places = []
    for node in list(module.graph.nodes):
        is_live = node.op == "call_function" and is_tensor(node) and node.users
        if is_live and (found := rule.match(node, context)):
            places.append(label(node))
            if (replacement := found.rewrite(Builder(node))) is not None:
                replace(node, replacement)
    if places:
        erase_dead_nodes(module.graph)
        simplify(module.graph)
        _merge_repeats(module)
    return places


def _merge_repeats(module: GraphModule) -> None:
    """Merges identical calls. Rules work locally, so two may compute the same mask, say."""

    def identity(node: Node) -> Any:
        value = constant(node)
        if value is None or value.numel() > _COMPARED_CONSTANT_SIZE:
            return node.name
        return value.dtype, value.shape, value.tolist()

    seen: dict[str, Node] = {}
    for node in list(module.graph.nodes):
        if node.op == "call_function" and is_tensor(node) and not node.is_impure():
            key = repr((node.target, map_arg((node.args, node.kwargs), identity)))
            if (earlier := seen.setdefault(key, node)) is not node:
                replace(node, earlier)
