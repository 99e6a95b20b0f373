"""Decoding of image files to uint8 arrays."""

import stat
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from ..core.errors import InputError
from . import arrays
from .raw_dataset import Pixels
from .transforms import MAX_SIDE

File = Path | IO[bytes]
_GRAYSCALE_MODES = {"1", "L", "LA", "F", "I", "I;16", "I;16B", "I;16L"}


@contextmanager
def _open_image(file: File, source_name: str) -> Iterator[Image.Image]:
    """Yield the image in `file`. Re-raise decoding errors as an `InputError` that names `source_name`."""
    try:
        if isinstance(file, Path) and not stat.S_ISREG(file.stat().st_mode):  # Opening a pipe would block.
            raise InputError("not a regular file")
        with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
            image = Image.open(file)
        with image:
            yield image
    except Image.DecompressionBombError, Image.DecompressionBombWarning:
        raise InputError(f"{source_name} exceeds the limit of {Image.MAX_IMAGE_PIXELS:,} pixels") from None
    except Exception as error:  # Pillow's decoders raise many exception types for malformed files.
        raise InputError(f"{source_name} is not a readable image: {_format_cause(error)}") from None


def _format_cause(error: Exception) -> str:
    """Return the cause of a decoding `error`, without the file's path."""
    if isinstance(error, UnidentifiedImageError):
        return "unrecognized image format"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return (
        str(error)
        if isinstance(error, OSError | SyntaxError | ValueError | InputError)
        else type(error).__name__
    )


def is_grayscale(image: Image.Image) -> bool:
    """Return whether the Pillow mode of `image` is grayscale."""
    return image.mode in _GRAYSCALE_MODES


def find_most_common_size(files: Iterable[tuple[File, str]]) -> tuple[int, int]:
    """Return the most common (height, width) among `files`, after applying the EXIF orientation."""
    size_counts, example_names = Counter[tuple[int, int]](), {}
    for file, source_name in files:
        with _open_image(file, source_name) as image:
            # Call the base class's getexif(): the PNG override decodes the whole file to find a trailing chunk.
            is_transposed = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            size = image.size if is_transposed and image.format != "TIFF" else image.size[::-1]
        size_counts[size] += 1
        example_names[size] = source_name
    ((size, _),) = size_counts.most_common(1)
    if max(size) > MAX_SIDE:
        raise InputError(
            f"{example_names[size]} is {size[1]}x{size[0]}, but height and width must be at most {MAX_SIDE} "
            "pixels; pass the classifier's input size as --size"
        )
    return size


@dataclass(frozen=True)
class Decoder:
    """Decodes the images of one dataset to one channel if `grayscale`, otherwise to RGB."""

    grayscale: bool

    @classmethod
    def infer_color_mode(cls, files: Iterable[tuple[File, str]]) -> Decoder:
        """Return a decoder for `files`, which are (file, source name) pairs.

        It is grayscale if no image contains color and more images are stored in a grayscale mode than as RGB.
        """
        grayscale_majority = 0
        for file, source_name in files:
            with _open_image(file, source_name) as image:
                if not is_grayscale(image) and np.ptp(cls(grayscale=False).convert_image(image), axis=0).any():
                    return cls(grayscale=False)
                grayscale_majority += -1 if image.mode == "RGB" else is_grayscale(image)
        return cls(grayscale=grayscale_majority > 0)

    def decode(self, file: File, source_name: str) -> Pixels:
        """Return the image in `file` as CHW with its EXIF orientation applied. Errors name `source_name`."""
        with _open_image(file, source_name) as image:
            ImageOps.exif_transpose(image, in_place=True)
            return self.convert_image(image)

    def convert_image(self, image: Image.Image) -> Pixels:
        """Return `image` as a CHW uint8 array in this decoder's color mode."""
        if image.mode == "F":  # Pillow would truncate floats in [0, 1] to black.
            image = Image.fromarray(arrays.convert_to_uint8(np.asarray(image), "the image"))
        if image.mode.startswith("I"):  # Pillow would clip 16-bit values instead of scaling them.
            image = Image.fromarray(np.rint(np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
        if "transparency" in image.info:
            image = image.convert("RGBA")
        return np.atleast_3d(np.asarray(image.convert("L" if self.grayscale else "RGB"))).transpose(2, 0, 1)
