import ast
import pickle
from dataclasses import replace

import pytest

from deploykit import BadInputError, DeviceError, ExportOptions
from deploykit.formats.config.project import Project
from deploykit.workflows.models import open_models
from tests.support.commands import assert_exits, invoke


def options_of(model, flags, **config):
    (opened,) = open_models(
        Project(models=[{"path": model.name, **config}]), model.parent, flags, (), {}
    )
    return opened.options[0]


def test_a_model_arg_joins_those_of_the_project(conv_net):
    flags = ExportOptions(model_args={"size": 320})
    options = options_of(conv_net, flags, args={"checkpoint": "a.pt", "size": 224})
    assert options.model_args == {"checkpoint": "a.pt", "size": 320}


def test_a_recipe_brings_its_backend_and_floor_unless_a_flag_names_another(conv_net, tmp_path):
    (tmp_path / "recipe.json").write_text('{"backend": "qnnpack", "min_sqnr": 35}')
    plain, strict = (
        options_of(conv_net, ExportOptions(recipe=tmp_path, **it)) for it in ({}, {"min_sqnr": 40})
    )
    assert (plain.backend, plain.min_sqnr, strict.min_sqnr) == ("qnnpack", 35, 40)


@pytest.mark.parametrize(
    "error", [BadInputError("cause", "remedy"), DeviceError("a", "cause", "remedy", command="ls")]
)
def test_an_error_crosses_from_a_worker_process(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))


@pytest.mark.parametrize(
    ("flags", "stored", "expected"),
    [
        (["--min-sqnr", "25"], "min_sqnr = 30", {"min_sqnr": 25}),
        (["--precision", "auto"], 'precision = "int8"', {"precision": "auto"}),
        (["--rewrite", "--slice-check"], "rewrite = false", {"rewrite": True}),
        (["--backend", "xnnpack"], 'backend = "qnnpack"', {"backend": "xnnpack"}),
        ([], 'min_sqnr = 30\nbackend = "QNNPACK"', {"min_sqnr": 30, "backend": "qnnpack"}),
    ],
)
def test_a_flag_at_its_default_overrides_the_project(
    flags, stored, expected, conv_net, tmp_path, monkeypatch
):
    def refuse(source, folder, stock, target, options, **_):
        raise BadInputError(repr({name: getattr(options, name) for name in expected}), "")

    monkeypatch.setattr("deploykit.exporting.api.export_beside_stock", refuse)
    (tmp_path / "deploykit.toml").write_text(f"[[models]]\npath = '{conv_net}'\n{stored}")
    result = invoke("push-and-bench", "--project", tmp_path, "--device", "host", *flags)
    assert ast.literal_eval(result.output.partition("error: ")[2]) == expected


def test_options_know_what_was_given_through_copies():
    options = ExportOptions(min_sqnr=25, recipe="tuned")
    for copy in (replace(options, cache=False), pickle.loads(pickle.dumps(options))):
        assert copy.given.keys() - {"cache"} == {"min_sqnr", "recipe"}
    assert (options.precision, replace(options, precision="int8").given["precision"]) == (
        "auto",
        "int8",
    )


def test_check_names_the_flags_that_it_ignores_and_does_not_offer_them(conv_net):
    result = invoke("check", conv_net, "--min-sqnr", "25", "--no-cache", "--select", "DK999")
    assert_exits(result, 2, "ignores --min-sqnr, --cache")
    offered = invoke("check", "--help").output
    assert ("--precision" in offered, "--min-sqnr" in offered) == (True, False)
