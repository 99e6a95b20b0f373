"""Reads and writes guard directories: JSON and safetensors files, with a manifest of their digests."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from pydantic import BaseModel, ValidationError

from ..core import storage
from ..core.errors import InputError, format_validation_error
from ..core.file_io import (
    MANIFEST_FILE,
    find_changed_file,
    read_json,
    read_manifest,
    write_json,
    write_manifest,
)
from ..core.user_paths import expand_user_path
from ..models.preprocessing import ModelAdapter

FORMAT_VERSION = 1
METADATA_FILE = "guard.json"


class GuardMetadata(BaseModel, frozen=True):
    """The contents of a guard's `guard.json`."""

    format: int = FORMAT_VERSION
    """The version of the guard format."""
    detector: str
    """The path of the detector, relative to the guard directory."""
    corrector: str | None
    """The relative path of the corrector, or None if the guard has none."""
    model: str | None
    """The relative path of the classifier if the suite trained it, otherwise None."""
    shape: tuple[int, int, int]
    """The image shape: channels, height and width."""
    class_names: list[str]
    """The class names, indexed by label."""
    classifier_digest: str
    """The digest of the classifier's weights."""
    signature: list[list[float]]
    """A subset of the classifier's logits for fixed images, which is verified on loading."""
    adapter: ModelAdapter
    """The classifier's input normalization and output selection."""
    threshold: float
    """The maximum score that is not flagged."""
    fpr: float
    """The requested false positive rate."""
    fpr_reached: float
    """The false positive rate measured on evaluation images or, after recalibration, on the new images."""
    fpr_images: int
    """The number of clean images on which `fpr_reached` was measured."""


def read_guard_metadata(guard_directory: Path) -> GuardMetadata:
    """Verify the files in `guard_directory` against its manifest, and return its metadata."""
    storage.recover_directory(guard_directory)
    if not (guard_directory / METADATA_FILE).is_file():
        raise InputError(f"{guard_directory} is not a guard: it has no {METADATA_FILE}")
    try:
        fields = read_json(guard_directory / METADATA_FILE)
        if fields["format"] > FORMAT_VERSION:
            raise InputError(
                f"{guard_directory} has format {fields['format']}, which needs a newer evasion-bench; "
                f"this version supports formats up to {FORMAT_VERSION}"
            )
        manifest = read_manifest(guard_directory)
        if name := find_changed_file(guard_directory, manifest) if METADATA_FILE in manifest else MANIFEST_FILE:
            raise InputError(f"the guard {guard_directory} is damaged: {name} is missing or has changed")
        return GuardMetadata(**fields)
    except ValidationError as error:
        raise InputError(f"the guard {guard_directory} is damaged: {format_validation_error(error)}") from None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"the guard {guard_directory} is damaged: {error}") from None


def write_guard(
    guard_directory: Path, metadata: GuardMetadata, files: Mapping[str, bytes], inputs: Iterable[Path] = ()
) -> None:
    """Write `metadata`, `files` and a manifest to `guard_directory`, which must be absent, empty or a guard.

    An existing guard is replaced, and other files in its directory are kept. Raise `InputError` for any other
    existing path, or if one of `inputs` would be overwritten.
    """
    guard_directory = expand_user_path(guard_directory)
    with storage.replace_files(guard_directory, _list_guard_files, METADATA_FILE, inputs) as staging_directory:
        for name, content in files.items():
            storage.write_file(staging_directory / name, content)
        write_json(staging_directory / METADATA_FILE, metadata.model_dump(mode="json"))
        write_manifest(staging_directory)


def _list_guard_files(guard_directory: Path) -> list[str]:
    """Return the names of the guard's files. Raise `InputError` unless the directory is a guard or empty."""
    if METADATA_FILE in (manifest := read_manifest(guard_directory)):
        return [*manifest, MANIFEST_FILE]
    if not storage.is_empty_directory(guard_directory):
        raise InputError(
            f"{guard_directory} exists and is neither an empty directory nor a guard; choose another path"
        )
    return []
