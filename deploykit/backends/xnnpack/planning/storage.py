"""How a plan's weights are stored: their bytes, and which of them are shared."""

from collections import defaultdict
from collections.abc import Iterable

from torch.fx import GraphModule, Node

from deploykit.backends.xnnpack.planning.qparams import UnitFormats
from deploykit.formats.number_format import AllowedFormats, NumberFormat
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.memo import weight_digest
from deploykit.graph.nodes import constant
from deploykit.quantization.rounding.int4 import GROUP_SIZE


def confusable_layers(layers: Iterable[Node], formats: AllowedFormats) -> set[Node]:
    """Finds the layers that could not share their packed weights if they were static int8.

    Packing adds the scales of one use, so the app would hold those weights once for each use.
    """
    shared, alike, found = dict(formats.shared), defaultdict(list), set[Node]()
    for node in layers:
        if shared and weight_digest(node.all_input_nodes[1]) in shared:
            found.add(node)
        elif (layer := LinearMap.of(node)) and not layer.bias_or_zeros().any():
            alike[weight_digest(node.all_input_nodes[1])].append(node)
    return found.union(*(nodes for nodes in alike.values() if len(nodes) > 1))


def layer_bytes(node: Node, precision: NumberFormat) -> float:
    if (layer := LinearMap.of(node)) is None:
        return 0
    count = layer.weight.numel()
    if precision is NumberFormat.INT4:
        return count / 2 + 2 * count / GROUP_SIZE
    if precision.quantizes_weights:
        return count + 4 * layer.outputs
    # The delegate writes a convolution's fp16 weights as fp32.
    return count * (4 if layer.kernel else precision.weight_bits / 8)


def plan_bytes(module: GraphModule, plan: UnitFormats, formats: AllowedFormats) -> float:
    """Leaves out what another method has stored, and the description of the graph."""
    values = {node: constant(node) for node in module.graph.find_nodes(op="get_attr")}
    sizes = {node: float(value.nbytes) for node, value in values.items() if value is not None}
    for unit, precision in plan.items():
        if LinearMap.of(unit.head):
            weight = unit.head.all_input_nodes[1]
            is_stored = formats.stored_bits(weight_digest(weight)) == precision.weight_bits
            sizes[weight] = 0 if is_stored else layer_bytes(unit.head, precision)
    return sum(sizes.values())


def plan_bits(plan: UnitFormats, formats: AllowedFormats) -> dict[str, int]:
    """The bits of each layer's weights by their digest, if the model's methods share any."""
    return {
        weight_digest(unit.head.all_input_nodes[1]): precision.weight_bits
        for unit, precision in plan.items()
        if formats.shared and LinearMap.of(unit.head)
    }
