"""An export is verified on what the app will pass, and all of the user's data is accounted for."""

import numpy as np
import pytest
import torch

import deploykit
from tests.support.commands import assert_exits, invoke
from tests.support.models import write_model

LINEAR = """
def build():
    torch.manual_seed(0)
    return nn.Linear(16, 16).eval(), torch.randn(4, 16)
"""
PAIR = """
class Difference(nn.Module):
    def forward(self, image, mask):
        return image - 2 * mask

def build():
    return Difference().eval(), (torch.ones(1, 4), torch.ones(1, 4))
"""
DATA = np.random.default_rng(0).standard_normal((10, 16)).astype("float32")


def export(model, *arguments):
    return invoke("export", model, *arguments, "-o", model.with_name("out"))


def test_data_in_another_range_is_named_and_the_example_stays_right(tmp_path):
    model = write_model(tmp_path / "model.py", LINEAR)
    np.save(tmp_path / "pixels.npy", np.random.default_rng(0).uniform(0, 255, (32, 16)))
    result = export(model, "--precision", "int8", "--calibration", tmp_path / "pixels.npy")
    torch.manual_seed(0)
    layer, example = torch.nn.Linear(16, 16), torch.randn(4, 16)
    with deploykit.open_artifact(tmp_path / "out") as run:
        expected = layer(example).detach().numpy()
        assert np.square(run(example)[0] - expected).sum() < np.square(expected).sum() / 10**2.5
    assert_exits(result, 0, "to 254, and in the example in -")


@pytest.mark.parametrize("keys", [("maks", "image"), ("Mask", "imgae")])
@pytest.mark.parametrize("name", ["data.npz", "data.pt"])
def test_a_misspelt_key_is_refused(name, keys, tmp_path):
    data = {key: torch.ones(3, 4) for key in keys}
    np.savez(tmp_path / name, **data) if name == "data.npz" else torch.save(data, tmp_path / name)
    result = export(write_model(tmp_path / "model.py", PAIR), "--calibration", tmp_path / name)
    assert_exits(result, 2, repr(keys[0]), "Name the inputs image, mask")


def saved_twice(path):
    with path.open("wb") as file:
        np.save(file, DATA[:4])
        np.save(file, DATA[4:8])


def in_subfolders(path, *, and_beside=False):
    for index, folder in enumerate([path / "cats", path / "dogs/small", *[path] * and_beside]):
        folder.mkdir(parents=True, exist_ok=True)
        np.save(folder / "0.npy", DATA[index : index + 4])


@pytest.mark.parametrize(
    ("name", "save", "said"),
    [
        ("uneven.npy", lambda path: np.save(path, DATA), "Read 3 sample(s) from"),
        ("twice.npy", saved_twice, "Read 2 sample(s) from"),
        ("nested.pt", lambda path: torch.save([[torch.ones(4, 16)] * 5], path), "4 tensor(s)"),
        ("parts.npz", lambda path: np.savez(path, input=DATA, more=DATA), "'more', are shaped"),
        ("classes", in_subfolders, "Read 2 sample(s) from 2 file(s)"),
        ("mixed", lambda path: in_subfolders(path, and_beside=True), "not read, such as cats/0"),
    ],
)
def test_no_sample_is_left_out_silently(name, save, said, tmp_path):
    save(tmp_path / name)
    model = write_model(tmp_path / "model.py", LINEAR)
    assert_exits(export(model, "--precision", "fp32", "--calibration", tmp_path / name), 0, said)


@pytest.mark.parametrize("value", ["nan", "inf"])
def test_a_model_that_returns_no_number_is_refused(value, tmp_path):
    body = f"""
    class Broken(nn.Module):
        def forward(self, x):
            return x + float("{value}")

    def build():
        return Broken().eval(), torch.ones(8)
    """
    assert_exits(export(write_model(tmp_path / "model.py", body)), 1, "only NaN or infinity")
    assert not (tmp_path / "out").exists()


def test_a_calibration_that_shuffles_is_read_once(tmp_path):
    body = """
    import pathlib, random

    def calibration():
        with pathlib.Path(__file__).with_name("calls").open("a") as calls:
            calls.write("x")
        samples = list(torch.randn(12, 4, 16))
        random.SystemRandom().shuffle(samples)
        return samples
    """
    model = write_model(tmp_path / "model.py", LINEAR)
    model.write_text(model.read_text() + write_model(tmp_path / "hook.py", body).read_text())
    assert_exits(export(model, "--precision", "int8"), 0, "all 12 samples")
    assert (tmp_path / "calls").read_text() == "x"
