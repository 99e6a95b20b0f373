"""KD: the negative log Gaussian kernel density of the features under the predicted class's training set."""

import math

import torch
from torch import Tensor

import bench

from ..parts.class_features import ClassFeaturesMixin


class KernelDensity(ClassFeaturesMixin, bench.Detector):
    """Kernel density of the penultimate features under the predicted class."""

    name = "kd"
    paper = "Feinman et al. (2017), Detecting Adversarial Samples from Artifacts"

    bandwidth: float | None = bench.option(
        None, "Standard deviation of the kernel; by default the maximum-likelihood value on tuning images", gt=0
    )

    deviation: float = bench.fitted()

    def _compute_log_density(self, features: Tensor, classes: Tensor, bandwidths: Tensor) -> Tensor:
        """Return the log density of `features` under `classes`: one row per image, one column per bandwidth."""
        log_density = features.new_empty(len(features), len(bandwidths))
        for label in classes.unique().tolist():
            query_features, training_features = features[classes == label], self.get_class_features(label)
            squared_distances = torch.addmm(
                query_features.square().sum(1, keepdim=True) + training_features.square().sum(1),
                query_features,
                training_features.T,
                alpha=-2,
            )
            log_sums = [
                (squared_distances / (-2 * bandwidth**2)).logsumexp(dim=1) for bandwidth in bandwidths.tolist()
            ]
            log_density[classes == label] = torch.stack(log_sums, dim=1) - math.log(len(training_features))
        return log_density - features.shape[1] * (bandwidths * math.sqrt(2 * math.pi)).log()

    @torch.no_grad()
    def fit(self, context: bench.Context) -> None:
        if self.bandwidth is not None:
            self.deviation = self.bandwidth
            return
        training_features = torch.cat([self.get_class_features(label) for label in range(context.task.classes)])
        feature_std = float(training_features.var(dim=0).mean().sqrt()) or 1.0
        grid = feature_std * torch.logspace(-2.5, 0.5, 61, dtype=torch.float64, device=context.device)
        log_likelihood = torch.zeros_like(grid)
        for images, _ in context.tuning.batches():
            predictions, features = self.predict_with_features(images, context.classifier)
            log_likelihood += self._compute_log_density(features, predictions, grid).sum(dim=0)
        self.deviation = float(grid[log_likelihood.argmax()])

    def score(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        predictions, features = self.predict_with_features(images, classifier)
        return -self._compute_log_density(features, predictions, features.new_tensor([self.deviation]))[:, 0]
