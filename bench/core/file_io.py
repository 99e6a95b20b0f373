"""JSON, safetensors and manifest I/O for the cache, run directories and guards."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

lazy import safetensors.torch
lazy import torch
lazy from torch import Tensor

from .storage import list_files, write_file
lazy from .hashing import hash_file

MANIFEST_FILE, TENSORS_FILE = "manifest.json", "tensors.safetensors"


def write_json(path: Path, value: object) -> None:
    """Write `value` to `path` as indented JSON."""
    write_file(path, f"{json.dumps(value, indent=1)}\n".encode())


def read_json(path: Path) -> Any:
    """Return the parsed content of the JSON file at `path`."""
    return json.loads(path.read_bytes())


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write contiguous CPU copies of `tensors` to `path` in safetensors format."""
    contiguous_tensors = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    write_file(path, safetensors.torch.save(contiguous_tensors))


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Return the tensors in the safetensors file at `path`, by name."""
    return safetensors.torch.load(path.read_bytes())


def write_manifest(directory: Path, name: str = MANIFEST_FILE) -> None:
    """Write the digest of each file in the staging `directory`, by relative path, to its file `name`."""
    write_json(directory / name, {file: hash_file(directory / file) for file in list_files(directory)})


def read_manifest(directory: Path, name: str = MANIFEST_FILE) -> dict[str, str]:
    """Return the manifest in the file `name` of `directory`, or an empty one if it is missing or damaged."""
    try:
        manifest = read_json(directory / name)
    except OSError, ValueError:
        return {}
    return manifest if isinstance(manifest, dict) else {}


def find_changed_file(directory: Path, manifest: Mapping[str, str]) -> str | None:
    """Return the first file of `manifest` that is missing from `directory` or has another digest, or None."""
    for name, digest in manifest.items():
        if not (directory / name).is_file() or hash_file(directory / name) != digest:
            return name
    return None
