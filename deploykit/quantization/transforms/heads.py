"""Finds the Linear layers around an attention, between which each head's basis is free."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Graph, Node

from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import (
    FLOAT_ONLY,
    REARRANGEMENTS,
    arguments,
    aten,
    first_input,
    is_op,
    only_user,
    rank,
    shape,
)


@dataclass(frozen=True)
class HeadPair:
    """Two layers, which can absorb a matrix for each head and its inverse."""

    first: Node
    second: Node
    width: int  # That of one head.
    may_shift: bool  # Whether a constant added to the first layer's result can be undone.


def key_query_pairs(graph: Graph) -> Iterator[HeadPair]:
    """A shift of the keys moves all the scores of a query alike, which a softmax ignores."""
    for node in graph.find_nodes(op="call_function", target=aten.bmm.default):
        if len(node.all_input_nodes) == 2:
            left, right = node.all_input_nodes
            query, key = _projection(left, node, 2), _projection(right, node, 1)
            if query and key and shape(query)[-1] == shape(key)[-1]:
                user = only_user(node)
                masked = is_op(user, aten.add.Tensor)
                ignored = _is_row_softmax(only_user(user) if user and masked else user)
                yield HeadPair(key, query, shape(left)[2], ignored)


def value_output_pairs(graph: Graph) -> Iterator[HeadPair]:
    """A shift of the values passes through an attention whose weights add up to one."""
    for node in graph.find_nodes(op="call_function", target=aten.bmm.default):
        weights, values = node.args
        if weights is values or not (value := _projection(values, node, 2)):
            continue
        width, count = shape(node)[2], shape(value)[-1]
        channels, may_shift = _by_head(node, 2, count), _is_row_softmax(weights)
        while (user := only_user(node)) and not _is_linear(user):
            if is_op(user, *REARRANGEMENTS):
                channels = _moved(channels, user)
            elif _scales_whole_heads(user, node, channels, width):
                may_shift = False
            else:
                break
            node = user
        in_order = shape(node)[-1] == count and (channels == torch.arange(count)).all()
        if user and _is_linear(user) and in_order:
            yield HeadPair(value, user, width, may_shift)


def _projection(operand: Node, product: Node, axis: int) -> Node | None:
    """The layer that only this operand comes from, if each head has a run of its outputs."""
    path = [operand]
    while is_op(path[-1], *REARRANGEMENTS):
        path.append(first_input(path[-1]))
    *moves, layer = path
    if not (_is_linear(layer) and only_user(operand) is product and all(map(only_user, path))):
        return None
    count = shape(layer)[-1]
    channels = torch.arange(count).expand(shape(layer))
    for move in reversed(moves):
        channels = _moved(channels, move)
    fits = count % shape(operand)[axis] == 0
    return layer if fits and torch.equal(channels, _by_head(operand, axis, count)) else None


def _by_head(node: Node, axis: int, count: int) -> Tensor:
    """The channel of each value, if the first axis runs through the heads of each batch entry."""
    heads, width = shape(node)[0], shape(node)[axis]
    channels = torch.arange(heads * width).view(heads, width) % count
    return channels.unsqueeze(3 - axis).expand(shape(node))


def _moved(channels: Tensor, move: Node) -> Tensor:
    if move.target is aten.permute.default:
        return channels.permute(arguments(move)["dims"])
    return channels.reshape(shape(move))


def _scales_whole_heads(node: Node, source: Node, channels: Tensor, width: int) -> bool:
    """Whether this is a factor for each row, like the one that zeroes a fully masked query."""
    others = [other for other in node.all_input_nodes if other is not source]
    return (
        is_op(node, aten.mul.Tensor)
        and len(others) == 1
        and shape(others[0])[-1:] == (1,)
        and shape(node) == shape(source)
        and shape(node)[-1] == width
        and bool((channels == channels[..., :1] + torch.arange(width)).all())
    )


def _is_row_softmax(node: object) -> bool:
    return is_op(node, aten._softmax.default) and arguments(node)["dim"] in (-1, rank(node) - 1)


def _is_linear(node: Node) -> bool:
    layer = LinearMap.of(node)
    return bool(layer and not layer.kernel and not node.meta.get(FLOAT_ONLY))
