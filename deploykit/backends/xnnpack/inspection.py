"""Reads the kernels of a .pte for `check`. It needs neither the model, torch nor ExecuTorch."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from deploykit.backends.kernel_list import Kernel
from deploykit.backends.xnnpack.kernels.kernel_costs import KernelCosts
from deploykit.backends.xnnpack.program import XNNPACK, OpenProgram, open_program, spec_of
from deploykit.backends.xnnpack.reading.flatbuffer import Table
from deploykit.backends.xnnpack.reading.program_kernels import delegate_name, kernels_by_step
from deploykit.backends.xnnpack.reading.survey import Survey, fused_and_costed
from deploykit.formats.config.target import Target
from deploykit.formats.findings import MethodSummary
from deploykit.formats.program import StepOrigin
from deploykit.graph.origin import Origin
from deploykit.support.tensors import TensorSpec


def read_kernels(
    path: Path, target: Target, origins: Mapping[str, Sequence[StepOrigin]]
) -> dict[str, Survey]:
    cpu = KernelCosts.of(target)
    with open_program(path) as program:
        plans = program.root.execution_plan
        return {it.name: _survey(program, it, cpu, origins.get(it.name, ())) for it in plans}


def _survey(
    program: OpenProgram, plan: Table, cpu: KernelCosts, origins: Sequence[StepOrigin]
) -> Survey:
    known = {origin.step: origin.ops for origin in origins}
    kernels, steps = list[Kernel](), []
    for step, found in kernels_by_step(program, plan):
        ops = tuple(_places(f"{plan.name}.{step}", found, known.get(step, ())))
        steps.append(StepOrigin(step=step, ops=ops))
        for kernel, (op, place) in zip(found, ops, strict=True):
            kernels.append(replace(kernel, origin=Origin(step, place, "", op, None, None)))
    values = plan.values
    summary = MethodSummary(
        name=plan.name,
        inputs=tuple(_specs([values[index] for index in plan.inputs], "input")),
        outputs=tuple(_specs([values[index] for index in plan.outputs], "output")),
        partitions=dict(Counter(map(delegate_name, plan.delegates))),
    )
    outer = zip((*summary.inputs, *summary.outputs), (*plan.inputs, *plan.outputs), strict=True)
    # A plain bool, such as the result of a metadata method, is no tensor and does not count.
    tensors = [spec for spec, index in outer if values[index].val_type == "Tensor"]
    return Survey(
        kernels=fused_and_costed(kernels, cpu),
        partitions=sum(delegate.id == XNNPACK for delegate in plan.delegates),
        summary=summary,
        steps=tuple(steps),
        cpu=cpu,
        quantized=any(it.delegated and it.number_format.quantizes_weights for it in kernels),
        bool_tensors=[spec.name for spec in tensors if spec.dtype == "bool"],
    )


def _specs(values: Sequence[Table], role: str) -> Iterator[TensorSpec]:
    for number, value in enumerate(values):
        if value.val_type == "Tensor":
            yield spec_of(value.val, f"{role}{number}")
        else:
            yield TensorSpec(name=f"{role}{number}", dtype=value.val_type.lower(), shape=())


def _places(
    step: str, kernels: Sequence[Kernel], known: Sequence[tuple[str, str]]
) -> Iterator[tuple[str, str]]:
    """Yields each kernel's op and place: its instruction, and in a partition its op and number.

    Where an artifact's origins list as many ops of a kind as there are kernels, it is the module.
    """
    counts, earlier = Counter(kernel.op for kernel in kernels), Counter[str]()
    for kernel in kernels:
        modules, number = [module for op, module in known if op == kernel.op], earlier[kernel.op]
        earlier[kernel.op] += 1
        module = modules[number] if len(modules) == counts[kernel.op] else ""
        yield kernel.op, module or (f"{step}.{kernel.op}{number}" if kernel.delegated else step)
