"""Reads a guard's inputs from a run directory, and derives those that the run did not store.

`upgrade_record` cannot supply them, because they come from the network and the score tables.
"""

from pathlib import Path

import torch

from ..api.method_io import CALIBRATION_FILE, read_method
from ..api.registry import Registry
from ..core.errors import InputError
from ..core.file_io import read_tensors
from ..models.user_model import load_user_model
from ..results.metrics import Array
from ..results.raw_results import CLEAN
from ..results.run_record import ClassifierRecord, RunRecord
from ..results.run_result import RunResult
from .runtime import inspect_model_without_data


def read_clean_scores(run: RunResult, detector_directory: Path) -> tuple[Array, Array]:
    """Return the scores of the detector in `detector_directory` on calibration and on evaluation images."""
    tensors = read_tensors(detector_directory / CALIBRATION_FILE)
    is_source = (run.scores.method == detector_directory.name) & (run.scores.attack == CLEAN)
    evaluation_scores = tensors[CLEAN].numpy() if CLEAN in tensors else run.scores.score[is_source].to_numpy()
    return tensors["scores"].numpy(), evaluation_scores


def read_attack_scores(run: RunResult, detector: str) -> dict[str, Array]:
    """Return the scores of `detector` on each attack of `run` that is not a control."""
    excluded_names = [CLEAN, *run.metadata.list_controls("attack")]
    rows = run.scores[(run.scores.method == detector) & ~run.scores.attack.isin(excluded_names)]
    return {str(attack): group.score.to_numpy() for attack, group in rows.groupby("attack")}


def resolve_classifier_record(
    record: RunRecord, fitted_directory: Path, method_path: str | None, model: str | None, weights: Path | None
) -> ClassifierRecord:
    """Return `record.classifier`, or else inspect the fitted model `method_path` or the user's `model`."""
    if record.classifier:
        return record.classifier
    if method_path:
        network = read_method(fitted_directory, method_path, Registry(), torch.device("cpu")).module()
    elif model is None:
        raise InputError(
            f"{fitted_directory.parent} has no classifier metadata: pass the run's --model and --weights"
        )
    elif (user_model := load_user_model(model, weights)).digest == record.digests.weights:
        network = user_model.network
    else:
        raise InputError(
            f"--model {model} and --weights {weights} do not match run {fitted_directory.parent}: "
            f"expected digest {record.digests.weights}, got {user_model.digest}"
        )
    model_info = inspect_model_without_data(network, record.data.shape, len(record.data.class_names), None)
    return ClassifierRecord(**model_info.model_dump(mode="json", include=set(ClassifierRecord.model_fields)))
