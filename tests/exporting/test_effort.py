import pytest
import torch
from torch import nn
from torch.export import Dim

from deploykit import BadInputError, ExportOptions, Recipe, load_target
from deploykit.backends.xnnpack.implementation import Xnnpack
from deploykit.backends.xnnpack.kernels.cost import Cpu
from deploykit.formats.number_format import AllowedFormats
from deploykit.formats.recipe import as_tuned
from deploykit.frontend.capture import capture
from deploykit.frontend.loading import model_of
from deploykit.graph.linear_maps import LinearMap
from deploykit.quantization.importance import IMPORTANCE, importance, note_importance
from deploykit.quantization.int8 import weight_scales
from deploykit.quantization.moments import Moments
from deploykit.quantization.passes import Passes
from deploykit.quantization.rounding.gptq import round_with_feedback
from deploykit.quantization.rounding.int8 import compensated_layers
from deploykit.quantization.transforms.bases import Equalized, rebased
from deploykit.quantization.transforms.cross_layer import balance
from deploykit.quantization.transforms.head_bases import rebase_heads
from deploykit.quantization.transforms.smoothing import best_offers, centre_norms, find_offers
from deploykit.rules.rulebook.rewrite import rewrite
from deploykit.rules.rulebook.rule import rules_of
from deploykit.support.accuracy import sqnr_db
from tests.support.models import export_module, like

WIDTH, HEADS = 64, 4


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rewritten(module, example, **extras):
    backend = Xnnpack(capture(model_of("net", module.eval(), example, **extras)), load_target())
    context = backend.rule_context(AllowedFormats())
    return rewrite(
        backend.graph, rules_of(Recipe(without_rules=("layer-norm",)), "xnnpack"), context
    )[0]


def agreement_db(module, graph, inputs):
    with torch.no_grad():
        return sqnr_db(module(*inputs).numpy(), graph(*inputs)[0].numpy())


def smooth_images(count, channels, size=12):
    coarse = torch.randn(count, channels, 3, 3) + 1
    fine = nn.functional.interpolate(coarse, size, mode="bilinear")
    return [(image[None],) for image in fine + 0.02 * torch.randn_like(fine)]


class Residual(nn.Module):
    """Its channels differ a hundredfold in size, and all matter alike."""

    def __init__(self):
        super().__init__()
        self.first, self.inner = nn.Conv2d(8, 16, 3, padding=1), nn.Conv2d(16, 16, 3, padding=1)
        self.last, sizes = nn.Conv2d(16, 8, 1), torch.logspace(-2, 0, 16)
        for layer in (self.first, self.inner):
            layer.weight.data *= sizes.view(-1, 1, 1, 1)
            layer.bias.data *= sizes
        for layer in (self.inner, self.last):
            layer.weight.data /= sizes.view(1, -1, 1, 1)

    def forward(self, x):
        x = self.first(x).relu()
        return self.last(nn.functional.max_pool2d((x + self.inner(x)).relu(), 2))


class Block(nn.Module):
    def __init__(self, masked=False):
        super().__init__()
        self.norm, self.masked = nn.LayerNorm(WIDTH), masked
        self.query, self.key, self.value, self.out, self.last = (
            nn.Linear(WIDTH, WIDTH) for _ in range(5)
        )
        self.norm.bias.data[::16] = 20

    def forward(self, x):
        normed = self.norm(x)
        heads = (
            layer(normed).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        # The mask leaves some queries without any key.
        mask = (x[:, None, :, :1] > -1) & (x[:, None, None, :, 1] > -1) if self.masked else None
        mixed = nn.functional.scaled_dot_product_attention(*heads, attn_mask=mask)
        return self.last(nn.functional.gelu(self.out(mixed.transpose(1, 2).flatten(2))))


def test_errors_cancel_on_a_grid_with_a_step_for_each_group_of_columns():
    weight, inputs = torch.randn(1, 16, 96), torch.randn(2000, 24) @ torch.randn(24, 96)
    steps = (weight.view(1, 16, 3, 32).abs().amax(3) / 7).repeat_interleave(32, 2)

    def grid(column, values):
        return (values / steps[..., column]).round().clamp(-8, 7) * steps[..., column]

    covariance = inputs.T @ inputs / len(inputs) + 0.1 * torch.eye(96)
    rounded = round_with_feedback(weight, covariance[None], grid)
    nearest = (weight / steps).round() * steps
    assert torch.allclose(rounded / steps, (rounded / steps).round(), atol=1e-4)
    assert (inputs @ (rounded - weight)[0].T).norm() < (inputs @ (nearest - weight)[0].T).norm() / 2


def test_a_group_whose_covariance_is_not_positive_definite_is_rounded_to_nearest():
    weight = 10 * torch.randn(1, 4, 16).expand(2, -1, -1)
    correlated = torch.full((16, 16), 0.9) + 0.1 * torch.eye(16)
    covariance = torch.stack([correlated, correlated - 0.5 * torch.eye(16)])
    rounded = round_with_feedback(weight, covariance, lambda column, values: values.round())
    assert not torch.equal(rounded[0], weight[0].round())
    assert torch.equal(rounded[1], weight[1].round())


@pytest.mark.parametrize("copies", [1, 3])
def test_a_layer_that_only_ever_sees_one_row_has_a_positive_definite_covariance(copies):
    module = rewritten(nn.Linear(256, 4), (torch.randn(1, 256),))
    (layer,) = filter(None, map(LinearMap.of, module.graph.nodes))
    for _ in range(20):
        moments, row = Moments(layer), torch.randn(1, 256).relu()
        for _ in range(copies):
            moments.add(row)
        assert not torch.linalg.cholesky_ex(moments.covariance()).info.any()


@pytest.mark.parametrize(
    "options", [{"padding": 1}, {"groups": 2, "stride": 2}, {"dilation": (2, 1), "bias": False}]
)
def test_compensated_weights_keep_their_scales_and_do_better_on_unseen_images(options):
    *samples, (unseen,) = smooth_images(17, 8)
    convolution = nn.Conv2d(8, 16, 3, **options)
    ((node, rounded),) = compensated_layers(
        rewritten(convolution, samples[0]), lambda: samples
    ).items()
    layer = LinearMap.of(node)
    steps = weight_scales(layer).view(-1, 1, 1, 1)
    levels = rounded.weight / steps
    assert torch.allclose(levels, levels.round(), atol=1e-3)
    assert (levels.abs().amax((1, 2, 3)).round() == 127).all()

    def error(weight, bias):
        return (node.target(unseen, weight, bias, *node.args[3:]) - convolution(unseen)).norm()

    nearest = (layer.weight / steps).round() * steps
    assert error(rounded.weight, rounded.bias) < error(nearest, layer.bias) / 2


def test_channels_are_balanced_across_a_residual_sum_but_not_across_other_activations():
    *samples, unseen = smooth_images(5, 8)
    gated = nn.Sequential(nn.Conv2d(8, 8, 1), nn.ReLU6(), nn.Conv2d(8, 8, 1))
    for module, changed in ((Residual(), ("inner", "last")), (gated, ())):
        balanced = balance(rewritten(module, unseen), samples)
        assert balanced.layers == changed
        assert agreement_db(module, balanced.module, unseen) > 100


@pytest.mark.parametrize(("batch", "masked", "dynamic"), [(2, False, False), (1, True, True)])
def test_every_change_of_basis_keeps_what_a_transformer_computes(batch, masked, dynamic):
    module, example = Block(masked), (torch.randn(batch, 24, WIDTH),)
    sizes = ({1: Dim("length", min=2, max=64)},) if dynamic else None
    graph = rewritten(module, example, dynamic_shapes=sizes)
    samples = [like(example, seed) for seed in range(4)]
    heads = rebase_heads(graph, samples)
    assert set(heads.layers) == {"query", "key", "value", "out"}
    note_importance(heads.module, samples)
    centred = centre_norms(heads.module, samples, compensated=True)
    assert set(centred.layers) == {"query", "key", "value"}
    offers = find_offers(
        centred.module, samples, Cpu.of(load_target()).change_of_basis, compensated=True
    )
    assert not best_offers(offers, {})
    paid = rebased(centred.module, best_offers(offers, dict.fromkeys(offers, 1e12)))
    assert "last" in paid.layers
    unseen = (torch.randn(batch, 40 if dynamic else 24, WIDTH),)
    assert agreement_db(module, paid.module, unseen) > 90


def test_a_token_that_the_output_ignores_counts_for_little():
    class FirstToken(nn.Linear):
        def forward(self, x):
            return super().forward(x).cumsum(1)[:, 0]

    example = (torch.randn(1, 8, 16),)
    graph = rewritten(FirstToken(16, 16), example)
    note_importance(graph, [example])
    ((weights,),) = [node.meta[IMPORTANCE] for node in graph.graph.nodes if IMPORTANCE in node.meta]
    assert weights[0] > 50 * weights[1:].max()


def test_the_passes_that_cost_no_time_keep_layers_in_int8_by_default(tmp_path, monkeypatch):
    module, samples = Residual(), smooth_images(17, 8)
    options = {"samples": samples[1:], "precision": "int8", "min_sqnr": 31, "cache": False}
    kept = export_module(module, samples[0], tmp_path, **options)
    assert kept.manifest.layer_precisions == {"int8": 1.0}
    assert kept.manifest.verification.sqnr_db >= 31
    assert kept.recipe().plan.methods["forward"].passes == ("equalization", "gptq")
    monkeypatch.setattr(Passes, "apply", lambda _, graph: Equalized(graph))
    assert (
        "fp32" in export_module(module, samples[0], tmp_path, **options).manifest.layer_precisions
    )


def test_a_sample_beyond_those_with_an_importance_counts_evenly():
    graph = rewritten(nn.Linear(16, 16), example := (torch.randn(1, 8, 16),))
    note_importance(graph, [example])
    assert [importance(graph.graph.nodes, sample) is None for sample in (0, 1)] == [False, True]


def test_only_high_effort_rounds_a_model_with_wide_layers():
    graph = rewritten(nn.Linear(6000, 2), (torch.randn(1, 6000),))
    default, high = (Passes.worth_trying(graph, list, is_thorough=it) for it in (False, True))
    assert (default.compensates, high.compensates) == (False, True)


def test_high_effort_mixes_formats_where_int8_cannot_reach_the_floor(tmp_path):
    example = (torch.randn(1, 24, WIDTH),)
    options = {"precision": "int8", "min_sqnr": 55, "effort": "high"}
    manifest = export_module(Block(), example, tmp_path, **options).manifest
    assert len(manifest.layer_precisions) > 1
    assert manifest.cheaper_plan_problem
    assert manifest.verification.sqnr_db >= 55


def test_high_effort_gives_up_only_what_a_collapsing_token_needs(tmp_path):
    sizes = torch.tensor([0.003] + [1.0] * 15).view(1, -1, 1)
    example, *samples = [(torch.randn(1, 16, WIDTH) * sizes,) for _ in range(5)]
    options = {"samples": samples, "precision": "int8", "effort": "high"}
    layer = nn.Linear(WIDTH, WIDTH, bias=False)
    manifest = export_module(layer, example, tmp_path, **options).manifest
    assert manifest.layer_precisions == {"int8-dynamic": 1.0}
    assert " [:, 0] of output" in manifest.cheaper_plan_problem


def test_a_recipe_records_high_effort_and_replays_the_same_program(tmp_path):
    module, samples = Residual(), smooth_images(9, 8)
    options = {"effort": "high", "precision": "int8", "min_sqnr": 31}
    first = export_module(module, samples[0], tmp_path / "a", samples=samples, **options)
    replayed = as_tuned(ExportOptions(recipe=first.folder)).given
    second = export_module(module, samples[0], tmp_path / "b", samples=samples, **replayed)
    assert (replayed["effort"], second.manifest.sha256) == ("high", first.manifest.sha256)


def test_an_unknown_effort_is_refused():
    with pytest.raises(BadInputError, match="--effort cannot be utmost"):
        ExportOptions(effort="utmost")
