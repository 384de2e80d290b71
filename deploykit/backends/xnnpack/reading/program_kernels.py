"""Lists the kernels that a method of a .pte runs, inside the delegate and outside it."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from networkx.utils import UnionFind

from deploykit.backends.kernel_list import Kernel, Role, Value
from deploykit.backends.xnnpack.kernels.kernel_costs import (
    KERNEL_OF,
    Work,
    convolution_work,
    product_work,
)
from deploykit.backends.xnnpack.kernels.outside import outside_work
from deploykit.backends.xnnpack.program import OpenProgram, dtype_of, tensors_of
from deploykit.backends.xnnpack.reading.flatbuffer import OPTIMIZED_OPS, PORTABLE_OPS, Table
from deploykit.backends.xnnpack.reading.survey import library_of
from deploykit.formats.number_format import NumberFormat

_NO_VALUE = 2**32 - 1
INPUT_FIELD = re.compile(r"input\d?_id|filter_id")
# XNNPACK's nodes get the names that their ops have in an artifact's origins.
_OPS = {
    "Conv2d": "convolution", "DepthwiseConv2d": "convolution", "ConvTranspose2d": "convolution",
    "FullyConnected": "linear", "BatchMatrixMultiply": "bmm", "Multiply": "mul", "Subtract": "sub",
    "StaticTranspose": "transpose", "StaticReshape": "view", "StaticSlice": "slice",
    "StaticConstantPad": "constant_pad_nd", "StaticResizeBilinear2D": "upsample_bilinear2d",
    "AvgPooling2d": "avg_pool2d", "MaxPooling2d": "max_pool2d", "GlobalAvgPooling2d": "mean",
    "Concatenate2": "cat", "Concatenate3": "cat", "Concatenate4": "cat", "Concatenate5": "cat",
    "SquareRoot": "sqrt", "ReciprocalSquareRoot": "rsqrt", "Square": "pow", "Negate": "neg",
    "Ceiling": "ceil", "LeakyReLU": "leaky_relu",
}  # fmt: skip
_OTHER_KERNELS = {"transpose": "transpose", "constant_pad_nd": "pad", "softmax": "softmax"}
_TYPES = {
    "fp16": "fp16", "bf16": "bf16", "qint8": "int8", "quint8": "int8", "qcint8": "int8",
    "qdint8": "int8-dynamic", "qpint8": "int8-dynamic", "qcint4": "int4", "qbint4": "int4",
}  # fmt: skip
_LAYOUT_CHANGES = ((0, 2, 3, 1), (0, 3, 1, 2))  # To channels-last, and back.
_CHANNELS_LAST = ("convolution", "upsample_bilinear2d", "avg_pool2d", "max_pool2d", "mean", "prelu")
# Views and arithmetic on sizes cost nothing.
_BUILT_IN = ("executorch_prim::", "aten::sym_", "aten::_local_scalar_dense")


def delegate_name(delegate: Table) -> str:
    return str(delegate.id).removesuffix("Backend").replace("Xnnpack", "XNNPACK")


def kernels_by_step(program: OpenProgram, plan: Table) -> Iterator[tuple[int, list[Kernel]]]:
    """Yields the number and the kernels of each instruction. A whole partition is one of those."""
    values, operators, delegates = plan.values, plan.operators, plan.delegates
    instructions = (instruction for chain in plan.chains for instruction in chain.instructions)
    for step, instruction in enumerate(instructions):
        call = instruction.instr_args
        if instruction.instr_args_type == "KernelCall":
            if not (name := operators[call.op_index].name).startswith(_BUILT_IN):
                yield step, [_outside(name, call.args, values)]
        elif instruction.instr_args_type == "DelegateCall":
            delegate = delegates[call.delegate_index]
            if graph := program.delegated_graph(delegate):
                yield step, _inside(graph, _values_of(graph, step, call.args))
            else:
                yield step, [_unread("partition", delegate_name(delegate))]


def _unread(op: str, library: str) -> Kernel:
    """Stands for the partition of another delegate, or for a node that the schema lacks."""
    nothing, work = Value(None, ()), Work("copy", (0, 0))
    return Kernel(
        op=op, library=library, delegated=True, inputs=(), output=nothing, precision="", work=work
    )


def _values_of(graph: Table, step: int, arguments: list[int]) -> dict[int, Value]:
    """A partition's inputs and outputs get the keys that they have outside it."""
    values = {}
    for tensor in tensors_of(graph):
        outer = arguments[tensor.external_id : tensor.external_id + 1] if tensor.flags else []
        values[tensor.id_out] = Value(
            outer[0] if outer else (step, tensor.id_out),
            tuple(tensor.dims),
            tensor.constant_buffer_idx > 0,
            _TYPES.get(tensor.datatype.removeprefix("xnn_datatype_"), "fp32"),
        )
    return values


def _inside(graph: Table, values: dict[int, Value]) -> list[Kernel]:
    kernels, orders = [], {}
    for entry in graph.xnodes:
        kind, node = entry.xnode_union_type.removeprefix("XNN"), entry.xnode_union
        op = _OPS.get(kind, kind.lower())
        if node is None:
            kernels.append(_unread(op, "XNNPACK"))
            continue
        # A concatenation has five fields for inputs, however many it uses.
        count = int(kind[-1]) if op == "cat" else None
        ids = [getattr(node, field) for field in node if INPUT_FIELD.fullmatch(field)][:count]
        inputs = tuple(values[number] for number in ids if number != _NO_VALUE)
        output = values[node.output_id]
        has_4_bits = any(value.precision == NumberFormat.INT4 for value in inputs)
        kernel = Kernel(
            op=op,
            library="XNNPACK",
            delegated=True,
            inputs=inputs,
            output=output,
            precision=NumberFormat.INT4 if has_4_bits else inputs[0].precision,
            work=_delegated_work(kind, op, node, inputs, output),
            role=Role.CONVERSION if op == "convert" else Role.OP,
            window=_window(node, inputs[1], output) if kind.endswith("Conv2d") else (),
        )
        kernels.append(kernel)
        if op == "transpose" and tuple(node.perm) in _LAYOUT_CHANGES:
            orders[kernel] = tuple(node.perm)
    changes = set(_layout_changes(kernels, orders))
    return [
        replace(kernel, role=Role.TRANSPOSE) if kernel in changes else kernel
        for kernel in kernels
        if kernel.output.precision != NumberFormat.INT8_DYNAMIC  # Its layer's cost includes it.
    ]


def _window(node: Table, weight: Value, output: Value) -> tuple[int, ...]:
    """A 1-D convolution is stored with a width of 1."""
    window = (node.kernel_height, node.kernel_width)
    if window != weight.shape[1:3]:
        raise ValueError("the weights do not fit the convolution")
    return window[:1] if window[1] == output.shape[2] == 1 else window


def _layout_changes(
    kernels: list[Kernel], orders: dict[Kernel, tuple[int, ...]]
) -> Iterator[Kernel]:
    """Yields those of the transposes in `orders` that lead to or from channels-last ops."""
    layouts = UnionFind()
    for kernel in kernels:
        if kernel.op in _CHANNELS_LAST:
            layouts.union("channels-last", kernel.inputs[0].key, kernel.output.key)
        elif kernel not in orders and kernel.op not in ("view", "linear"):
            layouts.union(kernel.output.key, *(value.key for value in kernel.inputs))
    for kernel, order in orders.items():
        ends = (kernel.inputs[0].key, kernel.output.key)
        first, last = ends if order == _LAYOUT_CHANGES[0] else ends[::-1]
        if layouts[first] == layouts["channels-last"]:  # The model's own, which keeps the layout.
            layouts.union(first, last)
        elif layouts[last] == layouts["channels-last"] and kernel.work.kernel == "transpose":
            yield kernel


def _delegated_work(
    kind: str, op: str, node: Table, inputs: tuple[Value, ...], output: Value
) -> Work:
    count, source = output.elements, inputs[0]
    rows = count // (output.shape[-1] if output.shape else 1)
    if op == "convolution":
        window = (node.kernel_height, node.kernel_width)
        strides = node.subsampling_height * node.subsampling_width
        groups, depth = node.groups, node.group_input_channels
        if kind == "ConvTranspose2d":  # Runs as one small convolution for each phase of the stride.
            taps = max(1, round(math.prod(window) / strides))
            return Work("igemm", (rows, depth, output.shape[-1] // groups, taps, groups))
        pointwise = math.prod(window) == strides == 1
        return convolution_work(
            (output.shape[-1], depth, *window), groups, rows, pointwise=pointwise
        )
    if op == "linear":
        return product_work(rows, source.shape[-1], output.shape[-1])
    if op == "bmm":
        batches = math.prod(output.shape[:-2])
        return Work("bmm", (output.shape[-2], source.shape[-1], output.shape[-1], 1, batches))
    if op in ("max_pool2d", "avg_pool2d"):
        return Work(op, (count * node.pooling_height * node.pooling_width, rows))
    if op == "mean":
        return Work(op, (source.elements, source.elements // source.shape[-1]))
    if op == "convert":
        return Work(f"to_{output.precision.partition('-')[0]}", (count, 0))
    if op == "transpose":
        moved = [axis for axis in node.perm if source.shape[axis] > 1]
        if moved == sorted(moved):
            return Work("copy", (count, 0))
        return Work("copy", (count, rows)) if moved[-1] == max(moved) else Work(op, (count, 0))
    kernel = _OTHER_KERNELS.get(op) or KERNEL_OF.get(op, "copy")
    by_row = kernel in ("pad", "softmax") or any(1 < each.elements < count for each in inputs)
    return Work(kernel, (count, rows if by_row else 0))


def _outside(name: str, arguments: list[int], values: list[Any]) -> Kernel:
    # The last argument is what the kernel returns, and its outputs also come just before that.
    results = _tensor_indices(arguments[-1:], values)
    given = [index for index in _tensor_indices(arguments[:-1], values) if index not in results]
    inputs = [_value(index, values[index].val) for index in given]
    output = _value(results[0], values[results[0]].val) if results else Value(None, ())
    bare = name.rpartition("::")[2]
    op = bare.strip("_").removesuffix("_copy") if bare != "_to_copy" else "to"
    return Kernel(
        op=op,
        library=library_of(name, output.shape, OPTIMIZED_OPS, PORTABLE_OPS),
        delegated=False,
        inputs=tuple(inputs),
        output=output,
        precision=output.precision,
        work=outside_work(op, inputs, output, _last_named_axis(op, arguments, values)),
    )


def _tensor_indices(arguments: list[int], values: list[Any]) -> list[int]:
    listed = (
        index
        for argument in arguments
        for index in (
            values[argument].val.items if "TensorList" in values[argument].val_type else [argument]
        )
    )
    return [index for index in listed if index >= 0 and values[index].val_type == "Tensor"]


def _value(index: int, tensor: Table) -> Value:
    precision = dtype_of(tensor).replace("bfloat", "bf").replace("float", "fp")
    return Value(index, tuple(tensor.sizes), tensor.data_buffer_idx > 0, precision)


def _last_named_axis(op: str, arguments: list[int], values: list[Any]) -> int | None:
    """A program has no names for arguments, but `dim` comes second, or third after `k` or `src`."""
    at = 2 if op in ("topk", "slice_scatter", "select_scatter") else 1
    given = values[arguments[at]] if at < len(arguments) else None
    if given is not None and given.val_type == "OptionalTensorList":
        return len(given.val.items) - 1
    if given is not None and given.val_type == "IntList" and given.val.items:
        given = values[given.val.items[-1]]
    return given.val.int_val if given is not None and given.val_type == "Int" else None
