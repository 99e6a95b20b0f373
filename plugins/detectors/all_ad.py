"""All-AD: one Gaussian over `[D(x), p_D(d | x), G-AD's error]`, fitted on clean tuning images.

The score is the squared Mahalanobis distance, which orders images as the paper's p-value does.
"""

import torch
from torch import Tensor

import bench

from .. import citations
from ..parts.ac_gan import AcGan
from ..toolkit.gaussian import compute_whitening_matrix
from ..toolkit.latent_search import LatentSearchMixin
from .d_ad import compute_discriminator_log_probs


class AllAd(LatentSearchMixin, bench.Detector):
    """The Mahalanobis distance of the AC-GAN's three statistics from those of clean images."""

    name = "all-ad"
    paper = citations.AC_GAN

    logarithms: bool = bench.option(
        True, "Model the two probabilities in log space, where they do not saturate"
    )
    gan: AcGan = bench.shared()

    mean: Tensor = bench.fitted()
    whiten: Tensor = bench.fitted()

    def _compute_statistics(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        predictions = classifier(images).argmax(dim=1)
        reconstruction = self.find_closest_images(
            self.gan.generate_images, self.gan.latent, images, predictions, self.gan.seed
        )
        log_probs = torch.stack(compute_discriminator_log_probs(self.gan, images, classifier), dim=1)
        error = (images - reconstruction).square().sum(dim=(1, 2, 3))
        return torch.cat([log_probs if self.logarithms else log_probs.exp(), error[:, None]], dim=1)

    @torch.no_grad()
    def fit(self, context: bench.Context) -> None:
        if len(context.tuning) < 4:
            raise bench.Skip(f"fitting requires at least 4 tuning images, got {len(context.tuning)}")
        clean_statistics = torch.cat(
            [self._compute_statistics(images, context.classifier) for images, _ in context.tuning.batches()]
        )
        self.mean, scale = clean_statistics.mean(dim=0), clean_statistics.std(dim=0) + 1e-12
        self.whiten = (
            compute_whitening_matrix(((clean_statistics - self.mean) / scale).T.cov()) / scale[:, None]
        )

    def score(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        return ((self._compute_statistics(images, classifier) - self.mean) @ self.whiten).square().sum(dim=1)
