"""The norms in which a perturbation is measured and bounded.

To add a norm, define a subclass of `Norm` and list it in `NORMS`. No other module depends on a specific norm.
"""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from .errors import InputError, format_unknown_name


class Norm(ABC):
    """A measure of perturbation size, with the operations that keep a perturbation within a budget."""

    name: ClassVar[str]
    """The value of `Attack.norm` that selects this norm."""
    order: ClassVar[float]
    """The p of the Lp norm, which attack libraries take as an argument."""
    max_budget: ClassVar[float | None] = None
    """The budget that permits every image in [0, 1], or None if that depends on the image size."""

    @abstractmethod
    def measure_perturbation(self, perturbation: Tensor) -> Tensor:
        """Return the norm of each image in `perturbation`."""

    def project_images(self, clean_images: Tensor, images: Tensor, budget: float) -> Tensor:
        """Return a copy of `images` within `budget` of `clean_images`. The default scales the perturbation."""
        perturbation = images - clean_images
        sizes = self.measure_perturbation(perturbation)[:, None, None, None]
        return torch.where(sizes > budget, clean_images + perturbation * (budget / sizes), images)

    def round_budget(self, budget: float) -> float:
        """Return the part of `budget` that an 8-bit perturbation can use."""
        return budget

    def round_perturbation(self, levels: Tensor, budget: float) -> Tensor:
        """Round `levels`, a perturbation within `budget` in units of 1/255, to integers within `budget`."""
        rounded_levels = levels.round()
        exceeds_budget = self.measure_perturbation(rounded_levels / 255) > budget
        rounded_levels[exceeds_budget] = levels[exceeds_budget].trunc()
        return rounded_levels

    def format_budget(self, budget: float) -> str:
        """Return `budget` as the label of a point on a curve."""
        return f"{budget:g}"


class LinfNorm(Norm):
    """The largest absolute change of any pixel."""

    name = "linf"
    order = math.inf
    max_budget = 1.0

    def measure_perturbation(self, perturbation: Tensor) -> Tensor:
        return perturbation.flatten(1).abs().amax(dim=1)

    def project_images(self, clean_images: Tensor, images: Tensor, budget: float) -> Tensor:
        return images.clamp(clean_images - budget, clean_images + budget)

    def round_budget(self, budget: float) -> float:
        return self._count_levels(budget) / 255

    def round_perturbation(self, levels: Tensor, budget: float) -> Tensor:
        return levels.round().clamp(-self._count_levels(budget), self._count_levels(budget))

    def format_budget(self, budget: float) -> str:
        return f"{self._count_levels(budget)}/255"

    def _count_levels(self, budget: float) -> int:
        """Return the number of 8-bit levels within `budget`, with a tolerance for floating-point error."""
        return math.floor(255 * budget + 1e-3)


class L2Norm(Norm):
    """The Euclidean distance."""

    name = "l2"
    order = 2

    def measure_perturbation(self, perturbation: Tensor) -> Tensor:
        return perturbation.flatten(1).square().sum(dim=1).sqrt()


NORMS: dict[str, Norm] = {norm.name: norm for norm in (LinfNorm(), L2Norm())}


def get_norm(name: str) -> Norm:
    """Return the norm called `name`. Raise `InputError` if there is none."""
    if not isinstance(name, str) or name not in NORMS:
        raise InputError(format_unknown_name("norm", str(name), NORMS))
    return NORMS[name]
