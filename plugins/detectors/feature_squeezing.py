"""Feature Squeezing: the largest L1 distance between the posteriors of an image and of its squeezed copies.

The squeezers are the authors' best joint ones: 1 bit and a 2x2 median for grayscale images; 5 bits, a 2x2
median and non-local means for color. Non-local means runs in RGB here, whereas OpenCV's runs in Lab.
"""

from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

import bench


def apply_median_filter(images: Tensor) -> Tensor:
    """Return `images` after a 2x2 median filter that takes the upper middle value, as SciPy's does."""
    padded = functional.pad(images, (1, 0, 1, 0), mode="replicate")
    return padded.unfold(2, 2, 1).unfold(3, 2, 1).flatten(4).sort(dim=4).values[..., 2]


def apply_non_local_means(images: Tensor, radius: int, strength: float) -> Tensor:
    """Return `images` with each pixel replaced by a weighted mean of the pixels within `radius`.

    A weight decays with the distance between the 3x3 patches, on the scale `strength`, and has no gradient.
    """
    height, width = images.shape[2:]
    padded = functional.pad(images, (radius,) * 4, mode="replicate")
    weighted_sum, weight_sum = torch.zeros_like(images), torch.zeros_like(images[:, :1])
    for top, left in product(range(2 * radius + 1), repeat=2):
        shifted = padded[:, :, top : top + height, left : left + width]
        squared_difference = (shifted - images).detach().square().mean(dim=1, keepdim=True)
        weight = (
            functional.avg_pool2d(squared_difference, 3, 1, 1, count_include_pad=False) / -(strength**2)
        ).exp()
        weighted_sum, weight_sum = weighted_sum + weight * shifted, weight_sum + weight
    return weighted_sum / weight_sum


class FeatureSqueezing(bench.Detector):
    """The change of the posterior when the image's bit depth is reduced or the image is smoothed."""

    name = "feature-squeezing"
    paper = "Xu, Evans and Qi (2018), Feature Squeezing: Detecting Adversarial Examples in Deep Neural Networks"

    bits: int | None = bench.option(
        None, "Bit depth after squeezing; by default 1 for grayscale images and 5 for color", ge=1, le=8
    )
    radius: int = bench.option(
        6, "Search radius of non-local means, for color images; 0 disables the filter", ge=0
    )
    strength: float = bench.option(2.0, "Filter strength of non-local means, in 8-bit levels", gt=0)

    def _compute_log_distance(
        self, images: Tensor, classifier: bench.Classifier, straight_through: bool
    ) -> Tensor:
        is_grayscale = images.shape[1] == 1
        max_level = 2 ** (self.bits or (1 if is_grayscale else 5)) - 1
        rounded = (images.detach() * max_level).round() / max_level
        squeezed_images = [
            rounded + (images - images.detach()) if straight_through else rounded,
            apply_median_filter(images),
        ]
        if self.radius and not is_grayscale:
            squeezed_images.append(apply_non_local_means(images, self.radius, self.strength / 255))
        posterior = classifier(images).double().softmax(dim=1)
        distances = torch.stack(
            [
                (classifier(squeezed).double().softmax(dim=1) - posterior).abs().sum(1)
                for squeezed in squeezed_images
            ]
        )
        return (distances.amax(dim=0) + 1e-30).log()

    def score(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        return self._compute_log_distance(images, classifier, straight_through=False)

    def surrogate(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        """Return the score of `images`, with a straight-through gradient for the rounding."""
        return self._compute_log_distance(images, classifier, straight_through=True)
