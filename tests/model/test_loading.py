"""Model files as people keep them."""

import pytest
import torch
from torch import nn

from deploykit import BadInputError
from deploykit.formats.config.source import ModelSource
from deploykit.frontend.loading import load_model
from tests.support.commands import assert_exits, invoke
from tests.support.models import write_model

BUILD = "def build():\n    return nn.Linear(2, WIDTH).eval(), torch.ones(1, 2)\n"


def output_width(path):
    return load_model(ModelSource.parse(path), {}).example_result.shape[1]


def test_two_models_each_get_their_own_neighbour_of_the_same_name(tmp_path):
    for width in (3, 5):
        (tmp_path / f"modèle {width}/layers").mkdir(parents=True)
        (tmp_path / f"modèle {width}/layers/sizes.py").write_text(f"WIDTH = {width}")
        (tmp_path / f"modèle {width}/utils.py").write_text("from layers.sizes import WIDTH")
        write_model(tmp_path / f"modèle {width}/model.py", f"from utils import WIDTH\n{BUILD}")
    assert [output_width(tmp_path / f"modèle {it}/model.py") for it in (3, 5, 3)] == [3, 5, 3]


@pytest.mark.parametrize("neighbour", [".sizes", "zoo.nets.sizes", "sizes"])
def test_a_file_in_a_package_imports_its_neighbours_in_any_style(neighbour, tmp_path):
    (tmp_path / "zoo/nets").mkdir(parents=True)
    for name in ("zoo/__init__.py", "zoo/nets/__init__.py", "zoo/nets/sizes.py"):
        (tmp_path / name).write_text("WIDTH = 7" * ("sizes" in name))
    model = write_model(tmp_path / "zoo/nets/model.py", f"from {neighbour} import WIDTH\n{BUILD}")
    assert output_width(model) == 7


def test_a_file_from_windows_loads(tmp_path):
    model = write_model(tmp_path / "Model.PY", f"WIDTH = 4\n{BUILD}")
    model.write_bytes(b"\xef\xbb\xbf" + model.read_bytes().replace(b"\n", b"\r\n"))
    assert output_width(model) == 4


def test_a_state_dict_or_torchscript_file_is_told_what_to_pass(tmp_path):
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "weights.pth")
    torch.jit.save(torch.jit.trace(nn.Linear(2, 2), torch.ones(2)), tmp_path / "net.torchscript")
    for path in tmp_path.iterdir():
        said = ("state dict or TorchScript", f"model.py --model-arg checkpoint={path}")
        assert_exits(invoke("check", path), 2, *said)


@pytest.mark.parametrize(
    ("returned", "said"),
    [
        ("torch.jit.trace(nn.Linear(2, 2), x)", "nn.Module that it was scripted or traced from"),
        ("nn.Linear(2, 2).state_dict()", "load_state_dict"),
    ],
)
def test_a_build_that_returns_one_is_told_too(returned, said, tmp_path):
    body = f"x = torch.ones(2)\ndef build():\n    return {returned}, x"
    with pytest.raises(BadInputError, match=said):
        output_width(write_model(tmp_path / "model.py", body))
