"""DK142 Resampling at fixed positions

What: Bicubic, linear, trilinear or nearest-exact `interpolate` of a fixed size, or `grid_sample`
with a constant grid.
Why: ExecuTorch has no kernel for these kinds of resizing. It makes an `index` of each tap, 16 of
them for bicubic, which takes thousands of instructions a value. `grid_sample` works out the same
weights on every call.
Example:
    F.interpolate(image, scale_factor=2, mode="bicubic")
Remedy: `export` works out the weights once, and applies them an axis at a time, as matrix products
that skip most of the zeros, or by copying and blending whole rows.
"""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from deploykit.graph.builder import Builder
from deploykit.graph.nodes import (
    arguments,
    aten,
    constant,
    dynamic_axes,
    first_input,
    generic_shape,
    is_float_op,
    rank,
    shape,
)
from deploykit.rules.indexing.blends import Blend, along_axes
from deploykit.rules.indexing.picks import cost_outside
from deploykit.rules.rulebook.rule import WORTHWHILE, Context, Match

KERNELS = "GEMM"
# Each op has its name for users, and the number of neighbours that it reads along an axis.
_RESIZES = {
    aten.upsample_bicubic2d.vec: ("bicubic", 4),
    aten.upsample_linear1d.vec: ("linear", 2),
    aten.upsample_trilinear3d.vec: ("trilinear", 2),
    aten._upsample_nearest_exact2d.vec: ("nearest-exact", 1),
}
_GRID_REACH = (2, 1, 4)  # These are for the modes bilinear, nearest and bicubic.
_LONGEST = 1 << 20  # Along a longer axis, float32 no longer tells a probe's positions apart.


def match(node: Node, context: Context) -> Match | None:
    if not is_float_op(node, *_RESIZES, aten.grid_sampler_2d.default):
        return None
    x = first_input(node)
    if not {*dynamic_axes(node), *dynamic_axes(x)} <= {0} or max(shape(x)[2:]) > _LONGEST:
        return None
    if node.target is aten.grid_sampler_2d.default:
        return _sampling(node, context)
    mode, reach = _RESIZES[node.target]
    blends = {axis: _resizing(node, axis, reach) for axis in range(2, rank(node))}
    way = along_axes(context, shape(x), blends)
    return Match(f"{mode} resizing runs outside XNNPACK", lambda build: way.emit(build, x), 0.97)


def _resizing(node: Node, axis: int, reach: int) -> Blend:
    """Measures the op itself on a single line, so that its rounding and its borders carry over."""
    given, at, count = arguments(node), axis - 2, rank(node) - 2
    size, factors = shape(first_input(node))[axis], given["scale_factors"]

    def alone(value: float, others: float) -> list[Any]:
        return [value if each == at else others for each in range(count)]

    given["output_size"] = None if factors else alone(shape(node)[axis], 1)
    given["scale_factors"] = alone(factors[at], 1.0) if factors else None

    def resize(line: Tensor) -> Tensor:
        image = line.reshape(1, 1, *alone(size, 1))
        return node.target(**given | {"input": image})  # type: ignore[operator, no-any-return]

    return Blend.probed(resize, [size], reach)


def _sampling(node: Node, context: Context) -> Match | None:
    given, x = arguments(node), first_input(node)
    grid = constant(given["grid"])
    if grid is None or not grid.isfinite().all() or (grid != grid[:1]).any():
        return None
    sizes, reach = shape(x), _GRID_REACH[given["interpolation_mode"]]

    def sample(image: Tensor, grid: Tensor = grid[:1]) -> Tensor:
        return aten.grid_sampler_2d(image[None, None], grid, *node.args[2:])  # type: ignore[no-any-return]

    across, down = grid[:1, :1, :, :1], grid[:1, :, :1, 1:]
    if (grid[..., :1] == across).all() and (grid[..., 1:] == down).all():  # It crops or zooms.
        blends = {
            2: Blend.probed(lambda it: sample(it[:, None], F.pad(down, (1, 0))), sizes[2:3], reach),
            3: Blend.probed(lambda it: sample(it[None], F.pad(across, (0, 1))), sizes[3:], reach),
        }
        flat = list(generic_shape(x))
        way = along_axes(context, sizes, blends)
    else:
        flat = [*generic_shape(x)[:2], math.prod(sizes[2:])]
        way = Blend.probed(sample, sizes[2:], reach).along(context, [*sizes[:2], flat[2]], 2)
    # Only bilinear sampling with zero padding has a vectorized kernel, which can be the quicker.
    is_vectorized = given["interpolation_mode"] == given["padding_mode"] == 0
    if is_vectorized and way.cost > WORTHWHILE * cost_outside(context, node):
        return None

    def rewrite(build: Builder) -> Node:
        return build.reshape(way.emit(build, build.reshape(x, flat)), generic_shape(node))

    return Match("sampling on a constant grid runs outside XNNPACK", rewrite)
