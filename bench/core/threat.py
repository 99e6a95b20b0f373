"""The threat model: the goal of an attack, its perturbation budget, and quantization."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self, get_args

import torch
from torch import Tensor

from .errors import InputError, format_unknown_name
from .norms import get_norm
from .seeding import derive_seed

GoalKind = Literal["targeted", "untargeted", "harmless"]
_TOLERANCE = 1e-5


def _split_logits(logits: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's logit for `classes`, and a copy of `logits` with those entries set to -inf."""
    index = classes[:, None]
    return logits.gather(1, index)[:, 0], logits.scatter(1, index, -math.inf)


def log_odds(logits: Tensor, classes: Tensor) -> Tensor:
    """Return `log(p / (1 - p))` per row of `logits`, where `p` is the posterior of its class in `classes`.

    Unlike the posterior, the log-odds do not saturate.
    """
    class_logits, other_logits = _split_logits(logits, classes)
    return class_logits - other_logits.logsumexp(dim=1)


@dataclass(frozen=True)
class Goal:
    """The success criterion of an attack.

    Depending on `kind`, the prediction must be the target class ("targeted"), any incorrect class
    ("untargeted") or, for a control, still the true class ("harmless").
    """

    kind: GoalKind
    """The class that must be predicted: the target class, any wrong class, or the true class."""
    posterior: float | None = None
    """If set, the total posterior of the classes that satisfy `kind` must exceed this value."""
    lead: float = 0.0
    """If `posterior` is None, the logit margin over the remaining classes must exceed this value."""

    def __post_init__(self) -> None:
        if self.kind not in get_args(GoalKind):
            raise InputError(format_unknown_name("goal kind", str(self.kind), get_args(GoalKind)))
        if self.posterior is not None and not 0 < self.posterior < 1:
            raise InputError(f"a goal's posterior must be in the open interval (0, 1), got {self.posterior}")

    def classes(self, labels: Tensor, targets: Tensor) -> Tensor:
        """Return `targets` if `kind` is "targeted", otherwise `labels`."""
        return targets if self.kind == "targeted" else labels

    def compute_margin(self, logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
        """Return a margin per row of `logits`, positive iff the goal holds for `labels` and `targets`."""
        classes, sign = self.classes(labels, targets), -1 if self.kind == "untargeted" else 1
        if self.posterior is not None:
            return sign * log_odds(logits, classes) - math.log(self.posterior / (1 - self.posterior))
        class_logits, other_logits = _split_logits(logits, classes)
        return sign * (class_logits - other_logits.amax(dim=1)) - self.lead


def sample_target_classes(
    labels: Tensor, image_ids: Tensor, class_count: int, seed: int, attempt: int
) -> Tensor:
    """Return a random class below `class_count` for each image, different from its entry in `labels`.

    The choice is seeded by `seed` and `image_ids`, so it is the same for every attack. Each value of
    `attempt` gives a different class.
    """
    generators = (
        torch.Generator().manual_seed(derive_seed(seed, "target", image_id)) for image_id in image_ids.tolist()
    )
    offsets = torch.stack(
        [torch.randperm(class_count - 1, generator=generator)[attempt] for generator in generators]
    )
    return (labels + 1 + offsets.to(labels.device)) % class_count


def to_uint8(images: Tensor) -> Tensor:
    """Return `images` clipped to [0, 1] and scaled to uint8."""
    return (images.detach().clamp(0, 1) * 255).round().to(torch.uint8)


def as_judged(images: Tensor, rounded: bool) -> Tensor:
    """Return a copy of `images` clipped to [0, 1] and, if `rounded`, quantized to 8-bit levels."""
    images = images.clamp(0, 1)
    return images.mul_(255).round_().div_(255) if rounded else images


@dataclass(frozen=True)
class Threat:
    """What an attack may change and must achieve. The harness evaluates every attempt with this object.

    Images are batches of shape NCHW in [0, 1]. `clean_images` holds the source of each of `images`.
    """

    norm: str = "linf"
    """The name of the norm in which perturbations are measured, such as "linf" or "l2"."""
    budget: float | None = None
    """The maximum norm of a perturbation, or None for no bound."""
    goal: Goal = Goal("targeted")
    """The success criterion."""
    rounded: bool = True
    """Whether images are quantized to 8 bits before they are evaluated."""

    def __post_init__(self) -> None:
        max_budget = get_norm(self.norm).max_budget or math.inf
        if self.budget is not None and not 0 <= self.budget <= max_budget:
            raise InputError(
                f"a budget in the norm {self.norm} must be in [0, {max_budget:g}] for pixels in [0, 1], "
                f"got {self.budget:g}"
            )
        if not isinstance(self.goal, Goal):
            raise InputError(f"goal must be a bench.Goal, such as bench.Goal('untargeted'); got {self.goal!r}")

    @property
    def norm_order(self) -> float:
        """The p of the Lp norm, such as 2 or `math.inf`, which attack libraries take as an argument."""
        return get_norm(self.norm).order

    @property
    def usable_budget(self) -> float | None:
        """The part of `budget` that remains after quantization, such as 8/255 of 8.5/255 in "linf"."""
        if self.budget is None or not self.rounded:
            return self.budget
        return get_norm(self.norm).round_budget(self.budget)

    def scale_budget(self, scale: float) -> Self:
        """Return a copy with `budget` multiplied by `scale`. An infinite `scale` permits every image."""
        if self.budget is None:
            return self
        return replace(
            self, budget=get_norm(self.norm).max_budget if math.isinf(scale) else self.budget * scale
        )

    def format_budget(self) -> str:
        """Return `budget` as text, such as "8/255", or "unbounded" if it permits every image."""
        norm = get_norm(self.norm)
        if self.budget is None or self.budget == norm.max_budget:
            return "unbounded"
        return norm.format_budget(self.budget)

    def measure_perturbation(self, clean_images: Tensor, images: Tensor) -> Tensor:
        """Return the distance in `norm` between each of `images` and its entry in `clean_images`."""
        return get_norm(self.norm).measure_perturbation(images - clean_images)

    def is_within_budget(self, clean_images: Tensor, images: Tensor) -> Tensor:
        """Return a mask of the `images` whose distance from `clean_images` is at most `budget`."""
        max_distance = math.inf if self.budget is None else self.budget + _TOLERANCE
        return self.measure_perturbation(clean_images, images) <= max_distance

    def project_images(self, clean_images: Tensor, images: Tensor) -> Tensor:
        """Return a copy of `images` within `usable_budget` of `clean_images`, and within [0, 1]."""
        if (budget := self.usable_budget) is not None:
            images = get_norm(self.norm).project_images(clean_images, images, budget)
        return images.clamp(0, 1)

    def quantize_images(self, clean_images: Tensor, images: Tensor) -> Tensor:
        """Return a copy of `images` clipped to [0, 1] and, if `rounded`, quantized to 8-bit levels.

        An image that is within `budget` of its entry in `clean_images` stays within it.
        """
        quantized_images = as_judged(images, self.rounded)
        if self.rounded and self.budget is not None:
            exceeds_budget = ~self.is_within_budget(clean_images, quantized_images)
            if exceeds_budget.any():
                quantized_images[exceeds_budget] = self._round_perturbation(
                    clean_images[exceeds_budget], images[exceeds_budget].clamp(0, 1)
                )
        return quantized_images

    def enforce_limits(self, clean_images: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return an attack's `images` as the classifier receives them, and a mask of the valid ones.

        An image is invalid if it is outside [0, 1] or exceeds `budget`. It is replaced by its entry in
        `clean_images`, which never counts as a success.
        """
        clipped_images = images.clamp(0, 1)
        is_valid = ((images - clipped_images).abs() <= _TOLERANCE).flatten(1).all(dim=1)
        is_valid &= self.is_within_budget(clean_images, images)
        images = torch.where(is_valid[:, None, None, None], clipped_images, clean_images)
        return self._round_perturbation(clean_images, images) if self.rounded else images, is_valid

    def evaluate_success(
        self, clean_images: Tensor, images: Tensor, logits: Tensor, labels: Tensor, targets: Tensor
    ) -> Tensor:
        """Return a mask of the `images` that differ from `clean_images`, are within `budget` and meet `goal`.

        `logits` are the classifier's outputs for `images`, and `labels` and `targets` are as in `generate`.
        """
        return (
            (images != clean_images).flatten(1).any(dim=1)
            & self.is_within_budget(clean_images, images)
            & (self.goal.compute_margin(logits, labels, targets) > 0)
        )

    def _round_perturbation(self, clean_images: Tensor, images: Tensor) -> Tensor:
        clean_levels = (clean_images * 255).round()
        levels = images * 255 - clean_levels
        if self.budget is None:
            return (clean_levels + levels.round()) / 255
        return (clean_levels + get_norm(self.norm).round_perturbation(levels, self.budget)) / 255
