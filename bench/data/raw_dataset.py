"""The return type of all dataset readers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
Stream = Iterable[tuple[Pixels, NDArray[np.int64]]]
"""Batches of NCHW images, with their labels."""


@dataclass(frozen=True)
class RawDataset:
    """The image streams and class metadata of a dataset, before resizing and splitting."""

    train: Stream
    test: Stream | None = None
    """If None, the held-out images are taken from `train`."""
    class_names: Sequence[str] | None = None
    class_ids: Sequence[str] | None = None
    """Identifiers for matching classes to a model's outputs, if they differ from `class_names`."""
    infer_size: Callable[[], tuple[int, int]] | None = None
    """Returns the (height, width) to resize to. It is set only for formats that allow mixed image sizes."""
