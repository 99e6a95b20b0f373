"""Subset scanning: the Berk-Jones score `max_a n(p <= a) log(1 / a)` of one layer's units, for a up to 0.5.

A unit's p is the fraction of clean images that activate it at least as much. These are the scores of ART's
SubsetScanningDetector, computed for a whole batch at once.
"""

import torch
from torch import Tensor
from torch.nn import functional

import bench

from ..toolkit.layers import downsample_features


class SubsetScanning(bench.Detector):
    """The number and significance of a layer's activations that are higher than on clean images."""

    name = "subset-scanning"
    paper = "Speakman et al. (2018), Subset Scanning Over Neural Network Activations"

    layer: str | None = bench.option(
        None, "Classifier layer from which features are extracted; by default the first stage"
    )
    images: int = bench.option(
        1000, "Number of training images that give each unit's background distribution", ge=2
    )

    background: Tensor = bench.fitted()

    def _extract_activations(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        layer = self.layer or [*classifier.task.stages, "penultimate"][0]
        return downsample_features(classifier.features(images, layer), 32).flatten(1)

    @torch.no_grad()
    def fit(self, context: bench.Context) -> None:
        clean_activations = torch.cat(
            [
                self._extract_activations(x, context.classifier)
                for x, _ in context.training[: self.images].batches()
            ]
        )
        self.background = clean_activations.T.sort(dim=1).values.contiguous()

    def score(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        background_count, activations = (
            self.background.shape[1],
            self._extract_activations(images, classifier).detach(),
        )
        higher_counts = background_count - torch.searchsorted(self.background, activations.T.contiguous()).T
        histogram = higher_counts.new_zeros(len(images), background_count + 1).scatter_add_(
            1, higher_counts, torch.ones_like(higher_counts)
        )
        p_values = torch.arange(1, background_count + 2, dtype=torch.float64, device=images.device) / (
            background_count + 1
        )
        return (histogram.cumsum(dim=1) * -p_values.log())[:, p_values <= 0.5].amax(dim=1)

    def surrogate(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        """Return the score of `images`, with the gradient of a soft count of the units in their upper tail."""
        background_count, activations = self.background.shape[1], self._extract_activations(images, classifier)
        median, upper_decile = (
            self.background[:, background_count // 2],
            self.background[:, background_count * 9 // 10],
        )
        scale = self.background[:, background_count * 99 // 100] - median
        soft_count = functional.softsign(
            (activations - (median + upper_decile) / 2) / (scale + 0.1 * scale.mean() + 1e-9) * 4
        ).sum(dim=1)
        return self.score(images, classifier) + (soft_count - soft_count.detach())
