"""The kernel that each op of a model gets when it is quantized as written."""

from dataclasses import dataclass

from torch.fx import GraphModule, Node

from deploykit.backends.kernel_list import Kernel, KernelList, Value
from deploykit.backends.qnnpack.kernels import MOVES, Costs
from deploykit.backends.qnnpack.qconfigs import ModelQConfigs
from deploykit.backends.qnnpack.quantize import default_qconfig, precision_of
from deploykit.backends.xnnpack.kernels.kernel_costs import Work
from deploykit.formats.number_format import NumberFormat
from deploykit.graph.linear_maps import LinearMap
from deploykit.graph.nodes import elements, is_float, op_name, origin, shape, variable_inputs


@dataclass(frozen=True, eq=False, kw_only=True)
class Step(Kernel):
    node: Node
    conversions: float  # The cost of converting its inputs from or to int8, which `cost` excludes.
    is_layer: bool

    @property
    def name(self) -> str:
        return f"{self.library} {self.work.kernel.replace('_', ' ')}"


@dataclass(frozen=True, kw_only=True)
class Survey(KernelList):
    kernels: list[Step]
    costs: Costs

    @property
    def cost(self) -> float:
        return sum(step.cost + step.conversions for step in self.kernels)


def survey(
    module: GraphModule, qconfigs: ModelQConfigs, asked: NumberFormat, costs: Costs
) -> Survey:
    steps, int8 = [], set[Node]()
    for node in module.graph.nodes:
        if node.op != "call_function" or not is_float(node):
            continue
        inputs = variable_inputs(node)
        precision = _precision(node, qconfigs, asked, int8.issuperset(inputs), costs)
        if precision is NumberFormat.INT8:
            int8.add(node)
        conversions = sum(
            costs.rate("conversion", int8=source in int8) * elements(source)
            for source in inputs
            if (source in int8) != (node in int8)
        )
        step = Step(
            op=op_name(node),
            library="quantized" if precision.quantizes_weights else "float",
            delegated=False,
            inputs=tuple(Value(source, shape(source)) for source in inputs),
            output=Value(node, shape(node)),
            precision=precision,
            work=Work(costs.kernel_of(node) or op_name(node), (elements(node), 0)),
            cost=costs.cost(node, int8=precision.quantizes_weights),
            origin=origin(node),
            node=node,
            conversions=conversions,
            is_layer=LinearMap.of(node) is not None,
        )
        steps.append(step)
    return Survey(kernels=steps, costs=costs)


def _precision(
    node: Node, qconfigs: ModelQConfigs, asked: NumberFormat, after_int8: bool, costs: Costs
) -> NumberFormat:
    if not asked.quantizes_weights:
        return asked
    if layer := LinearMap.of(node):
        return precision_of(qconfigs.qconfig(node, default_qconfig(layer, asked)))
    # A norm is quantized wherever it stands; other ops take the format of their input.
    if op_name(node).endswith("_norm") and asked is NumberFormat.INT8:
        in_int8 = qconfigs.qconfig(node, True)
    else:
        in_int8 = after_int8 and (op_name(node) in MOVES or costs.kernel_of(node))
    return NumberFormat.INT8 if in_int8 else NumberFormat.FP32
