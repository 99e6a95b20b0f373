"""The base classes of attack plugins, and the context that they receive."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from typing import Any, ClassVar

from torch import Tensor

from ..core.errors import InputError, format_unknown_name
from ..core.norms import get_norm
from ..core.task import Task
from ..core.threat import Goal, Threat
from ..models.classifier import Classifier
from .attack_family import Family, validate_families
from .component import Component, option
from .context import Attacked
from .defence import Defence, Surrogate
from .interfaces import Corrector, Detector

_ROLES = ("ranked", "control", "aware")


@dataclass(frozen=True)
class AttackContext:
    """The classifier and the settings that `Attack.generate` receives with each batch."""

    classifier: Classifier
    """The classifier to attack."""
    seed: int
    """The random seed for this batch."""
    threat: Threat
    """The norm, budget, goal and rounding with which the harness evaluates the returned images."""
    _: KW_ONLY
    reference: Attacked | None = None
    """The output, for the same source images, of the attack that `Attack.follows` names."""
    defence: Defence | None = None
    """The defence that an aware attack must evade, or None for other attacks."""
    only: str | None = None
    """The name of the single family that a `CheckedAttack` must run, or None to run all of them."""
    steps: Tensor | None = None
    """A tensor in which the attack may record the number of steps that it used for each image."""

    @property
    def budget(self) -> float | None:
        """The budget of `threat`: the attack's `budget` option or, if that is unset, its `default_budget`."""
        return self.threat.budget

    @property
    def rounded(self) -> bool:
        """Whether adversarial images are quantized to 8 bits before they are evaluated."""
        return self.threat.rounded

    @property
    def detector(self) -> Detector | Corrector | None:
        """The fitted detector or corrector of `defence`, or None if there is no defence."""
        return self.defence.method if self.defence else None

    @property
    def threshold(self) -> float | None:
        """The maximum score that `defence` does not flag, or None if there is no defence."""
        return self.defence.threshold if self.defence else None


class Attack(Component, ABC):
    """The base class of attacks, which generate adversarial images.

    The harness quantizes the images to 8 bits, and evaluates pixel range, budget and success itself.
    """

    kind = "attack"
    """The plugin kind."""
    norm: str = "linf"
    """The name of the norm in which perturbations are measured, such as "linf" or "l2"."""
    aware: ClassVar[bool] = False
    """Whether `role` is "aware". Setting it to True in a subclass declares that role."""
    batch_independent: ClassVar[bool] = False
    """Whether `generate` accepts any number of images, and no image's random numbers depend on the others.

    On a GPU, such an attack receives larger batches, which it divides with `bench.map_batches`.
    """

    budget: float | None = option(None, "Maximum perturbation norm, for pixels in [0, 1]: 8/255 or 0.03", gt=0)
    """The maximum perturbation norm for pixels in [0, 1], or None to use `default_budget`."""
    images: int | None = option(None, "Maximum number of source images to attack", ge=1)
    """The number of source images to attack, counted from the first, or None for all."""
    min_successes: int = option(0, "Number of successes to reach by trying more target classes per image", ge=0)
    """The number of successes to reach by trying further target classes on every source image."""

    def __init__(self, **options: Any) -> None:
        """Validate and set `options`, in which `budget` may be a fraction string such as "8/255"."""
        if isinstance(budget_text := options.get("budget"), str):
            try:
                options["budget"] = float(Fraction(budget_text.replace(" ", "")))
            except ValueError, ZeroDivisionError:
                raise InputError(
                    f"{self.title}: budget must be a number or a fraction, got {budget_text!r}"
                ) from None
        super().__init__(**options)
        try:
            self._validate_declarations()
        except InputError as error:
            raise InputError(f"{self.title}: {error}") from None
        vars(self).update(aware=self.role == "aware", control=self.role == "control")

    def _validate_declarations(self) -> None:
        """Raise `InputError` if `norm`, `budget`, `goal` or `role` is invalid, or if they are inconsistent."""
        max_budget = get_norm(self.norm).max_budget
        if self.budget is not None and max_budget is not None and self.budget >= max_budget:
            raise InputError(
                f"a budget in the norm {self.norm} must be below {max_budget:g} for pixels in [0, 1], "
                f"got {self.budget:g}. For {self.budget:g} 8-bit levels, write {self.budget:g}/255"
            )
        goal = Threat(self.norm, self.budget, self.goal).goal
        if self.role not in _ROLES:
            raise InputError(format_unknown_name("role", str(self.role), _ROLES))
        if self.aware and self.role != "aware":
            raise InputError(f"aware = True contradicts role = {self.role!r}")
        if goal.kind == "harmless" and self.role == "ranked":
            raise InputError("the goal 'harmless' contradicts role = 'ranked'")

    @property
    def role(self) -> str:
        """How the harness uses the attack. A subclass declares it as, for example, `role = "control"`.

        - "ranked": it runs once against the classifier, and detectors are ranked on its images.
        - "control": the same, but it takes no part in ranks and worst cases. A harmless goal implies this role.
        - "aware": it runs once against each detector and corrector, which it receives as `context.defence`.
        """
        if self.aware:
            return "aware"
        return "control" if self.control or self.goal.kind == "harmless" else "ranked"

    @property
    def goal(self) -> Goal:
        """The success criterion of the attack, which is targeted by default."""
        return Goal("targeted")

    def default_budget(self, task: Task) -> float | None:
        """Return the budget for `task` when the `budget` option is unset, or None for no bound."""
        return None

    def create_threat(self, task: Task, rounded: bool) -> Threat:
        """Return the threat of this attack on `task`, with quantization to 8 bits if `rounded`."""
        budget = self.default_budget(task) if self.budget is None else self.budget
        return Threat(self.norm, budget, self.goal, rounded)

    def create_surrogate(self, defence: Defence) -> Surrogate | None:
        """Return a function that replaces the surrogate score of `defence` for this aware attack, or None.

        `context.defence.probe` and the soundness check of the gradients then differentiate that function.
        """
        return None

    def follows(self, attacks: Sequence[str]) -> str | None:
        """Return the name of the attack whose output this one needs as `context.reference`, or None.

        `attacks` lists the attacks in the run.
        """
        return None

    @abstractmethod
    def generate(self, images: Tensor, labels: Tensor, targets: Tensor, context: AttackContext) -> Tensor:
        """Return one adversarial image for each of `images`, whose true classes are `labels`.

        An untargeted attack ignores `targets`. `context` provides the classifier and the threat.
        """


class CheckedAttack(Attack):
    """An aware attack that combines the search methods that it declares in `families`.

    For the soundness checks and the curves, the harness also runs each family alone by setting `context.only`.
    """

    aware = True
    """A checked attack always runs against each detector and corrector."""
    families: ClassVar[Sequence[Family]] = (
        Family("unaware", aware=False),
        Family("gradient", strongest=True),
        Family("transfer"),
        Family("query"),
    )
    """The families, in the order of their checks. The default applies to a subclass that declares none."""

    probes: int = option(64, "Number of source images for the soundness checks and the curves", ge=1)
    """The number of source images on which the soundness checks and the curves are measured."""
    scales: list[float] = option([0.125, 0.25, 0.5], "Budgets of the curves, as fractions of the budget")
    """The reduced budgets of the curves, as fractions of `budget`."""

    def _validate_declarations(self) -> None:
        super()._validate_declarations()
        validate_families(self.families)

    def check(self) -> None:
        """Raise `InputError` unless every value of `scales` is in the open interval (0, 1)."""
        if not all(0 < scale < 1 for scale in self.scales):
            raise InputError(f"{self.title}: scales must be in the open interval (0, 1), got {self.scales}")
