"""Computes the data with which a guard checks its methods on loading and its images on recalibration."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ..api.reference_scores import REFERENCE_FILE, write_reference_scores
from ..data.dataset_splits import DatasetSplits
from ..data.training_digests import TRAINING_DIGESTS_FILE, write_training_digests
from .execution_context import ExecutionContext, Step
from .fitting import FittedPlugin
from .target_model import TargetModel
from .task_graph import Stage, request_entries


def compute_guard_checks(
    execution_context: ExecutionContext,
    data: DatasetSplits,
    target_model: TargetModel,
    fitted_plugins: Mapping[tuple[str, str], FittedPlugin[Any]],
) -> Stage[dict[str, Path]]:
    """Return the cached files with that data, by their paths within a run's directory of fitted methods."""

    def write_reference(fitted: FittedPlugin[Any], directory: Path) -> None:
        write_reference_scores(
            fitted.load(execution_context.device), target_model.create_classifier(), directory
        )

    key, title = execution_context.compute_key(write_training_digests, data.digest), "prepare guard checks"
    steps = {TRAINING_DIGESTS_FILE: Step("digests", key, partial(write_training_digests, data), title)}
    for (kind, label), fitted in fitted_plugins.items():
        if kind in ("detector", "corrector"):
            key = execution_context.compute_key(
                write_reference_scores, fitted.cache_key, target_model.cache_key
            )
            steps[f"{kind}/{label}/{REFERENCE_FILE}"] = Step(
                "reference", key, partial(write_reference, fitted), title, behavior_key=fitted.behavior_key
            )
    entries = yield from request_entries(steps.values())
    paths = {name: entry.directory / Path(name).name for name, entry in zip(steps, entries, strict=True)}
    return {name: path for name, path in paths.items() if path.exists()}
