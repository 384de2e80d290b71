"""Turns a photograph into a model's input: resize, centre crop and normalize."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import Image, ImageOps

from deploykit.formats.config.normalization import CHOICES, NAMED, RAW_PIXELS, parse_normalization
from deploykit.formats.config.options import ExportOptions
from deploykit.frontend.structure import Signature
from deploykit.support.errors import BadInputError
from deploykit.support.tensors import Array

_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".heic", ".heif", ".hif", ".avif")
PHOTO_FORMATS = "JPEG, HEIC, AVIF, PNG, WebP or BMP"
_MOST_PIXELS = 260_000_000  # The largest sensors of phones have 200 million.
# A larger photograph is shrunk first, as every later step would make a copy of it.
_LARGE_PIXELS = 30_000_000
_SPARE_DETAIL = 4  # It stays this many times as wide as the input needs, so the result is the same.
_MODES = {1: "L", 3: "RGB"}  # By the number of channels.
_OWN_CODE = "define preprocess(path) in the model file, as docs/models.md shows"

pillow_heif.register_heif_opener()  # This lets the model file's own Image.open read HEIC too.


def is_photo(file: Path) -> bool:
    return file.suffix.lower() in _SUFFIXES


@contextmanager
def opening_large_photos() -> Iterator[None]:
    """Raises Pillow's limit, by which it would refuse a photograph of 200 megapixels."""
    own = Image.MAX_IMAGE_PIXELS
    Image.MAX_IMAGE_PIXELS = own and max(own, _MOST_PIXELS)
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = own


class PhotoReader:
    """The size, the channels and their place are those of the model's example input."""

    def __init__(self, signature: Signature, options: ExportOptions) -> None:
        example, *others = signature.example
        name, shape = signature.names[0], tuple(example.shape)
        self._is_uint8 = str(example.dtype) == "torch.uint8"
        is_image = len(shape) in (3, 4) and (shape[-3] in _MODES or shape[-1] in _MODES)
        if others or not (is_image and (self._is_uint8 or example.is_floating_point())):
            raise BadInputError(
                f"The calibration data is photographs, but the model takes "
                f"{', '.join(signature.names) if others else f'{name} as {list(shape)}'}, "
                "not one image with 1 or 3 channels.",
                f"To say how a file becomes its inputs, {_OWN_CODE}.",
            )
        self._channels_first = shape[-3] in _MODES
        channels = shape[-3] if self._channels_first else shape[-1]
        self._height, self._width = shape[-2:] if self._channels_first else shape[-3:-1]
        self._mode, self._crops = _MODES[channels], options.image_crop
        self._shorter_side = options.image_resize or 0
        if options.image_resize and not self._crops:
            raise BadInputError(
                "--image-resize is the size before the crop, and --no-image-crop makes none.",
                "Leave one of them out.",
            )
        if 0 < self._shorter_side < min(self._height, self._width):
            raise BadInputError(
                f"--image-resize {self._shorter_side} is less than the "
                f"{self._height}x{self._width} that is cropped for {name}.",
                "Raise it or leave it out. The size of the crop is that of the example input.",
            )
        chosen = options.image_normalize or (RAW_PIXELS if self._is_uint8 else None)
        if chosen is None:
            raise BadInputError(
                f"The calibration data is photographs, and only you know how {name} is normalized.",
                f"Pass --image-normalize with {CHOICES}; or {_OWN_CODE}.",
            )
        self._normalization = parse_normalization(chosen)
        if self._is_uint8 and self._normalization != NAMED[RAW_PIXELS]:
            raise BadInputError(
                f"{name} is uint8, so it takes the pixels as they are.",
                "Leave --image-normalize out.",
            )
        if max(len(self._normalization.mean), len(self._normalization.std)) > channels:
            raise BadInputError(
                f"--image-normalize {chosen} is for three channels, and {name} has one.",
                "Give one mean and one std, such as 0.45/0.22.",
            )

    def __call__(self, path: Path) -> Array:
        """Returns one image, without a batch axis."""
        with Image.open(path) as stored:
            if stored.width * stored.height > _MOST_PIXELS:
                raise ValueError(f"it has more than {_MOST_PIXELS // 10**6} megapixels")
            image = ImageOps.exif_transpose(self._decoded(stored))
        pixels: Array = np.atleast_3d(np.asarray(self._fitted(image.convert(self._mode))))
        if not self._is_uint8:
            pixels = (pixels / 255 - self._normalization.mean) / self._normalization.std
        return pixels.transpose(2, 0, 1) if self._channels_first else pixels

    def _decoded(self, image: Image.Image) -> Image.Image:
        """Returns the image with 8 bits in a channel, and smaller if it is large."""
        is_large = image.width * image.height > _LARGE_PIXELS
        side = _SPARE_DETAIL * max(self._shorter_side, self._height, self._width)
        if is_large:
            image.draft(None, (side, side))  # A JPEG is then decoded at down to 1/8 of its size.
        if image.mode == "I;16":  # convert() would clip these to 255.
            image = image.point(lambda value: value / 257)
        if not is_large:
            return image
        if image.mode not in _MODES.values():
            image = image.convert(self._mode)
        return image.reduce(max(1, min(image.size) // side))

    def _fitted(self, image: Image.Image) -> Image.Image:
        """Rounds as torchvision's Resize and CenterCrop do."""
        width, height = self._width, self._height
        if not self._crops:
            return image.resize((width, height), Image.Resampling.BILINEAR)
        scales = (self._shorter_side, min(image.size)), (width, image.width), (height, image.height)
        new, old = max(scales, key=lambda scale: scale[0] / scale[1])
        size = (image.width * new // old, image.height * new // old)
        left, top = round((size[0] - width) / 2), round((size[1] - height) / 2)
        resized = image.resize(size, Image.Resampling.BILINEAR)
        return resized.crop((left, top, left + width, top + height))
