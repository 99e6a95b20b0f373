"""Features of the training images, which the density-based detectors share."""

import torch
from torch import Tensor
from torch.nn import functional

import bench

from ..toolkit.layers import to_feature_map


def check_class_counts(labels: Tensor, task: bench.Task, min_count: int) -> None:
    """Raise `Skip` if any class of `task` occurs fewer than `min_count` times in `labels`."""
    counts = labels.bincount(minlength=task.classes)
    if counts.min() < min_count:
        raise bench.Skip(
            f"class {int(counts.argmin())} has {int(counts.min())} training images; "
            f"at least {min_count} required"
        )


class ClassFeatures(bench.Part):
    """One layer's features of the training images, averaged over positions and grouped by class."""

    name = "class-features"

    layer: str = bench.option("penultimate", "Classifier layer from which features are extracted")
    images: int = bench.option(50_000, "Maximum number of training images to use", ge=1)

    by_class: list[Tensor] = bench.fitted()

    @torch.no_grad()
    def fit(self, context: bench.Context) -> None:
        sample = context.training[: self.images]
        check_class_counts(sample.labels, context.task, 1)
        features = torch.cat(
            [pool_features(context.classifier.features(x, self.layer)) for x, _ in sample.batches()]
        )
        self.by_class = [features[sample.labels == label] for label in range(context.task.classes)]


def pool_features(features: Tensor) -> Tensor:
    """Return `features` averaged over spatial positions."""
    return to_feature_map(features).mean(dim=(2, 3))


class ClassFeaturesMixin:
    """Options for comparing an image's pooled features with those of the training images."""

    layer: str = bench.option("penultimate", "Classifier layer from which features are extracted")
    normalize: bool = bench.option(
        False, "Scale the features to unit L2 norm, since an attack may reduce their norm"
    )
    bank: ClassFeatures = bench.shared("layer")

    def _scale_features(self, features: Tensor) -> Tensor:
        """Return `features` in float64, scaled to unit L2 norm if `normalize` is set."""
        return functional.normalize(features.double()) if self.normalize else features.double()

    def get_class_features(self, label: int) -> Tensor:
        """Return the training features of class `label` in float64."""
        return self._scale_features(self.bank.by_class[label])

    def predict_with_features(self, images: Tensor, classifier: bench.Classifier) -> tuple[Tensor, Tensor]:
        """Return the predictions of `classifier` for `images`, and the pooled features in float64."""
        logits, features = classifier.read(images, [self.layer])
        return logits.argmax(dim=1), self._scale_features(pool_features(features[self.layer]))
