"""The patches apply only to our own lowering, and the shortcuts among them change nothing."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from executorch.backends.xnnpack.partition.graphs import bilinear_2d, sdpa
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir.backend.canonical_partitioners.config_partitioner import format_target_name
from executorch.exir.pass_base import ExportPass
from torch import nn
from torch._export import non_strict_utils

from deploykit import load_target
from deploykit.backends.xnnpack import implementation
from deploykit.backends.xnnpack.lowering import casts, patches
from deploykit.backends.xnnpack.lowering.lower import lower_methods
from deploykit.backends.xnnpack.stock import stock_program
from deploykit.formats.number_format import NumberFormat
from deploykit.frontend.capture import capture, detached_graph
from deploykit.frontend.loading import model_of
from tests.support.models import ROOT, Function


def small_model():
    torch.manual_seed(0)
    conv, linear = nn.Conv2d(3, 4, 3), nn.Linear(4, 4)

    def forward(x):
        return linear(F.layer_norm(conv(x).relu().permute(0, 2, 3, 1), (4,)))

    module = Function(forward, nn.ModuleList([conv, linear])).eval()
    return model_of("model", module, (torch.randn(1, 3, 6, 6),))


def lowered(model):
    graph = detached_graph(capture(model).program)
    forward = (graph, model.signature.example, model.dynamic_shapes)
    return lower_methods({"forward": forward}, {}, None, shares_state=False)


def in_force():
    """Lists the patches whose attribute is now deploykit's, or one of its stand-ins."""
    found = (getattr(owner, name, None) for owner, name, _ in patches.FIXES + patches.SHORTCUTS)
    own = (list, patches._NO_TRACEBACKS)
    modules = (patches.__name__, casts.__name__)
    return [it for it in found if it in own or getattr(it, "__module__", "") in modules]


@pytest.mark.parametrize("flow", ["ours", "ours with a dynamic height", "stock int8"])
def test_the_program_is_the_same_after_far_fewer_retraces(flow, monkeypatch):
    model, retraces, retrace = small_model(), [], ExportPass.call_submodule
    monkeypatch.setattr(
        ExportPass, "call_submodule", lambda *args: retraces.append(None) or retrace(*args)
    )

    @patches.patched()
    def quantized(model):
        """Only here is a model first traced under the shortcuts, which note none of its lines."""
        program = stock_program(model, NumberFormat.INT8, [model.signature.example])
        return replace(program, places={})

    if "dynamic" in flow:
        model = replace(model, dynamic_shapes=({2: torch.export.Dim("height", min=4, max=9)},))
    export = lowered if flow.startswith("ours") else quantized
    quick = export(model)
    with_shortcuts = len(retraces)
    monkeypatch.setattr(patches, "SHORTCUTS", ())
    assert export(model) == quick
    assert with_shortcuts < 0.7 * (len(retraces) - with_shortcuts)


def test_only_our_own_lowering_is_patched(monkeypatch):
    model, seen, retrace = small_model(), set(), ExportPass.call_submodule
    monkeypatch.setattr(
        ExportPass, "call_submodule", lambda *args: seen.add(len(in_force())) or retrace(*args)
    )
    lowered(model)
    assert seen == {len(patches.FIXES) + len(patches.SHORTCUTS)}
    backend = implementation.Xnnpack(capture(model), load_target())
    for stock_flow in (backend.survey, partial(backend.stock_program, calibration=[])):
        seen.clear()
        stock_flow(NumberFormat.FP32)
        assert seen == {0}


def test_only_our_own_trace_has_stand_ins():
    def names():
        return (
            nn.TransformerEncoder.forward,
            nn.LSTM.forward,
            F.embedding_bag,
            non_strict_utils.ShapeEnv,
        )

    stock, seen = names(), []
    model = model_of("model", Function(lambda x: seen.append(names()) or x + 1), (torch.ones(2),))
    capture(model)
    assert not {*seen[-1]} & {*stock}
    stock_program(model, NumberFormat.FP32, [])
    assert seen[-1] == stock


def test_no_other_module_patches_a_library():
    def patches_a_library(path):
        text = path.read_text()
        imported = re.findall(r"^from (?:torch|executorch)\S* import ([\w, ]+)$", text, re.M)
        names = "|".join(["torch", "executorch", *re.findall(r"\w+", " ".join(imported))])
        setting = r"(?!torch\.backends\.)"
        assigns = rf"setattr\(({names})\b|^\s*{setting}({names})(\.\w+)+ = "
        return re.search(rf"import mock|unittest\.mock|{assigns}", text, re.M)

    tracing = ROOT / "deploykit" / "frontend" / "tracing"
    sources = (path for path in (ROOT / "deploykit").rglob("*.py") if path.parent != tracing)
    assert [path.name for path in filter(patches_a_library, sources)] == ["patches.py"]


def test_the_patterns_that_are_left_out_could_not_match():
    def ops(pattern):
        calls = (node.target for node in pattern.graph.nodes if hasattr(node.target, "_schema"))
        return {format_target_name(call.__name__) for call in calls}

    delegated = XnnpackPartitioner().target_partitioner_configs.keys()
    assert all(ops(pattern) - delegated for pattern in sdpa.get_graphs())
    assert set().union(*map(ops, bilinear_2d.get_graphs_dict())) == {"upsample_bilinear2d.vec"}


def test_a_survey_reuses_the_stock_exports_partitioning(monkeypatch):
    def kernels(survey):
        return [(it.origin, it.name, it.precision, it.cost) for it in survey.kernels]

    model = small_model()
    backend = implementation.Xnnpack(capture(model), load_target("arm64-dotprod"))
    alone = kernels(backend.survey(NumberFormat.INT8))
    backend.stock_program(NumberFormat.INT8, [model.signature.example])
    monkeypatch.delattr(implementation, "partition_as_written")
    assert kernels(backend.survey(NumberFormat.INT8)) == alone
