"""The squared Mahalanobis distance to the predicted class's mean, under one covariance for all classes.

This is the AC-GAN paper's form. The original takes the nearest class, and adds input preprocessing and a
supervised combination of layers.
"""

import torch
from torch import Tensor
lazy from sklearn.covariance import ledoit_wolf, shrunk_covariance

import bench

from ..parts.class_features import ClassFeaturesMixin
from ..toolkit.gaussian import compute_whitening_matrix


class Mahalanobis(ClassFeaturesMixin, bench.Detector):
    """Mahalanobis distance of the penultimate features to the predicted class, with Ledoit-Wolf shrinkage."""

    name = "mahalanobis"
    paper = (
        "Lee et al. (2018), A Simple Unified Framework for Detecting Out-of-Distribution Samples "
        "and Adversarial Attacks"
    )

    shrinkage: float = bench.option(
        0.0, "Shrinkage towards a scaled identity, in addition to Ledoit-Wolf", ge=0, le=1
    )

    means: Tensor = bench.fitted()
    whiten: Tensor = bench.fitted()

    def fit(self, context: bench.Context) -> None:
        class_features = [self.get_class_features(label) for label in range(context.task.classes)]
        self.means = torch.stack([features.mean(dim=0) for features in class_features])
        residuals = torch.cat(
            [features - mean for features, mean in zip(class_features, self.means, strict=True)]
        )
        covariance, _ = ledoit_wolf(residuals.cpu().numpy(), assume_centered=True)
        self.whiten = compute_whitening_matrix(torch.from_numpy(shrunk_covariance(covariance, self.shrinkage)))
        del self.bank

    def score(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        predictions, features = self.predict_with_features(images, classifier)
        return ((features - self.means[predictions]) @ self.whiten).square().sum(dim=1)
