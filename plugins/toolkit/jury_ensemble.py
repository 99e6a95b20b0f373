"""The ensemble of classifiers that the `jury` detector and corrector share."""

from contextlib import nullcontext
from typing import Literal

import torch
from torch import Tensor

import bench

from ..parts.auxiliary_classifiers import NoiseAugmentedClassifier, RobustClassifier
from .classifier_training import should_flip
from .shifted_views import create_shifted_views

Member = Literal["views", "noisy", "robust", "noise"]


class JuryEnsembleMixin:
    members: list[Member] = bench.option(
        ["views", "noisy", "robust", "noise"], "Ensemble members to use; omit some for an ablation"
    )
    flip: bool | None = bench.option(
        None, "Flip the views and training images horizontally; by default only for color images"
    )
    noisy: NoiseAugmentedClassifier = bench.shared("flip")
    robust: RobustClassifier = bench.shared("flip")

    def compute_member_log_probs(
        self, images: Tensor, classifier: bench.Classifier
    ) -> tuple[Tensor | None, Tensor | None]:
        """Return the log-posteriors of the accurate members' mean logits, and of the robust member, for
        `images`.

        Each is None if `members` excludes it.
        """
        views, accurate_logits = create_shifted_views(images, should_flip(self.flip, images.shape[1])), []
        if "views" in self.members:
            accurate_logits += [classifier(view) for view in views]
        with nullcontext() if classifier.exact else bench.fast(images.device):
            if "noisy" in self.members:
                accurate_logits += [self.noisy.network(view).float() for view in (images, views[0])]
            robust_log_probs = (
                self.robust.network(images).float().log_softmax(dim=1) if "robust" in self.members else None
            )
        accurate_log_probs = (
            torch.stack(accurate_logits).mean(dim=0).log_softmax(dim=1) if accurate_logits else None
        )
        return accurate_log_probs, robust_log_probs
