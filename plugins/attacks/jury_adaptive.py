"""An attack specific to the jury detector, to validate its `defeat` under the generic adaptive attack.

The jury's score saturates its robust member, and its largest term dominates the gradient. This attack minimizes
the members' unsaturated `-log p`, and penalizes all members near the threshold simultaneously.
"""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

import bench

from .. import citations
from ..detectors.jury import Jury
from .adaptive import Adaptive, AdaptiveUntargeted

_THRESHOLD_MARGIN = 1.5
"""Margin below the threshold at which the non-robust members are held, so that the robust member can use the
rest.
"""


class JuryAdaptiveAttack(Adaptive):
    """The adaptive attack with a loss that is specific to the members of the jury detector."""

    name = "jury-breaker"
    paper = citations.JURY

    def create_surrogate(self, defence: bench.Defence) -> Callable[[Tensor, bench.Classifier], Tensor]:
        jury, threshold = defence.method, defence.threshold
        if not isinstance(jury, Jury):
            raise bench.Skip(f"{self.title} supports only detector jury, got {jury.title}")

        def compute_surrogate_score(images: Tensor, classifier: bench.Classifier) -> Tensor:
            non_robust, robust = jury.compute_negative_log_p(images, classifier)
            penalty = 0.3 * functional.softplus(non_robust - threshold + _THRESHOLD_MARGIN).sum(dim=1)
            return penalty + (robust.sum(dim=1) if robust.shape[1] else threshold - _THRESHOLD_MARGIN)

        return compute_surrogate_score


class JuryAdaptiveAttackUntargeted(JuryAdaptiveAttack, AdaptiveUntargeted):
    """The untargeted adaptive attack with a loss that is specific to the members of the jury detector."""

    name = "jury-breaker-untargeted"
