"""The table of decompositions, and how one takes an op's place in a graph.

A decomposition is plain PyTorch code that takes the op's arguments, in the order of its schema.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.fx.node import map_arg

from deploykit.graph.builder import Builder, erase_if_unused
from deploykit.graph.decompositions import arithmetic, bags, ordering, pooling
from deploykit.graph.nodes import arguments, aten, constant, first_input, is_op, is_tensor, rank

Decomposition = Callable[..., Any]
_WHOLE = "deploykit_whole"  # This meta key marks a call that is not to be decomposed.
# Most of torch's other decompositions end in its `prims` ops, which have no kernels either.
_FROM_TORCH = (aten.dist.default, aten.ldexp.Tensor)
# These are ordinary layers, so the search chooses their number format. All others stay in fp32,
# since they compare values or count with them.
_LAYERS: dict[Any, Decomposition] = {
    aten.adaptive_max_pool2d.default: pooling.adaptive_max_pool,
    aten.adaptive_max_pool3d.default: pooling.adaptive_max_pool,
    aten.addbmm.default: arithmetic.addbmm,
    aten.prelu.default: arithmetic.prelu,
    aten.rrelu_with_noise_functional.default: arithmetic.rrelu,
    aten._trilinear.default: arithmetic.trilinear,
}
_DECOMPOSITIONS: dict[Any, Decomposition] = {
    **_LAYERS,
    **{op: decomposition_table[op] for op in _FROM_TORCH},
    **dict.fromkeys(bags.OPS, bags.embedding_bag),
    aten.angle.default: arithmetic.angle,
    aten.bucketize.Tensor: lambda x, edges, *rest: ordering.searchsorted(edges, x, *rest),
    aten.copysign.Scalar: lambda x, sign: arithmetic.copysign(x, torch.full_like(x, sign)),
    aten.copysign.Tensor: arithmetic.copysign,
    aten.cummax.default: partial(ordering.running_extreme, torch.maximum),
    aten.cummin.default: partial(ordering.running_extreme, torch.minimum),
    aten.cumprod.default: ordering.cumprod,
    aten.erfc.default: arithmetic.erfc,
    aten.exp2.default: lambda x: torch.pow(2.0, x),
    aten.fmax.default: partial(arithmetic.ignoring_nan, torch.maximum),
    aten.fmin.default: partial(arithmetic.ignoring_nan, torch.minimum),
    aten.hypot.default: lambda x, y: (x * x + y * y).sqrt(),
    aten.kthvalue.default: ordering.kthvalue,
    aten.logcumsumexp.default: partial(ordering.scan, torch.logaddexp),
    aten.max_pool3d_with_indices.default: pooling.max_pool3d_with_indices,
    aten.median.default: lambda x: ordering.median(x.flatten(), 0, keepdim=False)[0],
    aten.median.dim: ordering.median,
    aten.mode.default: ordering.mode,
    aten.nanmedian.default: lambda x: ordering.nanmedian(x.flatten(), 0, keepdim=False)[0],
    aten.nanmedian.dim: ordering.nanmedian,
    aten.round.decimals: arithmetic.round_to_decimals,
    aten.scatter_reduce.two: bags.scatter_reduce,
    aten.searchsorted.Tensor: ordering.searchsorted,
    aten.signbit.default: arithmetic.signbit,
    aten.sort.default: lambda x, *rest: ordering.sort(x, *rest, stable=False),
    aten.sort.stable: lambda x, stable, *rest: ordering.sort(x, *rest, stable=stable),
    aten.__lshift__.Scalar: lambda x, bits: x * 2**bits,
    aten.__rshift__.Scalar: lambda x, bits: x // 2**bits,
}


def keep_whole(graph: Graph) -> None:
    """Exempts a graph's calls from decomposition, for a backend that has PyTorch's own kernels."""
    for node in graph.nodes:
        node.meta[_WHOLE] = True


def has_decomposition(op: Any) -> bool:
    """An op of ExecuTorch's edge dialect counts as the ATen op that it wraps."""
    return op in _DECOMPOSITIONS or getattr(op, "_op", None) in _DECOMPOSITIONS


def decompose(node: Node) -> list[Node]:
    """Replaces a call by its decomposition, if it has one, and returns the new nodes."""
    function = _decomposition_of(node)
    if function is None or (traced := _traced(function, node)) is None:
        return []
    build = Builder(node, fp32_only=node.target not in _LAYERS)
    copies = dict(zip(traced.find_nodes(op="placeholder"), node.all_input_nodes, strict=True))
    added = [step for step in traced.nodes if step.op == "call_function"]
    for step in added:
        args, kwargs = map_arg((step.args, step.kwargs), copies.__getitem__)
        copies[step] = build(step.target, *args, **kwargs)
    results: Any = map_arg(traced.output_node().args[0], copies.__getitem__)
    pairs = (
        [(node, results)]
        if is_tensor(node)
        else [(user, results[user.args[1]]) for user in node.users]
    )
    for old, new in pairs:
        old.replace_all_uses_with(new)
    for unused in (*(old for old, _ in pairs), *map(copies.__getitem__, added)):
        erase_if_unused(unused)
    return [copies[step] for step in added]


def _decomposition_of(node: Node) -> Decomposition | None:
    if node.target not in _DECOMPOSITIONS or node.meta.get(_WHOLE):
        return None
    values = [source.meta["val"] for source in filter(is_tensor, node.all_input_nodes)]
    # Complex numbers are split first, and a size that depends on values must be bounded first.
    if any(value.is_complex() for value in values) or has_free_unbacked_symbols(values):
        return None
    if is_op(node, aten.prelu.default):  # XNNPACK has this one form.
        is_native = rank(node) == 4 and constant(node.args[1]) is not None
        return None if is_native else _prelu(node)
    if node.target in bags.OPS and bags.has_equal_lengths(node):
        return bags.bags_of_equal_length
    return _DECOMPOSITIONS[node.target]


def _prelu(node: Node) -> Decomposition:
    slopes = constant(node.args[1])
    if slopes is None or slopes.numel() > 1:
        return arithmetic.prelu
    slope = slopes.item()
    return lambda x, _: torch.nn.functional.leaky_relu(x, slope)


def _traced(function: Decomposition, node: Node) -> Graph | None:
    """Returns None if the decomposition does not cover these arguments."""
    sources = node.all_input_nodes

    def call(*values: Any) -> Any:
        given = dict(zip(sources, values, strict=True))
        return function(*map_arg(list(arguments(node).values()), given.__getitem__))

    try:
        with first_input(node).meta["val"].fake_mode, enable_python_dispatcher():
            traced = make_fx(call, _to_core_aten())(*(source.meta["val"] for source in sources))
    except NotImplementedError:
        return None
    graph: Graph = traced.graph
    graph.eliminate_dead_code()
    return graph


@cache
def _to_core_aten() -> dict[Any, Decomposition]:
    return core_aten_decompositions()
