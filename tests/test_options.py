import pickle

import pytest

from deploykit import BadInputError, DeviceError, ExportOptions
from deploykit.project import ModelConfig
from deploykit.workflow.models import open_models


def options_of(model, flags, **config):
    (opened,) = open_models([ModelConfig(path=model.name, **config)], model.parent, flags, ())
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
