"""Writes fitted methods to a run directory, for use without the cache."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..api.method_io import CALIBRATION_FILE, METHOD_FILE
from ..api.option_files import store_options
from ..cache import serialization
from ..core import storage
from ..core.file_io import TENSORS_FILE, write_json, write_tensors
from ..results.metrics import Array
from ..results.raw_results import CALIBRATION, CLEAN
from .fitting import FittedPlugin


def write_fitted(
    fitted_plugins: Mapping[tuple[str, str], FittedPlugin[Any]],
    detector_scores: Mapping[str, Mapping[str, Array]],
    guard_check_files: Mapping[str, Path],
    directory: Path,
) -> None:
    """Write `fitted_plugins` with their parts, the benign `detector_scores` and `guard_check_files`."""
    for name, path in guard_check_files.items():
        storage.write_file(directory / name, path.read_bytes())
    for (kind, label), fitted in fitted_plugins.items():
        write_method(fitted, directory, f"{kind}/{label}")
        if kind == "detector":
            scores = {
                "scores": detector_scores[label][CALIBRATION],
                CLEAN: detector_scores[label][CLEAN],
            }
            write_tensors(
                directory / kind / label / CALIBRATION_FILE,
                {name: torch.tensor(values) for name, values in scores.items()},
            )


def write_method(fitted: FittedPlugin[Any], root: Path, relative_path: str) -> None:
    """Write the state and metadata of `fitted` to `root / relative_path`, and its parts to `root / "part"`."""
    for name in (serialization.STATE_FILE, TENSORS_FILE):
        storage.write_file(root / relative_path / name, (fitted.entry.directory / name).read_bytes())
    part_paths = {
        field: f"part/{part.unfitted_plugin.name}@{part.digest[:12]}" for field, part in fitted.parts.items()
    }
    for field, part in fitted.parts.items():
        if not (root / part_paths[field]).exists():
            write_method(part, root, part_paths[field])
    unfitted_plugin = fitted.unfitted_plugin
    metadata = {
        "kind": unfitted_plugin.kind,
        "name": unfitted_plugin.name,
        "options": store_options(unfitted_plugin, root / relative_path),
        "seed": fitted.seed,
    }
    write_json(
        root / relative_path / METHOD_FILE,
        metadata | {"task": fitted.task.model_dump(mode="json"), "parts": part_paths},
    )
