"""Validation and replacement of a run directory."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..core import storage
from ..core.errors import InputError
from ..core.file_io import read_json, read_manifest, write_manifest
from .run_result import FITTED_DIRECTORY, RECORD_FILE, RUN_FILES

_MANIFEST_FILE = f"{FITTED_DIRECTORY}/.manifest.json"
_METHOD_FILES_WITHOUT_MANIFEST = ("method.json", "state.json", "tensors.safetensors", "calibration.safetensors")
"""The files of a fitted method in the run directories of 0.3.0 and earlier."""


def _list_run_files(directory: Path) -> list[str]:
    """Return the names of the files that the previous run wrote to `directory`.

    Raise `InputError` if `directory` is not a run directory, but uses one of its file names.
    """
    try:
        record = read_json(directory / RECORD_FILE)
        is_run_directory = {"format", "suite"} <= record.keys()
    except OSError, ValueError, AttributeError:
        is_run_directory = False
    if not is_run_directory:
        if existing_names := [name for name in (*RUN_FILES, FITTED_DIRECTORY) if (directory / name).exists()]:
            raise InputError(
                f"--out {directory} is not a run directory but contains {', '.join(existing_names)}; "
                "choose another directory"
            )
        return []
    if manifest := read_manifest(directory, _MANIFEST_FILE):
        return [*RUN_FILES, _MANIFEST_FILE, *manifest]
    # Without a manifest, `seeds` has a key KIND.LABEL for each method, and a part's name ends with its digest.
    method_paths = [key.replace(".", "/", 1) for key in record.get("seeds", ()) if "." in key]
    part_directories = (directory / FITTED_DIRECTORY).glob(f"part/*@{'[0-9a-f]' * 12}")
    method_paths += [f"part/{path.name}" for path in part_directories]
    return [
        *RUN_FILES,
        _MANIFEST_FILE,
        *(
            f"{FITTED_DIRECTORY}/{path}/{name}"
            for path in method_paths
            for name in _METHOD_FILES_WITHOUT_MANIFEST
        ),
    ]


def validate_output_directory(directory: Path, inputs: Iterable[Path] = ()) -> None:
    """Raise `InputError` if `directory` is not writable, or if a run would overwrite other files or `inputs`.

    Call this before any computation.
    """
    storage.recover_directory(directory)
    storage.validate_replacement(directory, [*RUN_FILES, _MANIFEST_FILE, *_list_run_files(directory)], inputs)


@contextmanager
def replace_atomically(directory: Path, inputs: Iterable[Path] = ()) -> Iterator[Path]:
    """Yield a staging directory whose files replace the run in `directory` only after all are written.

    Files that the previous run did not write are kept. Raise `InputError` if one of `inputs` would be replaced.
    """
    with storage.replace_files(directory, _list_run_files, RECORD_FILE, inputs) as staging_directory:
        yield staging_directory
        write_manifest(staging_directory, _MANIFEST_FILE)
