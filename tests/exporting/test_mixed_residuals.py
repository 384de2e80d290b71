"""A plan that mixes formats within one residual block."""

import torch
from torch import nn

from deploykit.backends.runtime import HostRuntime
from deploykit.backends.xnnpack.description import BACKEND
from deploykit.backends.xnnpack.kernels.units import find_units
from deploykit.backends.xnnpack.lowering.lower import lower_methods
from deploykit.backends.xnnpack.lowering.quantize import apply_plan
from deploykit.formats.number_format import NumberFormat
from deploykit.frontend.capture import capture, functional_graph
from deploykit.frontend.loading import model_of
from deploykit.graph.nodes import label
from deploykit.graph.normalize import normalize
from deploykit.quantization.calibration import calibrate
from deploykit.support.accuracy import sqnr_db
from tests.support.models import Function


def test_an_fp16_sum_reads_an_int8_tensor_from_before_a_cast(tmp_path):
    """The casts around the fp32 layer put the sum into a later partition than its first term."""
    layers = [nn.Conv2d(8, 8, 1) for _ in range(6)]
    block = nn.Sequential(*layers[1:5])
    module = Function(lambda x: layers[5]((y := layers[0](x)) + block(y)), *layers).eval()
    example = (torch.randn(1, 8, 6, 6),)
    graph = normalize(functional_graph(capture(model_of("model", module, example))))
    units = find_units(graph.graph)
    formats = ("int8", "int8", "fp16", "fp32", "int8", "fp16", "fp16")
    plan = dict(zip(units, map(NumberFormat, formats), strict=True))
    assert label(units[5].head) == "add in forward"
    quantized = apply_plan(graph, plan, calibrate(graph, [example]))
    program = lower_methods({"forward": (quantized, example, None)}, {}, None, shares_state=False)
    (file := tmp_path / "model.pte").write_bytes(program.content)
    with HostRuntime(BACKEND) as runtime, torch.no_grad():
        runtime.load(file)
        assert sqnr_db(module(*example).numpy(), runtime.run(example)[0]) > 25
