"""The data of the report's plots. The report renders them, so that labels are not rasterized."""

import base64
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
lazy from PIL import Image

from ..core.threat import to_uint8
from .context import Attacked


@dataclass(frozen=True)
class Grid:
    """A plot of named rows of images."""

    title: str
    """The title of the plot."""
    rows: Mapping[str, Tensor]
    """The images of each row, keyed by row name: NCHW in [0, 1], with 1 or 3 channels."""
    captions: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """One caption per image, keyed by row name. Rows may be omitted."""

    def to_json(self) -> dict[str, Any]:
        """Return the plot as a JSON-serializable dict, with the images as base64-encoded PNG."""
        rows = [
            {
                "name": name,
                "images": [_encode_png(image) for image in images],
                "captions": list(self.captions.get(name, [])),
            }
            for name, images in self.rows.items()
        ]
        return {"type": "grid", "title": self.title, "rows": rows}


@dataclass(frozen=True)
class Scatter:
    """A scatter plot of named groups of 2D points."""

    title: str
    """The title of the plot."""
    groups: Mapping[str, Tensor]
    """The points of each group as a tensor of shape (N, 2), keyed by group name."""

    def to_json(self) -> dict[str, Any]:
        """Return the plot as a JSON-serializable dict, with coordinates rounded to 4 decimals."""
        groups = {name: points.double().round(decimals=4).tolist() for name, points in self.groups.items()}
        return {"type": "scatter", "title": self.title, "groups": groups}


Plot = Grid | Scatter
"""A plot that a plugin's `illustrate` may return."""


class ConfusedClassPair(NamedTuple):
    """The two classes that the classifier confuses most, with targeted attacks from the first to the second."""

    names: tuple[str, str]
    """The names of the source class and the target class."""
    source: Tensor
    """Clean images of the source class."""
    target: Tensor
    """Clean images of the target class."""
    attacked: Tensor
    """Adversarial images of the source class that are classified as the target class."""


@dataclass(frozen=True)
class Samples:
    """The example images that a fitted plugin's `illustrate` receives."""

    attacked: Mapping[str, Attacked]
    """A few successful adversarial images of each attack, keyed by attack label."""
    pair: Callable[[], ConfusedClassPair | None]
    """A function that returns the most confused class pair, or None if no targeted attack ran or succeeded."""


def _encode_png(image: Tensor) -> str:
    pixels = to_uint8(image).cpu().permute(1, 2, 0).squeeze(2)
    Image.fromarray(pixels.numpy()).save(buffer := io.BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()
