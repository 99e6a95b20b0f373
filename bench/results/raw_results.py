"""The per-image results of a run, from which every metric is computed."""

from dataclasses import dataclass, field

import numpy as np

from .metrics import Array

CLEAN = "clean"
CALIBRATION = "calibration images"
"""The key of the calibration scores. It is not a valid attack name, so it cannot collide with one."""
WORST_CASE = "worst-case"
PAPER_FPR = 0.14
"""The false-positive rate of the AC-GAN paper's white-box result."""


@dataclass(frozen=True)
class AttackResult:
    """The results of all attempts of one attack, in the order in which the successful ones were scored."""

    source_indices: Array
    """The index of each attempt's source image."""
    success: Array
    l2: Array
    predictions: Array
    seconds: float
    harmless: bool
    control: bool


@dataclass(frozen=True)
class AwareAttackRun:
    """The results of one aware attack attempt on each of the first source images."""

    success: Array
    scores: Array
    """A detector's score, or a corrector's per-class scores, for each attempt."""
    l2: Array
    predictions: Array
    steps: Array
    seconds: float

    def find_defeats(self, threshold: float) -> Array:
        """Return a mask of the attempts that are adversarial and score at most `threshold`."""
        return self.success & (self.scores <= threshold)


@dataclass(frozen=True)
class ProbeResults:
    """The results of running each family of an aware attack alone, for the soundness checks and the curves."""

    runs: dict[tuple[str, float], AwareAttackRun]
    """The runs, keyed by family name and budget multiplier."""
    strongest_family: str
    """The name of the family that is expected to defeat the detector most often."""
    budget_labels: dict[float, str]
    """The budget as text, such as "8/255", keyed by budget multiplier."""
    nonzero_gradient_fraction: float
    """The fraction of attacked images at which the score has a nonzero gradient."""


@dataclass(frozen=True)
class AwareAttackResult:
    """The results of one aware attack against one method."""

    merged: AwareAttackRun
    probes: ProbeResults | None = None
    """None unless the attack declares families and the method is a detector."""


@dataclass
class RawResults:
    """The per-image results of all attacks and methods of a run."""

    ids: Array
    """The indices in the user's file of the clean images: the evaluation images up to the last source image."""
    labels: Array
    predictions: Array
    attacks: dict[str, AttackResult] = field(default_factory=dict)
    detectors: dict[str, dict[str, Array]] = field(default_factory=dict)
    """Each detector's scores for the calibration images, clean images and each attack's successful attempts."""
    supervised: dict[str, list[str]] = field(default_factory=dict)
    """The attacks that each supervised detector was fitted on."""
    correctors: dict[str, dict[str, dict[str, Array]]] = field(default_factory=dict)
    """Per-class `scores` and optional `mse`, for the clean images and each attack's successful attempts."""
    models: dict[tuple[str, str, str], list[Array]] = field(default_factory=dict)
    """Whether each image was classified correctly, per training seed, keyed by model, attack and metric."""
    aware_attacks: dict[tuple[str, str, str], AwareAttackResult] = field(default_factory=dict)
    """The results of aware attacks, keyed by kind, method and attack."""
    results_by_seed: dict[int, RawResults] = field(default_factory=dict)
    """The results of the same methods on the same images, keyed by additional training seed."""

    def copy_without_methods(self) -> RawResults:
        """Return a shallow copy that has only the clean images and `attacks`."""
        return RawResults(self.ids, self.labels, self.predictions, self.attacks)

    @property
    def source_indices(self) -> Array:
        """Return the indices of the correctly classified clean images, which are the source images."""
        return np.flatnonzero(self.predictions == self.labels)
