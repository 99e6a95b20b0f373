"""LID: in each layer, `-1 / mean(log(r_i / r_k))` over the k nearest clean images; then logistic regression.

The original takes the neighbors from the batch under test. Here they are fixed training images, so that a
score is independent of the other images in the batch.
"""

import torch
from torch import Tensor
lazy from sklearn.linear_model import LogisticRegression

import bench

from ..toolkit.attack_examples import AttackExamplesMixin
from ..toolkit.layers import downsample_features


class Lid(AttackExamplesMixin, bench.Detector):
    """The local intrinsic dimensionality of the classifier's features, weighted by logistic regression."""

    name = "lid"
    paper = "Ma et al. (2018), Characterizing Adversarial Subspaces Using Local Intrinsic Dimensionality"

    layers: list[str] | None = bench.option(
        None, "Layers to use; by default every stage and the penultimate layer"
    )
    neighbours: int = bench.option(20, "Number of nearest neighbors, k", ge=2)
    references: int = bench.option(
        100, "Number of clean reference images that are searched for neighbors", ge=2
    )

    banks: dict[str, Tensor] = bench.fitted()
    weights: Tensor = bench.fitted()

    def _extract_features(
        self, images: Tensor, classifier: bench.Classifier, layers: list[str]
    ) -> dict[str, Tensor]:
        features = classifier.read(images, layers)[1]
        return {name: downsample_features(features[name]).flatten(1) for name in layers}

    def _compute_log_lid(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        """Return the log LID estimates of `images`, with one column per layer."""
        columns = []
        for name, features in self._extract_features(images, classifier, list(self.banks)).items():
            distances = torch.cdist(features.double(), self.banks[name].double()) + 1e-9
            nearest = distances.topk(min(self.neighbours, distances.shape[1]), largest=False).values
            columns.append(1 / ((nearest[:, -1:] / nearest).log().mean(dim=1) + 1e-6))
        return torch.stack(columns, dim=1).log()

    @torch.no_grad()
    def fit(self, context: bench.Context) -> None:
        layers = self.layers or [*context.task.stages, "penultimate"]
        # The references are the last training images, since `collect_examples` attacks the first.
        batch_features = [
            self._extract_features(x, context.classifier, layers)
            for x, _ in context.training[-self.references :].batches()
        ]
        self.banks = {name: torch.cat([batch[name] for batch in batch_features]) for name in sorted(layers)}
        benign, adversarial = self.collect_examples(
            context, lambda images: self._compute_log_lid(images, context.classifier)
        )
        examples = torch.cat([benign, adversarial]).cpu()
        scale, labels = examples.std(dim=0) + 1e-9, [0] * len(benign) + [1] * len(adversarial)
        regression = LogisticRegression(class_weight="balanced").fit(
            (examples - examples.mean(dim=0)) / scale, labels
        )
        self.weights = (torch.from_numpy(regression.coef_[0]) / scale).to(context.device)

    def score(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        return self._compute_log_lid(images, classifier) @ self.weights
