"""Carlini-Wagner L2 attacks, which minimize the norm of a successful perturbation."""

from torch import Tensor
lazy from art.attacks.evasion import CarliniL2Method

import bench

from .. import citations
lazy from ..toolkit.art_bridge import estimator, generate
lazy from ..toolkit.carlini_wagner import BatchedCarliniWagner


class CarliniWagnerL2(bench.Attack):
    """A search for the minimum L2 perturbation with which the target class is predicted."""

    name = "cw-lc"
    paper = citations.CARLINI
    norm = "l2"
    batch_independent = True

    steps: int = bench.option(
        36, "Number of gradient steps; an image with no success halfway restarts with twice as many", ge=5
    )

    def generate(self, images: Tensor, labels: Tensor, targets: Tensor, context: bench.AttackContext) -> Tensor:
        model = estimator(context.classifier, exact=False)
        exact_model = context.classifier.prepared() if model.model.is_reduced_precision else None
        attack = BatchedCarliniWagner(
            model, self.goal, context.classifier.batch_size, self.steps, context.rounded, exact_model
        )
        return attack.generate_tensors(images, self.goal.classes(labels, targets))


class CarliniWagnerL2HighConfidence(CarliniWagnerL2):
    """A search for the minimum L2 perturbation with which the target's posterior exceeds 0.9."""

    name = "cw-hc"

    posterior: float = bench.option(
        0.9, "Posterior that the target class must exceed; the protocol uses 0.9", ge=0.5, lt=1
    )

    @property
    def goal(self) -> bench.Goal:
        return bench.Goal("targeted", posterior=self.posterior)


class CarliniWagnerL2Margin(CarliniWagnerL2):
    """A search for the minimum L2 perturbation with a logit margin of 14, as in the AC-GAN paper's loss."""

    name = "cw-margin"

    steps = 60
    margin: float = bench.option(14.0, "Logit margin that the target class must exceed", ge=0)

    @property
    def goal(self) -> bench.Goal:
        return bench.Goal("targeted", lead=self.margin)


class CarliniWagnerL2Untargeted(CarliniWagnerL2):
    """A search for the minimum L2 perturbation with which any incorrect class is predicted."""

    name = "cw-untargeted"

    @property
    def goal(self) -> bench.Goal:
        return bench.Goal("untargeted")


class ArtCarliniWagner(bench.Attack):
    """ART's CarliniL2Method with its default settings. It is slow, and ignores 8-bit rounding."""

    name = "cw-art"
    paper = citations.CARLINI
    norm = "l2"

    confidence: float = bench.option(0.0, "Logit margin that the target class must exceed", ge=0)
    rate: float = bench.option(0.01, "Initial step size of ART's line search", gt=0)
    searches: int = bench.option(10, "Number of binary search steps for the constant c", ge=1)
    steps: int = bench.option(10, "Number of optimization steps per binary search step", ge=1)
    constant: float = bench.option(0.01, "Initial value of the constant c", gt=0)

    def generate(self, images: Tensor, labels: Tensor, targets: Tensor, context: bench.AttackContext) -> Tensor:
        attack = CarliniL2Method(
            estimator(context.classifier),
            confidence=self.confidence,
            targeted=True,
            learning_rate=self.rate,
            binary_search_steps=self.searches,
            max_iter=self.steps,
            initial_const=self.constant,
            batch_size=len(images),
            verbose=False,
        )
        return generate(attack, images, targets)
