"""Describes a node by its kernel and by the sizes that the kernel's cost depends on."""

import math

from torch.fx import Node
from torch.fx.node import map_arg

from deploykit.backends.kernel_list import Value
from deploykit.backends.xnnpack.kernels import outside
from deploykit.backends.xnnpack.kernels.kernel_costs import (
    KERNEL_OF,
    Work,
    convolution_work,
    product_work,
)
from deploykit.backends.xnnpack.kernels.support import MEANS, pair
from deploykit.graph.nodes import (
    arguments,
    constant,
    elements,
    first_input,
    is_tensor,
    op_name,
    shape,
    tensor_inputs,
)

_PRODUCTS = ("convolution", "linear", "bmm", "mm", "addmm")
_FREE_OUTSIDE = ("view", "reshape", "getitem", "sym_size")


def delegated_work(node: Node, *, channels_last: bool) -> Work:
    name, count = op_name(node), elements(node)
    if name in _PRODUCTS:
        return _matrix_work(node)
    if name in ("max_pool2d", "avg_pool2d"):
        taps = math.prod(pair(arguments(node)["kernel_size"]))
        return Work(name, (count * taps, count // shape(node)[1]))
    if name in MEANS:
        source = first_input(node)
        return Work("mean", (elements(source), elements(source) // shape(source)[1]))
    if name == "softmax":
        return Work(name, (count, count // shape(node)[-1]))
    if name == "constant_pad_nd":
        return Work("pad", (count, count // shape(node)[1 if channels_last else -1]))
    if name == "permute":
        order = arguments(node)["dims"]
        if order[-1] in (-1, len(order) - 1) and not channels_last:  # It moves whole rows.
            return Work("copy", (count, count // shape(node)[-1]))
        return Work("transpose", (count, 0))
    kernel = KERNEL_OF.get(name, "copy")
    by_row = kernel in ("copy", "add", "mul") and name not in ("view", "reshape")
    return Work(kernel, (count, _rows(node, channels_last) if by_row else 0))


def outside_work(node: Node) -> Work:
    name, result = op_name(node), node.meta.get("val")
    if name in _FREE_OUTSIDE or not (is_tensor(node) or isinstance(result, tuple | list)):
        return Work("copy", (0, 0))
    if name == "convolution":
        return Work("portable_convolution", _matrix_work(node, dense=True).sizes)
    inputs: list[Value] = []
    map_arg(node.args, lambda it: inputs.append(_value(it)) if is_tensor(it) else None)
    return outside.outside_work(name, inputs, _value(node), _last_named_axis(node))


def _value(node: Node) -> Value:
    return Value(node, shape(node), constant(node) is not None)


def _last_named_axis(node: Node) -> int | None:
    given = arguments(node) if hasattr(node.target, "_schema") else {}
    if "indices" in given and isinstance(given["indices"], list | tuple):
        return len(given["indices"]) - 1
    axes = given.get("dim")
    return (axes[-1] if axes else None) if isinstance(axes, list | tuple) else axes


def _matrix_work(node: Node, *, dense: bool = False) -> Work:
    name, result = op_name(node), shape(node)
    if name != "convolution":
        left = node.all_input_nodes[-2] if name == "addmm" else first_input(node)
        batches = result[0] if name == "bmm" else 1
        rows = elements(node) // result[-1] // batches
        work = product_work(rows, shape(left)[-1], result[-1], batches)
        return Work("bmm", work.sizes) if name == "bmm" else work
    given = arguments(node)
    weight, groups, pixels = shape(given["weight"]), given["groups"], elements(node) // result[1]
    taps = math.prod(weight[2:])
    if given["transposed"]:  # Runs as one small convolution for each phase of the stride.
        taps = max(1, round(taps / math.prod(given["stride"])))
        return Work("igemm", (pixels, weight[0] // groups, weight[1], taps, groups))
    if dense:
        return Work("igemm", (pixels, weight[1], weight[0] // groups, taps, groups))
    pointwise = taps == 1 and not any(given["padding"]) and max(given["stride"]) == 1
    return convolution_work(weight, groups, pixels, pointwise=pointwise)


def _rows(node: Node, channels_last: bool) -> int:
    """Counts the kernel's calls: one for each run of memory that broadcasts in the same way."""
    result = shape(node)
    order = (0, 2, 3, 1) if channels_last else range(len(result))
    operands = map(shape, tensor_inputs(node))
    shapes = [(1,) * (len(result) - len(sizes)) + sizes for sizes in operands]
    run, pattern = 1, None
    for axis in reversed([axis for axis in order if result[axis] > 1]):
        matches = [sizes[axis] == result[axis] for sizes in shapes if len(sizes) == len(result)]
        if pattern not in (None, matches):
            break
        run, pattern = run * result[axis], matches
    return elements(node) // run
