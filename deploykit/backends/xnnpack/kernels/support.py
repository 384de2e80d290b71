"""Which nodes of a normalized graph XNNPACK takes, and which of them it holds channels-last.

This predicts ExecuTorch's partitioner without the cost of lowering; tests compare the two.
"""

from collections.abc import Callable

from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
from torch.fx import Graph, Node

from deploykit.graph.counted.sizes import may_be_empty
from deploykit.graph.nodes import (
    STAYS_CHANNELS_LAST,
    arguments,
    dynamic_axes,
    first_input,
    is_float,
    is_static,
    op_name,
    rank,
    shape,
    variable_inputs,
)
from deploykit.graph.norms import has_constant_parameters

MAX_RANK = 6
MOVES = ("reshape", "permute", "slice", "cat", "max_pool2d", "constant_pad_nd")
ARITHMETIC = ("add", "sub", "mul", "div", "maximum", "minimum")
MEANS = ("mean", "adaptive_avg_pool2d")
CLAMPS = ("relu", "hardtanh", "clamp")
UNARY = (
    *CLAMPS, "abs", "neg", "ceil", "floor", "pow", "sqrt", "rsqrt", "exp", "log", "sin", "cos",
    "sigmoid", "tanh", "gelu", "hardswish", "leaky_relu",
)  # fmt: skip
_CHANNELS_LAST = (
    "convolution", "upsample_bilinear2d", "mean", "adaptive_avg_pool2d", "max_pool2d", "avg_pool2d",
    "prelu",
)  # fmt: skip
_CHANNELS_FIRST = ("reshape", "linear")

_ALIASES = {"reshape": "view", "adaptive_avg_pool2d": "mean"}
_PARTITIONED = {
    config.target_name.partition(".")[0].strip("_").removesuffix("_copy")
    for config in ALL_PARTITIONER_CONFIGS
} - {"max", "mm", "addmm", "clone", "to_dim_order", "native_batch_norm_legit_no_training"}


def is_delegated(node: Node) -> bool:
    if node.op != "call_function" or not is_float(node) or 0 in shape(node):
        return False
    name = op_name(node)
    if _ALIASES.get(name, name) not in _PARTITIONED:
        return False
    operands = (node, *node.all_input_nodes)
    if not all(is_float(tensor) and rank(tensor) <= MAX_RANK for tensor in operands):
        return False
    return not any(map(may_be_empty, operands)) and _CONSTRAINTS.get(name, lambda _: True)(node)


def stays_channels_last(node: Node) -> bool:
    return bool(node.meta.get("custom", {}).get(STAYS_CHANNELS_LAST))


def requires_channels_last(node: Node) -> bool | None:
    """Returns False for an op that requires channels-first, and None for one that takes both."""
    if op_name(node) in _CHANNELS_LAST or stays_channels_last(node):
        return True
    return False if op_name(node) in _CHANNELS_FIRST else None


def is_channels_last(node: Node, known: dict[Node, bool] | None = None) -> bool:
    """Whether the delegate holds this node's result as NHWC. `known` caches earlier answers."""
    known = {} if known is None else known
    pending = [node]
    while pending:
        current = pending[-1]
        if current in known:
            pending.pop()
        elif not is_delegated(current) or rank(current) != 4:
            known[current] = False
        elif (required := requires_channels_last(current)) is not None:
            known[current] = required
        elif any(rank(source) != 4 for source in current.all_input_nodes):
            known[current] = False
        elif any(known.get(source) for source in current.all_input_nodes):
            known[current] = True
        elif unseen := [source for source in variable_inputs(current) if source not in known]:
            pending.append(unseen[-1])
        else:
            known[current] = False
    return known[node]


def channels_last_nodes(graph: Graph) -> set[Node]:
    known: dict[Node, bool] = {}
    return {node for node in graph.nodes if is_channels_last(node, known)}


def is_mean_of_squares(node: Node) -> bool:
    if op_name(node) not in MEANS:
        return False
    source = first_input(node)
    is_own_product = op_name(source) == "mul" and len(source.all_input_nodes) == 1
    return op_name(source) == "pow" or is_own_product


def stage_numbers(graph: Graph) -> dict[Node, int]:
    """Numbers each node with its partition, or with the next one if it is not delegated."""
    stages: dict[Node, int] = {}
    inside = {node for node in graph.nodes if is_delegated(node)}
    for node in graph.nodes:
        entries = (
            stages[source] + (source in inside and node not in inside)
            for source in node.all_input_nodes
        )
        stages[node] = max(entries, default=0)
    return stages


def _has_constant_weights(node: Node) -> bool:
    return len(node.all_input_nodes) > 1 and has_constant_parameters(node)


def _is_global_mean(node: Node) -> bool:
    given = arguments(node)
    axes = sorted(axis % 4 for axis in given.get("dim") or ())
    return rank(node) == 4 == rank(first_input(node)) and axes == [2, 3]


def _is_plain_average(node: Node) -> bool:
    given = arguments(node)
    pads_with_zeros = given["count_include_pad"] and any(given["padding"])
    unusual = given["ceil_mode"] or pads_with_zeros or given["divisor_override"]
    return rank(node) == 4 and not unusual


def _is_dense_max_pool(node: Node) -> bool:
    given = arguments(node)
    kernel, stride = pair(given["kernel_size"]), pair(given["stride"] or given["kernel_size"])
    dense = all(step <= size for step, size in zip(stride, kernel, strict=True))
    pads_dynamically = given["ceil_mode"] and not is_static(node)
    return rank(node) == 4 and dense and kernel != (1, 1) and not pads_dynamically


def pair(values: list[int]) -> tuple[int, int]:
    return values[0], values[-1]


_CONSTRAINTS: dict[str, Callable[[Node], bool]] = {
    "convolution": lambda node: _has_constant_weights(node) and rank(node) <= 4,
    "linear": _has_constant_weights,
    "prelu": lambda node: _has_constant_weights(node) and rank(node) == 4,
    "mean": _is_global_mean,
    "adaptive_avg_pool2d": lambda node: rank(node) == 4 and shape(node)[2:] == (1, 1),
    "avg_pool2d": _is_plain_average,
    "max_pool2d": _is_dense_max_pool,
    "softmax": lambda node: arguments(node)["dim"] % max(rank(node), 1) == rank(node) - 1,
    "pow": lambda node: type(node.args[1]) is int and node.args[1] == 2,
    "div": lambda node: not arguments(node).get("rounding_mode"),
    "clamp": lambda node: len(node.all_input_nodes) == 1,
    "cat": lambda node: len(node.all_input_nodes) > 1,
    "slice": lambda node: is_static(first_input(node)) and arguments(node)["step"] == 1,
    "reshape": lambda node: len(dynamic_axes(node)) <= 1,
    "constant_pad_nd": lambda node: min(arguments(node)["pad"]) >= 0,
    "upsample_bilinear2d": is_static,
}
