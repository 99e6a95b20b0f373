"""Reads fitted methods from run directories and guards, which store them in `KIND/LABEL/` and `part/`."""

from pathlib import Path
from typing import Any

import torch

from ..cache import serialization
from ..core.errors import InputError, PluginError
from ..core.file_io import TENSORS_FILE, read_json
from ..core.task import Task
from .option_files import OPTION_FILES_DIRECTORY, resolve_options
from .plugin_loading import build_plugin, restore_state
from .reference_scores import REFERENCE_FILE
from .registry import Registry

METHOD_FILE = "method.json"
CALIBRATION_FILE = "calibration.safetensors"


def _get_method_directory(root: Path, relative_path: str) -> Path:
    if not (root / relative_path).resolve().is_relative_to(root.resolve()):
        raise InputError(f"method path must be inside {root}, got {relative_path!r}")
    return root / relative_path


def read_method_files(root: Path, relative_path: str) -> dict[str, bytes]:
    """Return the files of the method at `relative_path` and of its parts, keyed by path relative to `root`."""
    method_directory = _get_method_directory(root, relative_path)
    option_files = [
        path.relative_to(method_directory).as_posix()
        for path in sorted((method_directory / OPTION_FILES_DIRECTORY).rglob("*"))
        if path.is_file() and path.resolve().is_relative_to(root.resolve())
    ]
    optional_files = [REFERENCE_FILE] if (method_directory / REFERENCE_FILE).is_file() else []
    files = {
        f"{relative_path}/{name}": (method_directory / name).read_bytes()
        for name in (METHOD_FILE, serialization.STATE_FILE, TENSORS_FILE, *optional_files, *option_files)
    }
    for part_path in read_json(method_directory / METHOD_FILE)["parts"].values():
        files |= read_method_files(root, part_path)
    return files


def read_method(
    root: Path, relative_path: str, registry: Registry, device: torch.device, plugin_class: Any = None
) -> Any:
    """Load the fitted method at `relative_path` under `root` onto `device`, and return it.

    The files store only a name. The class is looked up in `registry` or, for a part, passed by its owner as
    `plugin_class`.
    """
    metadata = read_json(_get_method_directory(root, relative_path) / METHOD_FILE)
    if plugin_class is None and metadata["name"] not in registry.list_names(metadata["kind"]):
        raise InputError(
            f"the {metadata['kind']} '{metadata['name']}' is not installed; pass its file as a plugin"
        )
    method_class: Any = plugin_class or registry.get_plugin(metadata["kind"], metadata["name"])
    for field in metadata["parts"].keys() - method_class.get_part_types().keys():
        raise PluginError(f"the stored {metadata['kind']} {metadata['name']} has the unknown part '{field}'")
    parts = {
        field: read_method(root, part_path, registry, device, method_class.get_part_types()[field])
        for field, part_path in metadata["parts"].items()
    }
    options = resolve_options(metadata["options"], root / relative_path)
    plugin = build_plugin(method_class(**options), metadata["seed"], Task(**metadata["task"]), parts, device)
    return restore_state(plugin, root / relative_path, device)
