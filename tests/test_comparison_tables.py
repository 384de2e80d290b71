"""How benchmarks/compare.py chooses what each tool is shown at."""

import math
from importlib import import_module
from pathlib import Path

import pytest

from tests.support.models import ROOT


@pytest.fixture
def compare(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return import_module("compare")


def test_a_tool_is_shown_at_its_cheapest_precision_that_keeps_the_floor(compare, capsys):
    entries = [
        compare.Entry("deploykit", "", {"cycles": 2, "instructions": 3}, 30),
        compare.Entry("stock", "int8", {"cycles": 1, "instructions": 1}, 24.9),
        compare.Entry("stock", "int8-dynamic", {"cycles": 8, "instructions": 6}, 40),
        compare.Entry("stock", "fp32", {"cycles": 5, "instructions": 9}, 120),
        compare.Entry("LiteRT", "int8", {"cycles": 1, "instructions": 1}, 10),
    ]
    for unit in ("cycles", "instructions"):
        compare.print_table("", unit, {"net": entries})
    assert [line for line in capsys.readouterr().out.splitlines() if "| net" in line] == [
        "| net | 2 (30 dB) | 5 (fp32, 120 dB) | none | 2.50 |",
        "| net | 3 (30 dB) | 6 (int8-dynamic, 40 dB) | none | 2.00 |",
    ]


def test_an_export_that_misses_on_unseen_inputs_is_replaced_and_the_table_says_so(compare, capsys):
    def measure(floor_db):
        floor_db = floor_db or 20
        return compare.Entry("deploykit", "auto", {"cycles": floor_db}, floor_db - 0.2)

    entries = list(compare.own_entries(measure))
    compare.print_table("", "cycles", {"net": entries})
    assert [it.precision for it in entries] == ["", "--min-sqnr 25", "--min-sqnr 26"]
    assert "| net | 26 (--min-sqnr 26, 26 dB) |" in capsys.readouterr().out


def test_the_floor_can_be_chosen(compare, capsys):
    entries = [
        compare.Entry("ncnn", "int8", {"cycles": 1}, 30),
        compare.Entry("ncnn", "fp16", {"cycles": 2}, 63),
    ]
    compare.print_table("", "cycles", {"net": entries}, 60)
    assert "| net | 2 (fp16, 63 dB) |" in capsys.readouterr().out


def test_a_table_says_what_was_not_measured(compare, capsys):
    entries = [
        compare.Entry("deploykit", "", {"cycles": 2}, 30),
        compare.Entry("stock", "int8", {}, note=compare.NOT_MEASURED),
        compare.Entry("stock", "fp32", {"cycles": 5}, 120),
        compare.Entry("MNN", "fp32", {}, note=compare.NOT_MEASURED),
        compare.Entry("ncnn", "fp32", {}, note="fails: it crashes"),
    ]
    compare.print_table("", "cycles", {"net": entries})
    row = "| net | 2 (30 dB) | at most 5 (fp32, 120 dB) | not measured | none | n/a |"
    assert row in capsys.readouterr().out


def counted_settings(compare, settings, *, host_db, arm_db):
    """Each setting that is counted takes 10 M cycles and 10 M instructions."""
    costs = {compare.CYCLES: 10, compare.INSTRUCTIONS: 10}
    entries = compare.worthwhile_entries(
        "tool",
        settings,
        25,
        on_host=lambda it: compare.Entry("tool", it.name, {}, host_db.get(it.name, 100)),
        on_arm=lambda it: compare.Entry("tool", it.name, costs, arm_db.get(it.name, 100)),
        cycles_per_float_instruction=0.5,
    )
    return [entry.precision for entry in entries if entry.costs]


def test_only_a_setting_that_is_hopeless_on_the_host_is_not_counted(compare):
    host_db = {"hopeless": 10, "close": 24, "crashes on the host": -math.inf}
    settings = [compare.Setting(name, Path) for name in host_db]
    counted = counted_settings(compare, settings, host_db=host_db, arm_db={})
    assert counted == ["close", "crashes on the host"]


@pytest.mark.parametrize(("fast_db", "expected"), [(30, ["fast"]), (20, ["fast", "safe"])])
def test_a_safer_form_is_counted_only_if_the_faster_ones_fail(compare, fast_db, expected):
    settings = [
        compare.Setting("fast", Path),
        compare.Setting("safe", Path, safer_than=("fast",)),
        compare.Setting("safest", Path, safer_than=("safe",)),
    ]
    assert counted_settings(compare, settings, host_db={}, arm_db={"fast": fast_db}) == expected


def test_a_setting_is_counted_if_it_could_be_cheaper_in_either_unit(compare):
    settings = [
        compare.Setting("int8", Path),
        compare.Setting("fp16", Path, least_float_instructions=15e6),
        compare.Setting("fp32", Path, least_float_instructions=30e6),
    ]
    assert counted_settings(compare, settings, host_db={}, arm_db={}) == ["int8", "fp16"]


def test_every_tool_gets_a_model_of_dynamic_size_at_the_same_size(compare, tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\n"
        "def build(): return torch.nn.ReLU(), (torch.ones(1, 4),)\n"
        "def dynamic_shapes(): return ({1: torch.export.Dim('length', min=2, max=9)},)\n"
        "def calibration(): return [(torch.ones(1, n),) for n in (3, 5, 8, 5, 6)]\n"
    )
    subject = compare.Subject(tmp_path / "net.py")
    assert [array.shape for (array,) in subject.unseen] == [(1, 5), (1, 5)]
    assert [tensor.shape[1] for (tensor,) in subject.calibration] == [3, 8, 6]
    source = subject.competitors(compare.load_target("arm64-dotprod"))[0].source
    assert [tensor.shape[1] for (tensor,) in source.calibration] == [5, 5]


def test_pretrained_means_those_examples_alone(compare):
    paths = compare.model_paths([], pretrained=True)
    assert len(paths) == 7
    assert all(path.parent == ROOT / "examples" and path.exists() for path in paths)
