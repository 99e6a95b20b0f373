"""The energy of an image in the patch directions in which clean images have the least variance."""

import torch
from torch import Tensor
from torch.nn import functional

import bench

_QUANTIZATION_VARIANCE = 1 / 255**2 / 12
"""The variance that 8-bit quantization adds to each pixel."""


class PatchNoise(bench.Part):
    """The principal components of small training image patches that have the least variance."""

    name = "patch-noise"
    needs_classifier = False

    side: int = bench.option(4, "Side of a patch in pixels", ge=2)
    share: float = bench.option(
        0.25, "Fraction of the principal components to keep, starting from the least variance", gt=0, le=1
    )

    filters: Tensor = bench.fitted()

    @torch.no_grad()
    def fit(self, context: bench.Context) -> None:
        channels, height, width = context.task.shape
        patch_size = min(self.side, height), min(self.side, width)
        sample = context.training[: max(64, 2_000_000 // (height * width))]
        moments: Tensor = torch.zeros(())
        for images, _ in sample.batches():
            patches = (
                functional.unfold(images, patch_size, stride=patch_size).transpose(0, 1).flatten(1).double()
            )
            moments = moments + patches @ patches.T / patches.shape[1] * len(images) / len(sample)
        eigenvalues, eigenvectors = torch.linalg.eigh(moments)
        component_count = max(1, round(self.share * len(eigenvalues)))
        whitened = (
            eigenvectors[:, :component_count] / (eigenvalues[:component_count] + _QUANTIZATION_VARIANCE).sqrt()
        )
        self.filters = whitened.T.reshape(component_count, channels, *patch_size).float()

    def compute_noise_level(self, images: Tensor) -> Tensor:
        """Return the mean log patch energy of `images`. Noise raises it in smooth patches, so texture cannot
        mask it.
        """
        energy = functional.conv2d(images, self.filters, stride=2).square().mean(dim=1)
        min_energy = _QUANTIZATION_VARIANCE * self.filters.square().sum() / len(self.filters)
        return (energy + min_energy).log().mean(dim=(1, 2))
