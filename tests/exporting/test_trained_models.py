"""Models as training leaves them, from `check` to the written program."""

import pytest
import torch
from torch import nn

import deploykit
from tests.support.models import export_module, like, worst_db, write_model
from tests.support.trained_graphs import parallel

PRUNED = """
from torch.nn.utils import prune

def build(how="none"):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 64, 3, padding=1), nn.Conv2d(64, 64, 3, padding=1)]
    for layer in layers if how != "none" else ():
        if how == "filters":
            prune.ln_structured(layer, "weight", 33, n=1, dim=0)
        else:
            prune.l1_unstructured(layer, "weight", 0.7)
            prune.remove(layer, "weight")
    model = nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), nn.Conv2d(64, 8, 1))
    return model.eval(), torch.randn(1, 3, 16, 16)

def calibration():
    return torch.randn(8, 1, 3, 16, 16)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("pruned") / "net.py", PRUNED)


def pruned(how):
    return deploykit.ExportOptions(model_args={"how": how})


@pytest.mark.parametrize(
    ("how", "code", "said"),
    [("filters", "DK135", "of 3 layer(s)"), ("weights", "DK215", "70% of the weights")],
)
def test_check_tells_the_kinds_of_pruning_apart(model, how, code, said):
    findings = deploykit.check(model, options=pruned(how), select=["DK135", "DK215"]).findings
    assert {(it.code, it.severity) for it in findings} == {(code, "warning")}
    assert said in findings[0].message


def test_half_of_the_filters_leave_less_than_half_of_the_file(model, tmp_path):
    dense, narrow = (
        deploykit.export(model, tmp_path / how, options=pruned(how)) for how in ("none", "filters")
    )
    assert narrow.program.stat().st_size < 0.5 * dense.program.stat().st_size
    assert not narrow.manifest.warnings


def test_the_search_leaves_branches_apart_whose_sum_rounds_badly(tmp_path):
    """The second branch's large weights read a silent channel, and would erase the first's."""
    torch.manual_seed(0)
    module = parallel(nn.Conv2d(32, 32, 3, padding=1), nn.Conv2d(32, 32, 1))
    module.layers[1].weight.data[:, 0] = 300
    audible = (torch.arange(32) > 0)[:, None, None]
    calls = [(like([torch.empty(1, 32, 16, 16)], seed)[0] * audible,) for seed in range(12)]
    found = export_module(module, calls[0], tmp_path / "found", samples=calls[:8])
    assert found.recipe().plan.methods["forward"].without_rules == ("parallel-branches",)
    assert "DK137" not in {it.code for it in found.manifest.rewrites}
    assert found.manifest.layer_precisions.get("fp16", 0) <= 0.1
    assert worst_db(found, module, calls[8:]) > 25
    again = export_module(
        module, calls[0], tmp_path / "again", samples=calls[:8], recipe=found.folder
    )
    assert again.manifest.sha256 == found.manifest.sha256
    assert again.manifest.rewrites == found.manifest.rewrites
