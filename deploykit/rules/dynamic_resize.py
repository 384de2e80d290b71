"""DK133 Bilinear or bicubic resizing of a dynamic size

What: Bilinear or bicubic `interpolate` whose result has a dynamic size.
Why: XNNPACK resizes only bilinearly, and to a fixed size. The portable kernels work out the
neighbours and their weights anew for every value.
Example:
    F.interpolate(features, size=image.shape[2:], mode="bilinear")
Remedy: `export` resizes one axis at a time: it copies whole rows, and blends them in XNNPACK.
"""

from functools import reduce

import torch
from torch.fx import Node

from deploykit.graph.builder import Builder, Size
from deploykit.graph.nodes import arguments, aten, dynamic_axes, first_input, is_float_op, is_static
from deploykit.rules.rulebook.rule import Context, Match

_SHARPNESS = -0.75  # This is the parameter that PyTorch gives its cubic kernel.


def match(node: Node, context: Context) -> Match | None:
    if is_float_op(node, aten.upsample_bilinear2d.vec) and not is_static(node):
        mode, with_rows = "bilinear", _with_linear_rows
    elif is_float_op(node, aten.upsample_bicubic2d.vec) and _has_dynamic_planes(node):
        mode, with_rows = "bicubic", _with_cubic_rows
    else:
        return None
    given = arguments(node)
    factors = given["scale_factors"] or ()
    # With a fractional factor, the size of the result is a rounded product that no node holds.
    if any(factor % 1 for factor in factors):
        return None

    def rewrite(build: Builder) -> Node:
        x = first_input(node)
        before = build.sizes(x)[2:]
        height, width = given["output_size"] or (
            build.times(size, int(factor)) for size, factor in zip(before, factors, strict=True)
        )
        for old, new in ((before[1], width), (before[0], height)):
            # torch.export cannot order the strides of a turned view at every size, so it is a copy.
            turned = build(aten.permute_copy.default, x, [0, 1, 3, 2])
            x = with_rows(build.in_fp32, turned, old, new, given["align_corners"])
        return x

    return Match(f"{mode} resizing of a dynamic size runs outside XNNPACK", rewrite)


def _has_dynamic_planes(node: Node) -> bool:
    return any(axis > 0 for x in (node, first_input(node)) for axis in dynamic_axes(x))


def _with_linear_rows(
    build: Builder, x: Node, before: Size, after: Size, align_corners: bool
) -> Node:
    """Resizes the third axis."""
    position, last = _positions(build, before, after, align_corners)
    position = _within(build, position, last)
    lower = build(aten.floor.default, position)
    upper = build(aten.minimum.default, build.add(lower, 1), last)
    share = build.reshape(build.sub(position, lower), (1, 1, -1, 1))
    first, second = (_rows(build, x, at) for at in (lower, upper))
    return build.add(first, build.mul(build.sub(second, first), share))


def _with_cubic_rows(
    build: Builder, x: Node, before: Size, after: Size, align_corners: bool
) -> Node:
    position, last = _positions(build, before, after, align_corners)
    lower, terms, a = build(aten.floor.default, position), [], _SHARPNESS
    for tap in (-1, 0, 1, 2):
        at = build.add(lower, tap)
        distance = build(aten.abs.default, build.sub(position, at))
        highest, *others = (a + 2, -a - 3, 0, 1) if tap in (0, 1) else (a, -5 * a, 8 * a, -4 * a)
        weight = build.add(build.mul(distance, highest), others[0])
        for coefficient in others[1:]:
            weight = build.add(build.mul(weight, distance), coefficient)
        rows = _rows(build, x, _within(build, at, last))
        terms.append(build.mul(rows, build.reshape(weight, (1, 1, -1, 1))))
    return reduce(build.add, terms)


def _rows(build: Builder, x: Node, at: Node) -> Node:
    return build(
        aten.index_select.default, x, 2, build(aten._to_copy.default, at, dtype=torch.int64)
    )


def _within(build: Builder, position: Node, last: Node) -> Node:
    return build(aten.minimum.default, build(aten.relu.default, position), last)


def _positions(build: Builder, before: Size, after: Size, align_corners: bool) -> tuple[Node, Node]:
    """Returns where each new row lies among the old ones, and the index of the last old one."""
    old, new = (
        build(aten.full.default, [1], size, dtype=torch.float32) for size in (before, after)
    )
    index = build(aten.arange.start_step, 0, after, dtype=torch.float32)
    last = build.sub(old, 1)
    if align_corners:
        gaps = build(aten.clamp.default, build.sub(new, 1), 1)
        return build.mul(index, build(aten.div.Tensor, last, gaps)), last
    centre = build.mul(build.add(index, 0.5), build(aten.div.Tensor, old, new))
    return build.sub(centre, 0.5), last
