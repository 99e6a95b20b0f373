"""The schema of `run.json`, and the upgrade of its stored versions."""

from typing import Any, Literal

from pydantic import BaseModel, PositiveInt

from ..core.errors import InputError
from ..core.mappings import merge_mappings

FORMAT_VERSION = 1

type OptionsByMethod = dict[str, dict[str, dict[str, Any]]]
"""Plugin options, by kind and label."""


class _Section(BaseModel, frozen=True, extra="allow", ser_json_inf_nan="constants"):
    """An object in `run.json`. Keys that it does not declare are preserved."""


class CurveRecord(_Section, frozen=True):
    """A chart that the suite defines."""

    title: str
    kind: str
    metrics: list[str]
    points: dict[str, str]


class SuiteRecord(_Section, frozen=True):
    """The resolved suite. Only the keys that readers use are declared; `Suite` defines the others."""

    name: str
    data: str
    model: str
    seed: int
    rounded: bool
    tune: bool
    curves: list[CurveRecord]
    set: OptionsByMethod
    grid: OptionsByMethod


class Digests(_Section, frozen=True):
    """The digests of the dataset and of the classifier."""

    data: str
    weights: str


class ClassifierRecord(_Section, frozen=True):
    """The values with which a guard verifies and preprocesses for its classifier."""

    adapter: dict[str, Any]
    weights: str
    signature: list[list[float]]


class ImageCounts(_Section, frozen=True):
    """The number of images in each split, and the numbers of scored clean images and of source images."""

    training: int
    tuning: int
    calibration: int
    evaluation: int
    clean: int
    sources: int


class DataRecord(_Section, frozen=True):
    """The image shape, class names and image counts of the dataset."""

    shape: tuple[int, int, int]
    class_names: list[str]
    images: ImageCounts


class Hardware(_Section, frozen=True):
    """The machine that computed the run."""

    processor: str
    cores: int | None
    threads: int
    device: str
    precision: str


class MethodRecord(_Section, frozen=True):
    """The description of one plugin of the run."""

    kind: str
    method: str
    summary: str
    paper: str | None
    control: bool


class RankingRow(_Section, frozen=True):
    """The rank of a detector, and its minimum pAUC with a confidence interval."""

    method: str
    rank: int
    supervised: bool
    worst: float
    low: float
    high: float


class SanityCheck(_Section, frozen=True):
    """The result of one soundness check of an aware attack against a detector."""

    method: str
    attack: str
    check: str
    passed: bool
    detail: str


class Cost(_Section, frozen=True):
    """The seconds to fit a method and to score one image."""

    fit: float
    image: float
    cached: list[str]
    """The names of the durations that an earlier run measured."""


class ReferenceTable(_Section, frozen=True):
    """A table of published results."""

    data: str
    title: str
    kind: str
    metric: str
    format: str
    columns: list[str]
    rows: dict[str, list[float | None]]


class ReferenceResults(_Section, frozen=True):
    """A paper's citation, its tables, and the differences from this protocol."""

    short: str
    source: str
    differences: list[str]
    tables: list[ReferenceTable]


class FailureRecord(_Section, frozen=True):
    """The reason that a method failed or was skipped."""

    status: Literal["failed", "skipped"]
    kind: str
    method: str
    reason: str
    traceback: str


class Gap(_Section, frozen=True):
    """The reason that a row of `results.csv` has no value."""

    kind: str
    method: str
    attack: str
    metric: str
    reason: str


class RunRecord(_Section, frozen=True):
    """The content of `run.json`."""

    format: PositiveInt
    suite: SuiteRecord
    seeds: dict[str, int]
    digests: Digests
    classifier: ClassifierRecord | None
    """None if the run did not store it."""
    data: DataRecord
    versions: dict[str, str | None]
    hardware: Hardware
    methods: list[MethodRecord]
    supervised: dict[str, list[str]]
    """The attacks that each supervised detector was fitted on."""
    ranking: list[RankingRow]
    aware: list[str]
    """The labels of the aware attacks."""
    soundness: list[SanityCheck]
    guards: dict[str, str | None]
    """The detector that each corrector was attacked together with."""
    seconds: dict[str, dict[str, Cost]]
    """The cost of each method, by kind and label."""
    published: ReferenceResults | None
    gate: str | None
    thresholds: dict[str, dict[str, float]]
    """Each detector's thresholds, by the name of the false-positive rate."""
    failures: list[FailureRecord]
    skips: list[FailureRecord]
    gaps: list[Gap]
    notes: list[str]

    def list_controls(self, kind: str) -> list[str]:
        """Return the labels of the methods of `kind` that are controls."""
        return [method.method for method in self.methods if method.kind == kind and method.control]


def upgrade_record(stored: dict[str, Any]) -> RunRecord:
    """Return the record for `stored`, the content of a `run.json` of this or any earlier release.

    Raise `InputError` if its format is newer than `FORMAT_VERSION`.
    """
    if stored["format"] > FORMAT_VERSION:
        raise InputError(
            f"run.json has format {stored['format']}, which needs a newer evasion-bench; "
            f"this version reads formats up to {FORMAT_VERSION}"
        )
    # Release 0.1.0 wrote format 1 without these keys.
    defaults: dict[str, Any] = {
        "suite": {"grid": {}},
        "classifier": None,
        "aware": [],
        "soundness": [],
        "guards": {},
        "seconds": {
            kind: {label: {"cached": ["fit", "image"]} for label in costs}
            for kind, costs in stored["seconds"].items()
        },
    }
    return RunRecord.model_validate(merge_mappings(defaults, stored))
