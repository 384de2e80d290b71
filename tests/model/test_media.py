import logging
from collections import Counter
from dataclasses import replace

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import ExifTags, Image, ImageFile
from torch import nn

from deploykit import BadInputError, ExportOptions
from deploykit.formats.config.project import ModelConfig
from deploykit.formats.config.source import ModelSource
from deploykit.frontend.data.media_files import MOST_FILES
from deploykit.frontend.data.samples import Samples
from deploykit.frontend.loading import load_model, model_of
from deploykit.frontend.shapes import InputShapes
from deploykit.support.files import without_folders
from tests.support.models import Function, write_model

RAW = {"image_normalize": "0..255"}
ORANGE = (200, 100, 50)
PIXELS = np.random.default_rng(0).integers(0, 256, (8, 16, 3), dtype="uint8")


def samples_of(path, shape=(1, 3, 8, 8), dtype=torch.float32, preprocess=None, **settings):
    model = model_of("model", nn.Identity(), torch.zeros(shape, dtype=dtype), preprocess=preprocess)
    return Samples(model, InputShapes((shape,), {}), path, ExportOptions(**settings))


def read(*given, **settings):
    return torch.cat([x for (x,) in samples_of(*given, **settings).everything()]).numpy()


def save(path, colour=ORANGE):
    path.parent.mkdir(exist_ok=True)
    Image.new("RGB", (12, 10), colour).save(path)
    return path


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("upper.JPG", Image.new("RGB", (20, 9), ORANGE), ORANGE),
        ("print.jpeg", Image.new("RGB", (20, 9), ORANGE).convert("CMYK"), ORANGE),
        ("alpha.png", Image.new("RGBA", (5, 7), (*ORANGE, 128)), ORANGE),
        ("palette.png", Image.new("RGB", (9, 9), ORANGE).quantize(), ORANGE),
        ("grey.jpg", Image.new("L", (9, 30), 90), (90, 90, 90)),
        ("deep.png", Image.new("I;16", (9, 9), 90 * 257), (90, 90, 90)),
    ],
)
def test_every_kind_of_photograph_keeps_its_colour(name, image, colour, tmp_path):
    image.save(tmp_path / name)
    expected = np.broadcast_to(np.reshape(colour, (1, 3, 1, 1)), (1, 3, 8, 8))
    np.testing.assert_allclose(read(tmp_path, **RAW), expected, atol=2)


def test_a_photograph_is_turned_upright_and_cropped_at_its_centre(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(PIXELS)).save(tmp_path / "turned.png", exif=exif)
    np.testing.assert_array_equal(read(tmp_path, (1, 8, 8, 3), torch.uint8)[0], PIXELS[:, 4:12])


@pytest.mark.parametrize("suffix", ["HEIC", "heif", "avif", "jpg"])
@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
def test_a_phones_photograph_is_read_upright(suffix, orientation, tmp_path):
    pillow_heif.register_heif_opener()
    quarters = np.array([[ORANGE, (0, 0, 0)], [(255, 255, 255), (30, 60, 220)]], "uint8")
    upright = quarters.repeat(48, 0).repeat(32, 1)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = Image.fromarray(np.rot90(upright, {1: 0, 6: 1, 3: 2, 8: 3}[orientation]))
    stored.save(tmp_path / f"IMG_1.{suffix}", exif=exif.tobytes(), quality=95)
    (found,) = read(tmp_path, (1, 96, 64, 3), torch.uint8)
    np.testing.assert_allclose(found[24::48, 16::32], quarters.astype(int), atol=4)


def test_a_photograph_of_200_megapixels_is_never_decoded_whole(tmp_path, monkeypatch):
    photo, exif = Image.new("L", (16320, 12240), 40), Image.Exif()
    photo.paste(220, (0, 0, 8160, 12240))
    exif[ExifTags.Base.Orientation] = 6  # The left half is the top.
    photo.save(tmp_path / "large.jpg", exif=exif)
    sizes, prepare = [], ImageFile.ImageFile.load_prepare
    monkeypatch.setattr(
        ImageFile.ImageFile, "load_prepare", lambda it: sizes.append(it.size) or prepare(it)
    )
    limit, found = Image.MAX_IMAGE_PIXELS, read(tmp_path, **RAW)[0, 0]
    np.testing.assert_allclose(found[[0, -1]], [[220] * 8, [40] * 8], atol=1)
    assert set(sizes) == {(2040, 1530)}
    own = read(tmp_path, preprocess=lambda path: np.full((3, 8, 8), Image.open(path).width / 1))
    assert own.max() == 16320
    assert limit == Image.MAX_IMAGE_PIXELS


def test_a_photograph_past_the_limit_is_refused_before_it_is_decoded(tmp_path):
    header = bytearray(save(tmp_path / "vast.bmp").read_bytes())
    header[18:26] = np.array([20_000, 20_000], "<i4").tobytes()
    (tmp_path / "vast.bmp").write_bytes(header)
    with pytest.raises(BadInputError, match="more than 260 megapixels"):
        read(tmp_path, **RAW)


def test_the_resize_sets_the_margin_and_without_a_crop_all_is_kept(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "wide.png")
    cropped = read(tmp_path, (1, 4, 4, 3), torch.uint8, image_resize=8)
    np.testing.assert_array_equal(cropped[0], PIXELS[2:6, 6:10])
    stretched = read(tmp_path, (1, 8, 4, 3), torch.uint8, image_crop=False)
    whole = Image.fromarray(PIXELS).resize((4, 8), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(stretched[0], whole)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ImageNet", (2.2489, -2.0357, -0.9156)),
        ("0..1", (1, 0, 0.2)),
        ("-1..1", (1, -1, -0.6)),
        ("0,0.5,0.1/0.5", (2, -1, 0.2)),
    ],
)
def test_a_normalization_is_applied_by_channel(name, expected, tmp_path):
    save(tmp_path / "photo.png", (255, 0, 51))
    stored = ExportOptions.stored(ModelConfig(path="model.py", image_normalize=name))
    np.testing.assert_allclose(read(tmp_path, **stored.given)[0, :, 0, 0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({}, "Pass --image-normalize with imagenet"),
        ({"image_resize": 9}, "Pass --image-normalize"),
        ({"image_normalize": "usual"}, "Use imagenet"),
        ({"image_normalize": "124,116,104/58,57,57"}, "divide them by 255"),
        ({"image_normalize": "0.5/0"}, "above 0"),
        ({"image_normalize": "imagenet", "shape": (1, 1, 8, 8)}, "has one"),
        ({"image_normalize": "imagenet", "dtype": torch.uint8}, "as they are"),
        ({**RAW, "image_resize": 7}, "less than the 8x8"),
        ({**RAW, "shape": (1, 64)}, r"preprocess\(path\)"),
    ],
)
def test_nothing_is_guessed(settings, said, tmp_path):
    with pytest.raises(BadInputError, match=said):
        read(save(tmp_path / "photo.jpg").parent, **settings)


def test_stray_files_are_named_and_a_damaged_photograph_is_an_error(tmp_path, caplog):
    save(tmp_path / "cats" / "a.jpg")
    for name in ("Thumbs.db", "labels.npy", "cats/._a.jpg"):
        (tmp_path / name).write_text("no picture")
    assert len(read(tmp_path, **RAW)) == 1
    assert "1 .npy file(s)" in caplog.text
    (tmp_path / "cats" / "cut.jpg").write_bytes((tmp_path / "cats" / "a.jpg").read_bytes()[:200])
    with pytest.raises(BadInputError, match=r"cut\.jpg"):
        read(tmp_path, **RAW)


def test_many_photographs_are_sampled_evenly_across_classes_and_decoded_once(
    tmp_path, caplog, monkeypatch
):
    for label, count in enumerate((250, 70, 70, 20)):
        for index in range(count):
            save(tmp_path / f"class{label}" / f"{index}.png", (label, index, 0))
    opened, open_image = [], Image.open
    monkeypatch.setattr(Image, "open", lambda path: opened.append(path) or open_image(path))
    with caplog.at_level(logging.INFO, "deploykit"):
        samples = samples_of(tmp_path, **RAW)
    colours = [x[0, :2, 0, 0].round().tolist() for (x,) in samples.everything()]
    assert Counter(label for label, _ in colours) == {0: 60, 1: 60, 2: 60, 3: 20}
    assert max(index for _, index in colours) > 240
    assert len({x[0, 0, 0, 0].item() for (x,) in samples.steering.values()}) > 1
    held_out = len(samples.steering) + len(samples.tests)
    assert len(list(samples.calibration())) + held_out == MOST_FILES
    assert len(opened) == len(set(opened)) == MOST_FILES
    assert "200 of the 410 files are used, spread evenly over its 4 folders" in caplog.text


def test_photographs_fill_a_batch_in_their_natural_order(tmp_path):
    for index in (1, 2, 10):
        save(tmp_path / f"{index}.png", (index, index, index))
    assert read(tmp_path, (2, 1, 8, 8), **RAW)[:, 0, 0, 0].round().tolist() == [1, 2, 2, 10]


def test_preprocess_turns_any_file_into_named_inputs(tmp_path, caplog):
    body = """
    class Masked(nn.Module):
        def forward(self, ids, mask):
            return ids * mask

    def build():
        return Masked().eval(), {"ids": torch.ones(1, 2).long(), "mask": torch.ones(1, 2)}

    def preprocess(path):
        for line in path.read_text().splitlines():
            yield {"mask": torch.ones(2), "ids": torch.tensor(list(map(int, line.split())))}
    """
    model = load_model(ModelSource.parse(write_model(tmp_path / "model.py", body)), {})
    (folder := tmp_path / "texts").mkdir()
    for name, text in {"a.txt": "1 2\n3 4", "b.txt": "5 6", "about.md": "Numbers."}.items():
        (folder / name).write_text(text)
    shapes = InputShapes(((1, 2), (1, 2)), {})
    found = [ids.tolist() for ids, _ in Samples(model, shapes, folder).everything()]
    assert found == [[[1, 2]], [[3, 4]], [[5, 6]]]
    assert "on about.md failed at model.py" in without_folders(caplog.text)
    (folder / "c.txt").write_text("seven")
    with pytest.raises(BadInputError, match=r"c\.txt failed at .*model\.py:\d+"):
        Samples(model, shapes, folder)
    with pytest.raises(BadInputError, match="holds no sample"):
        Samples(replace(model, preprocess=lambda _: None), shapes, folder)


def test_the_image_settings_take_the_place_of_preprocess(tmp_path):
    save(tmp_path / "photo.png")
    own = {"preprocess": lambda _: torch.ones(3, 8, 8)}
    assert read(tmp_path, **own).max() == 1
    assert read(tmp_path, **own, **RAW).max() == pytest.approx(200)


def test_tensors_go_through_preprocess_unless_it_is_for_other_files(tmp_path, caplog):
    np.save(tmp_path / "data.npy", np.ones((3, 8, 8)))
    assert read(tmp_path, preprocess=lambda path: 2 * np.load(path)).max() == 2
    assert read(tmp_path, preprocess=Image.open).max() == 1
    assert "is read as tensors" in caplog.text


def test_a_model_with_several_inputs_is_pointed_to_preprocess(tmp_path):
    model = model_of("model", Function(torch.add), (torch.zeros(1, 3, 8, 8),) * 2)
    shapes = InputShapes(((1, 3, 8, 8),) * 2, {})
    with pytest.raises(BadInputError, match=r"preprocess\(path\)"):
        Samples(model, shapes, save(tmp_path / "photo.jpg"), ExportOptions(**RAW))
