import pickle
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.ao.nn import quantized
from torch.jit.mobile import _export_operator_list, _load_for_lite_interpreter

import deploykit
from deploykit.backends.qnnpack.program import read_method
from deploykit.support.errors import BadInputError
from tests.support.models import ROOT, Function, write_model


def saved(path, **options):
    torch.backends.quantized.engine = "qnnpack"
    layers, offset = nn.Sequential(quantized.Conv2d(2, 2, 1), quantized.DeQuantize()), torch.ones(3)
    model = Function(
        lambda x: layers(torch.quantize_per_tensor(x, 0.1, 0, torch.quint8)) + offset, layers
    )
    torch.jit.trace(model, torch.ones(1, 2, 3, 3))._save_for_lite_interpreter(str(path), **options)
    return path


@pytest.mark.parametrize("flatbuffer", [False, True])
def test_operators_are_read_as_torch_reads_them(flatbuffer, tmp_path):
    program = saved(tmp_path / "model.ptl", _use_flatbuffer=flatbuffer)
    operators = set(read_method(program).operators)
    assert operators == _export_operator_list(_load_for_lite_interpreter(str(program)))
    assert {"aten::add.Tensor", "quantized::conv2d.new"} <= operators
    program.write_bytes(program.read_bytes()[:40])
    with pytest.raises(BadInputError, match="cannot be read"):
        read_method(program)


def test_reading_runs_nothing_that_the_file_names(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return type(tmp_path).mkdir, (tmp_path / "made",)

    code = (("operators", (("aten::relu", "", 1),)), ("constants", (MakesFolder(),)))
    with zipfile.ZipFile(tmp_path / "model.ptl", "w") as archive:
        archive.writestr("model/bytecode.pkl", pickle.dumps((8, ("forward", code))))
    assert read_method(tmp_path / "model.ptl").operators == ("aten::relu",)
    assert not (tmp_path / "made").exists()


WITH_STUBS = """
from torch.ao.quantization import DeQuantStub, QuantStub

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(QuantStub(), nn.Linear(8, 8), DeQuantStub())

    def forward(self, x):
        return self.layers(x).tanh()

def calibration():
    return list(torch.randn(8, 16, 8))

def build():
    return Net().eval(), torch.randn(16, 8)
"""


@pytest.mark.parametrize(
    ("backend", "flow"), [("qnnpack", "deploykit"), ("qnnpack", "stock"), ("xnnpack", "deploykit")]
)
def test_no_path_of_this_computer_reaches_the_artifact_or_the_app(backend, flow, tmp_path):
    (home := tmp_path / "jane_doe").mkdir()
    (recipe := home / "recipe.json").write_text(f'{{"flow": "{flow}", "precision": "int8"}}')
    options = deploykit.ExportOptions(backend=backend, recipe=recipe, min_sqnr=10)
    model = write_model(home / "net.py", WITH_STUBS)
    artifact = deploykit.export(model, home / "out/artifact", options=options)
    if backend == "xnnpack":
        deploykit.handoff(artifact, home / "out/src", package="a.b")
    contents = {path: path.read_bytes() for path in (home / "out").rglob("*") if path.is_file()}
    if backend == "qnnpack":
        with zipfile.ZipFile(artifact.program) as archive:
            contents |= {name: archive.read(name) for name in archive.namelist()}
    private = (home.name, f"{ROOT}/", f"{Path(torch.__file__).parent}/", f"{sys.base_prefix}/lib")
    assert not [name for name, data in contents.items() for it in private if it.encode() in data]
