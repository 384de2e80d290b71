"""A convolution in one of Winograd's forms, or a pointwise one on a single row of pixels.

To the planner, such a layer is still one unit. Each form is a small graph of its own, which is
costed and simulated like any other. It enters the model's graph only when a plan is carried out.
"""

from collections.abc import Iterable
from dataclasses import replace

from torch import nn
from torch.fx import Graph, GraphModule, Node

from deploykit.backends.xnnpack.kernels.units import Unit, find_units
from deploykit.graph import winograd
from deploykit.graph.builder import Builder, copy_module, erase_dead_nodes
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import FLOAT_ONLY, first_input, shape
from deploykit.quantization.int8 import ROUNDED

# A pointwise convolution with this tile gets all pixels in one row, and a stride that skips none of
# them. XNNPACK then keeps it a convolution, whose dynamic int8 kernel can read and write fp16.
ONE_ROW = (1, 1)


class Tiling:
    def __init__(self, unit: Unit, layer: LinearMap, tile: winograd.Tile) -> None:
        self.unit, self.tile, graph = unit, tile, Graph()
        self.input = graph.placeholder("x")
        self.input.meta["val"] = layer.input.meta["val"]
        output = graph.output(self.input)
        self.module = GraphModule(nn.Module(), graph)
        build = Builder(output).named_after(unit.head)
        if tile == ONE_ROW:
            row = winograd.reshaped(build, self.input, [*shape(self.input)[:2], 1, None])
            result = replace(layer, input=row, stride=(2, 1)).emit(build)
            self.products = [result]
            if ROUNDED in unit.head.meta:
                result.meta[ROUNDED] = unit.head.meta[ROUNDED]
        else:
            result, self.products = winograd.emit(build, replace(layer, input=self.input), tile)
        for clamp in unit.nodes[1:]:
            result = build.named_after(clamp).again(clamp, {unit.head: result})
        if tile == ONE_ROW:
            result = winograd.reshaped(build, result, shape(unit.head))
        output.args = (result,)
        erase_dead_nodes(graph)
        for node in graph.nodes:
            node.meta[FLOAT_ONLY] = node not in self.products
        self.units = find_units(graph)


def with_tilings(
    module: GraphModule, tilings: Iterable[Tiling]
) -> tuple[GraphModule, dict[Node, Node]]:
    """Returns a copy in which these layers are tiled, and the twin there of each node."""
    result = copy_module(module)
    graph, twins = result.graph, dict(zip(module.graph.nodes, result.graph.nodes, strict=True))
    for tiling in sorted(tilings, key=lambda it: it.unit.head):
        for name, value in tiling.module.named_buffers(remove_duplicate=False):
            result.register_buffer(name, value)
        head, output = tiling.unit.head, tiling.unit.output
        twins[tiling.input] = twins[first_input(head)]
        with graph.inserting_before(twins[head]):
            tiled = graph.graph_copy(tiling.module.graph, twins)
        assert isinstance(tiled, Node)
        twins[output].replace_all_uses_with(tiled)
        twins[output] = tiled
    erase_dead_nodes(graph)
    result.recompile()
    return result, twins
