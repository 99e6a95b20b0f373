"""L-infinity attacks that step along the sign of the gradient."""

from typing import ClassVar

from torch import Tensor, nn
lazy from art.attacks.evasion import FastGradientMethod

import bench

from ..toolkit.budgets import FixedEpsilonAttack, TargetableAttack, get_fgsm_budget
lazy from ..toolkit.art_bridge import estimator, generate, wrap_network
lazy from ..toolkit.projected_gradient import BatchedProjectedGradient


class Fgsm(TargetableAttack):
    """One gradient sign step of the full budget: 51/255 on grayscale images, 13/255 on color images."""

    name = "fgsm"
    paper = "Goodfellow, Shlens and Szegedy (2015), Explaining and Harnessing Adversarial Examples"
    min_successes = 200

    def default_budget(self, task: bench.Task) -> float:
        return get_fgsm_budget(task)

    def generate(self, images: Tensor, labels: Tensor, targets: Tensor, context: bench.AttackContext) -> Tensor:
        attack = FastGradientMethod(
            estimator(context.classifier),
            eps=context.budget,
            eps_step=context.budget,
            targeted=self.targeted,
            batch_size=len(images),
        )
        return generate(attack, images, self.goal.classes(labels, targets))


class Pgd(FixedEpsilonAttack):
    """Projected gradient descent from a random start: 76/255 on grayscale images, 8/255 on color images."""

    name = "pgd"
    paper = "Madry et al. (2018), Towards Deep Learning Models Resistant to Adversarial Attacks"
    batch_independent = True
    random_start: ClassVar[bool] = True
    """Whether the search starts at a random point within the budget."""
    momentum: ClassVar[float] = 0.0
    """The decay of the sum of normalized gradients whose sign each step follows."""

    steps: int = bench.option(40, "Number of gradient steps, each of size 2.5 * budget / steps", ge=1)

    def get_gradient_network(self, classifier: bench.Classifier) -> nn.Module:
        """Return the network whose gradient the attack on `classifier` follows."""
        return classifier.prepared(exact=False)

    def generate(self, images: Tensor, labels: Tensor, targets: Tensor, context: bench.AttackContext) -> Tensor:
        assert context.budget is not None
        classifier = context.classifier
        attack = BatchedProjectedGradient(
            wrap_network(self.get_gradient_network(classifier), classifier.task, images.device),
            self.targeted,
            classifier.batch_size,
            context.budget,
            self.steps,
            context.seed if self.random_start else None,
            self.momentum,
        )
        return attack.generate_tensors(images, self.goal.classes(labels, targets))


class FgsmUntargeted(Fgsm):
    """Untargeted FGSM."""

    name = "fgsm-untargeted"
    targeted = False


class PgdUntargeted(Pgd):
    """Untargeted PGD."""

    name = "pgd-untargeted"
    targeted = False
