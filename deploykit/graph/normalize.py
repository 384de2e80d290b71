"""Brings a captured graph into the one form that rules and backends expect.

Nothing here is a choice about speed, so it also runs under --no-rewrite.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from deploykit.graph.branches import inline_branches
from deploykit.graph.builder import Builder, erase, replace, tidied
from deploykit.graph.complex_pairs import split_complex
from deploykit.graph.decompositions.table import decompose
from deploykit.graph.linear_maps import LinearMap, per_channel
from deploykit.graph.nodes import (
    SMALL_INTEGERS,
    STATE,
    arguments,
    aten,
    constant,
    dequantizes,
    dynamic_axes,
    elements,
    first_input,
    is_float,
    is_float_op,
    is_op,
    is_static,
    is_tensor,
    only_user,
    op_name,
    rank,
    shape,
)
from deploykit.graph.norms import has_constant_parameters
from deploykit.graph.running import evaluate

# A constant is precomputed unless that would store this many more values than it replaces.
_FOLDED_GROWTH_LIMIT = 1 << 20
_ARITHMETIC = {"add": aten.add, "sub": aten.sub, "mul": aten.mul, "div": aten.div}
_BATCH_NORM = aten._native_batch_norm_legit_no_training.default
_POOLS = (aten.max_pool2d.default, aten.avg_pool2d.default, aten.adaptive_avg_pool2d.default)
_RESHAPES = ("view", "unsafe_view", "reshape", "squeeze", "unsqueeze")
# Each of these only copies its input, if it changes neither the shape nor the dtype.
_COPIES = ("clone", "alias", "detach", "to", "expand", "slice", "repeat", *_RESHAPES)


def normalize(module: GraphModule) -> GraphModule:
    inline_branches(module)
    for node in list(module.graph.nodes):
        if op_name(node).startswith(("assert", "sym_constrain")) and not _bounds_a_size(node):
            erase(node)
    simplify(module.graph)
    if split_complex(module):
        simplify(module.graph)
    return tidied(module)


def _bounds_a_size(node: Node) -> bool:
    """A size that is read from a tensor has no other bounds, and memory is planned by them."""
    sizes = (size for test in node.all_input_nodes for size in test.all_input_nodes)
    return op_name(node) == "assert_scalar" and any(
        op_name(size) in ("item", "local_scalar_dense") for size in sizes
    )


def simplify(graph: Graph) -> None:
    """Replaces each node by its normal form."""
    for node in list(graph.nodes):
        _simplify(node)


def _simplify(node: Node) -> None:
    if node._erased or node.op not in ("call_function", "get_attr"):
        return
    for step in _STEPS if is_tensor(node) else ():
        if (replacement := step(node)) is not None:
            replace(node, replacement)
            _simplify(replacement)
            return
    for added in decompose(node):
        _simplify(added)


def _fold_constant(node: Node) -> Node | None:
    if node.op == "get_attr":
        value = constant(node)
        is_ours = str(node.target).startswith("constant")
        return None if value is None or is_ours else Builder(node).constant(value)
    if dequantizes(node):  # A quantized weight keeps its integers.
        return None
    values = {source: constant(source) for source in node.all_input_nodes}
    only_shape = op_name(node) in ("full_like", "zeros_like", "ones_like")
    if only_shape and is_static(node) and elements(node) <= _FOLDED_GROWTH_LIMIT:
        values = {
            source: torch.empty(shape(source), dtype=source.meta["val"].dtype) for source in values
        }
    if any(value is None for value in values.values()) or node.is_impure() or not is_static(node):
        return None
    if elements(node) > sum(map(elements, values)) + _FOLDED_GROWTH_LIMIT:
        return None
    return Builder(node).constant(evaluate(node, values))


def _fold_constant_result(node: Node) -> Node | None:
    """Folds one of a call's several results, as that of the norm which standardizes weights."""
    if not is_op(node, operator.getitem) or not is_static(node):
        return None
    call = first_input(node)
    values = {source: constant(source) for source in call.all_input_nodes}
    if not values or any(value is None for value in values.values()) or call.is_impure():
        return None
    if elements(node) > sum(map(elements, values)) + _FOLDED_GROWTH_LIMIT:
        return None
    return Builder(node).constant(evaluate(node, {call: evaluate(call, values)}))


def _drop_copy(node: Node) -> Node | None:
    """Removes a plain copy, along with its memory format: the backend chooses layouts itself."""
    if not node.args or not is_tensor(source := node.args[0]):
        return None
    name = op_name(node)
    if name == "copy" and node.target is not aten.copy_.default and is_tensor(node.args[1]):
        source, name = node.args[1], "clone"
    if name == "where" and (mask := constant(source)) is not None and mask.all():
        source, name = arguments(node)["self"], "clone"  # An assignment to a batch of one gives it.
    if is_op(node, aten.upsample_bilinear2d.vec) and not arguments(node)["scale_factors"]:
        name = "clone"
    before, after = source.meta["val"], node.meta["val"]
    if before.dtype != after.dtype or str(before.shape) != str(after.shape):
        return None
    keeps_values = name in _COPIES
    if node.target is aten.permute.default:
        keeps_values = list(arguments(node)["dims"]) == list(range(rank(node)))
    # State is overwritten at the end, so what outlives that needs the copy.
    return source if keeps_values and not source.meta.get(STATE) else None


def _one_reshape(node: Node) -> Node | None:
    """view, squeeze and unsqueeze become reshape, with -1 on a single dynamic axis."""
    name = op_name(node)
    expands = name == "expand" and is_tensor(node.args[0]) and is_static(node)
    if not (name in _RESHAPES or (expands and elements(node) == elements(first_input(node)))):
        return None
    source = first_input(node)
    while is_op(source, aten.reshape.default):
        source = first_input(source)
    dynamic = dynamic_axes(node)
    if len(dynamic) > 1 or 0 in shape(node):
        is_view = name in ("view", "unsafe_view")
        return Builder(node)(aten.reshape.default, *node.args) if is_view else None
    sizes = [-1 if axis in dynamic else size for axis, size in enumerate(shape(node))]
    if node.target is aten.reshape.default and node.args == (source, sizes):
        return None
    return Builder(node).reshape(source, sizes)


def _plain_indices(node: Node) -> Node | None:
    """Makes axes non-negative and clips bounds, since the delegate does neither."""

    def build(*args: Any) -> Node | None:
        operation: Any = node.target
        return None if args == node.args else Builder(node)(operation, *args)

    if is_op(node, aten.permute.default):
        return build(node.args[0], [axis % rank(node) for axis in arguments(node)["dims"]])
    if is_op(node, aten.cat.default):
        given = arguments(node)
        parts: list[Node] = list(filter(elements, given["tensors"])) or given["tensors"]
        if len(parts) == 1 and parts[0].meta["val"].dtype == node.meta["val"].dtype:
            return parts[0]
        return build(list(parts), given["dim"] % rank(node))
    if is_op(node, aten.slice.Tensor):
        given = arguments(node)
        source, axis = given["self"], given["dim"] % rank(node)
        if len(node.all_input_nodes) == 1 and axis not in dynamic_axes(source):
            bounds = slice(given["start"], given["end"], given["step"]).indices(shape(source)[axis])
            return build(source, axis, *bounds)
    return None


def _tensor_operands(node: Node) -> Node | None:
    """Gives arithmetic two tensor operands. A constant goes last, and gets the result's rank."""
    name = op_name(node)
    if name not in _ARITHMETIC or not is_float(node) or arguments(node).get("rounding_mode"):
        return None
    left: Any = node.args[0]
    right: Any = node.args[1]
    alpha = arguments(node).get("alpha", 1)
    build = Builder(node)
    if is_tensor(left) and left.meta["val"].dtype in SMALL_INTEGERS and constant(right) is not None:
        return build.again(node, {left: build(aten._to_copy.default, left, dtype=torch.float32)})
    usable = all(is_float(side) or constant(side) is not None for side in (left, right))
    if not (usable and isinstance(alpha, int | float)):
        return None
    if alpha != 1:
        scaled = right * alpha if isinstance(right, int | float) else build.mul(right, alpha)
        return build(_ARITHMETIC[name].Tensor, left, scaled)
    if name in ("add", "mul") and constant(left) is not None and constant(right) is None:
        left, right = right, left

    def operand(given: Any) -> Any:
        value = constant(given)
        if value is None or (is_float(given) and value.dim() == rank(node)):
            return given
        return build.like(node, value)

    operands = (operand(left), operand(right))
    if node.target is _ARITHMETIC[name].Tensor and all(map(operator.is_, operands, node.args)):
        return None
    return build(_ARITHMETIC[name].Tensor, *operands)


def _fold_batch_norm(node: Node) -> Node | None:
    if not (is_float_op(node, operator.getitem) and node.args[1] == 0):
        return None
    norm = first_input(node)
    if not (is_op(norm, _BATCH_NORM) and has_constant_parameters(norm)):
        return None
    given = arguments(norm)
    weight, bias, mean, variance = (
        constant(given[name]) for name in ("weight", "bias", "running_mean", "running_var")
    )
    assert mean is not None
    assert variance is not None
    scale = torch.rsqrt(variance + given["eps"]) * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    source, build = given["input"], Builder(node)
    layer = LinearMap.of(source)
    if layer and layer.channel_axis == 1 and only_user(source):
        return layer.then_affine(scale, shift).emit(Builder(source))
    scaled = build.mul(source, per_channel(scale, rank(node), 1))
    return build.add(scaled, per_channel(shift, rank(node), 1))


def _squared_root(node: Node) -> Node | None:
    """A power spectrum is written as `abs() ** 2`, and the root of a sum of squares cancels."""
    if not (is_float_op(node, aten.pow.Tensor_Scalar) and node.args[1] == 2):
        return None
    root = first_input(node)
    if not (is_op(root, aten.sqrt.default) and is_op(first_input(root), aten.add.Tensor)):
        return None
    terms = first_input(root).args
    are_squares = all(is_op(term, aten.pow.Tensor_Scalar) and term.args[1] == 2 for term in terms)
    return first_input(root) if are_squares else None


def _plain_linear(node: Node) -> Node | None:
    if is_op(node, aten.linear.default) and len(node.args) == 3 and node.args[2] is None:
        return Builder(node)(aten.linear.default, *node.args[:2])
    return None


def _pooling_without_indices(node: Node) -> Node | None:
    if not (is_op(node, operator.getitem) and node.args[1] == 0):
        return None
    pool = first_input(node)
    if is_op(pool, aten.max_pool2d_with_indices.default) and only_user(pool):
        return Builder(node)(aten.max_pool2d.default, *pool.args, **pool.kwargs)
    return None


def _batched_pooling(node: Node) -> Node | None:
    """The delegate pools only a tensor that has a batch axis."""
    if not (is_op(node, *_POOLS) and rank(node) == 3):
        return None
    build, x = Builder(node), first_input(node)
    pooled = build.again(node, {x: build(aten.unsqueeze.default, x, 0)})
    return build(aten.squeeze.dims, pooled, [0])


_STEPS = (
    _fold_constant,
    _fold_constant_result,
    _drop_copy,
    _one_reshape,
    _plain_indices,
    _tensor_operands,
    _fold_batch_norm,
    _squared_root,
    _plain_linear,
    _pooling_without_indices,
    _batched_pooling,
)
