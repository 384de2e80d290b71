"""Models in half precision, and models that are already quantized."""

import numpy as np
import pytest
import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import (
    XNNPACKQuantizer,
    get_symmetric_quantization_config,
)
from torch import nn
from torchao import quantization as ao
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e
from torchao.utils import unwrap_tensor_subclass

import deploykit
from deploykit.backends.xnnpack.implementation import Xnnpack
from deploykit.exporting.exporter import Exporter
from deploykit.formats.config.source import ModelSource
from deploykit.formats.recipe import Recipe
from deploykit.frontend.capture import capture
from deploykit.frontend.loading import load_model, model_of
from deploykit.graph.quantized import QuantizedWeight
from deploykit.support.accuracy import sqnr_db
from tests.support.user_models import USER_MODELS, exported, unseen_sqnr_db


def export(module, sample, folder, **settings):
    """Returns the manifest, and the SQNR against the module as it was given on new inputs."""
    options = deploykit.ExportOptions(**settings)
    model = model_of("net", module, (sample(),), calibration=lambda: [sample() for _ in range(8)])
    with Exporter(model, deploykit.load_target("arm64-dotprod"), options) as exporter:
        artifact = exporter.export(Recipe.of(options), folder / "artifact")
    with deploykit.open_artifact(artifact) as run, torch.no_grad():
        calls = [(module(x).float().numpy(), run(x)[0]) for x in (sample() for _ in range(16))]
    return artifact.manifest, sqnr_db(*map(np.stack, zip(*calls, strict=True)))


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)).eval()


def rows():
    return torch.randn(2, 8, 64)


def image():
    return torch.randn(1, 3, 16, 16)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU())
        self.depthwise = nn.Conv2d(16, 16, 3, padding=1, groups=16)
        self.head = nn.Sequential(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(1024, 64))

    def forward(self, x):
        x = self.stem(x)
        return self.head(x + self.depthwise(x))


def prepared(module, sample, prepare=prepare_pt2e, **config):
    quantizer = XNNPACKQuantizer().set_global(get_symmetric_quantization_config(**config))
    module = prepare(torch.export.export(module, (sample(),)).module(), quantizer)
    for _ in range(4):
        module(sample())
    return module


@pytest.mark.parametrize(
    ("name", "precision", "floor_db"),
    [
        ("bfloat16_checkpoint_tagger", "int8", 21),
        ("pt2e_converted_mlp", "int8", 45),
        ("torchao_int4_mlp", "int4", 35),
        ("eager_dynamic_quantized_head", "int8-dynamic", 30),
    ],
)
def test_a_checkpoint_runs_on_quantized_kernels(name, precision, floor_db):
    manifest = exported(name).manifest
    shares = manifest.layer_precisions.items()
    assert sum(share for used, share in shares if used.startswith(precision)) > 0.9
    assert not [op for op in manifest.operators if "mm" in op or "quantize" in op]
    assert not manifest.warnings
    assert unseen_sqnr_db(name) >= floor_db


def test_4_bit_weights_take_4_bits():
    assert exported("torchao_int4_mlp").program.stat().st_size < 0.65 * 2 * 256 * 512


@pytest.mark.parametrize(("dtype", "stored"), [("float16", "float16"), ("bfloat16", "float32")])
def test_half_inputs_and_casts_in_the_code_do_not_prevent_int8(dtype, stored, tmp_path):
    half = getattr(torch, dtype)

    class Casting(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.gain = mlp().to(half), torch.full((64,), 2, dtype=half)

        def forward(self, x):
            return self.body((x.float() + 1).to(half) * self.gain).float().half().to(dtype=half)

    manifest, reached = export(Casting().eval(), lambda: rows().to(half), tmp_path)
    assert all(name.startswith("int8") for name in manifest.layer_precisions)
    assert manifest.inputs[0].dtype == manifest.outputs[0].dtype == stored
    assert reached > 21


def test_a_model_that_computes_something_else_in_float32_is_warned_of():
    class ByDtype(nn.Linear):
        def forward(self, x):
            return super().forward(x) * torch.finfo(x.dtype).eps

    example = (rows().bfloat16(),)
    (warning,) = model_of("net", ByDtype(64, 8).bfloat16(), example).widening_warnings
    assert "another output" in warning
    assert not model_of("net", mlp().bfloat16(), example).widening_warnings


def test_a_trained_convolutional_model_keeps_its_scales(tmp_path):
    torch.manual_seed(0)
    module = prepared(Residual(), image, prepare_qat_pt2e, is_per_channel=True, is_qat=True)
    converted = model_of("net", module, (image(),)).module.model
    manifest, reached = export(converted, image, tmp_path)
    assert (manifest.layer_precisions, manifest.partitions) == ({"int8": 1.0}, 1)
    assert reached > 45


def test_a_model_made_of_static_dynamic_and_float_parts(tmp_path):
    per_tensor = convert_pt2e(prepared(mlp(), rows))
    dynamic = convert_pt2e(prepared(mlp(), rows, is_dynamic=True, is_per_channel=True))
    manifest, reached = export(nn.Sequential(per_tensor, dynamic, mlp()), rows, tmp_path)
    assert (manifest.layer_precisions, manifest.operators) == (
        dict.fromkeys(("int8", "int8-dynamic", "fp32"), 0.3333),
        (),
    )
    assert reached > 33


def test_each_torchao_layer_gets_its_own_kernel_or_a_reason(tmp_path):
    torch.manual_seed(0)
    configs = [
        ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),  # For the embedding.
        ao.Int8WeightOnlyConfig(),
        ao.Int8DynamicActivationInt8WeightConfig(),
        ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerAxis(0)),
        ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(16)),
    ]
    module = nn.Sequential(nn.Embedding(50, 64), *(nn.Linear(64, 64) for _ in range(4)))
    module = module.bfloat16().eval()
    for layer, config in zip(module, configs, strict=True):
        ao.quantize_(layer, config, lambda *_: True)
    unwrap_tensor_subclass(module)
    manifest, reached = export(
        module, lambda: torch.randint(50, (1, 8)), tmp_path, precision="int8"
    )
    assert manifest.layer_precisions == {"int8-dynamic": 0.5, "int4": 0.25, "fp32": 0.25}
    assert [(region.module, "32" in region.reason) for region in manifest.float_regions] == [
        ("4", True)
    ]
    assert manifest.precision == "int8-dynamic"
    assert "already quantized" in manifest.warnings[0]
    assert reached > 30


def test_a_saved_program_keeps_torchaos_integers_or_is_refused(tmp_path):
    def load(config):
        ao.quantize_(module := mlp(), config)
        torch.export.save(torch.export.export(module, (rows(),)), tmp_path / "net.pt2")
        return module, load_model(ModelSource.parse(tmp_path / "net.pt2"), {})

    module, model = load(ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)))
    graph = Xnnpack(capture(model), deploykit.load_target("arm64-dotprod")).graph.graph
    weights = list(filter(None, map(QuantizedWeight.of, graph.nodes)))
    for weight, layer in zip(weights, module[::2], strict=True):
        assert torch.equal(weight.integers, layer.weight.qdata)
        assert torch.equal(weight.scales, layer.weight.scale)
    with pytest.raises(deploykit.BadInputError, match="already quantized by torchao"):
        load(ao.Int8WeightOnlyConfig())


def test_only_the_layer_whose_input_has_outliers_leaves_its_kernel(tmp_path):
    module = mlp()
    with torch.no_grad():
        module[0].bias[0], module[2].weight[:, 0] = 500, 0
    ao.quantize_(module, ao.Int8WeightOnlyConfig())
    manifest, reached = export(module, rows, tmp_path)
    assert manifest.layer_precisions == {"int8-dynamic": 0.5, "fp32": 0.5}
    assert [region.module for region in manifest.float_regions] == ["2"]
    assert reached > 25


def test_check_does_not_quantize_a_second_time():
    report = deploykit.check(USER_MODELS / "pt2e_converted_mlp.py")
    layers = [kernel.precision for kernel in report.kernels if kernel.op == "linear"]
    assert (layers, report.partitions) == (["int8", "int8"], 1)
    assert [kernel.op for kernel in report.kernels].count("conversion") == 2


def test_an_eager_model_that_cannot_be_converted_is_refused():
    module = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.GRUCell(8, 8)))
    with pytest.raises(deploykit.BadInputError, match=r"already quantized.* 0 is") as refusal:
        model_of("net", module, (torch.randn(1, 8),))
    assert "float model" in refusal.value.remedy


def test_a_backend_that_cannot_keep_the_scales_refuses(tmp_path):
    options = deploykit.ExportOptions(backend="qnnpack")
    with pytest.raises(deploykit.BadInputError, match="already quantized"):
        deploykit.export(USER_MODELS / "torchao_int4_mlp.py", tmp_path / "out", options=options)


def test_a_module_without_forward_is_refused_with_its_methods():
    with pytest.raises(deploykit.BadInputError, match=r"no forward.*methods are encode, decode\."):
        exported("encode_and_decode_methods")
