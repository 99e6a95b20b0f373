"""SHA-256 digests of values, files and tensors."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor


def hash_values(*values: object) -> str:
    """Return the hex digest of the JSON serialization of `values`."""
    return hashlib.sha256(json.dumps(_encode_keys(values), sort_keys=True).encode()).hexdigest()


def _encode_keys(value: object) -> object:
    """Return `value` in a form whose JSON preserves the types of mapping keys, so that 1 and "1" differ."""
    if isinstance(value, list | tuple):
        return [_encode_keys(item) for item in value]
    if isinstance(value, dict | frozendict):
        return {
            key if isinstance(key, str) else f"\0{json.dumps(key)}": _encode_keys(item)
            for key, item in value.items()
        }
    return value


def hash_file(path: Path) -> str:
    """Return the hex digest of the content of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_path(path: Path) -> str:
    """Return the hex digest of the file at `path`, or of all files under it if it is a directory."""
    if not path.is_dir():
        return hash_file(path)
    return hash_values(
        {file.relative_to(path).as_posix(): hash_file(file) for file in path.rglob("*") if file.is_file()}
    )


def hash_tensors(tensors: Mapping[str, Tensor]) -> str:
    """Return the hex digest of the names, dtypes, shapes and bytes of `tensors`."""
    hasher = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        hasher.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        hasher.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return hasher.hexdigest()
