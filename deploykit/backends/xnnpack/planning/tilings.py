"""A convolution in one of Winograd's forms: its graph, its formats and its cost.

To the planner, such a layer is still one unit, whose format is that of its transforms. Each form is
a small graph of its own, which is costed and simulated like any other. It enters the model's graph
only when the plan is carried out.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from deploykit.backends.xnnpack.kernels.cost import Cpu
from deploykit.backends.xnnpack.kernels.units import Kind, Unit, find_units
from deploykit.backends.xnnpack.planning.prices import Prices
from deploykit.backends.xnnpack.planning.qparams import UnitFormats
from deploykit.backends.xnnpack.planning.storage import layer_bytes
from deploykit.formats.number_format import NumberFormat
from deploykit.formats.plan import WinogradForm
from deploykit.frontend.structure import Tensors
from deploykit.graph import winograd
from deploykit.graph.builder import Builder, copy_module, erase_dead_nodes
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import first_input
from deploykit.graph.running import run_watched
from deploykit.quantization.calibration import Observed, Ranges

_BYTES_OF_A_NODE = 400  # This describes it and its tensors in the file.


class Expansion:
    """One layer as a graph of transforms and products, for one size of tile."""

    def __init__(self, unit: Unit, layer: LinearMap, tile: winograd.Tile, cpu: Cpu) -> None:
        self.unit, self.tile, graph = unit, tile, Graph()
        self.input = graph.placeholder("x")
        self.input.meta["val"] = layer.input.meta["val"]
        output = graph.output(self.input)
        self.module = GraphModule(nn.Module(), graph)
        build = Builder(output).named_after(unit.head)
        result, self.products = winograd.emit(build, replace(layer, input=self.input), tile)
        for clamp in unit.nodes[1:]:
            result = build.named_after(clamp).again(clamp, {unit.head: result})
        output.args = (result,)
        erase_dead_nodes(graph)
        self.units, self.prices = find_units(graph), Prices(graph, cpu)
        self.prices.channels_last.add(self.input)
        self.ranges: Ranges = {}  # Only int8 products need any.


@dataclass(frozen=True, eq=False)
class Tiling:
    expansion: Expansion
    transforms: NumberFormat
    products: NumberFormat

    @property
    def stored(self) -> WinogradForm:
        return WinogradForm(tile=self.expansion.tile, products=self.products)

    @cached_property
    def formats(self) -> UnitFormats:
        def chosen(unit: Unit) -> NumberFormat:
            if unit.kind is Kind.OUTSIDE:  # Only dynamic sizes bring such ops.
                return NumberFormat.FP32
            return self.products if unit.head in self.expansion.products else self.transforms

        return {unit: chosen(unit) for unit in self.expansion.units}

    @cached_property
    def cost(self) -> float:
        prices = self.expansion.prices
        kernels = sum(prices.unit(*each) for each in self.formats.items())
        return kernels + prices.conversions(self.formats, self.transforms)

    @cached_property
    def bytes(self) -> float:
        weights = sum(layer_bytes(unit.head, precision) for unit, precision in self.formats.items())
        return weights + _BYTES_OF_A_NODE * len(self.formats)


@dataclass(frozen=True)
class Kernels:
    """What the planner decides: each unit's format, and which layers take Winograd's form."""

    formats: UnitFormats
    tilings: Mapping[Unit, Tiling] = field(default_factory=dict)

    @cached_property
    def key(self) -> object:
        return (*self.formats.values(), *self.tilings.values())

    def of_weights(self, unit: Unit) -> NumberFormat:
        return self.tilings[unit].products if unit in self.tilings else self.formats[unit]


def calibrate_products(
    module: GraphModule, tilings: Iterable[Tiling], samples: Iterable[Tensors]
) -> None:
    """Finds the ranges that int8 products still lack, in one pass over the samples."""
    readers = defaultdict[Node, list[Expansion]](list)
    for tiling in tilings:
        if tiling.products is NumberFormat.INT8 and not (each := tiling.expansion).ranges:
            each.ranges = {
                it: Observed() for node in each.products for it in (first_input(node), node)
            }
            readers[first_input(each.unit.head)].append(each)

    def observe(each: Expansion, x: Tensor) -> None:
        run_watched(each.module, [(x,)], lambda it, value: each.ranges[it].add(value), each.ranges)

    def pass_on(source: Node, x: Tensor) -> None:
        for each in readers[source]:
            observe(each, x)

    run_watched(module, samples if readers else (), pass_on, readers)


def expanded(
    module: GraphModule, kernels: Kernels, ranges: Ranges
) -> tuple[GraphModule, UnitFormats, Ranges]:
    """Returns a graph in which the layers have their Winograd forms, with its plan and ranges."""
    if not kernels.tilings:
        return module, kernels.formats, ranges
    result = copy_module(module)
    graph, twins = result.graph, dict(zip(module.graph.nodes, result.graph.nodes, strict=True))
    plan, known = dict[Unit, NumberFormat](), dict(ranges)
    for unit, precision in kernels.formats.items():
        if tiling := kernels.tilings.get(unit):
            _splice(result, tiling.expansion, twins)
            known |= tiling.expansion.ranges
        plan |= tiling.formats if tiling else {unit: precision}
    erase_dead_nodes(graph)
    result.recompile()
    return (
        result,
        {Unit(it.kind, tuple(twins[node] for node in it.nodes)): plan[it] for it in plan},
        {twins[node]: seen for node, seen in known.items()},
    )


def _splice(module: GraphModule, expansion: Expansion, twins: dict[Node, Node]) -> None:
    """Puts an expansion in its unit's place, and adds its nodes to `twins`."""
    unit, graph = expansion.unit, module.graph
    for name, value in expansion.module.named_buffers(remove_duplicate=False):
        module.register_buffer(name, value)
    twins[expansion.input] = twins[first_input(unit.head)]
    with graph.inserting_before(twins[unit.head]):
        result = graph.graph_copy(expansion.module.graph, twins)
    assert isinstance(result, Node)
    twins[unit.output].replace_all_uses_with(result)
    twins[unit.output] = result
