"""Additional ART attacks: four with settings for 8-bit images, and a wrapper for any other by class name."""

import inspect
from typing import Any, Literal

import torch
from torch import Tensor
lazy from art.attacks import EvasionAttack, evasion

import bench

from .. import citations
from ..toolkit.budgets import FixedEpsilonAttack, TargetableAttack, get_pgd_budget
lazy from ..toolkit.art_bridge import estimator, generate


def _create_art_attack(name: str, context: bench.AttackContext, exact: bool, **arguments: Any) -> Any:
    """Return the ART attack `name`, constructed with `arguments` for `estimator(context.classifier, exact)`."""
    return getattr(evasion, name)(estimator(context.classifier, exact), **arguments)


@torch.no_grad()
def _apply_overshoot(
    images: Tensor,
    adversarial_images: Tensor,
    classes: Tensor,
    context: bench.AttackContext,
) -> Tensor:
    """Return `adversarial_images` with each perturbation scaled up until it still succeeds after rounding.

    Minimum-norm attacks end on the decision boundary, where rounding can undo the misclassification.
    """
    best_images, indices = adversarial_images.clone(), torch.arange(len(images), device=images.device)
    for factor in (1, 1.01, 1.02, 1.05, 1.1, 1.2, 1.5, 2, 3, 5) if context.rounded else (1, 1.001):
        scaled_images = bench.as_judged(
            images[indices].lerp(adversarial_images[indices], factor), context.rounded
        )
        is_adversarial = (
            context.threat.goal.compute_margin(
                context.classifier(scaled_images), classes[indices], classes[indices]
            )
            > 1e-4
        )
        best_images[indices[is_adversarial]], indices = scaled_images[is_adversarial], indices[~is_adversarial]
        if not len(indices):
            break
    return best_images


class Apgd(FixedEpsilonAttack):
    """PGD with an adaptive step size on the cross-entropy loss, with the budget of pgd."""

    name = "apgd"
    paper = (
        "Croce and Hein (2020), Reliable Evaluation of Adversarial Robustness "
        "with an Ensemble of Diverse Parameter-free Attacks"
    )

    steps: int = bench.option(40, "Number of gradient steps", ge=1)
    restarts: int = bench.option(1, "Number of random initializations", ge=1)

    def generate(self, images: Tensor, labels: Tensor, targets: Tensor, context: bench.AttackContext) -> Tensor:
        assert context.budget is not None
        size_kwargs = {"eps": context.budget, "eps_step": 2 * context.budget, "batch_size": len(images)}
        attack_kwargs = {"max_iter": self.steps, "nb_random_init": self.restarts}
        attack = _create_art_attack(
            "AutoProjectedGradientDescent",
            context,
            False,
            targeted=self.targeted,
            verbose=False,
            **size_kwargs,
            **attack_kwargs,
        )
        return generate(attack, images, self.goal.classes(labels, targets))


class ApgdUntargeted(Apgd):
    """Untargeted APGD."""

    name = "apgd-untargeted"
    targeted = False


class DeepFool(bench.Attack):
    """An untargeted attack that steps to the nearest linearized decision boundary."""

    name = "deepfool"
    paper = "Moosavi-Dezfooli, Fawzi and Frossard (2016), DeepFool"
    norm = "l2"

    steps: int = bench.option(50, "Maximum number of steps", ge=1)

    @property
    def goal(self) -> bench.Goal:
        return bench.Goal("untargeted")

    def generate(self, images: Tensor, labels: Tensor, targets: Tensor, context: bench.AttackContext) -> Tensor:
        # ART iterates on a batch until all its images are adversarial, with one backward pass per class.
        attack_kwargs = {"max_iter": self.steps, "nb_grads": context.classifier.task.classes, "batch_size": 8}
        attack = _create_art_attack("DeepFool", context, True, epsilon=0.02, verbose=False, **attack_kwargs)
        return _apply_overshoot(images, generate(attack, images, labels), labels, context)


class Square(FixedEpsilonAttack):
    """A random search over square patches that uses only the logits, with the budget of pgd."""

    name = "square"
    paper = "Andriushchenko et al. (2020), Square Attack"

    targeted = False
    queries: int = bench.option(1000, "Maximum number of queries per image", ge=1)

    def generate(self, images: Tensor, labels: Tensor, targets: Tensor, context: bench.AttackContext) -> Tensor:
        def compute_margin(logits: Any, one_hot: Any) -> Any:
            classes = torch.from_numpy(one_hot).argmax(dim=1)
            return self.goal.compute_margin(torch.from_numpy(logits), classes, classes).numpy()

        objective_kwargs: dict[str, Any] = {
            "adv_criterion": lambda logits, one_hot: compute_margin(logits, one_hot) > 0,
            "loss": lambda x, one_hot: -compute_margin(attack.estimator.predict(x, batch_size=len(x)), one_hot),
        }
        attack_kwargs = {"eps": context.budget, "max_iter": self.queries, "batch_size": len(images)}
        # ART's first square must be smaller than the image's shorter side.
        initial_fraction = min(0.8, (min(images.shape[2:]) - 1) ** 2 / images[0, 0].numel())
        attack: Any = _create_art_attack(
            "SquareAttack",
            context,
            True,
            p_init=initial_fraction,
            verbose=False,
            **objective_kwargs,
            **attack_kwargs,
        )
        return generate(attack, images, self.goal.classes(labels, targets))


class HopSkipJump(TargetableAttack):
    """A decision-based attack that follows the decision boundary from an image of an incorrect class."""

    name = "hop-skip-jump"
    paper = "Chen, Jordan and Wainwright (2020), HopSkipJumpAttack"
    norm = "l2"

    targeted = False
    steps: int = bench.option(
        20, "Number of steps; each estimates the boundary normal from 100 sqrt(step) queries", ge=1
    )

    def generate(self, images: Tensor, labels: Tensor, targets: Tensor, context: bench.AttackContext) -> Tensor:
        # ART samples initial images from an unseeded generator, so they are selected from the batch and noise.
        classes, candidates = self.goal.classes(labels, targets), torch.cat([images, torch.rand_like(images)])
        with torch.no_grad():
            predictions = torch.cat([context.classifier(half).argmax(dim=1) for half in candidates.chunk(2)])
        is_valid_start = ((predictions == classes[:, None]) == self.targeted) & (
            predictions != predictions[: len(images), None]
        )
        start_indices = (
            torch.cdist(images.flatten(1), candidates.flatten(1))
            .masked_fill(~is_valid_start, torch.inf)
            .argmin(dim=1)
        )
        adversarial_images, has_start = images.clone(), is_valid_start.any(dim=1)
        if has_start.any():
            attack_kwargs = {"max_iter": self.steps, "batch_size": context.classifier.task.batch_size}
            attack = _create_art_attack(
                "HopSkipJump", context, True, targeted=self.targeted, verbose=False, **attack_kwargs
            )
            adversarial_images[has_start] = generate(
                attack,
                images[has_start],
                classes[has_start],
                x_adv_init=candidates[start_indices[has_start]].cpu().numpy(),
            )
        return _apply_overshoot(images, adversarial_images, classes, context)


class ArtAttackWrapper(TargetableAttack):
    """Any ART evasion attack, selected by its class name."""

    name = "art"
    paper = citations.ART

    targeted = False
    attack: str = bench.option("MomentumIterativeMethod", "Name of a class in art.attacks.evasion")
    arguments: dict[str, Any] = bench.option(
        {}, "Constructor arguments; eps, batch_size and similar arguments are set automatically"
    )
    distance: Literal["linf", "l2"] = bench.option("linf", "Norm in which the budget is measured")

    @property
    def norm(self) -> str:  # type: ignore[override]
        return self.distance

    def default_budget(self, task: bench.Task) -> float | None:
        """Return `arguments["eps"]` if set, else the pgd budget of `task` for an L-infinity attack with `eps`,
        else None.
        """
        is_bounded = self.distance == "linf" and "eps" in self._get_parameter_names()
        return self.arguments.get("eps", get_pgd_budget(task) if is_bounded else None)

    def _get_parameter_names(self) -> set[str]:
        """Return the constructor parameter names of the ART class `attack`. Raise `InputError` if it is
        unknown.
        """
        attack_names = [
            n for n, c in vars(evasion).items() if isinstance(c, type) and issubclass(c, EvasionAttack)
        ]
        if self.attack not in attack_names:
            raise bench.InputError(
                f"{self.title}: option attack: ART has no evasion attack '{self.attack}'; "
                f"expected one of {', '.join(sorted(attack_names))}"
            )
        return set(inspect.signature(getattr(evasion, self.attack)).parameters)

    def generate(self, images: Tensor, labels: Tensor, targets: Tensor, context: bench.AttackContext) -> Tensor:
        parameters = self._get_parameter_names()
        if self.targeted and "targeted" not in parameters:
            raise bench.InputError(
                f"targeted must be false for attack={self.attack!r}, which is untargeted in ART"
            )
        default_arguments: dict[str, Any] = {
            "targeted": self.targeted,
            "batch_size": len(images),
            "verbose": False,
        }
        if context.budget is not None:  # ART's default step size does not scale with the budget
            norm = context.threat.norm_order
            default_arguments |= {"eps": context.budget, "eps_step": context.budget / 4, "norm": norm}
        arguments = {
            name: value for name, value in default_arguments.items() if name in parameters
        } | self.arguments
        classes = self.goal.classes(labels, targets)
        adversarial_images = generate(
            _create_art_attack(self.attack, context, True, **arguments), images, classes
        )
        return (
            adversarial_images
            if context.budget is not None
            else _apply_overshoot(images, adversarial_images, classes, context)
        )
