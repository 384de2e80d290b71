"""DK118 Reflect or replicate padding

What: Padding that copies the border, as in `padding_mode="reflect"`.
Why: XNNPACK pads only with a constant. The portable kernel ends a partition, and needs the tensor
in float and channels-first.
Example:
    nn.Conv2d(16, 16, 3, padding=1, padding_mode="reflect")
Remedy: `export` joins slices of the border to the tensor.
Ops: reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d
"""

from torch.fx import Node

from deploykit.graph.builder import Builder
from deploykit.graph.nodes import first_input, is_float, is_static, op_name, shape
from deploykit.graph.relayout import pad_margins
from deploykit.rules.rulebook.rule import Context, Match

KERNELS = "Slice|Copy"
_PADS = ("reflection_pad1d", "reflection_pad2d", "replication_pad1d", "replication_pad2d")
_WIDEST = 8  # Each row of the border is a slice of its own.


def match(node: Node, context: Context) -> Match | None:
    if op_name(node) not in _PADS or not (is_float(node) and is_static(node)):
        return None
    margins, reflects = pad_margins(node), op_name(node).startswith("reflection")
    if not all(0 <= width <= _WIDEST for pair in margins.values() for width in pair):
        return None

    def rewrite(build: Builder) -> Node:
        x = first_input(node)
        for axis, (before, after) in margins.items():
            last = shape(x)[axis] - 1
            inward = 1 if reflects else 0  # Replicating repeats the border row itself.
            leading = [distance * inward for distance in range(before, 0, -1)]
            trailing = [last - distance * inward for distance in range(1, after + 1)]
            rows = [build.slice(x, axis, index, index + 1) for index in leading + trailing]
            x = build.cat([*rows[:before], x, *rows[before:]], axis)
        return x

    return Match(f"{'reflect' if reflects else 'replicate'} padding runs outside XNNPACK", rewrite)
