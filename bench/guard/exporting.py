"""Implements `bench export`, which creates a guard from a run directory."""

from pathlib import Path
from typing import Any

import numpy as np

from ..api.method_io import METHOD_FILE, read_method_files
from ..core.errors import InputError, format_unknown_name
from ..core.user_paths import expand_user_path
from ..data.training_digests import TRAINING_DIGESTS_FILE
from ..models.preprocessing import ModelAdapter
from ..models.user_model import is_user_model
from ..results.metrics import STRICT_FPR, compute_threshold
from ..results.run_result import FITTED_DIRECTORY, RunResult
from .calibration import StoredScores, check_attack_detection, check_saturation
from .guard_io import GuardMetadata, write_guard
from .stored_run import read_attack_scores, read_clean_scores, resolve_classifier_record


def export(
    run_directory: str | Path,
    detector: str,
    to: str | Path,
    fpr: float = STRICT_FPR,
    corrector: str | None = None,
    model: str | None = None,
    weights: Path | None = None,
) -> GuardMetadata:
    """Write a guard with `detector` from `run_directory` to the directory `to`, and return its metadata.

    The threshold is calibrated for the false positive rate `fpr`. `corrector` optionally labels flagged images.
    `model` and `weights` are required only if the run has no metadata for its user-supplied classifier.
    """
    run = RunResult.load(expand_user_path(run_directory))
    if run.metadata.suite.tune:
        raise InputError(
            f"{run_directory} was run with --tune, so its false-alarm rate was measured on images that its "
            "methods may be fitted on; run again without --tune, and export that run"
        )
    fitted_directory = expand_user_path(run_directory) / FITTED_DIRECTORY
    trained_model = None if is_user_model(run.metadata.suite.model) else run.metadata.suite.model
    labels = {"detector": detector, "corrector": corrector, "model": trained_model}
    method_paths: dict[str, Any] = {
        kind: label and _get_method_path(fitted_directory, kind, label) for kind, label in labels.items()
    }
    try:
        files = {
            name: content
            for method_path in method_paths.values()
            if method_path
            for name, content in read_method_files(fitted_directory, method_path).items()
        }
        if (fitted_directory / TRAINING_DIGESTS_FILE).is_file():
            files[TRAINING_DIGESTS_FILE] = (fitted_directory / TRAINING_DIGESTS_FILE).read_bytes()
        calibration_scores, clean_scores = read_clean_scores(run, fitted_directory / method_paths["detector"])
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"{run_directory} is not a complete run directory: {error}") from None
    stored_scores = StoredScores(
        np.concatenate([calibration_scores, clean_scores]), np.empty(0), read_attack_scores(run, detector)
    )
    threshold = compute_threshold(calibration_scores, fpr)
    if TRAINING_DIGESTS_FILE in files:  # A run of release 0.3.0 or older exports even a weak detector.
        check_attack_detection(threshold, stored_scores)
    check_saturation(threshold, stored_scores.clean, stored_scores)
    files |= stored_scores.encode()
    classifier = resolve_classifier_record(
        run.metadata, fitted_directory, method_paths["model"], model, weights
    )
    metadata = GuardMetadata(
        **method_paths,
        shape=run.metadata.data.shape,
        class_names=run.metadata.data.class_names,
        classifier_digest=classifier.weights,
        signature=classifier.signature,
        adapter=ModelAdapter.model_validate(classifier.adapter),
        threshold=threshold,
        fpr=fpr,
        fpr_reached=float((clean_scores > threshold).mean()),
        fpr_images=len(clean_scores),
    )
    write_guard(Path(to), metadata, files, inputs=[fitted_directory, *filter(None, [weights])])
    return metadata


def _get_method_path(fitted_directory: Path, kind: str, label: str) -> str:
    known_labels = [path.parent.name for path in (fitted_directory / kind).glob(f"*/{METHOD_FILE}")]
    if label not in known_labels:
        raise InputError(
            f"{fitted_directory.parent} has no such fitted method: "
            f"{format_unknown_name(kind, label, known_labels)}"
        )
    return f"{kind}/{label}"
