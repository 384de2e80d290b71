"""Walks a partitioned graph, and notes each kernel that will run."""

from collections.abc import Hashable

from executorch.backends.xnnpack._passes import ChannelsLastTaggedReshapePass as LayoutPass
from executorch.backends.xnnpack.utils.quant_utils import (
    is_dequant,
    is_dynamic_qdq,
    is_qparam,
    is_quant,
    is_tagged_as_implicit_q_dq,
)
from torch.fx import Node

from deploykit.backends.kernel_list import Kernel, Role, Value
from deploykit.backends.xnnpack.kernels.fallbacks import optimized_ops, portable_ops
from deploykit.backends.xnnpack.kernels.kernel_costs import KernelCosts, Work
from deploykit.backends.xnnpack.kernels.work import delegated_work, outside_work
from deploykit.backends.xnnpack.reading.as_written import Partitioning
from deploykit.backends.xnnpack.reading.survey import Survey, fused_and_costed, library_of
from deploykit.formats.number_format import NumberFormat
from deploykit.graph.decompositions.table import has_decomposition
from deploykit.graph.nodes import (
    Origin,
    arguments,
    elements,
    first_input,
    is_tensor,
    only_user,
    op_name,
    origin,
    rank,
    shape,
    tensor_inputs,
)
from deploykit.quantization.rounding.int4 import GROUP_SIZE

_BATCH_NORM = "native_batch_norm_legit_no_training"
_CLAMPED = ("convolution", "linear", "add", "sub", "mul")


def survey(partitioning: Partitioning, cpu: KernelCosts, precision: NumberFormat) -> Survey:
    surveyor = _Surveyor(partitioning, precision)
    for node in partitioning.graph.nodes:
        surveyor.visit(node)
    return Survey(
        kernels=fused_and_costed(surveyor.kernels, cpu),
        partitions=len(set(partitioning.partition_of.values())),
        cpu=cpu,
        quantized=precision.quantizes_weights,
    )


class _Surveyor:
    def __init__(self, partitioning: Partitioning, asked: NumberFormat) -> None:
        self._partition, self._reasons = partitioning.partition_of, partitioning.reasons
        self._asked = asked
        self.kernels: list[Kernel] = []
        signature = partitioning.signature
        written = signature.buffers_to_mutate.values()
        state = (name for name, buffer in signature.inputs_to_buffers.items() if buffer in written)
        self._inputs = {*signature.user_inputs, *state}
        self._weights: set[Node] = set()
        self._channels_last: set[Node] = set()
        self._transposed: set[tuple[Node, int | None]] = set()
        self._aliases: dict[Node, Hashable] = {}  # The values of nodes that are no kernels.

    def visit(self, node: Node) -> None:
        if node.op == "placeholder":
            if node.name not in self._inputs:
                self._weights.add(node)
            return
        if is_dequant(node) and first_input(node) in self._weights:
            self._weights.add(node)
            return
        self._follow_layout(node)
        if not self._has_kernel(node):
            if node.all_input_nodes:
                self._aliases[node] = self._aliases.get(first_input(node), first_input(node))
        elif is_dequant(node):
            work = Work("to_fp32", (elements(node), 0))
            self._add(Role.CONVERSION, node, work, NumberFormat.INT8)
        elif is_quant(node):
            work = Work("to_int8", (elements(node), 0))
            self._add(Role.CONVERSION, node, work, NumberFormat.FP32)
        elif node in self._partition:
            work = delegated_work(node, channels_last=node in self._channels_last)
            self._add(Role.OP, node, work, self._precision(node))
        else:
            self._add(Role.OP, node, outside_work(node), NumberFormat.FP32)

    def _has_kernel(self, node: Node) -> bool:
        """Returns False for a node that is free, or that becomes part of another's kernel."""
        if not hasattr(node.target, "_schema"):
            return False
        if is_quant(node) or is_dequant(node):
            part_of_kernel = is_tagged_as_implicit_q_dq(node) or is_dynamic_qdq(node)
            return not (part_of_kernel or first_input(node) in self._weights)
        if node not in self._partition:
            has_result = isinstance(node.meta.get("val"), tuple | list) or is_tensor(node)
            return has_result and op_name(node) != "view"
        source = first_input(node)
        folded = op_name(node) == _BATCH_NORM and op_name(source) == "convolution"
        after_norm = op_name(source) in (*_CLAMPED, "getitem") and source in self._partition
        fused = op_name(node) in ("relu", "hardtanh") and after_norm and only_user(source)
        is_constant = self._weights.issuperset(node.all_input_nodes)
        is_removed = op_name(node) in ("clone", "clone_dim_order")
        return not (folded or fused or is_qparam(node) or is_constant or is_removed)

    def _precision(self, node: Node) -> NumberFormat:
        source, asked = first_input(node), self._asked
        if is_dequant(source) and is_tagged_as_implicit_q_dq(source):
            if not is_dynamic_qdq(source):
                return NumberFormat.INT8
            in_groups = op_name(node) == "linear" and shape(source)[-1] % GROUP_SIZE == 0
            return asked if asked is NumberFormat.INT4 and in_groups else NumberFormat.INT8_DYNAMIC
        return asked if asked is NumberFormat.FP16 else NumberFormat.FP32

    def _follow_layout(self, node: Node) -> None:
        """Records the transposes that ExecuTorch's layout pass will add, using its lists of ops."""
        partition = self._partition.get(node)
        sources = [it for it in tensor_inputs(node) if it not in self._weights and rank(it) == 4]
        last = [source for source in sources if source in self._channels_last]
        arriving = [source for source in last if self._partition.get(source) == partition]
        for source in last:  # A partition hands its results over in channels-first.
            if source not in arriving:
                self._transpose(source, self._partition.get(source), source)
        if partition is None:
            return
        if node.target in LayoutPass.memory_sensitive_ops_nhwc:
            wanted = True
            if is_tensor(node) and rank(node) == 3:  # A 1-D convolution is transposed both ways.
                self._transpose(first_input(node), partition, node)
                self._transpose(node, None, node)
                return
        else:
            insists = node.target in LayoutPass.memory_sensitive_ops_nchw or op_name(node) == "view"
            is_norm = op_name(node) in (_BATCH_NORM, "getitem")
            held = arriving or (is_norm and first_input(node) in self._channels_last)
            all_4d = all(rank(source) == 4 for source in tensor_inputs(node))
            wanted = bool(held) and not insists and (is_norm or is_dynamic_qdq(node) or all_4d)
        for source in sources:
            if (source in arriving) != wanted:
                self._transpose(source, partition, node)
        if wanted:
            self._channels_last.add(node)

    def _transpose(self, tensor: Node, partition: int | None, cause: Node) -> None:
        moves_data = shape(tensor)[1] not in (1, elements(tensor) // shape(tensor)[0])
        if moves_data and (tensor, partition) not in self._transposed:
            self._transposed.add((tensor, partition))
            if is_quant(tensor) or is_dequant(tensor):
                precision = NumberFormat.INT8
            else:
                precision = self._precision(cause) if cause.args else NumberFormat.FP32
            work = Work("transpose", (elements(tensor), 0))
            self._add(Role.TRANSPOSE, tensor, work, precision.activations, cause)

    def _value(self, node: Node) -> Value:
        return Value(self._aliases.get(node, node), shape(node), node in self._weights)

    def _add(
        self, role: Role, node: Node, work: Work, precision: NumberFormat, cause: Node | None = None
    ) -> None:
        """A transpose has no node, so it is given the one that it reads, and its `cause`."""
        delegated = role is not Role.OP or node in self._partition
        op = op_name(node) if role is Role.OP else role.name.lower()
        usual = "slices only with step 1" if op == "slice" else "has no such op"
        reason = self._reasons.get(node) or f"XNNPACK {usual}"
        if has_decomposition(node.target):
            reason = "`export` writes it in ops that have one"
        has_window = op == "convolution" and not arguments(node)["transposed"]
        kernel = Kernel(
            op=op,
            library="XNNPACK" if delegated else _library(node),
            delegated=delegated,
            inputs=() if cause else tuple(map(self._value, tensor_inputs(node))),
            output=Value(None if cause else node, shape(node)),
            precision=precision,
            work=work,
            role=role,
            origin=_nearest_origin(cause or node),
            window=shape(arguments(node)["weight"])[2:] if has_window else (),
            reason="" if delegated else reason,
        )
        self.kernels.append(kernel)


def _library(node: Node) -> str:
    operator = node.target._schema.name  # type: ignore[union-attr]
    return library_of(operator, shape(node), optimized_ops(), portable_ops())


def _nearest_origin(node: Node) -> Origin | None:
    """A conversion has no origin of its own, and is put down to the float op that it serves."""
    for _ in range(4):
        if not (is_quant(node) or is_dequant(node)) and (found := origin(node)):
            return found
        ahead = [user for user in node.users if user.op == "call_function"]
        upstream = is_quant(node) and first_input(node).op != "placeholder"
        following = ahead if ahead and not upstream else node.all_input_nodes
        if not following:
            break
        node = following[0]
    return origin(node)
