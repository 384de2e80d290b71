"""Removes needless passes over memory from a partition, just before it is serialized.

XNNPACK's graph can say things that no ATen op can, such as padding on one side of a convolution.
Values that lose their node stay listed, and the runtime ignores them.
"""

from collections import defaultdict
from typing import Any

import torch
from executorch.backends.xnnpack.serialization.xnnpack_graph_schema import XNNDatatype

from deploykit.backends.xnnpack.reading.program_kernels import INPUT_FIELD

_CONVOLUTIONS = ("Conv2d", "DepthwiseConv2d")
# XNNPACK fuses none of these into a lookup table, so they may share the conversion of their input.
_NEVER_FUSED = (*_CONVOLUTIONS, "StaticTranspose")
_FP16 = XNNDatatype.xnn_datatype_fp16


def optimize(graph: Any) -> None:
    """Applies each step to each node, until none changes anything."""
    partition, count = _Partition(graph), -1
    while count != len(graph.xnodes):
        count = len(graph.xnodes)
        for entry in list(graph.xnodes):
            any(step(partition, entry) for step in _STEPS.get(_kind(entry), ()))
        graph.xnodes[:] = [entry for entry in graph.xnodes if id(entry) not in partition.removed]


def tensor_of(graph: Any, number: int) -> Any:
    value = graph.xvalues[number].xvalue_union
    return getattr(value, "tensor_value", value)


class _Partition:
    """Knows which node writes each value, and which nodes read it."""

    def __init__(self, graph: Any) -> None:
        self._graph, self.removed = graph, set[int]()
        self.writer = {entry.xnode_union.output_id: entry for entry in graph.xnodes}
        self.position = {id(entry): index for index, entry in enumerate(graph.xnodes)}
        self.readers: dict[int, list[Any]] = defaultdict(list)
        for entry in graph.xnodes:
            for field in _input_fields(entry):
                self.readers[getattr(entry.xnode_union, field)].append(entry)

    def datatype(self, number: int) -> Any:
        return tensor_of(self._graph, number).datatype

    def format_of(self, number: int) -> object:
        """The type of a value, with its scale and zero point."""
        value = self._graph.xvalues[number].xvalue_union
        return self.datatype(number), getattr(value, "quant_params", None)

    def is_internal(self, number: int) -> bool:
        return not tensor_of(self._graph, number).flags

    def only_writer(self, entry: Any, *kinds: str) -> Any:
        """Returns the node before `entry`, if it is of such a kind and serves nothing else."""
        number = entry.xnode_union.input_id
        is_alone = self.is_internal(number) and len(self.readers[number]) == 1
        return self.writer[number] if is_alone and _kind(self.writer.get(number)) in kinds else None

    def bypass(self, entry: Any, number: int) -> bool:
        """Removes a node whose result equals the value `number`, unless the caller needs it."""
        result = entry.xnode_union.output_id
        if not self.is_internal(result) or self.format_of(result) != self.format_of(number):
            return False
        for reader in self.readers.pop(result, []):
            self.readers[number].append(reader)
            for field in _input_fields(reader):
                if getattr(reader.xnode_union, field) == result:
                    setattr(reader.xnode_union, field, number)
        self._remove(entry)
        return True

    def absorb(self, earlier: Any, entry: Any) -> bool:
        """Removes a node, and lets the one before it write its result."""
        earlier.xnode_union.output_id = entry.xnode_union.output_id
        self.writer[entry.xnode_union.output_id] = earlier
        self._remove(entry)
        return True

    def _remove(self, entry: Any) -> None:
        self.removed.add(id(entry))
        source = entry.xnode_union.input_id
        self.readers[source] = [other for other in self.readers[source] if other is not entry]


def _kind(entry: Any) -> str:
    return type(entry.xnode_union).__name__.removeprefix("XNN") if entry else ""


def _input_fields(entry: Any) -> list[str]:
    return list(filter(INPUT_FIELD.fullmatch, vars(entry.xnode_union)))


def _fold_padding(partition: _Partition, entry: Any) -> bool:
    """Moves zero padding into the convolutions that read it, which pad for free."""
    pad = entry.xnode_union
    readers, before, after = partition.readers[pad.output_id], pad.pre_paddings, pad.post_paddings
    if len(before) != 4 or pad.padding_value or any((before[0], after[0], before[3], after[3])):
        return False
    if any(_kind(it) not in _CONVOLUTIONS for it in readers):
        return False
    if not partition.bypass(entry, pad.input_id):
        return False
    for layer in (it.xnode_union for it in readers):
        layer.padding_top += before[1]
        layer.padding_bottom += after[1]
        layer.padding_left += before[2]
        layer.padding_right += after[2]
    return True


def _drop_idle_clamp(partition: _Partition, entry: Any) -> bool:
    """After a dequantization, such a clamp only had to shield it from the delegate's passes."""
    source, limits = entry.xnode_union.input_id, entry.output_min_max
    writer = partition.writer.get(source)
    if not (writer and _kind(writer) == "Convert" and limits):
        return False
    dequantizes = partition.datatype(writer.xnode_union.input_id) == XNNDatatype.xnn_datatype_qint8
    largest = torch.finfo(torch.half if partition.datatype(source) == _FP16 else torch.float).max
    is_idle = min(-float(limits.output_min), float(limits.output_max)) >= largest
    return dequantizes and is_idle and partition.bypass(entry, source)


def _share_result(partition: _Partition, entry: Any) -> bool:
    """Uses the result of an earlier node that does the same to the same value."""

    def may_share(other: Any) -> bool:
        readers = partition.readers[other.xnode_union.output_id]
        return _kind(other) == _kind(entry) and all(_kind(it) in _NEVER_FUSED for it in readers)

    node = entry.xnode_union
    earlier = (
        other.xnode_union
        for other in partition.readers[node.input_id]
        if partition.position[id(other)] < partition.position[id(entry)] and may_share(other)
        if getattr(other.xnode_union, "perm", None) == getattr(node, "perm", None)
    )
    return may_share(entry) and any(partition.bypass(entry, it.output_id) for it in earlier)


def _write_fp16_at_once(partition: _Partition, entry: Any) -> bool:
    """A dynamic int8 convolution has a kernel that writes fp16.

    XNNPACK makes a fully connected layer of a pointwise one. If that were to write fp16, the
    runtime would move it and all that follows to fp32.
    """
    earlier = partition.only_writer(entry, "Conv2d")
    if not earlier or partition.datatype(entry.xnode_union.output_id) != _FP16:
        return False
    layer = earlier.xnode_union
    reach = (
        layer.kernel_height,
        layer.kernel_width,
        layer.subsampling_height,
        layer.subsampling_width,
    )
    is_dynamic = partition.datatype(layer.input1_id) == XNNDatatype.xnn_datatype_qdint8
    return is_dynamic and max(reach) > 1 and partition.absorb(earlier, entry)


_STEPS = {
    "StaticConstantPad": (_fold_padding,),
    "Clamp": (_drop_idle_clamp,),
    "StaticTranspose": (_share_result,),
    "Convert": (_write_fp16_at_once, _share_result),
}
