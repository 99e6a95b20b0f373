"""The task metadata that is available to a plugin before it receives any image."""

from math import prod

from pydantic import BaseModel

from .errors import InputError, format_unknown_name


class Task(BaseModel, frozen=True):
    """The class count and the shapes of the images and the classifier's layers, without the batch dimension."""

    shape: tuple[int, int, int]
    """The channel count, height and width of an image."""
    classes: int
    """The number of classes."""
    layers: dict[str, tuple[int, ...]] = {}
    """The shape of each layer's features, by layer name."""
    stages: tuple[str, ...] = ()
    """The name of the last layer at each resolution, or in each quarter of a transformer, in forward order."""

    @property
    def grey(self) -> bool:
        """Whether the images have a single channel."""
        return self.shape[0] == 1

    @property
    def batch_size(self) -> int:
        """The number of images that are attacked, scored and cached as one batch."""
        return min(256, max(16, 400_000 // prod(self.shape)))

    def get_layer_shape(self, name: str) -> tuple[int, ...]:
        """Return the feature shape of the layer `name`. Raise `InputError` if there is no such layer."""
        if name not in self.layers:
            raise InputError(format_unknown_name("layer", name, self.layers))
        return self.layers[name]
