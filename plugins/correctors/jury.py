"""The jury's ensemble as a corrector, which predicts the true class."""

import torch
from torch import Tensor

import bench

from .. import citations
from ..toolkit.jury_ensemble import JuryEnsembleMixin

_ROBUST_WEIGHT = 0.5


class Jury(JuryEnsembleMixin, bench.Corrector):
    """The summed log-posteriors of the jury's auxiliary classifiers and shifted views."""

    name = "jury"
    paper = citations.JURY

    def check(self) -> None:
        if not set(self.members) - {"noise"}:
            raise bench.InputError(
                f"corrector.jury.members must contain 'views', 'noisy' or 'robust', got {self.members}"
            )

    def correct(self, images: Tensor, classifier: bench.Classifier) -> Tensor:
        weighted_members = zip(
            (1, _ROBUST_WEIGHT), self.compute_member_log_probs(images, classifier), strict=True
        )
        return torch.stack(
            [weight * log_probs for weight, log_probs in weighted_members if log_probs is not None]
        ).sum(dim=0)
