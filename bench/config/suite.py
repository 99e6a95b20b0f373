"""Loads a suite, the configuration of a run, from a TOML file and applies command-line overrides."""

import json
import tomllib
from collections.abc import Iterable, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt, PrivateAttr, ValidationError

from ..core.errors import InputError, format_unknown_name, format_validation_error
from ..core.mappings import merge_mappings
from ..core.user_paths import expand_user_path
from ..data.resolver import DATASET_NAMES
from ..data.transforms import MAX_SIDE
from ..models.user_model import is_model_file

Settings = dict[str, dict[str, dict[str, Any]]]
"""Plugin options, by plugin kind and label."""


SideLength = Annotated[int, Field(ge=1, le=MAX_SIDE)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
"""A seed in the range that numpy's global generator accepts."""
MethodLabels = frozenset[tuple[str, str]]
"""The kind and label of each of several methods."""


class Curve(BaseModel, frozen=True, extra="forbid"):
    """A series of result rows along one axis, such as the variants of a method."""

    title: str
    kind: str
    metrics: list[str]
    points: dict[str, str]
    """The x-axis value of each method, by label."""


class Suite(BaseModel, frozen=True, allow_inf_nan=False):
    """The configuration of a run. Its fields are the keys of a suite file, which docs/usage.md describes."""

    name: str
    description: str = ""
    data: str = DATASET_NAMES[0]
    model: str = "resnet18"
    weights: Path | None = None
    mean: list[float] | None = None
    std: list[PositiveFloat] | None = None
    size: SideLength | tuple[SideLength, SideLength] | None = None
    outputs: list[NonNegativeInt] | None = None
    min_accuracy: float | None = Field(None, ge=0, le=1)
    images: int = Field(1000, ge=1)
    seed: Seed = 0
    seeds: list[Seed] = []
    rounded: bool = True
    tune: bool = False
    attacks: list[str] = []
    detectors: list[str] = []
    correctors: list[str] = []
    defended: list[str] = []
    spared: list[str] = []
    gate: str | None = None
    repeats: dict[str, PositiveInt] = {}
    published: str | None = None
    curves: list[Curve] = []
    set: Settings = {}
    grid: Settings = {}
    _labels_by_file: dict[Path, MethodLabels] = PrivateAttr({})

    @property
    def file_labels(self) -> MethodLabels:
        """The methods that the suite's file, or a file that it extends, lists. The run may omit them."""
        return frozenset().union(*self._labels_by_file.values())

    @property
    def image_size(self) -> tuple[int, int] | None:
        return (self.size, self.size) if isinstance(self.size, int) else self.size

    @property
    def model_label(self) -> str:
        return Path(self.model).name

    def list_input_files(self) -> list[Path]:
        """Return the suite's file, the files that it extends, and its data, model and weights files.

        A data directory is omitted: as an input, it would forbid a run directory inside it.
        """
        paths = [*self._labels_by_file, self.weights, None if self.data in DATASET_NAMES else self.data]
        if is_model_file(self.model):
            paths.append(self.model.rpartition(":")[0])
        return [file for path in paths if path and (file := expand_user_path(path)).is_file()]

    def list_labels(self) -> MethodLabels:
        """Return the kind and label of the model, attacks, detectors, correctors and defended models."""
        labels_by_kind = {
            "model": [self.model, self.model_label, *self.defended],
            "attack": self.attacks,
            "detector": self.detectors,
            "corrector": self.correctors,
        }
        return frozenset((kind, label) for kind, labels in labels_by_kind.items() for label in labels)


def list_built_in_suites() -> dict[str, Path]:
    """Return the path of each built-in suite, by name."""
    directory = Path(str(files("bench_baselines") / "suites"))
    return {path.stem: path for path in sorted(directory.glob("*.toml"))}


def _read_suite_file(
    name: str | Path, directory: Path, visited_paths: tuple[Path, ...] = ()
) -> tuple[dict[str, Any], dict[Path, MethodLabels]]:
    """Return the values of suite `name` merged over those that it extends, and the methods of each file.

    `name` is a built-in suite or a path relative to `directory`. Paths in a file are relative to that file.
    """
    path = list_built_in_suites().get(str(name), directory / expand_user_path(name))
    if not path.is_file():
        raise InputError(
            f"{name}: no such file"
            if path.suffix
            else format_unknown_name("suite", str(name), list_built_in_suites())
        )
    if path.resolve() in visited_paths:
        raise InputError(f"{path} extends itself")
    try:
        values = {"name": path.stem} | tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is not a TOML file in UTF-8: {error}") from None
    base_values, base_labels = (
        _read_suite_file(str(values.pop("extends")), path.parent, (*visited_paths, path.resolve()))
        if "extends" in values
        else ({}, {})
    )
    for key in values.keys() - Suite.model_fields.keys():
        raise InputError(f"{path}: {format_unknown_name('key', key, Suite.model_fields)}")
    is_path_by_key = {
        "weights": True,
        "data": values.get("data") not in DATASET_NAMES,
        "model": is_model_file(str(values.get("model"))),
    }
    for key, is_path in is_path_by_key.items():
        if is_path and isinstance(values.get(key), str):
            values[key] = str(path.parent / expand_user_path(values[key]))
    merged_values = merge_mappings(base_values, values)
    file_suite, merged_suite = _validate_suite(path, values), _validate_suite(path, merged_values)
    _check_labels(path, file_suite, merged_suite)
    return merged_values, base_labels | {path: merged_suite.list_labels()}


def _validate_suite(name: str | Path, values: Mapping[str, Any]) -> Suite:
    try:
        return Suite.model_validate(values)
    except ValidationError as error:
        raise InputError(f"suite {name}: {format_validation_error(error)}") from None


def _check_labels(path: Path, file_suite: Suite, merged_suite: Suite) -> None:
    """Raise `InputError` if `file_suite` refers to a variant or method that `merged_suite` does not list.

    Without this check, a misspelled label would be silently ignored.
    """
    referenced_labels = [
        (kind, label) for kind, labels in file_suite.set.items() for label in labels if "@" in label
    ]
    referenced_labels += [("model", label) for label in file_suite.repeats] + (
        [("detector", file_suite.gate)] if file_suite.gate else []
    )
    for kind, label in referenced_labels:
        listed_labels = [name for name_kind, name in merged_suite.list_labels() if name_kind == kind]
        if label not in listed_labels:
            raise InputError(f"{path}: {format_unknown_name(kind, label, listed_labels)}")


def load_suite(name: str | Path, overrides: Mapping[str, Any] | None = None) -> Suite:
    """Load the built-in suite or TOML file `name`, and apply the values of `overrides` that are not None."""
    values, labels_by_file = _read_suite_file(name, Path())
    changes = {key: value for key, value in (overrides or {}).items() if value is not None}
    if "model" in changes:
        values = {
            key: value for key, value in values.items() if key not in ("weights", "mean", "std", "outputs")
        }
    if "attacks" in changes:  # an explicitly requested aware attack runs against every method
        values.pop("spared", None)
    if "grid" in changes:
        changes["grid"] = merge_mappings(values.get("grid", {}), changes["grid"])
    # Overriding the suite's detectors or correctors also disables the training of its defended models.
    is_narrowed = any(key in changes and values.get(key) for key in ("detectors", "correctors"))
    changes = {"defended": []} | changes if is_narrowed else changes
    suite = _validate_suite(name, values | changes)
    suite._labels_by_file = labels_by_file  # type: ignore[misc]  # pydantic does not freeze private attributes
    for path in (suite.data, suite.model, suite.weights or ""):
        expand_user_path(path)  # raises InputError for the home directory of an unknown user
    return suite


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Parse `assignments` of the form `KIND.NAME.OPTION=VALUE`. A value is JSON, `none`, or else a string."""
    values = {}
    for assignment in assignments:
        key, separator, text = (component.strip() for component in assignment.partition("="))
        if not separator:
            raise InputError(f"--set {assignment}: expected KIND.NAME.OPTION=VALUE")
        try:
            values[key] = None if text.lower() == "none" else json.loads(text)
        except ValueError:
            values[key] = text
    return values


def nest_settings(assignments: Mapping[str, Any]) -> Settings:
    """Convert the dotted keys of `assignments` to nested settings."""
    settings: dict[str, Any] = {}
    for key, value in assignments.items():
        if key.count(".") < 2:
            raise InputError(f"--set {key}: expected KIND.NAME.OPTION=VALUE, such as attack.pgd.budget=4/255")
        for component in reversed(key.split(".")):
            value = {component: value}
        settings = merge_mappings(settings, value)
    return settings
