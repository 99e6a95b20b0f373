"""The shift gap: `logit(p(d | x)) - logit(p(d | views of x))`, for the classifier's prediction d.

The second posterior comes from the mean logits of two shifted views. An adversarial perturbation is aligned
with the classifier's pixel grid, so a shift removes much of the confidence that it created.
"""

import torch
from torch import Tensor

import bench

from ..toolkit.shifted_views import create_shifted_views

_MIN_FLIP_AGREEMENT = 0.8
"""Views are flipped if that preserves at least this fraction of the predictions that a shift preserves."""


class ShiftGap(bench.Detector):
    """The log-odds that the prediction loses on two shifted views. It needs no training images."""

    name = "shift-gap"
    paper = "evasion-bench (2027), Shift Gap"

    flip: bool | None = bench.option(
        None, "Flip the views horizontally; by default, if that preserves most tuning predictions"
    )

    flips_views: bool = bench.fitted()

    @torch.no_grad()
    def fit(self, context: bench.Context) -> None:
        if self.flip is not None:
            self.flips_views = self.flip
            return
        # Mirrored digits, text and arrows belong to other classes, so the image type cannot decide this.
        agreement_counts = {False: 0, True: 0}
        for images, _ in context.tuning[:256].batches():
            predictions = context.classifier(images).argmax(dim=1)
            for flip in agreement_counts:
                view_predictions = _compute_view_logits(images, context.classifier, flip).argmax(dim=1)
                agreement_counts[flip] += int((view_predictions == predictions).sum())
        self.flips_views = agreement_counts[True] >= _MIN_FLIP_AGREEMENT * agreement_counts[False]

    def score(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        logits = classifier(images)
        view_logits, predictions = (
            _compute_view_logits(images, classifier, self.flips_views),
            logits.argmax(dim=1),
        )
        return bench.log_odds(logits, predictions) - bench.log_odds(view_logits, predictions)


def _compute_view_logits(images: Tensor, classifier: bench.Classifier, flip: bool) -> Tensor:
    """Return the mean logits of the two views of `images`, from one forward pass."""
    return classifier(torch.cat(create_shifted_views(images, flip))).unflatten(0, (2, -1)).mean(dim=0)
