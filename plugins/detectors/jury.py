"""Jury: three statistics that test the prediction d, none of which is trained on attacks on the classifier.

- The accurate members are the classifier on shifted views and a network trained with noise. Their mean log-odds
  against d detect small perturbations, which do not transfer to them.
- The patch noise level detects large perturbations.
- An adversarially trained network is less accurate, but is the hardest for an aware attacker to change.

Each statistic becomes `e = -log p` by an exponential fit to its tail on clean tuning images, and the score is
`log sum exp(e)`. The robust network needs most of the false positives at a 5% threshold, but its frequent
moderate values must not outrank confident detections by the other two. So its e is increased by `boost` and
saturates at `ceiling`: the other statistics account for the first false positives, and the robust network for
the rest up to 5%.
"""

import torch
from torch import Tensor
from torch.nn import functional

import bench

from .. import citations
from ..parts.patch_noise import PatchNoise
from ..toolkit.jury_ensemble import JuryEnsembleMixin
from ..toolkit.tail_probability import TailParameters, compute_negative_log_p, fit_tails

_SATURATION_SLOPE = 0.1
"""The slope of the robust network's e above `ceiling`. It is nonzero to avoid gradient masking."""
_NOISE_OFFSET = 0.75
"""Subtracted from the patch noise's e: its detections are far in the tail, so it needs few false positives."""
_ROBUST_LOGIT_SCALE = 3
"""The scale of the robust network's logits. Its log-odds then compare d with the best other class instead of
all other classes.
"""


class Jury(JuryEnsembleMixin, bench.Detector):
    """Auxiliary classifiers, shifted views and patch noise, combined by their clean tail probabilities."""

    name = "jury"
    paper = citations.JURY

    boost: float = bench.option(1.0, "Offset added to the robust network's -log p")
    ceiling: float = bench.option(4.7, "Value above which the robust network's -log p saturates")
    patches: PatchNoise = bench.shared()

    tails: TailParameters = bench.fitted()

    def check(self) -> None:
        if not self.members:
            raise bench.InputError(
                f"detector.jury.members must contain at least one member, got {self.members}"
            )

    def _compute_statistics(self, images: Tensor, classifier: bench.Classifier) -> tuple[Tensor, Tensor]:
        """Return the predictions for `images`, and one column per statistic with the robust network's last."""
        predictions, (accurate, robust) = (
            classifier(images).argmax(dim=1),
            self.compute_member_log_probs(images, classifier),
        )
        columns = [self.patches.compute_noise_level(images)] if "noise" in self.members else []
        scaled_members = ((1, accurate), (_ROBUST_LOGIT_SCALE, robust))
        columns += [
            -bench.log_odds(scale * log_probs, predictions)
            for scale, log_probs in scaled_members
            if log_probs is not None
        ]
        return predictions, torch.stack(columns, dim=1).double()

    @torch.no_grad()
    def fit(self, context: bench.Context) -> None:
        # Misclassified images resemble adversarial ones and would widen the tails, so they are excluded.
        clean_statistics = []
        for images, labels in context.tuning.batches():
            predictions, statistics = self._compute_statistics(images, context.classifier)
            clean_statistics.append(statistics[predictions == labels])
        self.tails = fit_tails(torch.cat(clean_statistics))

    def compute_negative_log_p(self, images: Tensor, classifier: bench.Classifier) -> tuple[Tensor, Tensor]:
        """Return `-log p` of `images` as columns: the non-robust members, and the robust one plus `boost`."""
        negative_log_p = compute_negative_log_p(self.tails, self._compute_statistics(images, classifier)[1])
        negative_log_p[:, 0] -= _NOISE_OFFSET * ("noise" in self.members)
        non_robust_count = negative_log_p.shape[1] - ("robust" in self.members)
        return negative_log_p[:, :non_robust_count], negative_log_p[:, non_robust_count:] + self.boost

    def score(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        non_robust, robust = self.compute_negative_log_p(images, classifier)
        saturated = robust - (1 - _SATURATION_SLOPE) * functional.softplus(robust - self.ceiling, beta=3)
        return torch.cat([non_robust, saturated], dim=1).logsumexp(dim=1)
