import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn

from deploykit import BadInputError
from deploykit.frontend.capture import capture
from deploykit.frontend.data.samples import Samples
from deploykit.frontend.loading import model_of

DATA = np.random.default_rng(0).standard_normal((6, 3, 4)).astype("float32")
IDS = np.arange(12).reshape(6, 2)


class Two(nn.Module):
    def forward(self, image, ids):
        return image.sum() + ids


def reader(module, *example):
    model = model_of("model", module, example)
    shapes = capture(model).shapes
    return lambda path: Samples(model, shapes, path)


@pytest.fixture(scope="module")
def one():
    return reader(nn.Tanh(), torch.zeros(1, 3, 4))


@pytest.fixture(scope="module")
def two():
    return reader(Two(), torch.zeros(1, 3, 4), torch.zeros(1, 2, dtype=torch.long))


def folder_of(path):
    path.mkdir()
    for index, sample in enumerate(DATA):
        np.save(path / f"{index}.npy", sample)
    (path / "README.txt").write_text("not data")


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("batched.npy", lambda path: np.save(path, DATA)),
        ("stacked.npy", lambda path: np.save(path, DATA[:, None].astype("float64"))),
        ("fortran.npy", lambda path: np.save(path, np.asfortranarray(DATA))),
        ("packed.npz", lambda path: np.savez_compressed(path, DATA)),
        ("apart.npz", lambda path: np.savez(path, *DATA)),
        ("tensor.pt", lambda path: torch.save(torch.tensor(DATA), path)),
        ("list.pt", lambda path: torch.save([(it[None],) for it in torch.tensor(DATA)], path)),
        ("folder", folder_of),
    ],
)
def test_every_way_of_saving_gives_the_same_samples(name, save, one, tmp_path):
    save(tmp_path / name)
    np.testing.assert_array_equal(
        torch.cat([x for (x,) in one(tmp_path / name).everything()]), DATA
    )


@pytest.mark.parametrize(
    ("name", "save"),
    [
        (
            "named.npz",
            lambda path: np.savez(path, ids=IDS.astype("int32"), labels=IDS[:, 0], image=DATA),
        ),
        ("ordered.npz", lambda path: np.savez(path, DATA, IDS)),
        (
            "dict.pt",
            lambda path: torch.save({"ids": torch.tensor(IDS), "image": torch.tensor(DATA)}, path),
        ),
        (
            "pairs.pt",
            lambda path: torch.save(
                list(zip(torch.tensor(DATA), torch.tensor(IDS), strict=True)), path
            ),
        ),
    ],
)
def test_several_inputs_go_by_name_or_order(name, save, two, tmp_path):
    save(tmp_path / name)
    images, ids = map(torch.cat, zip(*two(tmp_path / name).everything(), strict=True))
    np.testing.assert_array_equal(images, DATA)
    assert torch.equal(ids, torch.tensor(IDS))


def test_numbered_files_are_read_in_the_order_of_their_numbers(one, tmp_path):
    for number in range(12):
        np.save(tmp_path / f"frame{number}.npy", np.full((3, 4), number / 1))
    assert [x.max().item() for (x,) in one(tmp_path).everything()] == list(range(12))


def test_each_sample_either_calibrates_or_steers_or_tests(one, tmp_path):
    np.save(tmp_path / "data.npy", DATA)
    samples = one(tmp_path / "data.npy")
    tests = [it for at, it in enumerate(samples.everything()) if at in samples.tests]
    roles = (samples.calibration(), samples.steering.values(), tests)
    groups = [{x[0, 0, 0].item() for (x,) in role} for role in roles]
    assert samples.held_out
    assert [len(it) for it in (*groups, set().union(*groups))] == [3, 2, 1, 6]


@pytest.mark.parametrize(
    ("name", "save", "said"),
    [
        ("turned.npy", lambda path: np.save(path, DATA.transpose(0, 2, 1)), r"float32\[1, 3, 4\]"),
        ("pixels.npy", lambda path: np.save(path, np.ones((6, 3, 4), "uint8")), "preprocessing"),
        ("nan.npy", lambda path: np.save(path, DATA * np.nan), "NaN"),
        ("objects.npy", lambda path: np.save(path, np.array([{}, {}])), "allow_pickle"),
        ("code.pt", lambda path: torch.save(nn.Tanh(), path), "only tensors"),
        ("empty", lambda path: path.mkdir(), "holds no sample"),
    ],
)
def test_unusable_data_is_refused(name, save, said, one, tmp_path):
    save(tmp_path / name)
    with pytest.raises(BadInputError, match=said):
        one(tmp_path / name)


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_a_file_is_never_in_memory_whole(save, tmp_path):
    read = reader(nn.Tanh(), torch.zeros(1, 10_000))
    save(tmp_path / "data", np.ones((1000, 10_000), "float32"))
    (path,) = tmp_path.iterdir()
    tracemalloc.start()
    try:
        assert sum(1 for _ in read(path).everything()) == 1000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 2
    finally:
        tracemalloc.stop()
