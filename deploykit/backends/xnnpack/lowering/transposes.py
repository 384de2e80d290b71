"""Merges the transposes that follow each other in a partition's finished graph.

The delegate changes a feature map to channels-first before any reshape, even if the model goes on
to put the channels last, as it does to make tokens. No rewrite of the model can avoid that.
"""

import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from executorch.backends.xnnpack.serialization.xnnpack_graph_schema import (
    XNNConvert,
    XNNDatatype,
    XNNStaticReshape,
    XNNStaticTranspose,
    XNode,
)

from deploykit.backends.xnnpack.kernels.support import MAX_RANK
from deploykit.backends.xnnpack.lowering.peephole import tensor_of
from deploykit.graph.rearranging import Rearrangement, combined

_INTERNAL = 2**32 - 1  # This is the external id of a value that stays in its partition.
_MOVES = (XNNStaticReshape, XNNStaticTranspose)
# Any other type has a scale for each row or channel, which a move would change.
_PLAIN_TYPES = (
    XNNDatatype.xnn_datatype_fp32,
    XNNDatatype.xnn_datatype_fp16,
    XNNDatatype.xnn_datatype_qint8,
)


def merge_transposes(graph: Any) -> None:
    """Edits an XNNGraph whose shapes are all static."""
    readers = _readers(graph)
    makers: dict[int, Any] = {}
    nodes = []
    for entry in graph.xnodes:
        is_transpose = isinstance(entry.xnode_union, XNNStaticTranspose)
        merged = _merged(graph, entry.xnode_union, makers, readers) if is_transpose else []
        for each in [XNode(node, entry.debug_handle) for node in merged] or [entry]:
            makers[each.xnode_union.output_id] = each.xnode_union
            nodes.append(each)
        readers.update(node.input_id for node in merged)
        if merged:
            _release(entry.xnode_union.input_id, makers, readers)
    graph.xnodes = [entry for entry in nodes if entry.xnode_union.output_id in makers]


def _readers(graph: Any) -> Counter[int]:
    fields = (field for entry in graph.xnodes for field in vars(entry.xnode_union).items())
    read = (value for name, value in fields if name.endswith("_id") and name != "output_id")
    return Counter([*read, *graph.output_ids])


def _release(value: int, makers: dict[int, Any], readers: Counter[int]) -> None:
    """Takes one reader from a value, and drops the moves and conversions that then have none."""
    readers[value] -= 1
    if not readers[value] and isinstance(makers.get(value), (*_MOVES, XNNConvert)):
        _release(makers.pop(value).input_id, makers, readers)


def _merged(graph: Any, last: Any, makers: dict[int, Any], readers: Counter[int]) -> list[Any]:
    """Returns nodes that give the result of `last` with less transposing, or else none."""
    for chain in reversed(list(_chains(graph, last, makers))):
        transposes = [node for node in chain if isinstance(node, XNNStaticTranspose)]
        steps = [(tensor_of(graph, node.input_id).dims, node.perm) for node in transposes]
        whole = combined(tensor_of(graph, chain[0].input_id).dims, steps)
        if whole is None or len(whole.order) > MAX_RANK:
            continue
        shared = [at for at, node in enumerate(chain[:-1]) if readers[node.output_id] > 1]
        kept = chain[: max(shared, default=-1) + 1]  # Others read these, so they still run.
        if any(isinstance(node, XNNConvert) for node in kept):
            continue
        saved = sum(node not in kept for node in transposes) - whole.moves
        if saved > 0 or (saved == 0 and _widens(graph, chain[0])):
            return _emitted(graph, chain, whole)
    return []


def _chains(graph: Any, last: Any, makers: dict[int, Any]) -> Iterator[list[Any]]:
    """Yields ever longer chains that end in `last`, of moves and at most one conversion."""
    chain, kinds = [last], [*_MOVES, XNNConvert]
    while type(node := makers.get(chain[0].input_id)) in kinds:
        assert node is not None
        ends = (node.input_id, node.output_id)
        if any(tensor_of(graph, end).datatype not in _PLAIN_TYPES for end in ends):
            return
        if isinstance(node, XNNConvert):
            kinds.remove(XNNConvert)
        chain = [node, *chain]
        if isinstance(node, XNNStaticTranspose) or _widens(graph, node):
            yield chain


def _widens(graph: Any, node: Any) -> bool:
    """Whether this is a cast from fp16 to fp32, before which a transpose moves half the bytes."""
    ends = [tensor_of(graph, end).datatype for end in (node.input_id, node.output_id)]
    return ends == [XNNDatatype.xnn_datatype_fp16, XNNDatatype.xnn_datatype_fp32]


def _emitted(graph: Any, chain: Sequence[Any], whole: Rearrangement) -> list[Any]:
    """Builds a chain's replacement. Values move in the narrower of its two types."""
    value, result = chain[0].input_id, chain[-1].output_id
    converts = any(isinstance(node, XNNConvert) for node in chain)
    widths = [_PLAIN_TYPES[::-1].index(tensor_of(graph, end).datatype) for end in (value, result)]
    converts_first = converts and widths[1] < widths[0]
    nodes = []

    def add(kind: Any, like: int, dims: Sequence[int], **fields: Any) -> None:
        nonlocal value
        output = _new_value(graph, like, dims)
        nodes.append(kind(input_id=value, output_id=output, flags=0, **fields))
        value = output

    def reshape(dims: Sequence[int]) -> None:
        if list(dims) != list(tensor_of(graph, value).dims) or not whole.moves:
            add(XNNStaticReshape, value, dims, num_dims=len(dims), new_shape=list(dims))

    if converts_first:
        add(XNNConvert, result, tensor_of(graph, value).dims)
    if whole.moves:
        reshape(whole.sizes)
        order = list(whole.order)
        add(XNNStaticTranspose, value, whole.permuted, num_dims=len(order), perm=order)
    reshape(tensor_of(graph, result).dims)
    if converts and not converts_first:
        add(XNNConvert, result, tensor_of(graph, result).dims)
    graph.xvalues.pop()  # The last node writes the chain's own result.
    nodes[-1].output_id = result
    return nodes


def _new_value(graph: Any, like: int, dims: Sequence[int]) -> int:
    """Adds an internal value with the type and the scale of another."""
    graph.xvalues.append(copy.deepcopy(graph.xvalues[like]))
    tensor = tensor_of(graph, -1)
    tensor.id_out, tensor.dims, tensor.num_dims = len(graph.xvalues) - 1, list(dims), len(dims)
    tensor.external_id, tensor.flags, tensor.constant_buffer_idx = _INTERNAL, 0, 0
    return int(tensor.id_out)
