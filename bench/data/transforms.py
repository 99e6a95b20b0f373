"""Conversion of images to the input size and channel count of a classifier."""

from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from .raw_dataset import Pixels

MAX_SIDE = 1024


class ImageFormat(NamedTuple):
    """The target image size and channel count. A field that is None keeps the dataset's value."""

    size: tuple[int, int] | None = None
    """The target (height, width)."""
    channels: int | None = None

    def resize_and_crop(self, images: Pixels) -> Pixels:
        """Return the NCHW `images` converted to `channels`, scaled to cover `size` and center-cropped."""
        channels, size = self.channels or images.shape[1], self.size or images.shape[2:]
        if images.shape[1:] == (channels, *size):
            return images
        resized_images = []
        for image in images.transpose(0, 2, 3, 1):
            pil_image = Image.fromarray(image[..., 0] if images.shape[1] == 1 else image)
            resized_image = ImageOps.fit(pil_image.convert("L" if channels == 1 else "RGB"), (size[1], size[0]))
            resized_images.append(np.atleast_3d(np.asarray(resized_image)))
        return np.stack(resized_images).transpose(0, 3, 1, 2)
