"""ExecuTorch's XNNPACK partitioner, with partitions that are formed in linear time."""

from collections import defaultdict
from collections.abc import Collection
from graphlib import TopologicalSorter
from typing import Any

from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
from executorch.backends.xnnpack.partition.config.generic_node_configs import (
    GenericNodePartitionerConfig,
)
from executorch.backends.xnnpack.partition.config.xnnpack_config import ConfigPrecisionType
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.passes.infra.partitioner import Partition

from deploykit.backends.xnnpack.kernels.support import MAX_RANK
from deploykit.backends.xnnpack.lowering.casts import is_cast
from deploykit.graph.branches import Path, branch_paths, selections_by_cond
from deploykit.graph.nodes import STATE_PREFIX, is_tensor, op_name, rank

INT8 = "deploykit_int8"  # This key of a node's custom meta marks it as an int8 kernel.
Group = tuple[Node, ...]
_ONLY_4D = ("avg_pool2d", "max_pool2d", "prelu")


def runs_in_int8(node: Node) -> bool:
    return bool(node.meta.get("custom", {}).get(INT8))


def _as_planned(config: Any) -> Any:
    """Makes a partitioner configuration use int8 exactly where the plan says so.

    The stock configurations take any op between int8 tensors for an int8 one, even if its scales do
    not allow that, and never ask for XNNPACK's int8 padding.
    """

    class Planned(config):  # type: ignore[misc]
        def supported_precision_types(self) -> list[Any]:
            return [ConfigPrecisionType.FP32, ConfigPrecisionType.STATIC_QUANT]

        def get_node_and_deps(self, node: Node, ep: ExportedProgram) -> Any:
            return super().get_node_and_deps(node, ep) if runs_in_int8(node) else [node]

    return Planned if issubclass(config, GenericNodePartitionerConfig) else config


class StagedPartitioner(XnnpackPartitioner):  # type: ignore[misc]
    """Partitions by stage. The stock partitioner tries to merge all pairs of ops, in cubic time."""

    def __init__(self, undelegated: Collection[str] = ()) -> None:
        configs = [each for each in ALL_PARTITIONER_CONFIGS if each.target_name not in undelegated]
        super().__init__([_as_planned(config) for config in configs])

    def partition(self, exported_program: ExportedProgram) -> Any:
        """State that a method only reads must stay an input, and not become a delegate's weight."""
        result = super().partition(exported_program)
        buffers = exported_program.graph_signature.inputs_to_buffers
        for node in exported_program.graph.find_nodes(op="placeholder"):
            if buffers.get(node.name, "").startswith(STATE_PREFIX):
                node.meta.pop("delegation_tag", None)
        return result

    def generate_partitions(self, ep: ExportedProgram) -> list[Partition]:
        casts = [[node] for node in ep.graph.nodes if is_cast(node)]
        matched = [*self.get_matched_nodes_from_configs(ep), *casts]
        groups = [tuple(group) for group in matched if all(map(_fits, group))]
        paths = branch_paths(ep.graph)
        stages: dict[tuple[int, Path], list[Node]] = defaultdict(list)
        for group, stage in stages_of(ep, groups).items():
            # A branch of torch.cond has partitions of its own, so that it can be skipped.
            stages[stage, paths[max(group)]] += group
        # Outside the delegate a view is free; inside, it is a copy.
        useful = [nodes for nodes in stages.values() if set(map(op_name, nodes)) != {"view"}]
        return [Partition(id=index, nodes=nodes) for index, nodes in enumerate(useful)]


def _fits(node: Node) -> bool:
    """Returns False for a node that the stock configurations accept and the delegate fails on."""
    tensors = filter(is_tensor, (node, *node.all_input_nodes))
    if any(rank(tensor) > MAX_RANK for tensor in tensors):
        return False
    return op_name(node) != "max" and (op_name(node) not in _ONLY_4D or rank(node) == 4)


def stages_of(program: ExportedProgram, delegated: list[Group]) -> dict[Group, int]:
    """Gives each group its earliest stage. A new stage begins where data leaves the delegate."""
    inside = set(delegated)
    group_of: dict[Node, Group] = {node: (node,) for node in program.graph.nodes}
    group_of |= {node: group for group in delegated for node in group}
    for selections in selections_by_cond(program.graph):  # They will be one call again.
        group_of |= dict.fromkeys(selections, selections)
    sources: dict[Group, set[Group]] = {}
    for group in dict.fromkeys(group_of.values()):
        inputs = (source for node in group for source in node.all_input_nodes)
        sources[group] = {group_of[node] for node in inputs if node.op != "placeholder"} - {group}
    stage: dict[Group, int] = {}
    for group in TopologicalSorter(sources).static_order():
        entries = (
            stage[source] + (source in inside and group not in inside) for source in sources[group]
        )
        stage[group] = max(entries, default=0)
    return {group: stage[group] for group in delegated}
